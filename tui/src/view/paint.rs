//! Ways to put text on a frame. None can write outside its area.

use rankbook_runs::text::BARS;
use ratatui::prelude::{Buffer, Rect, Style};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::{LABEL_WIDTH, Pane};

pub(super) trait Paint {
    /// Writes left-aligned text. `row` counts from the area's top. Returns the column after the text.
    fn left(&mut self, area: Rect, row: u16, text: &str, style: Style) -> u16;

    fn mark(&mut self, x: u16, y: u16, symbol: char, style: Style);

    fn right(&mut self, area: Rect, row: u16, text: &str, style: Style) {
        let width = area.width.min(width_of(text));
        self.left(Rect { x: area.right() - width, width, ..area }, row, text, style);
    }

    fn centred(&mut self, area: Rect, row: u16, text: &str, style: Style) {
        let width = area.width.min(width_of(text));
        self.left(Rect { x: area.x + (area.width - width) / 2, width, ..area }, row, text, style);
    }

    /// Writes a name at the left and its value at the right.
    fn pair(&mut self, area: Rect, row: u16, name: &str, value: &str, style: Style) {
        self.left(Rect { width: area.width.saturating_sub(width_of(value) + 1), ..area }, row, name, Style::new());
        self.right(area, row, value, style);
    }

    /// Fills this share of the area's first column, from the bottom, and always a little of it.
    fn bar(&mut self, area: Rect, share: f32, style: Style) {
        let top = (usize::from(area.height) * BARS.len()).saturating_sub(1);
        let level = ((share * top as f32) as usize).min(top);
        for (row, y) in (0..=level / BARS.len()).zip((area.top()..area.bottom()).rev()) {
            self.mark(area.x, y, BARS[(level - row * BARS.len()).min(BARS.len() - 1)], style);
        }
    }

    fn rule(&mut self, line: Rect) {
        self.left(line, 0, &"─".repeat(line.width.into()), Style::new().dim());
    }

    /// Draws a pane's rule, with its title, a note at the chart's end and a heading for the side column.
    fn heading(&mut self, pane: Pane, title: &str, note: &str, side: &str) {
        self.rule(pane.rule);
        self.title(Rect { width: pane.chart.right(), ..pane.rule }, title, note);
        if !pane.side.is_empty() && !side.is_empty() {
            let area = Rect::new(pane.side.x - 1, pane.rule.y, pane.side.width + 2, 1);
            self.left(area, 0, &format!(" {side} "), Style::new().bold());
        }
    }

    /// Draws the rule and title of a pane that has no chart.
    fn title(&mut self, pane: Rect, title: &str, note: &str) {
        self.rule(pane);
        let inside = Rect { x: pane.x + 1, width: pane.width.saturating_sub(2), ..pane };
        let after = self.left(inside, 0, &format!(" {title} "), Style::new().bold());
        if !note.is_empty() && after + width_of(note) + 4 <= pane.right() {
            self.right(Rect { width: pane.width - 1, ..pane }, 0, &format!(" {note} "), Style::new().dim());
        }
    }

    /// Draws the left edge of a chart's row, and the label beside it.
    fn edge(&mut self, chart: Rect, row: u16, label: &str, symbol: char) {
        self.right(Rect { x: chart.x - LABEL_WIDTH, width: LABEL_WIDTH - 2, ..chart }, row, label, Style::new());
        self.mark(chart.x - 1, chart.y + row, symbol, Style::new().dim());
    }
}

impl Paint for Buffer {
    fn left(&mut self, area: Rect, row: u16, text: &str, style: Style) -> u16 {
        let area = area.intersection(self.area);
        if row >= area.height || area.is_empty() {
            return area.x;
        }
        let style = Style::reset().patch(style);
        self.set_stringn(area.x, area.y + row, fit(text, area.width.into()), area.width.into(), style).0
    }

    fn mark(&mut self, x: u16, y: u16, symbol: char, style: Style) {
        if let Some(cell) = self.cell_mut((x, y)) {
            cell.reset();
            cell.set_char(symbol).set_style(style);
        }
    }
}

pub(super) fn width_of(text: &str) -> u16 {
    text.width().try_into().unwrap_or(u16::MAX - 1)
}

/// Cuts in the middle, so that both ends of a tensor's name remain.
fn fit(text: &str, room: usize) -> String {
    if text.width() <= room {
        return text.to_owned();
    }
    let take = |symbols: &mut dyn Iterator<Item = char>, room: usize| {
        let mut used = 0;
        let fits = |symbol: &char| {
            used += symbol.width().unwrap_or(0);
            used <= room
        };
        symbols.take_while(fits).collect::<Vec<_>>()
    };
    let head = take(&mut text.chars(), room / 2);
    let tail = take(&mut text.chars().rev(), (room - 1) / 2);
    head.into_iter().chain(['…']).chain(tail.into_iter().rev()).collect()
}
