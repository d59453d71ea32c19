//! The Overview screen, driven by keys as a user would.

use std::time::Duration;

use crossterm::event::KeyCode;
use rankbook_events::{Event, Origin, Scaling};
use rankbook_runs::fixture::Fixture;
use rankbook_runs::{State, Update};
use rankbook_tui::{Colours, Dashboard, KEYS, Mode, Theme};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Color;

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
            assert!(self.0.press(if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }, 70));
        }
        self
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

fn column_of(screen: &str, row_with: &str, symbol: char) -> Option<usize> {
    screen.lines().find(|line| line.contains(row_with))?.chars().position(|found| found == symbol)
}

#[test]
fn a_bad_batch_lines_up_with_its_mark_and_the_cursor() {
    for (width, height) in [(80, 24), (160, 48)] {
        let screen = Screen::watch(&eventful()).press("NN").render(width, height);
        let nan = column_of(&screen, "!", '!');
        assert!(
            nan.is_some() && nan == column_of(&screen, "skipped │", 'F') && nan == column_of(&screen, "─▲", '▲'),
            "{screen}"
        );
        assert!(screen.contains("▲ bad-batch  rank 1 had a nan loss at step 140"), "{screen}");
        insta::assert_snapshot!(format!("bad_batch_{width}x{height}"), screen);
    }
}

#[test]
fn many_ranks_share_a_band_and_the_guilty_one_is_marked() {
    let fixture = Fixture::healthy(1024, 40).overflow([30], Origin::Forward, &[617]);
    let screen = Screen::watch(&fixture).press("N:r617\n").render(100, 30);
    assert!(screen.contains("● 617") && screen.contains("ranks 0-616, 618-1023 did not"), "{screen}");
    insta::assert_snapshot!(screen);
}

#[test]
fn with_no_loss_scale_the_gradient_norm_takes_its_place() {
    let screen = Screen::replay(&Fixture::healthy(1, 100).scaling(Scaling::Off)).wait(120).render(100, 26);
    assert!(screen.contains("─ grad_norm ") && screen.contains("step 60 of 100"), "{screen}");
    insta::assert_snapshot!(screen);
}

#[test]
fn one_odd_step_in_a_long_run_is_never_hidden() {
    let fixture = Fixture::healthy(1, 200_000).loss_at(61_234, 0, 900.0).loss_at(100_000, 0, -1.0);
    let mut screen = Screen::watch(&fixture.overflow([150_000], Origin::Forward, &[0]));
    let picture = screen.render(80, 24);
    assert!(picture.contains("900.0 ┤"), "{picture}");
    // The chart has 70 columns, from column 9.
    assert_eq!(
        (column_of(&picture, "v", 'v'), column_of(&picture, "!", '!')),
        (Some(9 + 34), Some(9 + 52)),
        "{picture}"
    );
    screen.press("gn").shows("at step 150,000").press("y").shows("-1.000 ┤");
}

#[test]
fn replay_plays_pauses_and_seeks() {
    let mut screen = Screen::replay(&eventful());
    screen.shows("▶ 1×").wait(100).shows("step 50 of 320").press(">>").wait(100).shows("▶ 4×").shows("step 250 of 320");
    screen.press(" ").wait(100).shows("step 250 of 320").shows("paused");
    screen.press(":139\n").shows("step 139 of 320  137 updates").shows("· routine-overflow");
    screen
        .press(".")
        .shows("overflow in forward")
        .shows("16384 → 8192")
        .shows("▲ bad-batch")
        .press("f")
        .shows("f 2 of 2");
    screen.press("<<<<<<< ").wait(80).shows("▶ 1/4×").shows("step 150 of 320");
    screen.wait(10_000).shows("step 320 of 320  316 updates  finished").press(" ").shows("step 1 of 320");
}

#[test]
fn a_replay_ends_on_the_figures_of_the_live_view() {
    let above_the_status_bar =
        |screen: &Screen| screen.render(120, 30).lines().take(29).map(String::from).collect::<Vec<_>>();
    assert_eq!(
        above_the_status_bar(Screen::replay(&eventful()).wait(1000)),
        above_the_status_bar(&Screen::watch(&eventful()))
    );
}

#[test]
fn a_live_view_follows_until_it_is_held_or_frozen() {
    let (mut screen, longer) = (Screen::watch(&Fixture::healthy(2, 0)), Fixture::healthy(2, 40));
    let mut updates = longer.updates().map(|(rank, events)| Update::Events { rank, events });
    let mut ten_more_steps = |screen: &mut Screen| updates.by_ref().take(20).for_each(|update| screen.0.apply(update));
    screen.shows("The trainer has not taken a step yet.");
    ten_more_steps(&mut screen);
    screen.shows("at step 10").shows("● LIVE  step 10  10 updates  500 steps/s").press("h");
    ten_more_steps(&mut screen);
    screen.shows("at step 9 ").shows("step 20  20 updates").shows("cursor held").press("G ");
    ten_more_steps(&mut screen);
    screen.shows("at step 20").shows("frozen").press(" ").shows("at step 30");
    screen.0.apply(Update::Events { rank: 0, events: vec![Event::Missing { events: 1200 }] });
    screen.shows("1,200 events missing");
}

#[test]
fn zoom_keeps_the_cursor_in_view() {
    let mut screen = Screen::watch(&eventful());
    screen
        .press(":140\n++++++")
        .shows("step     135")
        .shows("[140]")
        .press("G")
        .shows("[320]")
        .press("0")
        .shows("step  1 ");
    screen.press(":r9\n").shows("the ranks are r0 to r3").press(":x\n").shows("type a step");
}

#[test]
fn no_size_panics_and_a_small_one_gives_the_figures() {
    let mut screen = Screen::watch(&eventful());
    assert_eq!(screen.render(40, 4), "step 320, live\nloss 0.059\nscale 4096\n▲ bad-batch\n");
    for screen in
        [screen.press("?"), &mut Screen::replay(&Fixture::healthy(5, 0)), Screen::replay(&eventful()).press("G")]
    {
        for (width, height) in [0, 1, 2, 15, 59, 60, 61, 95, 96, 400]
            .into_iter()
            .flat_map(|width| (0..20).map(move |height| (width, height)))
        {
            screen.render(width, height);
        }
    }
}

#[test]
fn plain_terminals_get_ascii_and_no_colour() {
    let buffer = Screen::replay(&eventful()).press("G").buffer(120, 30, Theme { colours: Colours::None, ascii: true });
    let screen = text(&buffer);
    assert!(screen.is_ascii() && screen.contains("40 us") && screen.matches('?').count() == 1, "{screen}");
    assert!(buffer.content.iter().all(|cell| cell.fg == Color::Reset && cell.bg == Color::Reset));
}

#[test]
fn a_name_is_only_text() {
    let mut fixture = Fixture::healthy(1, 1);
    fixture.setup.name = format!("\x1b[2J{}end", "長".repeat(100));
    Screen::watch(&fixture).shows(" \\x1b[2J長").shows("end 7f3a9c");
}

#[test]
fn the_help_and_the_manual_list_every_key() {
    let (mut screen, manual) = (Screen::watch(&eventful()), include_str!("../../docs/dashboard.md"));
    screen.press("?");
    for binding in &KEYS {
        screen.shows(binding.help);
        let keys: Vec<_> = binding.keys.split(' ').map(|key| format!("`{key}`")).collect();
        assert!(
            manual.contains(&format!("| {} | {} |", keys.join(" "), binding.help)),
            "the manual lacks {}",
            binding.keys
        );
    }
}
