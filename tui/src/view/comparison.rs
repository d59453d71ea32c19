//! One series of the marked runs, overlaid, with each run's value and the settings that tell it from the others.

use rankbook_runs::evaluations::metric_names;
use rankbook_runs::{Extent, Run, settings, text};
use ratatui::prelude::{Buffer, Rect, Style};

use super::chart::{self, Line, Stroke};
use super::paint::Paint;
use super::{LABEL_WIDTH, Scene};
use crate::axis::Axis;
use crate::dashboard::MARKS;

/// The series that `m` has chosen: the loss, then the evaluations, and then the rest of the marked runs' series.
pub(super) fn chosen_series(scene: &Scene<'_>) -> String {
    let listed = scene.dashboard.runs.iter().flat_map(|(entries, _)| entries);
    let mut names = vec![rankbook_events::series::LOSS];
    names.extend(metric_names(listed.flat_map(|entry| entry.ending.evaluations())));
    let marked = scene.dashboard.compared.iter().flat_map(|(_, run)| run);
    let others = std::collections::BTreeSet::from_iter(marked.flat_map(Run::names).filter_map(|name| name.shown()));
    let others = Vec::from_iter(others.into_iter().filter(|name| !names.contains(name)));
    names.extend(others);
    names[scene.dashboard.screen_state().series.rem_euclid(names.len() as isize) as usize].to_owned()
}

pub(super) fn draw(scene: &Scene<'_>, runs: &[&Run], area: Rect, buffer: &mut Buffer) {
    let shown = chosen_series(scene);
    let end = runs.iter().map(|run| run.steps()).max().unwrap_or(0).max(1);
    let step = if scene.cursor == scene.run.steps() { end } else { scene.cursor.clamp(1, end) };
    let side_width = (area.width * 2 / 5).min(54);
    let axis = Axis { first: 1, steps: end, columns: area.width - side_width - LABEL_WIDTH - 2 };
    let scene = &Scene { axis, end, cursor: step, ..*scene };
    let pane = scene.pane(area);
    let chart = Rect { height: pane.chart.height.saturating_sub(2).max(1), ..pane.chart };
    let names = Vec::from_iter(runs.iter().map(|run| run.find_series(&shown)));
    let is_noisy = |(run, name): (&&Run, &Option<_>)| {
        name.as_ref().is_some_and(|it| chart::is_noisy(run.series(it, 0), run.steps()))
    };
    let smoothing = chart::smoothing(scene, runs.iter().zip(&names).any(is_noisy));
    let line = |index: usize| {
        let dots = axis.at_braille_resolution();
        let extent = |column| {
            names[index].as_ref().map_or(Extent::EMPTY, |it| runs[index].pooled(it, scene.visible(dots, column)))
        };
        let line = Line {
            extents: (0..dots.columns).map(extent).collect(),
            style: scene.theme.line(index),
            stroke: Stroke::Bridging,
        };
        if smoothing > 0.0 { line.smoothed(smoothing, axis) } else { line }
    };
    chart::draw(scene, chart, &Vec::from_iter((0..runs.len()).map(line)), scene.dashboard.log_axis, buffer);
    scene.draw_cursor(chart, buffer);
    chart::draw_axis(scene, Rect { y: chart.bottom(), height: 2, ..chart }, buffer);
    let equal = <[&Run; 2]>::try_from(runs).ok().and_then(equal_through);
    let notes = [
        equal.map(|step| format!("equal through step {}", text::count(step))),
        (smoothing > 0.0).then(|| format!("smoothed {smoothing}")),
        Some("m: series".to_owned()),
    ];
    let note = Vec::from_iter(notes.into_iter().flatten()).join(" · ");
    buffer.title(area, &format!("compare: {}", text::escape_controls(&shown)), &note);

    let side = Rect { x: area.right() - side_width, width: side_width - 1, ..pane.chart };
    buffer.left(side, 0, &format!("at step {}", text::count(step)), Style::new().dim());
    let labels = settings::labels(&Vec::from_iter(runs.iter().map(|run| &run.header.setup)));
    for (index, ((run, name), label)) in runs.iter().zip(&names).zip(labels).enumerate() {
        let value = name.as_ref().and_then(|name| {
            let last = run.all(name).iter().find_map(|series| series.last_in(0..=step))?.0;
            Some(run.pooled(name, last..=last).mean().unwrap_or(f32::NAN))
        });
        let row = index as u16 + 1;
        buffer.left(side, row, MARKS[index], scene.theme.line(index).bold());
        buffer.right(Rect { width: 9, ..side }, row, &value.map_or("-".to_owned(), text::number), Style::new());
        buffer.left(
            Rect { x: side.x + 11, width: side.width - 11, ..side },
            row,
            &text::escape_controls(&label),
            Style::new(),
        );
    }
}

/// The last step up to which the two losses have the same count, range and sum.
fn equal_through(runs: [&Run; 2]) -> Option<u64> {
    let is_equal = |step: u64| {
        let [a, b] = runs.map(|run| run.mean_losses().extent(0..=step));
        // The sums get a tolerance, since they may have been added up in different groups.
        (a.count(), a.min, a.max) == (b.count(), b.min, b.max) && (a.sum - b.sum).abs() <= a.sum.abs() * 1e-13
    };
    let mut equal = 0;
    let mut unknown = runs[0].steps().min(runs[1].steps());
    while equal < unknown {
        let middle = (equal + unknown).div_ceil(2);
        if is_equal(middle) { equal = middle } else { unknown = middle - 1 }
    }
    (runs[0].mean_losses().extent(0..=equal).count() > 0).then_some(equal)
}
