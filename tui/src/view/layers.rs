//! A heat map of layers by steps, and the chart of one tensor below it.
//!
//! A model whose tensors do not all fit is shown by its blocks, and `Enter` opens one.

use rankbook_runs::layers::{self, HeatScale, block_of};
use rankbook_runs::{LayerFigure, Name, Series, text};
use ratatui::prelude::{Buffer, Rect, Style};

use super::chart::{self, Line, Stroke};
use super::paint::{Paint, width_of};
use super::{LABEL_WIDTH, Scene};
use crate::layout::Target;

const VALUE_WIDTH: u16 = 9;
/// The rule, the legend and the two rows of the axis.
const FRAME_ROWS: u16 = 4;
const SORTS: [&str; 3] = ["by name", "lowest first", "highest first"];

pub(super) fn draw(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    let state = scene.dashboard.screen_state();
    let figure = LayerFigure::ALL[state.series.rem_euclid(LayerFigure::ALL.len() as isize) as usize];
    let (mut names, are_blocks) = listed(scene, area.height - FRAME_ROWS);
    let series =
        |name: &str| scene.run.series(&if are_blocks { Name::Block } else { Name::Tensor }(figure, name.to_owned()), 0);
    let sort = state.sort % SORTS.len();
    if sort > 0 {
        // The bits of a norm, which is never negative, sort as it does.
        names.sort_by_cached_key(|name| series(name).last_in(0..=scene.cursor).map(|(_, value)| value.to_bits()));
    }
    if sort == 2 {
        names.reverse();
    }
    let place = scene.dashboard.block.as_ref().map(|(block, _)| format!(" in {}", text::escape_controls(block)));
    let title = format!("{}{}, {}", figure.title(), place.unwrap_or_default(), SORTS[sort]);
    buffer.title(area, &title, if are_blocks { "m: figure, Enter opens" } else { "m: figure, Enter charts" });
    if names.is_empty() {
        let why = if state.filter.is_empty() {
            "This run has no samples of its layers."
        } else {
            "No row passes the filter. Esc clears it."
        };
        return buffer.centred(area, area.height / 2, why, Style::new().dim());
    }

    let longest = names.iter().map(|name| width_of(&text::escape_controls(name))).max().unwrap_or(0);
    let left = longest.saturating_add(4).clamp(LABEL_WIDTH, area.width * 2 / 5);
    let scene = &Scene { axis: scene.dashboard.axis(area.width - left - VALUE_WIDTH - 1), ..*scene };
    let inner = area.height - FRAME_ROWS;
    let room = if scene.dashboard.tensor.is_some() { inner / 2 } else { inner };
    let map = Rect::new(left, area.y + 2, scene.axis.columns, names.len().min(room.into()) as u16);
    let selected = state.row.min(names.len() - 1);
    let first = selected / usize::from(room) * usize::from(room);
    let seen = first..names.len().min(first + usize::from(room));
    let scale = HeatScale::new(figure, names[seen.clone()].iter().map(|name| series(name).extent(0..=scene.end)));
    draw_legend(scene, &scale, Rect::new(2, area.y + 1, area.width - 3, 1), buffer);
    for (row, index) in (0..).zip(seen.clone()) {
        let label = Rect { x: 2, width: left - 3, ..map };
        let style = if index == selected { Style::new().reversed() } else { Style::new() };
        buffer.left(label, row, &text::escape_controls(names[index]), style);
        draw_row(scene, series(names[index]), &scale, Rect { y: map.y + row, height: 1, ..map }, buffer);
        scene.layout.borrow_mut().seen.push((Rect { y: map.y + row, height: 1, ..label }, index));
    }
    buffer.mark(0, map.y + (selected - first) as u16, '▸', Style::new().bold());
    if seen.len() < names.len() {
        let place = format!(" {}-{} of {} ", seen.start + 1, seen.end, text::count(names.len() as u64));
        buffer.centred(area, 0, &place, Style::new().dim());
    }
    scene.draw_cursor(map, buffer);
    let mut bottom = map.bottom();
    if let Some(tensor) = &scene.dashboard.tensor {
        let pane = Rect { y: bottom, height: area.bottom() - 2 - bottom, ..area };
        buffer.title(pane, &format!("{} of {}", figure.title(), text::escape_controls(tensor)), "Esc closes");
        let chart = Rect { y: pane.y + 1, height: pane.height - 1, ..map };
        let series = scene.run.series(&Name::Tensor(figure, tensor.clone()), 0);
        chart::draw(
            scene,
            chart,
            &[Line::of(scene, series, scene.theme.line(0), Stroke::Bridging)],
            scene.dashboard.log_axis,
            buffer,
        );
        scene.draw_cursor(chart, buffer);
        bottom = pane.bottom();
    }
    chart::draw_axis(scene, Rect { y: bottom, height: 2, ..map }, buffer);
    let target = if are_blocks { Target::Block } else { Target::Tensor };
    let layout = &mut scene.layout.borrow_mut();
    (layout.rows, layout.selected) = (names.into_iter().map(|name| target(name.to_owned())).collect(), selected);
    layout.columns = scene.axis.columns;
}

/// Returns the names of the rows, and whether they are blocks.
fn listed<'a>(scene: &Scene<'a>, room: u16) -> (Vec<&'a str>, bool) {
    let block = scene.dashboard.block.as_ref().map(|(block, _)| block);
    let mut tensors = layers::tensors(scene.run);
    tensors
        .retain(|name| block.is_none_or(|block| block_of(name) == block) && scene.passes_filter(|| name.to_string()));
    let is_whole = block.is_none() && scene.dashboard.screen_state().filter.is_empty();
    let blocks = if is_whole && tensors.len() > room.into() { layers::blocks(scene.run) } else { Vec::new() };
    if blocks.len() > 1 { (blocks, true) } else { (tensors, false) }
}

fn draw_legend(scene: &Scene<'_>, scale: &HeatScale, line: Rect, buffer: &mut Buffer) {
    let mut x = line.x;
    for (level, label) in scale.legend() {
        let (symbol, style) = scene.theme.heat(level);
        if x + 2 + width_of(&label) <= line.right() {
            buffer.mark(x, line.y, symbol, style);
            x = buffer.left(Rect { x: x + 2, width: line.right() - x - 2, ..line }, 0, &label, Style::new().dim()) + 2;
        }
    }
}

fn draw_row(scene: &Scene<'_>, series: &Series, scale: &HeatScale, row: Rect, buffer: &mut Buffer) {
    for column in 0..row.width {
        let Some(value) = series.sample_for(scene.visible(scene.axis, column)) else { continue };
        let odd = (if value == 0.0 { '0' } else { '!' }, scene.theme.alarm());
        let (symbol, style) = scale.level(value).map_or(odd, |level| scene.theme.heat(level));
        buffer.mark(row.x + column, row.y, symbol, style);
    }
    buffer.right(Rect { x: row.right(), width: VALUE_WIDTH, ..row }, 0, &scene.latest_at_cursor(series), Style::new());
}
