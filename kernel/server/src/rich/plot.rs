//! A run's per-rank loss, loss scale and overflows, as SVG and as a line of text.
//!
//! A saved picture cannot know its reader's theme, so it has no background, and its colours suit white and black.

use std::error::Error;
use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use rankbook_runs::{Extent, text};

use super::curves::{Column, Curves};
use crate::shown::{Forms, plain};

const WIDTH: u32 = 760;
const LOSS_HEIGHT: u32 = 250;
const SCALE_HEIGHT: u32 = 110;
const LABEL_WIDTH: u32 = 64;
const INK: RGBColor = RGBColor(128, 128, 128);
const OVERFLOW: RGBColor = RGBColor(229, 72, 77);
/// With more ranks than colours, one line stands for their mean.
const RANK_COLOURS: [RGBColor; 8] = [
    RGBColor(48, 140, 220),
    RGBColor(224, 144, 16),
    RGBColor(16, 164, 120),
    RGBColor(196, 108, 176),
    RGBColor(134, 118, 226),
    RGBColor(150, 160, 40),
    RGBColor(40, 176, 196),
    RGBColor(176, 124, 88),
];
/// Losses that span more than this factor get a log axis.
const LOG_SPAN: f32 = 30.0;
const SPARK_COLUMNS: usize = 40;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), Box<dyn Error>>;

/// `None` until the run has a step.
pub(crate) fn plot(curves: &Curves) -> Option<Forms> {
    let mut forms = plain(sparkline(curves)?);
    let mut svg = String::new();
    if draw(curves, &mut svg).is_ok() {
        forms.insert("image/svg+xml".to_owned(), svg);
    }
    Some(forms)
}

fn draw(curves: &Curves, svg: &mut String) -> Drawn {
    let height = LOSS_HEIGHT + if curves.is_scaled { SCALE_HEIGHT } else { 0 };
    let whole = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
    let (upper, lower) = whole.split_vertically(LOSS_HEIGHT);
    let loss = curves.columns.iter().fold(Extent::EMPTY, |all, column| all.join(column.loss));
    let (min, max) = if loss.has_finite() { (f64::from(loss.min), f64::from(loss.max)) } else { (0.0, 1.0) };
    if loss.min > 0.0 && loss.max > loss.min * LOG_SPAN {
        draw_loss(curves, &upper, (min / 1.3..max * 1.3).log_scale(), [min / 1.3, max * 1.3])?;
    } else {
        let margin = ((max - min) / 20.0).max(max.abs() * 1e-3).max(1e-30);
        draw_loss(curves, &upper, min - margin..max + margin, [min - margin, max + margin])?;
    }
    if curves.is_scaled {
        draw_scale(curves, &lower)?;
    }
    Ok(whole.present()?)
}

fn steps(curves: &Curves) -> Range<f64> {
    curves.inherited as f64..curves.last_step as f64
}

fn font() -> TextStyle<'static> {
    ("sans-serif", 15).into_font().color(&INK)
}

fn step_label(step: &f64) -> String {
    if step.fract() == 0.0 { text::count(*step as u64) } else { String::new() }
}

