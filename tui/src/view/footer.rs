//! The last lines: a finding, and the status bar.

use rankbook_runs::findings::{Kind, Level};
use rankbook_runs::{OfRun, State, text};
use ratatui::prelude::{Buffer, Rect, Style};

use super::paint::{Paint, width_of};
use super::{Scene, overview};
use crate::axis::Axis;
use crate::dashboard::{Playback, Prompt};

/// The rate is taken over this many steps.
const RATE_STEPS: u64 = 50;

pub(super) fn label(kind: Kind) -> String {
    match kind.level() {
        Level::Error => format!("✕ {kind}"),
        Level::Warning => format!("▲ {kind}"),
        Level::Note => format!("· {kind}"),
    }
}

pub(super) fn style_of(scene: &Scene<'_>, level: Level) -> Style {
    if level == Level::Note { Style::new() } else { scene.theme.alarm() }
}

/// The footer is drawn last, so that it can report damage that the panes have met.
pub(super) fn draw(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) {
    buffer.rule(area);
    let line = |row: u16| Rect::new(1, area.y + row, area.width - 2, 1);
    draw_finding(scene, line(1), buffer);
    match (&scene.dashboard.prompt, &scene.dashboard.notice) {
        (Some((Prompt::Rewind(step), _)), _) => {
            let question =
                format!("Go back to just after step {}, as a new run? y does, any other key not", text::count(*step));
            buffer.left(line(2), 0, &question, Style::new().bold());
        }
        (Some((prompt, typed)), _) => {
            let question = if *prompt == Prompt::GoTo { "go to step, or r and a rank" } else { "show rows with" };
            buffer.left(line(2), 0, &format!("{question}: {}█", text::escape_controls(typed)), Style::new());
        }
        (_, Some(notice)) => _ = buffer.left(line(2), 0, &first_line(notice), Style::new().bold()),
        _ => draw_status(scene, line(2), buffer),
    }
}

fn first_line(text: &str) -> String {
    text::escape_controls(text.lines().next().unwrap_or_default())
}

fn after(x: u16, line: Rect) -> Rect {
    Rect { x, width: line.right().saturating_sub(x), ..line }
}

fn draw_finding(scene: &Scene<'_>, mut line: Rect, buffer: &mut Buffer) {
    // Among the findings of the worst level, one that covers the cursor is preferred.
    let all_worst = scene.findings.iter().take_while(|it| it.kind.level() == scene.findings[0].kind.level());
    let worst = all_worst.min_by_key(|it| !(it.steps[0]..=it.steps[1]).contains(&scene.cursor));
    let run = scene.run;
    let reason = run.reason.as_ref().filter(|_| scene.end == run.steps());
    let reason =
        reason.filter(|_| run.state == State::Crashed || worst.is_none_or(|it| it.kind.level() != Level::Error));
    let (heading, level, evidence, advice) = match (run.check(), reason, worst) {
        (Err(damage), ..) => ("✕ damaged".to_owned(), Level::Error, first_line(&damage.to_string()), ""),
        (_, Some(reason), _)
            if matches!(run.state, State::Preempted | State::Interrupted)
                && worst.is_none_or(|it| it.kind.level() == Level::Note) =>
        {
            (format!("■ {}", run.state), Level::Note, reason.clone(), "")
        }
        (_, Some(reason), _) if matches!(run.state, State::Failed | State::Crashed) => {
            (format!("✕ {}", run.state), Level::Error, reason.clone(), "")
        }
        (_, _, Some(it)) => {
            (label(it.kind), it.kind.level(), format!("{}: {}", text::step_range(it.steps), it.evidence), &*it.advice)
        }
        _ => {
            buffer.left(line, 0, "No findings.", Style::new().dim());
            return;
        }
    };
    if scene.findings.len() + usize::from(reason.is_some()) > 1 {
        let counter = format!("f lists {}", scene.findings.len());
        buffer.right(line, 0, &counter, Style::new().dim());
        line.width -= width_of(&counter) + 2;
    }
    let x = buffer.left(line, 0, &format!("{heading}  "), style_of(scene, level));
    let evidence = text::escape_controls(&evidence);
    let mut clauses = evidence.as_str();
    while let Some((fewer, _)) =
        clauses.rsplit_once("; ").or_else(|| clauses.rsplit_once(", against")).or_else(|| clauses.rsplit_once(", and"))
        && width_of(clauses) > after(x, line).width
    {
        clauses = fewer;
    }
    let x = buffer.left(after(x, line), 0, clauses, Style::new());
    if after(x + 2, line).width >= width_of(advice) {
        buffer.left(after(x + 2, line), 0, &text::escape_controls(advice), Style::new().dim());
    }
}

