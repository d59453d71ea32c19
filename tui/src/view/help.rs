use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Margin, Rect};
use ratatui::style::Style;
use ratatui::widgets::{Block, Clear, Widget};

use super::paint::Paint;
use crate::KEYS;

const MARKS: [(&str, &str); 3] = [
    ("F b r", "skipped: in forward, backward, reduce"),
    ("!", "a value that is not finite"),
    ("v", "a value too low for the log axis"),
];

pub(super) fn draw(buffer: &mut Buffer) {
    let rows: Vec<_> = KEYS.iter().map(|binding| (binding.keys, binding.help)).chain([("", "")]).chain(MARKS).collect();
    let area = buffer.area.centered(Constraint::Length(58), Constraint::Length(rows.len() as u16 + 2));
    Clear.render(area, buffer);
    Block::bordered().title(" keys and marks ").render(area, buffer);
    let inside = area.inner(Margin::new(2, 1));
    for (row, (keys, help)) in (0..).zip(rows) {
        buffer.left(inside, row, keys, Style::new().bold());
        buffer.left(
            Rect { x: inside.x + 14, width: inside.width.saturating_sub(14), ..inside },
            row,
            help,
            Style::new(),
        );
    }
}
