//! Writes a line chart as SVG.
//!
//! Only the lines stretch with the width. Text is placed by percentages, so it keeps its size on a narrow screen. A saved
//! picture cannot know its reader's theme, so it has no background, and its colours suit white and black.

use std::fmt::Write;

use super::axes::{YAxis, step_ticks};
use crate::text::{escape_controls, escaped};

pub(super) const GREY: &str = "#858585";
pub(super) const RED: &str = "#e5484d";
pub(super) const COLOURS: [&str; 8] =
    ["#308cdc", "#e09010", "#10a478", "#c46cb0", "#8676e2", "#96a028", "#28b0c4", "#b07c58"];
/// The room for labels around the plot, in pixels.
const LEFT: u32 = 60;
const RIGHT: u32 = 20;
const BELOW: u32 = 38;
const ABOVE: u32 = 30;
const PICTURE_WIDTH: u32 = 760;

pub(super) struct Line {
    pub(super) label: String,
    pub(super) colour: &'static str,
    /// Each point is a step and a value.
    pub(super) points: Vec<(f64, f64)>,
}

pub(crate) struct Chart {
    pub(super) title: String,
    pub(super) height: u32,
    pub(super) steps: [u64; 2],
    pub(super) axis: YAxis,
    pub(super) lines: Vec<Line>,
    /// The outline of the range of the values.
    pub(super) band: Vec<(f64, f64)>,
    /// The steps of trouble, which get a red line, and of routine skips, which get a grey tick. Each has a legend.
    pub(super) trouble: (Vec<f64>, String),
    pub(super) routine: (Vec<f64>, String),
}

impl Chart {
    pub(super) fn new(title: &str, height: u32, steps: [u64; 2], axis: YAxis, lines: Vec<Line>) -> Self {
        let (title, band, trouble, routine) = (title.to_owned(), Vec::new(), Default::default(), Default::default());
        Self { title, height, steps, axis, lines, band, trouble, routine }
    }

