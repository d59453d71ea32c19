//! Lines in braille dots.
//!
//! Invariant: nothing is hidden. A column draws the least and the greatest of its steps, a value that is not finite
//! is a `!` on the top row, and one that a log axis cannot hold is a `v` on the bottom row.

use rankbook_runs::{Extent, Series, quantile, text};
use ratatui::prelude::{Buffer, Rect, Style};

use super::Scene;
use super::paint::{Paint, width_of};
use crate::axis::Axis;

/// A braille cell's bit for each row and column of its dots.
const DOTS: [[u8; 2]; 4] = [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]];

const SMOOTHINGS: [f64; 4] = [0.0, 0.6, 0.9, 0.99];

/// Returns the share of the step before that each step keeps. Lines that would merge into a blob start smoothed.
pub(super) fn smoothing(scene: &Scene<'_>, would_merge: bool) -> f64 {
    SMOOTHINGS[(scene.dashboard.smoothing + if would_merge { 2 } else { 0 }) % SMOOTHINGS.len()]
}

/// Returns whether a series typically moves by a tenth of its size from one step to the next.
pub(super) fn is_noisy(series: &Series, last: u64) -> bool {
    const STEPS: u64 = 100;
    // Whole hundreds of steps are judged, so that the answer does not flicker as a live run goes on.
    let last = last / STEPS * STEPS;
    let values = series.values(last.saturating_sub(STEPS)..=last);
    let moves = Vec::from_iter(values.windows(2).map(|pair| ((pair[1] - pair[0]) / pair[0]).abs()));
    quantile(&moves, 0.5).is_some_and(|usual| usual > 0.1)
}

pub(super) struct Line {
    /// The range of the values under each column of dots.
    pub(super) extents: Vec<Extent>,
    pub(super) style: Style,
    pub(super) stroke: Stroke,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stroke {
    /// A step that is missing is a gap.
    Solid,
    /// Missing steps are bridged, for a series that only some steps have.
    Bridging,
    /// The line colours a cell only if no other line passes through it.
    Backdrop,
    /// Each point is drawn as a `◆`.
    Marks,
}

impl Line {
    pub(super) fn of(scene: &Scene<'_>, series: &Series, style: Style, stroke: Stroke) -> Self {
        let axis = scene.axis.at_braille_resolution();
        let extents = (0..axis.columns).map(|column| series.extent(scene.visible(axis, column))).collect();
        Self { extents, style, stroke }
    }

    /// Returns an exponential moving average in which each step keeps this share of the one before.
    pub(super) fn smoothed(&self, keep: f64, axis: Axis) -> Self {
        let (mut sum, mut weight) = (0.0, 0.0);
        let repeats = (f64::from(axis.at_braille_resolution().columns) / axis.steps as f64).max(1.0);
        let average = |extent: &Extent| {
            let Some(mean) = extent.mean() else { return Extent::EMPTY };
            let kept = keep.powf(extent.finite as f64 / repeats);
            (sum, weight) = (sum * kept + f64::from(mean) * (1.0 - kept), weight * kept + 1.0 - kept);
            Extent::of((sum / weight) as f32)
        };
        Self { extents: self.extents.iter().map(average).collect(), ..*self }
    }
}

/// Maps values to heights in a chart.
pub(super) struct YAxis {
    pub(super) log: bool,
    low: f64,
    high: f64,
}

impl YAxis {
    /// Fits an axis to `extent`. It is linear, whatever is wanted, if there are finite values and none is above zero.
    pub(super) fn spanning(extent: Extent, wants_log: bool) -> Self {
        let log = wants_log && (extent.min_positive.is_finite() || !extent.has_finite());
        let place = |value: f32| if log { f64::from(value).log2() } else { value.into() };
        let low = place(if log { extent.min_positive } else { extent.min });
        let high = place(extent.max);
        let margin = if low == high { (low.abs() * 1e-3).max(1.0) } else { 0.0 };
        Self { log, low: low - margin, high: high + margin }
    }

    /// The nearest of `levels` equal levels, counted from the top.
    pub(super) fn level(&self, value: f32, levels: u16) -> u16 {
        let place = if self.log { f64::from(value).log2() } else { value.into() };
        (((self.high - place) / (self.high - self.low)).clamp(0.0, 1.0) * f64::from(levels - 1)).round() as u16
    }

