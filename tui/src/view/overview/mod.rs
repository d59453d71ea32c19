//! Loss, scale and time on one step axis, so that a spike, its overflow and the scale's drop line up.
//!
//! In a narrow terminal the side column becomes one line below the axis.

mod loss;
mod scale;
mod time;

use rankbook_events::RankSet;
use rankbook_runs::text;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

pub(super) use scale::{overflow_mark, scale_at_cursor};

use super::paint::{Paint, width_of};
use super::{LABELS, Pane, Scene, chart};
use crate::layout::Target;

type Draw = fn(&Scene<'_>, Pane, &mut Buffer);

pub(super) fn draw(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    let is_narrow = scene.pane(area).side.is_empty();
    let rows = area.height - 2 - u16::from(is_narrow);
    let scale_rows = (rows.saturating_sub(time::ROWS + 3) * 2 / 5).clamp(2, 10) + 1;
    let heights = match scene.dashboard.choices().enlarged {
        _ if scene.run.is_imported() => [rows, 0, 0],
        0 => [rows - scale_rows - time::ROWS - 1, scale_rows, time::ROWS + 1],
        pane => [1, 2, 3].map(|number| if number == pane { rows } else { 0 }),
    };
    let mut y = area.y;
    for (draw, height) in
        [loss::draw as Draw, scale::draw, time::draw].into_iter().zip(heights).filter(|(_, height)| *height > 0)
    {
        draw(scene, scene.pane(Rect { y, height, ..area }), buffer);
        y += height;
    }
    chart::draw_axis(scene, Rect::new(LABELS, y, scene.axis.columns, 2), buffer);
    if is_narrow {
        buffer.left(Rect::new(1, y + 2, area.width - 2, 1), 0, &readout(scene), Style::new());
    }
    let layout = &mut scene.layout.borrow_mut();
    (layout.rows, layout.selected) = ((0..scene.run.ranks()).map(Target::Rank).collect(), scene.dashboard.rank);
}

/// For another screen, whose own panes need only `wanted` rows. Gives the area that is left to them.
pub(super) fn draw_scale_below(scene: &Scene<'_>, area: Rect, wanted: usize, buffer: &mut Buffer) -> Rect {
    draw_below(scale::draw, scene, area, wanted, buffer)
}

pub(super) fn draw_time_below(scene: &Scene<'_>, area: Rect, wanted: usize, buffer: &mut Buffer) -> Rect {
    draw_below(time::draw, scene, area, wanted, buffer)
}

fn draw_below(draw: Draw, scene: &Scene<'_>, area: Rect, wanted: usize, buffer: &mut Buffer) -> Rect {
    let spare = usize::from(area.height).saturating_sub(wanted + 2).min(19) as u16;
    if spare <= time::ROWS || scene.dashboard.choices().enlarged > 0 {
        return area;
    }
    // So that the three strips of time share the rows below the rule evenly.
    let height = spare - (spare - 1) % time::ROWS;
    draw(scene, scene.pane(Rect { y: area.bottom() - height - 2, height, ..area }), buffer);
    chart::draw_axis(scene, Rect::new(LABELS, area.bottom() - 2, scene.axis.columns, 2), buffer);
    Rect { height: area.height - height - 2, ..area }
}

/// The side column in one line.
fn readout(scene: &Scene<'_>) -> String {
    let name = loss::charted(scene);
    let values = loss::listed_ranks(scene, 4).map(|rank| format!("r{rank} {}", loss::value(scene, &name, rank)));
    let overflow = scene.run.overflows_in(scene.cursor..=scene.cursor).first();
    let overflow =
        overflow.map(|overflow| format!("skipped: {}, {}", overflow.origin, RankSet::from(&overflow.ranks[..])));
    let last = overflow.or_else(|| scale_at_cursor(scene).map(|scale| format!("scale {scale}"))).unwrap_or_default();
    let mut line = format!("step {}  ", text::count(scene.cursor));
    // Whole ranks are left out, since a cut one could be read as another's.
    for value in values {
        if width_of(&format!("{line}{value}  {last}")) < scene.axis.columns + LABELS {
            line += &format!("{value}  ");
        }
    }
    line + &last
}
