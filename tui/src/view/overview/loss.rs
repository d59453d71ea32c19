//! Each rank's loss or another series, and the figures at the cursor.

use rankbook_events::series;
use rankbook_runs::findings::Level;
use rankbook_runs::{Name, OfRun, text};
use ratatui::prelude::{Buffer, Rect, Style};

use crate::dashboard::Screen;
use crate::view::chart::{self, Line, Stroke};
use crate::view::paint::Paint;
use crate::view::{Pane, Scene};

/// With more ranks than this, their losses are drawn as a band.
const MAX_LINES: usize = 4;

pub(super) fn draw(scene: &Scene<'_>, pane: Pane, buffer: &mut Buffer) {
    let name = charted(scene);
    let smoothing = chart::smoothing(
        scene,
        scene.run.ranks() > 1
            && !has_band(scene, &name)
            && !is_sparse(scene, &name)
            && chart::is_noisy(scene.run.series(&name, 0), scene.run.steps()),
    );
    let shown = name.shown().unwrap_or_default();
    let evaluated = scene.run.whole(&format!("{}{shown}", series::EVALUATIONS));
    let has_band = has_band(scene, &name);
    let mut lines = lines(scene, &name, smoothing);
    let parent = scene.run.abandoned_steps().filter(|_| name == scene.run.loss_name());
    lines.extend(parent.map(|(steps, losses)| {
        let axis = scene.axis.at_braille_resolution();
        let extent =
            |under: std::ops::RangeInclusive<u64>| losses.extent(*under.start().max(steps.start())..=*under.end());
        let extents = (0..axis.columns).map(|column| extent(axis.steps_under(column))).collect();
        Line { extents, style: Style::new().dim(), stroke: Stroke::Backdrop }
    }));
    lines.push(Line::of(scene, evaluated, Style::new().bold(), Stroke::Marks));
    let log = chart::draw(scene, pane.chart, &lines, scene.dashboard.log_axis, buffer);
    scene.draw_cursor(pane.chart, buffer);

    let which = match scene.run.all(&name).len() {
        _ if has_band => ": range, median and marked ranks",
        0..=MAX_LINES => "",
        _ => ": marked ranks",
    };
    let notes = [
        evaluated.first_in(0..=scene.end).map(|_| "◆ evaluated".to_owned()),
        parent.map(|_| "parent dim".to_owned()),
        (smoothing > 0.0).then(|| format!("smoothed {smoothing}")),
        Some(if log { "log" } else { "linear" }.to_owned()),
    ];
    let note = notes.into_iter().flatten().collect::<Vec<_>>().join(" · ");
    let side = format!("at step {}", text::count(scene.cursor));
    buffer.heading(pane, &(text::escape_controls(shown) + which), &note, &side);
    draw_side(scene, &name, pane.side, buffer);
}

/// The series in the chart, which is the loss until `m` chooses another.
pub(super) fn charted(scene: &Scene<'_>) -> Name {
    let loss = scene.run.loss_name();
    let names: Vec<&Name> =
        [&loss].into_iter().chain(scene.run.names().filter(|name| name.shown().is_some() && **name != loss)).collect();
    names[scene.dashboard.screen_states[Screen::Overview as usize].series.rem_euclid(names.len() as isize) as usize]
        .clone()
}

pub(super) fn value(scene: &Scene<'_>, name: &Name, rank: usize) -> String {
    let series = scene.run.series(name, rank);
    if is_sparse(scene, name) { scene.latest_at_cursor(series) } else { scene.at_cursor(series) }
}

/// Returns the page of at most `room` ranks that holds the selected one.
pub(super) fn listed_ranks(scene: &Scene<'_>, room: usize) -> std::ops::Range<usize> {
    let first = scene.dashboard.rank / room * room;
    first..scene.run.ranks().min(first + room)
}

fn is_sparse(scene: &Scene<'_>, name: &Name) -> bool {
    let is_occasional = |name: &str| name.starts_with(series::GAUGES) || name.starts_with(series::EVALUATIONS);
    scene.run.is_imported() || name.shown().is_some_and(is_occasional)
}

fn has_band(scene: &Scene<'_>, name: &Name) -> bool {
    scene.run.ranks() > MAX_LINES && *name == scene.run.loss_name() && !scene.run.is_imported()
}

/// The ranks that have a line of their own, in the order of their colours.
fn marked_ranks(scene: &Scene<'_>) -> Vec<usize> {
    if scene.run.ranks() <= MAX_LINES {
        return (0..scene.run.ranks()).collect();
    }
    let serious = scene.findings.iter().filter(|finding| finding.kind.level() != Level::Note);
    let mut marked = vec![scene.dashboard.rank];
    for rank in serious.flat_map(|finding| finding.ranks.iter().take(MAX_LINES)).map(|&rank| rank as usize) {
        if marked.len() < MAX_LINES && rank < scene.run.ranks() && !marked.contains(&rank) {
            marked.push(rank);
        }
    }
    marked
}

