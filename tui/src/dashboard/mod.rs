//! What the dashboard is showing. Live and replay differ only in what ends the view.

mod input;
mod steering;
mod time;

use std::time::SystemTime;

use rankbook_runs::{Entry, Run, Update};

pub(crate) use time::Time;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Watch,
    /// It watches, and no key acts on training.
    ReadOnly,
    Replay,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Screen {
    Overview,
    Ranks,
    Numerics,
    Collectives,
    Runs,
}

pub(crate) const SCREENS: [Screen; 5] =
    [Screen::Overview, Screen::Ranks, Screen::Numerics, Screen::Collectives, Screen::Runs];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Overlay {
    Help,
    Findings,
    Output,
    Settings,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Prompt {
    GoTo,
    Filter,
    /// Whether to go back to this step.
    Rewind(u64),
}

/// What the dashboard needs from the store, which it never touches itself.
#[derive(Debug)]
pub enum Wish {
    Show(Entry),
    Compare(Entry),
    /// With the run's id.
    Steer(String, rankbook_events::Action),
}

pub struct Dashboard {
    pub(crate) run: Run,
    mode: Mode,
    pub(crate) time: Time,
    /// The first step in view, and how many are.
    zoom: Option<(u64, u64)>,
    pub(crate) rank: usize,
    pub(crate) screen: Screen,
    /// By screen.
    pub(crate) choices: [Choices; 5],
    pub(crate) log_axis: bool,
    /// These two count presses, and the view takes them modulo what there is.
    pub(crate) smoothing: usize,
    pub(crate) series: isize,
    /// With its selected row.
    pub(crate) overlay: Option<(Overlay, usize)>,
    /// With what has been typed.
    pub(crate) prompt: Option<(Prompt, String)>,
    /// Shown in the status bar until the next key.
    pub(crate) notice: Option<String>,
    /// The step at which the mouse button went down.
    drag_from: Option<u64>,
    /// The store's runs, and when they were listed.
    pub(crate) runs: Option<(Vec<Entry>, SystemTime)>,
    /// The ids of up to two runs, each with the run once it has been read.
    pub(crate) compared: Vec<(String, Option<Run>)>,
    wishes: Vec<Wish>,
}

/// What one screen remembers.
#[derive(Default)]
pub(crate) struct Choices {
    pub(crate) row: usize,
    pub(crate) sort: usize,
    pub(crate) filter: String,
    /// 0 shows all panes, and n the n-th alone.
    pub(crate) enlarged: usize,
}

impl Dashboard {
    pub fn new(run: Run, mode: Mode) -> Self {
        Self {
            time: Time::start_of(&run, mode),
            run,
            mode,
            zoom: None,
            rank: 0,
            screen: Screen::Overview,
            choices: Default::default(),
            log_axis: true,
            smoothing: 0,
            series: 0,
            overlay: None,
            prompt: None,
            notice: None,
            drag_from: None,
            runs: None,
            compared: Vec::new(),
            wishes: Vec::new(),
        }
    }

    /// A newer form of the same run changes nothing else.
    pub fn show(&mut self, run: Run, mode: Mode) {
        if run.header.id != self.run.header.id {
            (self.time, self.zoom, self.rank, self.series) = (Time::start_of(&run, mode), None, 0, 0);
        }
        self.run = run;
    }

    pub fn apply(&mut self, update: Update) {
        self.run.apply(update);
    }

    /// Says whether the list looks any different.
    pub fn list(&mut self, runs: Vec<Entry>, now: SystemTime) -> bool {
        let is_fresh = |then: &SystemTime| now.duration_since(*then).unwrap_or_default().as_secs() < 60;
        let is_same = self.runs.as_ref().is_some_and(|(known, then)| *known == runs && is_fresh(then));
        if !is_same {
            self.runs = Some((runs, now));
        }
        !is_same
    }

    pub fn compare(&mut self, run: Run) {
        if let Some((_, place)) = self.compared.iter_mut().find(|(id, _)| *id == run.header.id) {
            *place = Some(run);
        }
    }

    pub fn take_wishes(&mut self) -> Vec<Wish> {
        std::mem::take(&mut self.wishes)
    }

    pub(crate) fn choices(&self) -> &Choices {
        &self.choices[self.screen as usize]
    }
}
