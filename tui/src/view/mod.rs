//! Draws the dashboard. Nothing here changes it, reads a clock or costs by the run's length.
//!
//! ```text
//!  title
//! ─ loss ────────────────────── at step 140 ─
//!    labels │ chart            │ side
//! ─ loss scale ──────────────────────────────
//!    labels │ chart, skipped   │ side
//! ─ time ────────────────────────────────────
//!    labels │ bars, step axis  │ side
//! ───────────────────────────────────────────
//!  finding
//!  status
//! ```
//!
//! In a narrow terminal the side column becomes one line above the footer.

mod chart;
mod footer;
mod help;
mod loss;
mod paint;
mod scale;
mod time;

use rankbook_runs::findings::{self, Finding};
use rankbook_runs::{Run, State, text};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

use crate::axis::Axis;
use crate::{Dashboard, Theme};
use paint::Paint;

const LABELS: u16 = 9;
const SIDE: u16 = 28;
const LEAST_WIDTH_WITH_SIDE: u16 = 96;
const LEAST_SIZE: (u16, u16) = (60, 16);

/// What every pane is drawn from.
struct Scene<'a> {
    dashboard: &'a Dashboard,
    run: &'a Run,
    theme: Theme,
    axis: Axis,
    end: u64,
    cursor: u64,
    findings: Vec<Finding>,
}

/// The rows of one pane, below its rule.
#[derive(Clone, Copy)]
struct Pane {
    rule: Rect,
    chart: Rect,
    /// Empty in a narrow terminal.
    side: Rect,
}

/// The width of the charts in a terminal of this width.
pub(crate) fn chart_columns(width: u16) -> u16 {
    width.saturating_sub(LABELS + if width >= LEAST_WIDTH_WITH_SIDE { SIDE } else { 1 })
}

pub fn draw(dashboard: &Dashboard, theme: Theme, buffer: &mut Buffer) {
    let (area, end) = (buffer.area, dashboard.end());
    let scene = Scene {
        dashboard,
        run: &dashboard.run,
        theme,
        axis: dashboard.axis(chart_columns(area.width)),
        end,
        cursor: dashboard.cursor(),
        findings: findings::until(&dashboard.run, end),
    };
    if area.width < LEAST_SIZE.0 || area.height < LEAST_SIZE.1 {
        draw_as_text(&scene, buffer);
    } else {
        draw_overview(&scene, buffer);
    }
    if dashboard.help {
        help::draw(buffer);
    }
    theme.finish(buffer);
}

/// For when there is no run to show.
pub(crate) fn draw_message(lines: &[String], theme: Theme, buffer: &mut Buffer) {
    let area = buffer.area;
    for (row, line) in (area.height.saturating_sub(lines.len() as u16) / 2..).zip(lines) {
        buffer.centred(area, row, &text::inert(line), Style::new());
    }
    theme.finish(buffer);
}

fn draw_overview(scene: &Scene<'_>, buffer: &mut Buffer) {
    let Rect { width, height, .. } = buffer.area;
    let has_side = width >= LEAST_WIDTH_WITH_SIDE;
    let footer_top = height - 3;
    let charts = footer_top - u16::from(!has_side) - 1 - (time::ROWS + 1) - 2;
    let scale_rows = (charts * 2 / 5).clamp(2, 10);
    let mut top = 1;
    let [loss, scale, time] = [charts - scale_rows, scale_rows, time::ROWS].map(|rows| {
        let (rule, chart) = (Rect::new(0, top, width, 1), Rect::new(LABELS, top + 1, scene.axis.columns, rows));
        top += rows + 1;
        Pane {
            rule,
            chart,
            side: if has_side { Rect::new(chart.right() + 2, chart.y, SIDE - 3, rows) } else { Rect::ZERO },
        }
    });

    draw_title(scene, buffer);
    loss::draw(scene, loss, buffer);
    scale::draw(scene, scale, buffer);
    time::draw(scene, time, buffer);
    if scene.end == 0 {
        let why = if scene.run.state == State::Live {
            "The trainer has not taken a step yet."
        } else {
            "This run took no steps."
        };
        buffer.centred(loss.chart, loss.chart.height / 2, why, Style::new());
    } else if !has_side {
        buffer.left(Rect::new(1, footer_top - 1, width - 2, 1), 0, &readout(scene), Style::new());
    }
    footer::draw(scene, Rect::new(0, footer_top, width, 3), buffer);
}

