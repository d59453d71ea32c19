//! The dashboard, driven by keys and the mouse as a user would. Unless a test says otherwise it is 120×30.

mod details;
mod layers;
mod overview;
mod rules;
mod runs;
mod steering;

use std::time::Duration;

use crossterm::event::{KeyCode, KeyModifiers, MouseEvent, MouseEventKind};
use rankbook_events::Origin;
use rankbook_runs::State;
use rankbook_runs::fixture::Fixture;
use rankbook_tui::{Colours, Dashboard, Layout, Mode, Theme};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

const PLAIN: Theme = Theme { colours: Colours::Full, ascii: false };

struct Screen(Dashboard);

impl Screen {
    fn watch(fixture: &Fixture) -> Self {
        Self(Dashboard::new(fixture.run(State::Live), Mode::Watch))
    }

    fn replay(fixture: &Fixture) -> Self {
        Self(Dashboard::new(fixture.run(State::Finished), Mode::Replay))
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        for key in keys.chars() {
            let code = match key {
                '\n' => KeyCode::Enter,
                '\t' => KeyCode::Tab,
                '\x1b' => KeyCode::Esc,
                _ => KeyCode::Char(key),
            };
            assert!(self.0.press(code, &self.layout()));
        }
        self
    }

    fn point(&mut self, kind: MouseEventKind, column: u16, row: u16) -> &mut Self {
        self.0.handle_mouse(MouseEvent { kind, column, row, modifiers: KeyModifiers::NONE }, &self.layout());
        self
    }

    fn layout(&self) -> Layout {
        rankbook_tui::draw(&self.0, PLAIN, &mut Buffer::empty(Rect::new(0, 0, 120, 30)))
    }

    fn matches_snapshots(&self, name: &str) {
        for (width, height) in [(80, 24), (160, 48)] {
            insta::assert_snapshot!(format!("{name}_{width}x{height}"), self.render(width, height));
        }
    }

    fn wait(&mut self, milliseconds: u64) -> &mut Self {
        self.0.advance(Duration::from_millis(milliseconds));
        self
    }

    fn buffer(&self, width: u16, height: u16, theme: Theme) -> Buffer {
        let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
        rankbook_tui::draw(&self.0, theme, &mut buffer);
        buffer
    }

    fn render(&self, width: u16, height: u16) -> String {
        text(&self.buffer(width, height, PLAIN))
    }

    #[track_caller]
    fn shows(&mut self, expected: &str) -> &mut Self {
        let screen = self.render(120, 30);
        assert!(screen.contains(expected), "{expected:?} is not on the screen:\n{screen}");
        self
    }
}

fn text(buffer: &Buffer) -> String {
    let rows = buffer.content.chunks(buffer.area.width.max(1).into());
    rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned() + "\n").collect()
}

fn eventful() -> Fixture {
    let opening = Fixture::healthy(4, 320).overflow([1, 2], Origin::Backward, &[0, 1, 2, 3]);
    opening.overflow([140], Origin::Forward, &[1]).overflow([262], Origin::Reduce, &[0, 1, 2, 3])
}
