//! The dashboard's state. Live and replay differ only in the step at which the view ends.

mod input;
mod playback;
mod steering;

use std::time::SystemTime;

use rankbook_runs::{Entry, Run, Update};

pub(crate) use playback::Playback;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Watch,
    /// Like `Watch`, but no key acts on training.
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
    Layers,
}

pub(crate) const SCREENS: [Screen; 6] =
    [Screen::Overview, Screen::Ranks, Screen::Numerics, Screen::Collectives, Screen::Runs, Screen::Layers];
/// The marks of the runs that are compared.
pub(crate) const MARKS: [&str; 8] = ["A", "B", "C", "D", "E", "F", "G", "H"];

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
    /// Asks whether to rewind to this step.
    Rewind(u64),
}

/// What the dashboard needs from the store, which it never touches itself.
#[derive(Debug)]
pub enum StoreRequest {
    Show(Entry),
    Compare(Entry),
    /// Sends a command to the run with this id.
    Steer(String, rankbook_events::Action),
}

pub struct Dashboard {
    pub(crate) run: Run,
    mode: Mode,
    pub(crate) playback: Playback,
    /// The first step in view, and the number of steps in view.
    zoom: Option<(u64, u64)>,
    pub(crate) rank: usize,
    pub(crate) screen: Screen,
    /// The state of each screen, in the order of `SCREENS`.
    pub(crate) screen_states: [ScreenState; SCREENS.len()],
    pub(crate) log_axis: bool,
    /// This counts key presses, and the view takes it modulo the number of choices.
    pub(crate) smoothing: usize,
    /// The block whose tensors the Layers screen lists, with the row that it had, and the tensor that is charted.
    pub(crate) block: Option<(String, usize)>,
    pub(crate) tensor: Option<String>,
    /// The open overlay, with its selected row.
    pub(crate) overlay: Option<(Overlay, usize)>,
    /// The open prompt, with what has been typed.
    pub(crate) prompt: Option<(Prompt, String)>,
    /// This is shown in the status bar until the next key.
    pub(crate) notice: Option<String>,
    /// The step at which the mouse button went down.
    drag_from: Option<u64>,
    /// The store's runs, and when they were listed.
    pub(crate) runs: Option<(Vec<Entry>, SystemTime)>,
    /// The ids of the marked runs, each with the run once it has been read.
    pub(crate) compared: Vec<(String, Option<Run>)>,
    requests: Vec<StoreRequest>,
}

/// What one screen remembers.
#[derive(Default)]
pub(crate) struct ScreenState {
    pub(crate) row: usize,
    /// These two count key presses, as `Dashboard::smoothing` does.
    pub(crate) sort: usize,
    pub(crate) series: isize,
    pub(crate) filter: String,
    /// The number of the pane that is shown alone, from 1. With 0, all panes are shown.
    pub(crate) enlarged: usize,
}

impl Dashboard {
    pub fn new(run: Run, mode: Mode) -> Self {
        Self {
            playback: Playback::start_of(&run, mode),
            run,
            mode,
            zoom: None,
            rank: 0,
            screen: Screen::Overview,
            screen_states: Default::default(),
            log_axis: true,
            smoothing: 0,
            block: None,
            tensor: None,
            overlay: None,
            prompt: None,
            notice: None,
            drag_from: None,
            runs: None,
            compared: Vec::new(),
            requests: Vec::new(),
        }
    }

    /// Shows a run. The cursor, zoom and selection are kept if it is a newer snapshot of the same run.
    pub fn show(&mut self, run: Run, mode: Mode) {
        if run.header.id != self.run.header.id {
            (self.playback, self.zoom, self.rank) = (Playback::start_of(&run, mode), None, 0);
            (self.screen_states[Screen::Overview as usize].series, self.block, self.tensor) = (0, None, None);
        }
        self.run = run;
    }

    pub fn apply(&mut self, update: Update) {
        self.run.apply(update);
    }

    /// Takes a new listing of the store's runs. Returns whether the screen must be redrawn.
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

    pub fn take_requests(&mut self) -> Vec<StoreRequest> {
        std::mem::take(&mut self.requests)
    }

    pub(crate) fn screen_state(&self) -> &ScreenState {
        &self.screen_states[self.screen as usize]
    }
}