    /// Writes the chart for a page, whose width it takes.
    pub(crate) fn html(&self) -> String {
        let keys = self
            .legend()
            .map(|(label, colour)| format!(r#" <span><i style="background:{colour}"></i>{}</span>"#, safe(label)));
        format!(
            "<figure><figcaption><b>{}</b>{}</figcaption><svg role=\"img\" height=\"{}\" fill=\"currentColor\" \
             style=\"overflow:visible;display:block;width:calc(100% - {}px);margin:8px 0 {BELOW}px {LEFT}px\">{}</svg></figure>\n",
            safe(&self.title),
            String::from_iter(keys),
            self.height,
            LEFT + RIGHT,
            self.body(true)
        )
    }

    fn legend(&self) -> impl Iterator<Item = (&str, &'static str)> {
        let lines =
            self.lines.iter().map(|line| (line.label.as_str(), line.colour)).filter(|(label, _)| !label.is_empty());
        let marks =
            [(&self.routine, GREY), (&self.trouble, RED)].into_iter().filter(|((steps, _), _)| !steps.is_empty());
        lines.chain(marks.map(|((_, label), colour)| (label.as_str(), colour)))
    }

    fn body(&self, names_the_steps: bool) -> String {
        let height = f64::from(self.height);
        let [first, last] = self.steps.map(|step| step as f64);
        let x = |step: f64| (step - first) / (last - first).max(1.0) * 100.0;
        let y = |value: f64| self.axis.depth(value) * height;
        let mut svg = String::from(r#"<g font-family="sans-serif" font-size="12">"#);
        let mut grid = format!("M0 {height}H100");
        for (value, label) in &self.axis.ticks {
            let _ = write!(svg, r#"<text x="-6" y="{:.1}" text-anchor="end">{label}</text>"#, y(*value) + 4.0);
            let _ = write!(grid, "M0 {:.1}H100", y(*value));
        }
        for (step, label) in step_ticks(self.steps) {
            let _ = write!(
                svg,
                r#"<text x="{:.2}%" y="{}" text-anchor="middle">{label}</text>"#,
                x(step as f64),
                height + 16.0
            );
            let _ = write!(grid, "M{:.2} 0V{height}", x(step as f64));
        }
        if names_the_steps {
            let _ = write!(svg, r#"<text x="50%" y="{}" text-anchor="middle">step</text>"#, height + 31.0);
        }
        let _ = write!(
            svg,
            r#"</g><svg width="100%" height="{height}" viewBox="0 0 100 {height}" preserveAspectRatio="none" overflow="visible">"#
        );
        let through = |points: &[(f64, f64)]| {
            let points = Vec::from_iter(points.iter().map(|(step, value)| format!("{:.2} {:.1}", x(*step), y(*value))));
            if points.is_empty() { String::new() } else { format!("M{}", points.join(" ")) }
        };
        let _ = write!(svg, r#"<path d="{}" fill="{GREY}" fill-opacity=".2"/>"#, through(&self.band));
        let mut stroke = |path: String, colour: &str, style: &str| {
            let _ = write!(
                svg,
                r#"<path d="{path}" fill="none" stroke="{colour}" vector-effect="non-scaling-stroke" {style}/>"#
            );
        };
        stroke(grid, GREY, r#"stroke-opacity=".25""#);
        let upright = |steps: &[f64], top: f64| {
            String::from_iter(steps.iter().map(|it| format!("M{:.2} {top}V{height}", x(*it))))
        };
        stroke(upright(&self.routine.0, height - 4.0), GREY, "");
        stroke(upright(&self.trouble.0, 0.0), RED, r#"stroke-opacity=".6" stroke-width="1.5""#);
        for Line { colour, points, .. } in &self.lines {
            stroke(through(points), colour, r#"stroke-width="1.5" stroke-linejoin="round""#);
            if points.len() < 20 {
                let dots = points.iter().map(|point| through(&[*point]) + "h0.001");
                stroke(dots.collect(), colour, r#"stroke-width="5" stroke-linecap="round""#);
            }
        }
        svg + "</svg>"
    }
}

/// Stacks the charts in one picture, for a notebook.
pub(super) fn picture(charts: &[Chart]) -> String {
    let (mut body, mut top) = (String::new(), 0);
    for (index, chart) in charts.iter().enumerate() {
        let _ = write!(body, r#"<text x="{LEFT}" y="{}" font-weight="bold">{}</text>"#, top + 20, safe(&chart.title));
        let mut left = LEFT + 20 + 7 * chart.title.len() as u32;
        for (label, colour) in chart.legend() {
            let width = 22 + 13 * label.len() as u32 / 2;
            if left + width > PICTURE_WIDTH {
                (left, top) = (LEFT, top + 18);
            }
            let _ = write!(body, r#"<rect x="{left}" y="{}" width="9" height="9" fill="{colour}"/>"#, top + 11);
            let _ = write!(body, r#"<text x="{}" y="{}">{}</text>"#, left + 13, top + 20, safe(label));
            left += width;
        }
        let (is_last, width) = (index + 1 == charts.len(), PICTURE_WIDTH - LEFT - RIGHT);
        let (y, height) = (top + ABOVE, chart.height);
        let _ = write!(
            body,
            r#"<svg x="{LEFT}" y="{y}" width="{width}" height="{height}" overflow="visible">{}</svg>"#,
            chart.body(is_last)
        );
        top = y + height + if is_last { BELOW } else { BELOW / 2 };
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{PICTURE_WIDTH}" height="{top}" viewBox="0 0 {PICTURE_WIDTH} {top}" font-family="sans-serif" font-size="12" fill="{GREY}">{body}</svg>"#
    )
}

pub(crate) fn safe(text: &str) -> String {
    escaped(&escape_controls(text))
}