fn lines(scene: &Scene<'_>, name: &Name, smoothing: f64) -> Vec<Line> {
    let stroke = if is_sparse(scene, name) { Stroke::Bridging } else { Stroke::Solid };
    let mut marked: Vec<_> = marked_ranks(scene).into_iter().enumerate().take(scene.run.all(name).len()).collect();
    marked.sort_by_key(|(_, rank)| *rank == scene.dashboard.rank);
    let own = marked.into_iter().map(|(colour, rank)| {
        let style = scene.theme.line(colour);
        let needs_weight = rank == scene.dashboard.rank && scene.theme.colours == crate::Colours::None;
        Line::of(scene, scene.run.series(name, rank), if needs_weight { style.bold() } else { style }, stroke)
    });
    let of_run = |figure| Line::of(scene, scene.run.of_run(figure), Style::new(), stroke);
    let mut lines: Vec<Line> =
        has_band(scene, name).then(|| of_run(OfRun::MedianLoss)).into_iter().chain(own).collect();
    let backdrop = |extents| Line { extents, style: Style::new().dim(), stroke: Stroke::Backdrop };
    if smoothing > 0.0 {
        let both = |line: Line| [line.smoothed(smoothing, scene.axis), backdrop(line.extents)];
        lines = lines.into_iter().flat_map(both).collect();
    }
    if has_band(scene, name) {
        // The mean is joined in because only it shows that some rank's loss is not finite.
        let [low, high, mean] =
            [OfRun::LowestLoss, OfRun::HighestLoss, OfRun::MeanLoss].map(|edge| of_run(edge).extents);
        let band = low.into_iter().zip(high).zip(mean).map(|((low, high), mean)| low.join(high).join(mean));
        lines.push(backdrop(band.collect()));
    }
    lines
}

fn draw_side(scene: &Scene<'_>, charted: &Name, side: Rect, buffer: &mut Buffer) {
    let run = scene.run;
    let dim = Style::new().dim();
    let plain = Style::new();
    let is_listed = |name: &&Name| {
        let is_elsewhere = |shown: &str| series::BUILT_IN.contains(&shown) || shown.starts_with(series::GAUGES);
        *name != charted && name.shown().is_some_and(|shown| run.is_imported() || !is_elsewhere(shown))
    };
    let mut others = run.names().filter(is_listed).peekable();
    let beside = others.next_if(|name| matches!(name, Name::ByRank(_)));
    let first_column = Rect { width: side.width.min(15), ..side };
    let second_column = Rect { x: first_column.right() + 1, width: side.width.saturating_sub(16), ..side };
    let title = |name: &Name| text::escape_controls(name.shown().unwrap_or_default());
    buffer.left(side, 0, "rank", dim);
    let after_rank = Rect { x: first_column.x + 5, width: first_column.width.saturating_sub(5), ..side };
    buffer.right(after_rank, 0, &title(charted), dim);
    buffer.right(second_column, 0, &beside.map(title).unwrap_or_default(), dim);

    let ranks = listed_ranks(scene, usize::from(side.height.saturating_sub(4)).clamp(1, 16));
    let marked = marked_ranks(scene);
    for (row, rank) in (1..side.height).zip(ranks.clone()) {
        if let Some(colour) = marked.iter().position(|&marked| marked == rank) {
            buffer.left(side, row, "●", scene.theme.line(colour));
        }
        let selected = if rank == scene.dashboard.rank { plain.reversed() } else { plain };
        buffer.left(Rect { x: side.x + 2, width: side.width.min(5), ..side }, row, &rank.to_string(), selected);
        let is_bad = run.series(charted, rank).at(scene.cursor).is_some_and(|value| !value.is_finite());
        buffer.right(first_column, row, &value(scene, charted, rank), if is_bad { scene.theme.alarm() } else { plain });
        buffer.right(second_column, row, &beside.map(|name| value(scene, name, rank)).unwrap_or_default(), plain);
        scene.layout.borrow_mut().seen.push((Rect { y: side.y + row, height: 1, ..side }, rank));
    }

    let lr = run.whole(series::LR);
    let is_skipped = run.skipped_in(scene.cursor..=scene.cursor) > 0;
    let update = if is_skipped {
        ("skipped", scene.theme.alarm())
    } else {
        (lr.at(scene.cursor).map_or("-", |_| "applied"), plain)
    };
    let decided = [
        (series::LR.to_owned(), scene.at_cursor(lr), plain),
        (series::GRAD_NORM.to_owned(), scene.at_cursor(run.whole(series::GRAD_NORM)), plain),
        ("update".to_owned(), update.0.to_owned(), update.1),
    ];
    let rest = others.map(|name| (title(name), value(scene, name, scene.dashboard.rank), plain));
    let first_row = 1 + ranks.len() as u16 + u16::from(usize::from(side.height) > ranks.len() + 5);
    for (row, (name, value, style)) in
        (first_row..side.height).zip(decided.into_iter().filter(|_| !run.is_imported()).chain(rest))
    {
        buffer.pair(side, row, &name, &value, style);
    }
}
