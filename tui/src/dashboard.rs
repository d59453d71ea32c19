//! What the dashboard is showing, and what each key does to that. Live and replay differ only in what ends the view.

use std::time::Duration;

use crossterm::event::KeyCode;
use rankbook_runs::{Run, Update};

use crate::axis::Axis;
use crate::keys::{Action, action_of};

/// As powers of two: from ¼× to 1024×.
const SPEEDS: std::ops::RangeInclusive<i32> = -2..=10;
const NARROWEST_ZOOM: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Watch,
    Replay,
}

pub struct Dashboard {
    pub(crate) run: Run,
    pub(crate) time: Time,
    /// The first step in view, and how many are.
    zoom: Option<(u64, u64)>,
    pub(crate) rank: usize,
    pub(crate) log_axis: bool,
    pub(crate) finding: usize,
    pub(crate) help: bool,
    /// What has been typed after `:`.
    pub(crate) prompt: Option<String>,
    /// Shown in the status bar until the next key.
    pub(crate) notice: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Time {
    Watch {
        held_cursor: Option<u64>,
        frozen_at: Option<u64>,
    },
    /// The cursor is the playhead, and the view ends there.
    Replay {
        playhead: u64,
        clock_us: u64,
        playing: bool,
        speed: i32,
    },
}

impl Dashboard {
    pub fn new(run: Run, mode: Mode) -> Self {
        let time = match mode {
            Mode::Watch => Time::Watch { held_cursor: None, frozen_at: None },
            Mode::Replay => Time::Replay { playhead: 1, clock_us: 0, playing: true, speed: 0 },
        };
        Self { run, time, zoom: None, rank: 0, log_axis: true, finding: 0, help: false, prompt: None, notice: None }
    }

    pub fn apply(&mut self, update: Update) {
        self.run.apply(update);
    }

    /// Moves a replay on. Returns whether the picture has changed.
    pub fn advance(&mut self, elapsed: Duration) -> bool {
        let Time::Replay { playhead, clock_us, playing: playing @ true, speed } = &mut self.time else { return false };
        *clock_us = clock_us.saturating_add((elapsed.as_secs_f64() * 1e6 * 2_f64.powi(*speed)) as u64);
        let last = self.run.steps();
        *playing = *clock_us < self.run.timing.replay_us(last);
        let reached = if *playing { self.run.timing.step_at(*clock_us).max(*playhead) } else { last };
        std::mem::replace(playhead, reached) != reached || !*playing
    }

    pub(crate) fn is_playing(&self) -> bool {
        matches!(self.time, Time::Replay { playing: true, .. })
    }

    /// The last step that charts and findings cover.
    pub(crate) fn end(&self) -> u64 {
        match self.time {
            Time::Watch { .. } => self.reach(),
            Time::Replay { playhead, .. } => playhead.min(self.reach()),
        }
    }

    pub(crate) fn cursor(&self) -> u64 {
        match self.time {
            Time::Watch { held_cursor: Some(step), .. } => step.min(self.end()),
            _ => self.end(),
        }
    }

    /// The steps in view, which always include the cursor.
    pub(crate) fn axis(&self, columns: u16) -> Axis {
        let (all, cursor, columns) = (self.reach().max(1), self.cursor().max(1), columns.max(1));
        let (first, steps) = self.zoom.filter(|(_, steps)| *steps < all).unwrap_or((1, all));
        Axis {
            first: first.clamp(cursor.saturating_sub(steps - 1).max(1), cursor).min(all - steps + 1),
            steps,
            columns,
        }
    }

    /// `columns` is the width of the charts. Returns false to quit.
    pub fn press(&mut self, key: KeyCode, columns: u16) -> bool {
        self.notice = None;
        if self.prompt.is_some() {
            self.type_into_prompt(key);
        } else if std::mem::take(&mut self.help) {
            return key != KeyCode::Char('q');
        } else if let Some(action) = action_of(key) {
            self.act(action, self.axis(columns));
            // Remembered, so that the view scrolls only when the cursor leaves it.
            self.zoom = self.zoom.map(|(_, steps)| (self.axis(columns).first, steps));
            return action != Action::Quit;
        }
        true
    }

    /// The last step that the cursor can go to.
    fn reach(&self) -> u64 {
        match self.time {
            Time::Watch { frozen_at: Some(step), .. } => step,
            _ => self.run.steps(),
        }
    }

