//! The first line: the run, and the screens.

use rankbook_runs::text;
use ratatui::prelude::{Buffer, Rect, Style};

use super::Scene;
use super::paint::{Paint, width_of};
use crate::dashboard::SCREENS;

/// In a narrower terminal only the open screen has its name.
const MIN_WIDTH_WITH_NAMES: u16 = 110;

pub(super) fn draw(scene: &Scene<'_>, buffer: &mut Buffer) {
    let header = &scene.run.header;
    let width = buffer.area.width;
    let tabs = SCREENS.map(|screen| match screen as usize + 1 {
        number if screen == scene.dashboard.screen => (screen, format!("[{number} {screen:?}]"), Style::new().bold()),
        number if width >= MIN_WIDTH_WITH_NAMES => (screen, format!(" {number} {screen:?} "), Style::new().dim()),
        number => (screen, format!(" {number} "), Style::new().dim()),
    });
    let mut x = width - tabs.iter().map(|(_, label, _)| width_of(label)).sum::<u16>();
    let line = Rect::new(1, 0, x - 2, 1);
    for (screen, label, style) in tabs {
        let area = Rect::new(x, 0, width_of(&label), 1);
        x = buffer.left(area, 0, &label, style);
        scene.layout.borrow_mut().tabs.push((area, screen));
    }

    let ranks =
        format!("{} rank{}", text::count(scene.run.ranks() as u64), if scene.run.ranks() == 1 { "" } else { "s" });
    let mut facts =
        vec![format!(" {:.6}", header.id), ranks, header.setup.backend.clone(), header.setup.precision.clone()];
    facts.retain(|fact| !fact.is_empty());
    let name = text::escape_controls(&header.setup.name);
    while facts.len() > 1 && width_of(&name).min(line.width / 3) + width_of(&facts.join(" · ")) > line.width {
        facts.pop();
    }
    let facts = text::escape_controls(&facts.join(" · "));
    let after =
        buffer.left(Rect { width: line.width.saturating_sub(width_of(&facts)), ..line }, 0, &name, Style::new().bold());
    buffer.left(Rect { x: after, width: line.right() - after, ..line }, 0, &facts, Style::new());
}
