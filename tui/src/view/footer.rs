//! The last lines: a finding, and the status bar.

use rankbook_runs::findings::Level;
use rankbook_runs::{State, text};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Style;

use super::paint::{Paint, width_of};
use super::{Scene, scale};
use crate::axis::Axis;
use crate::dashboard::Time;

/// The rate is taken over this many steps.
const RATE_STEPS: u64 = 50;

pub(super) fn mark(level: Level) -> char {
    match level {
        Level::Error => '✕',
        Level::Warning => '▲',
        Level::Note => '·',
    }
}

pub(super) fn draw(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    buffer.rule(area);
    let line = |row: u16| Rect::new(1, area.y + row, area.width - 2, 1);
    draw_finding(scene, line(1), buffer);
    match (&scene.dashboard.prompt, &scene.dashboard.notice) {
        (Some(typed), _) => {
            _ = buffer.left(line(2), 0, &format!("go to step, or r and a rank: {}█", text::inert(typed)), Style::new())
        }
        (_, Some(notice)) => _ = buffer.left(line(2), 0, &text::inert(notice), Style::new().bold()),
        _ => draw_status(scene, line(2), buffer),
    }
}

fn after(x: u16, line: Rect) -> Rect {
    Rect { x, width: line.right().saturating_sub(x), ..line }
}

fn draw_finding(scene: &Scene<'_>, mut line: Rect, buffer: &mut Buffer) {
    let ending = scene.run.reason.as_ref().filter(|_| scene.end == scene.run.steps());
    let ending = ending.map(|reason| (Level::Error, scene.run.state.to_string(), reason.as_str(), ""));
    let findings = scene
        .findings
        .iter()
        .map(|finding| (finding.level, finding.kind.to_owned(), finding.evidence.as_str(), finding.advice));
    let all: Vec<_> = ending.into_iter().chain(findings).collect();
    let index = scene.dashboard.finding.checked_rem(all.len());
    let Some((index, (level, kind, evidence, advice))) = index.map(|index| (index, &all[index])) else {
        buffer.left(line, 0, "No findings.", Style::new().dim());
        return;
    };
    if all.len() > 1 {
        let counter = format!("f {} of {}", index + 1, all.len());
        buffer.right(line, 0, &counter, Style::new().dim());
        line.width -= width_of(&counter) + 2;
    }
    let style = if *level == Level::Note { Style::new() } else { scene.theme.alarm() };
    let x = buffer.left(line, 0, &format!("{} {kind}  ", mark(*level)), style);
    let x = buffer.left(after(x, line), 0, &text::inert(evidence), Style::new());
    if after(x + 2, line).width >= width_of(advice) {
        buffer.left(after(x + 2, line), 0, advice, Style::new().dim());
    }
}

fn draw_status(scene: &Scene<'_>, line: Rect, buffer: &mut Buffer) {
    let (run, step) = (scene.run, text::count(scene.end));
    let mut facts = vec![format!("{} updates", text::count(run.updates_until(scene.end)))];
    facts.extend((run.missing_events > 0).then(|| format!("{} events missing", text::count(run.missing_events))));
    let x = match scene.dashboard.time {
        Time::Watch { held_cursor, frozen_at } => {
            facts.insert(0, format!("step {step}"));
            facts.extend(rate(scene).filter(|_| run.state == State::Live));
            facts.extend(
                frozen_at
                    .map(|_| "frozen, Space goes on")
                    .or(held_cursor.map(|_| "cursor held, G follows"))
                    .map(String::from),
            );
            let (state, style) = match run.state {
                State::Live => ("● LIVE".to_owned(), scene.theme.line(2).bold()),
                State::Finished => ("■ finished".to_owned(), Style::new().bold()),
                ended => (format!("✕ {ended}"), scene.theme.alarm()),
            };
            buffer.left(line, 0, &state, style)
        }
        Time::Replay { playing, speed, .. } => {
            facts.insert(0, format!("step {step} of {}", text::count(run.steps())));
            let at_end = !playing && scene.end == run.steps();
            facts.extend((!playing).then(|| if at_end { run.state.to_string() } else { "paused".to_owned() }));
            let symbol = if playing {
                '▶'
            } else if at_end {
                '■'
            } else {
                '‖'
            };
            let speed = if speed < 0 { format!("1/{}", 1 << -speed) } else { (1 << speed).to_string() };
            let x = buffer.left(line, 0, &format!("{symbol} {speed}×  "), Style::new().bold());
            draw_timeline(scene, Rect { x, width: line.width / 4, ..line }, buffer)
        }
    };
    let x = buffer.left(after(x + 2, line), 0, &facts.join("  "), Style::new());
    let room = after(x + 2, line);
    if let Some(hint) = ["n next event  ? help  q quit", "? help  q quit", "? help"]
        .into_iter()
        .find(|hint| width_of(hint) <= room.width)
    {
        buffer.right(room, 0, hint, Style::new().dim());
    }
}

fn rate(scene: &Scene<'_>) -> Option<String> {
    let recent = scene.run.timing.step_us.values(scene.end.saturating_sub(RATE_STEPS - 1)..=scene.end);
    let rate = 1e6 * recent.len() as f32 / recent.iter().sum::<f32>();
    rate.is_finite().then(|| format!("{rate:.precision$} steps/s", precision = if rate < 10.0 { 2 } else { 0 }))
}

/// The whole run, with its overflows and the playhead. Returns the column after it.
fn draw_timeline(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) -> u16 {
    let axis = Axis { first: 1, steps: scene.run.steps().max(1), columns: area.width };
    let playhead = axis.column_of(scene.end.max(1));
    for column in 0..axis.columns {
        let (symbol, style) = match scale::overflow_mark(scene, axis.steps_under(column)) {
            _ if column == playhead => ('●', Style::new().bold()),
            Some(mark) => mark,
            None if column < playhead => ('━', scene.theme.line(0)),
            None => ('─', Style::new().dim()),
        };
        buffer.mark(area.x + column, area.y, symbol, style);
    }
    area.right()
}