    fn act(&mut self, action: Action, axis: Axis) {
        let cursor = self.cursor();
        let moved = |count: i64, unit: u64| cursor.saturating_add_signed(count.saturating_mul(unit.max(1) as i64));
        let events_before = |run: &Run| {
            let steps = 1..=cursor.saturating_sub(1);
            run.overflows_in(steps.clone())
                .last()
                .map(|last| last.step)
                .max(run.scale_changes_in(steps).last().map(|last| last.step))
        };
        match action {
            Action::Columns(count) => self.seek(moved(count, axis.steps / u64::from(axis.columns))),
            Action::Pages(count) => {
                self.seek(moved(count, if self.zoom.is_some() { axis.steps } else { axis.steps / 10 }))
            }
            Action::Steps(count) => self.seek_and_pause(Some(moved(count, 1)), ""),
            Action::NextEvent => {
                let steps = cursor + 1..=self.reach();
                let overflow = self.run.overflows_in(steps.clone()).first().map(|first| first.step);
                let change = self.run.scale_changes_in(steps).first().map(|first| first.step);
                self.seek_and_pause(
                    overflow.into_iter().chain(change).min(),
                    "no later event; N goes to the one before",
                );
            }
            Action::PreviousEvent => self.seek_and_pause(events_before(&self.run), "no earlier event"),
            Action::First => self.seek(1),
            Action::Last => match self.time {
                Time::Watch { .. } => self.time = Time::Watch { held_cursor: None, frozen_at: None },
                Time::Replay { .. } => self.seek_and_pause(Some(self.reach()), ""),
            },
            Action::Rank(count) => self.rank = self.rank.saturating_add_signed(count).min(self.run.ranks() - 1),
            Action::ZoomIn => self.zoom_to((axis.steps / 2).max(NARROWEST_ZOOM)),
            Action::ZoomOut => self.zoom_to(axis.steps.saturating_mul(2)),
            Action::WholeRun => self.zoom = None,
            Action::GoTo => self.prompt = Some(String::new()),
            Action::PlayOrPause => self.play_or_pause(),
            Action::Speed(change) => {
                if let Time::Replay { speed, .. } = &mut self.time {
                    *speed = (*speed + change).clamp(*SPEEDS.start(), *SPEEDS.end());
                }
            }
            Action::LogAxis => self.log_axis = !self.log_axis,
            Action::Finding => self.finding += 1,
            Action::Help => self.help = true,
            Action::Quit => {}
        }
    }

    fn seek(&mut self, step: u64) {
        let step = step.min(self.reach()).max(1);
        match &mut self.time {
            Time::Watch { held_cursor, .. } => *held_cursor = Some(step),
            Time::Replay { playhead, clock_us, .. } => (*playhead, *clock_us) = (step, self.run.timing.replay_us(step)),
        }
    }

    fn seek_and_pause(&mut self, step: Option<u64>, otherwise: &str) {
        let Some(step) = step else {
            self.notice = Some(otherwise.to_owned());
            return;
        };
        self.seek(step);
        if let Time::Replay { playing, .. } = &mut self.time {
            *playing = false;
        }
    }

    fn zoom_to(&mut self, steps: u64) {
        self.zoom = (steps < self.reach()).then(|| (self.cursor().saturating_sub(steps / 2), steps));
    }

    fn play_or_pause(&mut self) {
        if matches!(self.time, Time::Replay { playing: false, .. }) && self.end() == self.reach() {
            self.seek(1);
        }
        match &mut self.time {
            Time::Watch { frozen_at, .. } => *frozen_at = frozen_at.xor(Some(self.run.steps())),
            Time::Replay { playing, .. } => *playing = !*playing,
        }
    }

    fn type_into_prompt(&mut self, key: KeyCode) {
        let mut typed = self.prompt.take().unwrap_or_default();
        match key {
            KeyCode::Esc => return,
            KeyCode::Enter => return self.go_to(&typed.replace([',', '_', ' '], "")),
            KeyCode::Backspace => _ = typed.pop(),
            KeyCode::Char(symbol) if typed.len() < 24 => typed.push(symbol),
            _ => {}
        }
        self.prompt = Some(typed);
    }

    fn go_to(&mut self, typed: &str) {
        let last_rank = self.run.ranks() - 1;
        match typed.strip_prefix('r').map(str::parse) {
            Some(Ok(rank)) if rank <= last_rank => self.rank = rank,
            Some(_) => self.notice = Some(format!("the ranks are r0 to r{last_rank}")),
            None => self.seek_and_pause(typed.parse().ok(), "type a step, as 140, or a rank, as r1"),
        }
    }
}