fn draw_loss<Y>(curves: &Curves, area: &Area<'_>, axis: Y, [bottom, top]: [f64; 2]) -> Drawn
where
    Y: AsRangedCoord<Value = f64>,
    Y::CoordDescType: ValueFormatter<f64>,
{
    let mut chart = ChartBuilder::on(area)
        .margin_top(26)
        .margin_right(30)
        .y_label_area_size(LABEL_WIDTH)
        .x_label_area_size(if curves.is_scaled { 4 } else { 26 })
        .build_cartesian_2d(steps(curves), axis)?;
    let x_label = |step: &f64| if curves.is_scaled { String::new() } else { step_label(step) };
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(INK.mix(0.2)).axis_style(INK).label_style(font()).y_labels(6);
    mesh.x_label_formatter(&x_label).y_label_formatter(&|loss| text::number(*loss as f32)).y_desc("loss").draw()?;

    let columns = || curves.columns.iter().enumerate().map(|(index, column)| (curves.step_at(index), column));
    let marks = columns().filter(|(_, column)| column.overflowed);
    chart.draw_series(marks.map(|(step, _)| PathElement::new([(step, bottom), (step, top)], OVERFLOW.mix(0.45))))?;
    let spanned = || columns().filter(|(_, column)| column.loss.has_finite());
    let highs = spanned().map(|(step, column)| (step, f64::from(column.loss.max)));
    let lows = spanned().rev().map(|(step, column)| (step, f64::from(column.loss.min)));
    chart.draw_series([Polygon::new(highs.chain(lows).collect::<Vec<_>>(), INK.mix(0.25))])?;

    let lines: Vec<(String, Range<usize>)> = match curves.ranks {
        ranks if ranks > RANK_COLOURS.len() => vec![(format!("mean of {ranks} ranks"), 0..ranks)],
        ranks => (0..ranks).map(|rank| (format!("rank {rank}"), rank..rank + 1)).collect(),
    };
    let mut legend = Vec::new();
    for ((name, ranks), colour) in lines.into_iter().zip(RANK_COLOURS) {
        let points = columns().filter_map(|(step, column)| Some((step, column.mean_loss(ranks.clone())?)));
        chart.draw_series(LineSeries::new(points, colour).point_size(if curves.columns.len() < 3 { 2 } else { 0 }))?;
        legend.push((name, colour));
    }
    legend.push(("range".to_owned(), INK));
    legend.extend((curves.skipped > 0).then(|| (format!("{} skipped", text::count(curves.skipped)), OVERFLOW)));
    let mut left = LABEL_WIDTH as i32;
    for (name, colour) in legend {
        area.draw(&Rectangle::new([(left, 9), (left + 8, 17)], colour.filled()))?;
        area.draw_text(&name, &font(), (left + 12, 7))?;
        left += 24 + 7 * name.len() as i32;
    }
    Ok(())
}

fn draw_scale(curves: &Curves, area: &Area<'_>) -> Drawn {
    let known = || curves.columns.iter().enumerate().filter(|(_, column)| column.scale.has_finite());
    let all = known().fold(Extent::EMPTY, |all, (_, column)| all.join(column.scale));
    let exponent = |scale: f32| f64::from(scale).log2();
    let (low, high) = if all.has_finite() { (exponent(all.min), exponent(all.max)) } else { (0.0, 0.0) };
    let mut chart = ChartBuilder::on(area)
        .margin_top(8)
        .margin_right(30)
        .y_label_area_size(LABEL_WIDTH)
        .x_label_area_size(26)
        .build_cartesian_2d(steps(curves), low - 0.9..high + 0.9)?;
    let y_label =
        |power: &f64| if power.fract() == 0.0 { text::power_of_two(power.exp2() as f32) } else { String::new() };
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(INK.mix(0.2)).axis_style(INK).label_style(font()).y_labels(4);
    mesh.x_label_formatter(&step_label).y_label_formatter(&y_label).y_desc("scale").draw()?;

    // A column in which the scale moved is entered at the end that is nearer the last.
    let mut points: Vec<(f64, f64)> = Vec::new();
    for (index, column) in known() {
        let (step, mut ends) = (curves.step_at(index), [column.scale.max, column.scale.min].map(exponent));
        let last = points.last().map_or(ends[0], |(_, last)| *last);
        ends.sort_by(|a, b| (a - last).abs().total_cmp(&(b - last).abs()));
        points.extend([(step, last), (step, ends[0]), (step, ends[1])]);
    }
    points.dedup();
    chart.draw_series(LineSeries::new(points, INK.stroke_width(2)))?;
    let marks = known().filter(|(_, column)| column.overflowed);
    let mark = |(index, column): (usize, &Column)| {
        Circle::new((curves.step_at(index), exponent(column.scale.max)), 2, OVERFLOW.filled())
    };
    Ok(chart.draw_series(marks.map(mark)).map(drop)?)
}

fn sparkline(curves: &Curves) -> Option<String> {
    let last = curves.columns.last()?;
    let stretches = curves.columns.chunks(curves.columns.len().div_ceil(SPARK_COLUMNS));
    let means: Vec<Option<f64>> = stretches
        .map(|columns| columns.iter().filter_map(|column| column.mean_loss(0..curves.ranks)).reduce(f64::max))
        .collect();
    let (low, high) = means.iter().flatten().fold((f64::MAX, f64::MIN), |(low, high), &v| (low.min(v), high.max(v)));
    let block =
        |mean: f64| ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((mean - low) / (high - low) * 7.0).round() as usize];
    let line: String = means.iter().map(|mean| mean.map_or('!', block)).collect();
    let loss = |column: &Column| text::number(column.mean_loss(0..curves.ranks).unwrap_or(f64::NAN) as f32);
    let scale = Some(last.scale).filter(|scale| curves.is_scaled && scale.has_finite());
    Some(format!(
        "loss {} {line} {} over {}{}, {} skipped",
        loss(&curves.columns[0]),
        loss(last),
        text::step_range([curves.inherited + 1, curves.last_step]),
        scale.map(|scale| format!(", scale {}", text::scale(scale.min))).unwrap_or_default(),
        text::count(curves.skipped)
    ))
}

#[cfg(test)]
mod tests {
    use rankbook_events::{Origin, Scaling};
    use rankbook_runs::fixture::Fixture;

    use super::*;

    fn forms_of(fixture: Fixture) -> Forms {
        let mut curves = Curves::new(&fixture.setup);
        fixture.updates().for_each(|(rank, events)| events.iter().for_each(|event| curves.add(rank, event)));
        plot(&curves).unwrap()
    }

    #[test]
    fn the_text_has_the_losses_the_scale_and_the_skips() {
        let losses = [(1, 8.0), (2, 4.0), (4, 1.0)].into_iter();
        let fixture = losses.fold(Fixture::healthy(1, 4), |fixture, (step, loss)| fixture.loss_at(step, 0, loss));
        assert_eq!(
            forms_of(fixture.overflow([3], Origin::Forward, &[0]))["text/plain"],
            "loss 8.000 █▄!▁ 1.000 over steps 1-4, scale 32768, 1 skipped"
        );
    }

    #[test]
    fn any_run_has_a_picture() {
        for (fixture, expected) in [
            (Fixture::healthy(1, 1).loss_at(1, 0, 0.0), "rank 0"),
            (Fixture::healthy(2, 9).overflow(1..=9, Origin::Forward, &[0, 1]), "9 skipped"),
            (Fixture::healthy(2, 9).loss_at(2, 0, f32::MAX).loss_at(3, 0, 1e-45), "rank 1"),
            (Fixture::healthy(2, 9).loss_at(2, 0, f32::MAX).loss_at(3, 0, f32::MIN), "rank 1"),
            (Fixture::healthy(1000, 3).scaling(Scaling::Off), "mean of 1000 ranks"),
        ] {
            let svg = &forms_of(fixture)["image/svg+xml"];
            assert!(svg.contains(expected) && svg.len() < 100_000, "{svg}");
        }
    }
}
