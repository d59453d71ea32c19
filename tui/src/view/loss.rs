//! Each rank's loss, and the figures at the cursor.

use rankbook_runs::{Extent, text};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

use super::chart::{self, Line};
use super::paint::Paint;
use super::{Pane, Scene};

/// More ranks than this share a band.
const OWN_LINES: usize = 4;

pub(super) fn draw(scene: &Scene<'_>, pane: Pane, buffer: &mut Buffer) {
    let log = chart::draw(scene, pane.chart, &lines(scene), scene.dashboard.log_axis, buffer);
    scene.draw_cursor(pane.chart, buffer);
    let title = if scene.run.ranks() > OWN_LINES { "loss: range, median and marked ranks" } else { "loss" };
    buffer.heading(pane, title, if log { "log" } else { "linear" }, &format!("at step {}", text::count(scene.cursor)));
    if scene.cursor > 0 {
        draw_side(scene, pane.side, buffer);
    }
}

/// At most `room` ranks, among them the selected one.
pub(super) fn listed_ranks(scene: &Scene<'_>, room: usize) -> std::ops::Range<usize> {
    let first = scene.dashboard.rank / room * room;
    first..scene.run.ranks().min(first + room)
}

/// The ranks that have a line of their own, in the order of their colours.
fn marked_ranks(scene: &Scene<'_>) -> Vec<usize> {
    if scene.run.ranks() <= OWN_LINES {
        return (0..scene.run.ranks()).collect();
    }
    let serious = scene.findings.iter().filter(|finding| finding.level != rankbook_runs::findings::Level::Note);
    let mut marked = vec![scene.dashboard.rank];
    for rank in serious.flat_map(|finding| &finding.ranks).map(|&rank| rank as usize) {
        if marked.len() < OWN_LINES && rank < scene.run.ranks() && !marked.contains(&rank) {
            marked.push(rank);
        }
    }
    marked
}

fn lines(scene: &Scene<'_>) -> Vec<Line> {
    let mut lines = if scene.run.ranks() > OWN_LINES { band_and_median(scene) } else { Vec::new() };
    let mut marked: Vec<_> = marked_ranks(scene).into_iter().enumerate().collect();
    marked.sort_by_key(|(_, rank)| *rank == scene.dashboard.rank);
    lines.extend(marked.into_iter().map(|(colour, rank)| {
        let style = scene.theme.line(colour);
        let needs_weight = rank == scene.dashboard.rank && scene.theme.colours == crate::Colours::None;
        Line::of(scene, &scene.run.loss[rank], if needs_weight { style.bold() } else { style })
    }));
    lines
}

fn band_and_median(scene: &Scene<'_>) -> Vec<Line> {
    let axis = scene.axis.doubled();
    let column = |column: u16| {
        let by_rank: Vec<Extent> =
            scene.run.loss.iter().map(|series| series.extent(scene.visible(axis, column))).collect();
        let middles: Vec<f32> =
            by_rank.iter().filter(|extent| extent.has_finite()).map(|extent| extent.min.midpoint(extent.max)).collect();
        (
            by_rank.into_iter().fold(Extent::EMPTY, Extent::join),
            rankbook_runs::quantile(&middles, 0.5).map_or(Extent::EMPTY, Extent::of),
        )
    };
    let (band, median) = (0..axis.columns).map(column).unzip();
    vec![
        Line { extents: band, style: Style::new().dim(), is_backdrop: true },
        Line { extents: median, style: Style::new(), is_backdrop: false },
    ]
}

fn draw_side(scene: &Scene<'_>, side: Rect, buffer: &mut Buffer) {
    let (run, dim) = (scene.run, Style::new().dim());
    let loss_column = Rect { width: side.width.min(15), ..side };
    let logged_column = Rect { x: loss_column.right() + 1, width: side.width.saturating_sub(16), ..side };
    let mut logged = run.logged.iter();
    let first_logged = logged.next();
    buffer.left(side, 0, "rank", dim);
    buffer.right(loss_column, 0, "loss", dim);
    buffer.right(logged_column, 0, &first_logged.map(|(name, _)| text::inert(name)).unwrap_or_default(), dim);

    let ranks = listed_ranks(scene, usize::from(side.height.saturating_sub(4)).clamp(1, 16));
    let marked = marked_ranks(scene);
    for (row, rank) in (1..).zip(ranks.clone()) {
        if let Some(colour) = marked.iter().position(|&marked| marked == rank) {
            buffer.left(side, row, "●", scene.theme.line(colour));
        }
        let selected = if rank == scene.dashboard.rank { Style::new().reversed() } else { Style::new() };
        buffer.left(Rect { x: side.x + 2, width: side.width.min(5), ..side }, row, &rank.to_string(), selected);
        let is_bad = run.loss[rank].at(scene.cursor).is_some_and(|loss| !loss.is_finite());
        buffer.right(
            loss_column,
            row,
            &scene.at_cursor(&run.loss[rank]),
            if is_bad { scene.theme.alarm() } else { Style::new() },
        );
        buffer.right(
            logged_column,
            row,
            &first_logged.map(|(_, by_rank)| scene.at_cursor(&by_rank[rank])).unwrap_or_default(),
            Style::new(),
        );
    }

    let skipped = !run.overflows_in(scene.cursor..=scene.cursor).is_empty();
    let mut pairs = vec![
        ("lr".to_owned(), scene.at_cursor(&run.lr), Style::new()),
        ("grad_norm".to_owned(), scene.at_cursor(&run.grad_norm), Style::new()),
        if skipped {
            ("update".to_owned(), "skipped".to_owned(), scene.theme.alarm())
        } else {
            ("update".to_owned(), run.lr.at(scene.cursor).map_or("-", |_| "applied").to_owned(), Style::new())
        },
    ];
    pairs.extend(
        logged
            .map(|(name, by_rank)| (text::inert(name), scene.at_cursor(&by_rank[scene.dashboard.rank]), Style::new())),
    );
    let first_row = 1 + ranks.len() as u16 + u16::from(usize::from(side.height) > 1 + ranks.len() + pairs.len());
    for (row, (name, value, style)) in (first_row..side.height).zip(pairs) {
        buffer.pair(side, row, &name, &value, style);
    }
}