fn draw_title(scene: &Scene<'_>, buffer: &mut Buffer) {
    let (header, line) = (&scene.run.header, Rect::new(1, 0, buffer.area.width - 2, 1));
    let ranks = if scene.run.ranks() == 1 {
        "1 rank".to_owned()
    } else {
        format!("{} ranks", text::count(scene.run.ranks() as u64))
    };
    let facts =
        text::inert(&format!(" {:.6} · {ranks} · {} · {}", header.id, header.setup.backend, header.setup.precision));
    let after_name = buffer.left(
        Rect { width: line.width / 2 - 4, ..line },
        0,
        &text::inert(&header.setup.name),
        Style::new().bold(),
    );
    buffer.left(Rect { x: after_name, width: line.right() - after_name, ..line }, 0, &facts, Style::new());
}

/// The side column in one line.
fn readout(scene: &Scene<'_>) -> String {
    let losses = loss::listed_ranks(scene, 4).map(|rank| format!("r{rank} {}", scene.at_cursor(&scene.run.loss[rank])));
    let overflow = scene.run.overflows_in(scene.cursor..=scene.cursor).first().map(|overflow| {
        format!("skipped: {}, {}", overflow.origin, rankbook_events::RankSet::from(&overflow.ranks[..]))
    });
    let last = overflow.or_else(|| scale::summary(scene).map(|scale| format!("scale {scale}"))).unwrap_or_default();
    let mut line = format!("step {}  ", text::count(scene.cursor));
    // Whole ranks are left out, since a cut one could be read as another's.
    for loss in losses {
        if paint::width_of(&format!("{line}{loss}  {last}")) < scene.axis.columns + LABELS {
            line += &format!("{loss}  ");
        }
    }
    line + &last
}

fn draw_as_text(scene: &Scene<'_>, buffer: &mut Buffer) {
    let lines = [
        Some(format!("step {}, {}", text::count(scene.cursor), scene.run.state)),
        scene.run.mean_loss(scene.cursor).map(|loss| format!("loss {}", text::number(loss))),
        scale::summary(scene).map(|scale| format!("scale {scale}")),
        scene.findings.first().map(|finding| format!("{} {}", footer::mark(finding.level), finding.kind)),
        Some("Charts need 60×16.".to_owned()),
    ];
    for (row, line) in (0..).zip(lines.into_iter().flatten()) {
        buffer.left(buffer.area, row, &line, Style::new());
    }
}

impl Scene<'_> {
    /// The steps under a column of `axis`, as far as the view's end.
    fn visible(&self, axis: Axis, column: u16) -> std::ops::RangeInclusive<u64> {
        let steps = axis.steps_under(column);
        *steps.start()..=self.end.min(*steps.end())
    }

    /// Like `visible`, but a step that is wider than a column is under its middle one alone.
    fn marked(&self, column: u16) -> std::ops::RangeInclusive<u64> {
        let steps = self.visible(self.axis, column);
        let is_middle = self.axis.steps >= self.axis.columns.into() || self.axis.column_of(*steps.start()) == column;
        *steps.start()..=if is_middle { *steps.end() } else { 0 }
    }

    fn in_view(&self) -> std::ops::RangeInclusive<u64> {
        self.axis.first..=self.end.min(self.axis.last())
    }

    fn at_cursor(&self, series: &rankbook_runs::Series) -> String {
        series.at(self.cursor).map_or("-".to_owned(), text::number)
    }

    /// A line down through the empty cells of a chart.
    fn draw_cursor(&self, chart: Rect, buffer: &mut Buffer) {
        if self.cursor > 0 {
            let x = chart.x + self.axis.column_of(self.cursor);
            for y in chart.top()..chart.bottom() {
                if buffer[(x, y)].symbol() == " " {
                    buffer.mark(x, y, '┊', Style::new().dim());
                }
            }
        }
    }
}
