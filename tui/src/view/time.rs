//! The time of each step, of its collectives and of the wait in them, above the step axis.

use rankbook_runs::{Series, quantile, text};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

use super::paint::{Paint, width_of};
use super::{Pane, Scene};

pub(super) const ROWS: u16 = 5;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The percentiles are of this many steps up to the cursor.
const RECENT_STEPS: u64 = 1000;

pub(super) fn draw(scene: &Scene<'_>, pane: Pane, buffer: &mut Buffer) {
    let timing = &scene.run.timing;
    let rows = [("step", &timing.step_us), ("reduce", &timing.transfer_us), ("wait", &timing.wait_us)];
    let recent = |series: &Series, share| {
        quantile(series.values(scene.cursor.saturating_sub(RECENT_STEPS - 1)..=scene.cursor), share)
            .map_or("-".to_owned(), text::duration)
    };
    let note = if pane.side.is_empty() {
        format!("p50: {}", rows.map(|(name, series)| format!("{name} {}", recent(series, 0.5))).join(", "))
    } else {
        "max per column".to_owned()
    };
    buffer.heading(pane, "time", &note, "");
    let p50_column = Rect { width: pane.side.width.saturating_sub(10), ..pane.side };
    for (column, name) in
        [(p50_column, " p50 "), (pane.side, " p99 ")].into_iter().filter(|(column, _)| !column.is_empty())
    {
        buffer.right(Rect { y: pane.rule.y, width: column.width + 1, ..column }, 0, name, Style::new().bold());
    }
    for (row, (name, series)) in (0..).zip(rows) {
        buffer.edge(pane.chart, row, name, '│');
        draw_bars(scene, series, pane.chart, row, buffer);
        buffer.right(p50_column, row, &recent(series, 0.5), Style::new());
        buffer.right(pane.side, row, &recent(series, 0.99), Style::new());
    }
    draw_axis(scene, Rect { y: pane.chart.y + 3, height: 2, ..pane.chart }, buffer);
}

/// A full bar is three times the usual, so that one long stall does not flatten the rest.
fn draw_bars(scene: &Scene<'_>, series: &Series, area: Rect, row: u16, buffer: &mut Buffer) {
    let peaks: Vec<f32> =
        (0..scene.axis.columns).map(|column| series.extent(scene.visible(scene.axis, column)).max).collect();
    let present: Vec<f32> = peaks.iter().copied().filter(|peak| peak.is_finite()).collect();
    let full = quantile(&present, 0.5).unwrap_or(0.0).max(1.0) * 3.0;
    for (x, peak) in (area.x..).zip(peaks).filter(|(_, peak)| peak.is_finite()) {
        let height = (peak / full * (BARS.len() - 1) as f32) as usize;
        buffer.mark(x, area.y + row, BARS[height.min(BARS.len() - 1)], scene.theme.line([0, 2, 3][usize::from(row)]));
    }
}

fn draw_axis(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    buffer.rule(area);
    buffer.edge(area, 0, "", '└');
    buffer.edge(area, 1, "step", ' ');
    let place = |step: u64, label: &str| {
        let (x, width) = (area.x + scene.axis.column_of(step), width_of(label).min(area.width));
        (x, Rect { x: x.saturating_sub(width / 2).clamp(area.x, area.right() - width), width, ..area })
    };
    let mut taken = Vec::new();
    if scene.cursor > 0 {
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