    fn value_at_row(&self, row: u16, rows: u16) -> f32 {
        let depth = match row {
            0 => 0.0,
            _ if row + 1 == rows => 1.0,
            _ => (f64::from(row) * 4.0 + 1.5) / f64::from(rows * 4 - 1),
        };
        let place = self.high - depth * (self.high - self.low);
        (if self.log { place.exp2() } else { place }) as f32
    }
}

/// Draws the lines, and says whether the axis is log. The line with most dots colours a cell, the later in a tie.
pub(super) fn draw(scene: &Scene<'_>, area: Rect, lines: &[Line], wants_log: bool, buffer: &mut Buffer) -> bool {
    let whole = lines.iter().flat_map(|line| &line.extents).copied().fold(Extent::EMPTY, Extent::join);
    let y_axis = YAxis::spanning(whole, wants_log);
    for row in 0..area.height {
        let labelled =
            whole.has_finite() && (row + 1 == area.height || row % 3 == 0 && row + 2 < area.height || row == 0);
        let label = if labelled { text::number(y_axis.value_at_row(row, area.height)) } else { String::new() };
        buffer.edge(area, row, &label, if labelled { '┤' } else { '│' });
    }

    let dots: Vec<Vec<u8>> = lines
        .iter()
        .map(|line| rasterise(&spans(line, &y_axis, scene.axis.at_braille_resolution(), area), area))
        .collect();
    for (index, position) in area.positions().enumerate() {
        let passing = lines.iter().zip(&dots).filter(|(_, dots)| dots[index] != 0);
        let bits = passing.clone().fold(0, |bits, (_, dots)| bits | dots[index]);
        if let Some((line, _)) =
            passing.max_by_key(|(line, dots)| (line.stroke != Stroke::Backdrop, dots[index].count_ones()))
        {
            buffer.mark(position.x, position.y, char::from_u32(0x2800 + u32::from(bits)).unwrap_or('*'), line.style);
        }
    }
    for line in lines.iter().filter(|line| line.stroke == Stroke::Marks) {
        for (column, extent) in
            (0_u16..).zip(&line.extents).filter(|(column, it)| it.has_finite() && is_marked(scene, *column))
        {
            buffer.mark(area.x + column / 2, area.y + y_axis.level(extent.max, area.height * 4) / 4, '◆', line.style);
        }
    }
    let extents = lines.iter().flat_map(|line| (0_u16..).zip(&line.extents));
    for (column, extent) in extents.filter(|(column, _)| is_marked(scene, *column)) {
        if y_axis.log && extent.min <= 0.0 {
            buffer.mark(area.x + column / 2, area.bottom() - 1, 'v', scene.theme.alarm());
        }
        if extent.not_finite > 0 {
            buffer.mark(area.x + column / 2, area.y, '!', scene.theme.alarm());
        }
    }
    y_axis.log
}

/// Whether a mark belongs at this column of dots. A step that is wider than a cell gets one, at its middle.
fn is_marked(scene: &Scene<'_>, column: u16) -> bool {
    let step = *scene.axis.at_braille_resolution().steps_under(column).start();
    scene.axis.steps >= scene.axis.at_braille_resolution().columns.into() || scene.axis.column_of(step) == column / 2
}

/// Returns the top and bottom dot of each column.
fn spans(line: &Line, y_axis: &YAxis, axis: Axis, area: Rect) -> Vec<Option<(u16, u16)>> {
    let span = |extent: &Extent| {
        let lowest = if y_axis.log { extent.min_positive } else { extent.min };
        (lowest.is_finite() && line.stroke != Stroke::Marks)
            .then(|| (y_axis.level(extent.max, area.height * 4), y_axis.level(lowest, area.height * 4)))
    };
    let mut spans: Vec<_> = line.extents.iter().map(span).collect();
    // Where a step is wider than a column, the line slopes from the middle of one step to that of the next.
    let middles: Vec<usize> = match axis.steps < axis.columns.into() {
        true => (axis.first..=axis.last()).map(|step| axis.column_of(step).into()).collect(),
        false => (0..spans.len()).collect(),
    };
    let ends: Vec<usize> =
        middles.into_iter().filter(|&x| line.stroke != Stroke::Bridging || spans[x].is_some()).collect();
    for (&from, &to) in ends.iter().zip(ends.iter().skip(1)) {
        let Some((left, right)) = spans[from].zip(spans[to]) else { continue };
        for (offset, span) in spans[from..to].iter_mut().enumerate() {
            let share = offset as f32 / (to - from) as f32;
            let between =
                |left: u16, right: u16| (f32::from(left) * (1.0 - share) + f32::from(right) * share).round() as u16;
            *span = Some((between(left.0, right.0), between(left.1, right.1)));
        }
    }
    spans
}

/// Returns the braille dots of each cell, row by row.
fn rasterise(spans: &[Option<(u16, u16)>], area: Rect) -> Vec<u8> {
    let mut cells = vec![0; area.area() as usize];
    for (x, (top, bottom)) in spans.iter().enumerate().filter_map(|(x, span)| Some((x, (*span)?))) {
        // Each column is stretched to touch the one before, so that the line is unbroken.
        let before = x.checked_sub(1).and_then(|before| spans[before]);
        let joined =
            before.map_or(top..=bottom, |(above, below)| top.min(below + 1)..=bottom.max(above.saturating_sub(1)));
        for y in joined.map(usize::from) {
            cells[y / 4 * usize::from(area.width) + x / 2] |= DOTS[y % 4][x % 2];
        }
    }
    cells
}

/// Draws the step axis, which takes two rows.
pub(super) fn draw_axis(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    buffer.rule(area);
    buffer.edge(area, 0, "", '└');
    buffer.edge(area, 1, "step", ' ');
    let place = |step: u64, label: &str| {
        let x = area.x + scene.axis.column_of(step);
        let width = width_of(label).min(area.width);
        (x, Rect { x: x.saturating_sub(width / 2).clamp(area.x, area.right() - width), width, ..area })
    };
    let mut taken = Vec::new();
    if scene.cursor >= scene.axis.first {
        let label = format!("[{}]", text::count(scene.cursor));
        let (x, room) = place(scene.cursor, &label);
        buffer.mark(x, area.y, '▲', Style::new());
        buffer.left(room, 1, &label, Style::new().bold());
        taken.push(room);
    }
    for step in scene.axis.ticks(width_of(&text::count(scene.axis.last())) + 6) {
        let (x, room) = place(step, &text::count(step));
        if !taken.iter().any(|other: &Rect| other.intersects(Rect { x: room.x - 1, width: room.width + 2, ..room })) {
            buffer.mark(x, area.y, '┬', Style::new().dim());
            buffer.left(room, 1, &text::count(step), Style::new());
            taken.push(room);
        }
    }
}
