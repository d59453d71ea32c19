//! The state of one request to train: a call of `run`, or a `:train`. Every bar and `:status` are drawn from it.

use rankbook_events::Progress;
use rankbook_runs::text::{self, count};

use crate::cell_output::{CellOutput, DisplayHandle, bar};

#[derive(Clone, PartialEq)]
pub(crate) enum TrainingState {
    Running,
    Paused(Pause),
    Interrupted,
    /// Holds the ranks and the cause.
    Failed(String),
    Done,
    /// Other training has taken its place, for this reason.
    Replaced(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pause {
    Requested,
    AtBreak,
}

#[derive(Clone)]
pub(crate) struct Training {
    pub(crate) from: u64,
    pub(crate) step: u64,
    pub(crate) until: u64,
    pub(crate) state: TrainingState,
    /// It was begun by `:train`, so it outlasts its cell and `:resume` can continue it.
    pub(super) is_background: bool,
    /// What the ranks last reported.
    progress: Option<Progress>,
    pub(crate) bar: DisplayHandle,
    pub(crate) plot: DisplayHandle,
}

impl Training {
    pub(crate) fn in_background(from: u64, until: u64) -> Self {
        let (bar, plot) = Default::default();
        Self { from, step: from, until, state: TrainingState::Running, is_background: true, progress: None, bar, plot }
    }

    pub(super) fn in_cell(progress: &Progress) -> Self {
        Self { is_background: false, ..Self::in_background(progress.from, progress.until) }
    }

    pub(super) fn advance(&mut self, progress: Progress) {
        (self.from, self.step, self.until) = (progress.from, progress.step, progress.until);
        self.progress = Some(progress);
        if progress.is_done() {
            self.state = TrainingState::Done;
        } else if self.state == TrainingState::Done {
            self.state = TrainingState::Running;
        }
    }

    pub(crate) fn draw_bar(&mut self) -> CellOutput {
        let is_running = self.state == TrainingState::Running;
        let bar = bar(self.step.saturating_sub(self.from), self.until - self.from);
        let mut parts = vec![format!("{bar} step {}/{}", count(self.step), count(self.until))];
        let progress = self.progress.filter(|progress| progress.step == self.step);
        if let Some(Progress { updates, loss, loss_scale, steps_per_second: rate, .. }) = progress {
            parts.extend([format!("{} updates", count(updates)), format!("loss {}", text::number(loss))]);
            parts.extend(loss_scale.map(|scale| format!("scale {}", text::scale(scale))));
            if is_running || self.state == TrainingState::Done {
                parts.push(format!("{rate:.precision$} steps/s", precision = if rate < 10.0 { 2 } else { 0 }));
            }
            if is_running {
                let seconds = ((self.until - self.step) as f64 / rate) as u64;
                parts.push(format!("{}:{:02}:{:02} left", seconds / 3600, seconds / 60 % 60, seconds % 60));
            }
        }
        parts.extend(match &self.state {
            TrainingState::Running => self.is_background.then(|| "in the background".to_owned()),
            TrainingState::Paused(Pause::Requested) => Some("paused".to_owned()),
            TrainingState::Paused(Pause::AtBreak) => Some("paused at a break".to_owned()),
            TrainingState::Interrupted => Some("interrupted".to_owned()),
            TrainingState::Failed(cause) => Some(format!("failed: {cause}")),
            TrainingState::Done if self.step < self.until => Some("stopped early".to_owned()),
            TrainingState::Done => Some("done".to_owned()),
            TrainingState::Replaced(why) => Some(format!("ended, since {why}")),
        });
        let resume = if self.can_be_resumed() { "; :resume goes on" } else { "" };
        self.bar.progress(parts.join("  ") + resume, !is_running || progress.is_none())
    }

    /// Gives a line that says how far it has come, and whether it goes on.
    pub(crate) fn describe(&self) -> String {
        let steps = format!("step {} of {}", count(self.step), count(self.until));
        let resume = if self.can_be_resumed() { " :resume goes on." } else { "" };
        let state = match &self.state {
            TrainingState::Running => format!("in the background: {steps}"),
            TrainingState::Paused(_) => format!("is paused after {steps}"),
            TrainingState::Interrupted => format!("was interrupted after {steps}"),
            TrainingState::Failed(cause) => format!("has failed after {steps}: {cause}"),
            TrainingState::Done => format!("is done after {steps}"),
            TrainingState::Replaced(why) => format!("has ended after {steps}, since {why}"),
        };
        format!("Training {state}.{resume}\n")
    }

    fn can_be_resumed(&self) -> bool {
        self.is_background && matches!(self.state, TrainingState::Paused(_) | TrainingState::Interrupted)
    }
}
