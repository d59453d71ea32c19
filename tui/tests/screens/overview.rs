//! The Overview, playback and the cursor.

use crossterm::event::MouseButton::Left;
use crossterm::event::MouseEventKind::{Down, ScrollDown, ScrollUp, Up};
use rankbook_events::{Event, Origin, Scaling};
use rankbook_runs::fixture::Fixture;

use crate::{Screen, eventful};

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
        assert!(screen.contains("▲ bad-batch  step 140: rank 1 had a loss of nan"), "{screen}");
    }
    Screen::watch(&eventful()).press("NN").matches_snapshots("overview");
}

#[test]
fn many_ranks_share_a_band_and_the_guilty_one_is_marked() {
    let fixture = Fixture::healthy(1024, 40).overflow([30], Origin::Forward, &[617]);
    let screen = Screen::watch(&fixture).press("N:r617\n").render(100, 30);
    assert!(screen.contains("● 617") && screen.contains("on ranks 0-616, 618-1023"), "{screen}");
    insta::assert_snapshot!("band", screen);
}

#[test]
fn with_no_loss_scale_the_gradient_norm_takes_its_place() {
    let screen = Screen::replay(&Fixture::healthy(1, 100).scaling(Scaling::Off)).wait(120).render(100, 26);
    assert!(screen.contains("─ grad_norm ") && screen.contains("step 61 of 100"), "{screen}");
    insta::assert_snapshot!("no_scale", screen);
}

#[test]
fn one_odd_step_in_a_long_run_is_never_hidden() {
    let fixture = Fixture::healthy(1, 200_000).loss_at(61_234, 0, 900.0).loss_at(100_000, 0, -1.0);
    let mut screen = Screen::watch(&fixture.overflow([150_000], Origin::Forward, &[0]));
    let picture = screen.render(80, 24);
    assert!(picture.contains("900.0 ┤"), "{picture}");
    // The chart has 70 columns, from column 9.
    assert_eq!(
        (column_of(&picture, "0.050 ┤", 'v'), column_of(&picture, "!", '!')),
        (Some(9 + 34), Some(9 + 52)),
        "{picture}"
    );
    screen.press("gn").shows("at step 61,234").press("n").shows("at step 150,000").press("y").shows("-1.000 ┤");
}

#[test]
fn replay_plays_pauses_and_seeks() {
    let mut screen = Screen::replay(&eventful());
    screen.shows("▶ 1×").wait(100).shows("step 51 of 320").press(">>").wait(100).shows("▶ 4×").shows("step 251 of 320");
    screen.press(" ").wait(100).shows("step 251 of 320").shows("paused");
    screen.press(":139\n").shows("step 139 of 320  137 updates").shows("· routine-overflow");
    screen.press(".").shows("overflow in forward").shows("16384 → 8192").shows("▲ bad-batch").shows("f lists 2");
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
    let longer = longer.edit(|step, _, events| events.extend((step == 35).then_some(Event::Missing { events: 600 })));
    let mut updates = longer.updates();
    let mut ten_more_steps = |screen: &mut Screen| updates.by_ref().take(20).for_each(|update| screen.0.apply(update));
    screen.shows("The trainer has not taken a step yet.");
    ten_more_steps(&mut screen);
    screen.shows("at step 10").shows("● LIVE  step 10  10 updates  500 steps/s").press("h");
    ten_more_steps(&mut screen);
    screen.shows("at step 9 ").shows("step 20  20 updates").shows("cursor held").press("G ");
    ten_more_steps(&mut screen);
    screen.shows("at step 20").shows("frozen").press(" ").shows("at step 30");
    ten_more_steps(&mut screen);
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
fn the_mouse_moves_the_cursor_zooms_and_opens_a_tab() {
    // The chart has 83 columns from column 9, so each has 10 steps.
    let mut screen = Screen::watch(&Fixture::healthy(2, 830));
    screen.point(Down(Left), 9 + 20, 5).shows("at step 201 ").point(Up(Left), 9 + 30, 5).shows("step  201 ");
    screen.shows("at step 301 ").press("0").point(ScrollUp, 9 + 41, 5).shows("at step 411 ").shows("step  204 ");
    screen.point(ScrollDown, 20, 5).shows("step  1 ").point(Down(Left), 116, 0).shows("[6 Layers]");
}

#[test]
fn evaluations_draw_over_the_loss_and_smoothing_changes_no_number() {
    let mut screen = Screen::watch(&Fixture::healthy(1, 100).edit(|step, _, events| {
        events.extend((step % 50 == 0).then(|| Event::Evaluated { step, name: "loss".to_owned(), value: 0.75 }));
    }));
    assert_eq!(screen.shows("◆ evaluated").shows("0.750").render(120, 30).matches('◆').count(), 3);
    screen.shows("● 0       0.050").press("sss").shows("smoothed 0.99").shows("● 0       0.050");
    screen.press("m").shows("─ accuracy ").press("M").shows("─ loss ");
}
