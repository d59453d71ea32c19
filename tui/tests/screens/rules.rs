//! What holds on every screen.

use std::time::SystemTime;

use rankbook_events::{Event, GradientRange, KernelObservation, Placement};
use rankbook_runs::fixture::Fixture;
use rankbook_tui::{Colours, KEYS, Theme};
use ratatui::style::Color;

use crate::{Screen, eventful, text};

/// Each goes on from the one before.
const TOUR: [&str; 18] = ["1", "e", "e", "e", "2", "e", "e", "3", "e", "4", "ee", "e", "5", "6", "?", "f", "o", "i"];

#[test]
fn no_size_panics_and_a_small_one_gives_the_figures() {
    assert_eq!(Screen::watch(&eventful()).render(40, 4), "step 320, live\nloss 0.059\nscale 4096\n▲ bad-batch\n");
    let few_steps = [(5, 0), (1, 1), (16, 3), (70, 12)].map(|(ranks, steps)| Fixture::healthy(ranks, steps));
    for fixture in few_steps.into_iter().chain([eventful()]) {
        let mut screen = Screen::watch(&fixture);
        screen.0.list(Vec::new(), SystemTime::UNIX_EPOCH);
        for keys in TOUR {
            screen.press(keys);
            for width in [0, 1, 15, 59, 60, 61, 95, 96, 400] {
                for height in [0, 1, 2, 15, 16, 17, 18, 19, 23, 41, 90] {
                    screen.render(width, height);
                }
            }
        }
    }
}

#[test]
fn plain_terminals_get_ascii_and_no_colour() {
    let mut screen = Screen::replay(&eventful());
    screen.press("G");
    for keys in TOUR.into_iter().filter(|keys| *keys != "?") {
        let buffer = screen.press(keys).buffer(120, 30, Theme { colours: Colours::None, ascii: true });
        let shown = text(&buffer);
        // A symbol with no form in ASCII would be one more question mark.
        assert!(shown.is_ascii() && shown.matches('?').count() == 1, "{shown}");
        assert!(buffer.content.iter().all(|cell| cell.fg == Color::Reset && cell.bg == Color::Reset));
    }
}

#[test]
fn a_name_is_only_text() {
    let name = format!("\x1b[2J{}\u{202e}\u{9b}end", "長".repeat(100));
    let own = name.clone();
    let mut fixture = Fixture::healthy(1, 2).edit(move |step, _, events| {
        let named = [
            Event::Placed(Placement { host: own.clone(), device: own.clone() }),
            Event::Logged { step, name: own.clone(), value: 1.0, weight: None },
            Event::Gradients { step, ranges: vec![GradientRange { tensor: own.clone(), max: 1.0, underflow: 0.0 }] },
            Event::KernelObservation(KernelObservation::Output(own.clone())),
            Event::KernelObservation(KernelObservation::Cell { number: 1, text: own.clone() }),
        ];
        events.extend(named);
    });
    fixture.setup.name = name;
    let mut screen = Screen::watch(&fixture);
    screen.shows(" \\x1b[2J長").shows("end 7f3a9c").press("m");
    for keys in TOUR {
        assert!(!screen.press(keys).render(120, 30).contains(['\x1b', '\u{202e}', '\u{9b}']));
    }
}

#[test]
fn the_help_and_the_manual_list_every_key() {
    let (mut screen, manual) = (Screen::watch(&eventful()), include_str!("../../../docs/dashboard.md"));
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