fn draw_status(scene: &Scene<'_>, line: Rect, buffer: &mut Buffer) {
    let run = scene.run;
    let step = text::count(scene.end);
    let mut facts =
        Vec::from_iter((!run.is_imported()).then(|| format!("{} updates", text::count(run.updates_until(scene.end)))));
    let filter = &scene.dashboard.screen_state().filter;
    facts.extend((!filter.is_empty()).then(|| format!("/{}", text::escape_controls(filter))));
    facts.extend((run.missing_events() > 0).then(|| format!("{} events missing", text::count(run.missing_events()))));
    let x = match scene.dashboard.playback {
        Playback::Watch { held_cursor, frozen_at } => {
            facts.insert(0, format!("step {step}"));
            facts.extend(rate(scene).filter(|_| run.state == State::Live && !run.is_paused()));
            facts.extend(run.is_paused().then(|| "r resumes, t steps".to_owned()));
            let hint = frozen_at.map(|_| "frozen, Space goes on").or(held_cursor.map(|_| "cursor held, G follows"));
            facts.extend(hint.map(String::from));
            let (state, style) = match run.state {
                State::Live if run.is_paused() => ("‖ PAUSED".to_owned(), Style::new().bold()),
                State::Live => ("● LIVE".to_owned(), scene.theme.line(2).bold()),
                State::Finished | State::Preempted | State::Interrupted => {
                    (format!("■ {}", run.state), Style::new().bold())
                }
                ended => (format!("✕ {ended}"), scene.theme.alarm()),
            };
            buffer.left(line, 0, &state, style)
        }
        Playback::Replay { playing, speed, .. } => {
            facts.insert(0, format!("step {step} of {}", text::count(run.steps())));
            let at_end = !playing && scene.end == run.steps();
            facts.extend((!playing).then(|| if at_end { run.state.to_string() } else { "paused".to_owned() }));
            let stopped = if at_end { '■' } else { '‖' };
            let symbol = if playing { '▶' } else { stopped };
            let speed = if speed < 0 { format!("1/{}", 1 << -speed) } else { (1 << speed).to_string() };
            let x = buffer.left(line, 0, &format!("{symbol} {speed}×  "), Style::new().bold());
            draw_timeline(scene, Rect { x, width: line.width / 4, ..line }, buffer)
        }
    };
    let x = buffer.left(after(x + 2, line), 0, &facts.join("  "), Style::new());
    let room = after(x + 2, line);
    let hints = ["n next event  ? help  q quit", "? help  q quit", "? help"];
    if let Some(hint) = hints.into_iter().find(|hint| width_of(hint) <= room.width) {
        buffer.right(room, 0, hint, Style::new().dim());
    }
}

fn rate(scene: &Scene<'_>) -> Option<String> {
    let recent = scene.run.of_run(OfRun::StepUs).values(scene.end.saturating_sub(RATE_STEPS - 1)..=scene.end);
    let rate = 1e6 * recent.len() as f32 / recent.iter().sum::<f32>();
    rate.is_finite().then(|| format!("{rate:.precision$} steps/s", precision = if rate < 10.0 { 2 } else { 0 }))
}

/// Draws the whole run as a bar, with its overflows and the playhead. Returns the column after it.
fn draw_timeline(scene: &Scene<'_>, area: Rect, buffer: &mut Buffer) -> u16 {
    let first = scene.run.first_step();
    let axis = Axis { first, steps: scene.run.steps().saturating_sub(first) + 1, columns: area.width };
    let playhead = axis.column_of(scene.end.max(first));
    scene.layout.borrow_mut().charts.push((area, axis));
    for column in 0..axis.columns {
        let (symbol, style) = match overview::overflow_mark(scene, axis.steps_under(column)) {
            _ if column == playhead => ('●', Style::new().bold()),
            Some(mark) => mark,
            None if column < playhead => ('━', scene.theme.line(0)),
            None => ('─', Style::new().dim()),
        };
        buffer.mark(area.x + column, area.y, symbol, style);
    }
    area.right()
}
