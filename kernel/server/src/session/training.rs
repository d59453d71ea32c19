//! Background training, which runs whenever no cell wants the ranks.

use rankbook_events::{Action, TrainerCommand};
use rankbook_wire::Task;

use super::Session;
use crate::cell_output::{CellError, ErrorKind, Sink, plain_text, stderr_text, stdout_text};
use crate::ranks::{Pause, Training, TrainingState};

pub(super) struct BackgroundTraining {
    training: Training,
    /// The number and the text of the cell that began it.
    cell: (u64, String),
    /// The number of the last cell that was given its bar, and of the last that was given its plot.
    bar_cell: u64,
    plot_cell: u64,
    /// The error that stopped the training. It is kept until a `:wait` has failed with it.
    failure: Option<CellError>,
}

impl Session {
    pub(super) fn begin_training(&mut self, steps: u64, show: Sink<'_>) -> Result<(), CellError> {
        let from = self.trainer_ranks(show)?.steps;
        self.set_training_state(TrainingState::Replaced("a new :train has taken its place"), show);
        let mut training = Training::in_background(from, from.saturating_add(steps));
        show(training.draw_bar());
        show(training.plot.plot(plain_text("")));
        let cell = self.running_cell.clone();
        self.background =
            Some(BackgroundTraining { training, bar_cell: cell.0, plot_cell: cell.0, cell, failure: None });
        Ok(())
    }

    /// Whether there is background training, paused or not.
    pub(crate) fn has_background(&self) -> bool {
        self.background.is_some()
    }

    pub(crate) fn is_training(&self) -> bool {
        self.recovery.is_none()
            && self.background.as_ref().is_some_and(|it| it.training.state == TrainingState::Running)
    }

    /// Serves one order of a dashboard, or else trains until a cell waits. It says whether there was any work.
    pub(crate) fn work_between_cells(&mut self, is_cell_waiting: &dyn Fn() -> bool, show: Sink<'_>) -> bool {
        self.signals.begin_cell();
        if super::orders::serve_dashboard(self, show) {
            return true;
        }
        let is_training = self.is_training();
        let (Some(background), Some(ranks), true) = (&self.background, &self.ranks, is_training) else {
            return false;
        };
        ranks.set_running_cell(background.cell.0, &background.cell.1);
        if let Err(error) = self.train(Some(is_cell_waiting), show) {
            show(stderr_text(format!("Training in the background has stopped: {}\n", error.text)));
            self.background.iter_mut().for_each(|it| it.failure = Some(error.clone()));
        }
        true
    }

    pub(super) fn wait_for_training(&mut self, show: Sink<'_>) -> Result<String, CellError> {
        self.show_training(show);
        let Some(background) = &mut self.background else { return Ok(String::new()) };
        if let Some(error) = background.failure.take() {
            return Err(error);
        } else if background.training.state != TrainingState::Running {
            return Ok(self.describe_training());
        }
        self.trainer_ranks(show)?;
        self.train(None, show).map(|()| String::new())
    }

    fn train(&mut self, is_cell_waiting: Option<&dyn Fn() -> bool>, show: Sink<'_>) -> Result<(), CellError> {
        let (Some(background), Some(ranks)) = (&mut self.background, &mut self.ranks) else { return Ok(()) };
        let outcome = ranks.train(&mut background.training, is_cell_waiting, show);
        let place = outcome.failures.iter().find_map(|(_, it)| self.compiled_cells.describe_place(it.place.as_ref()?));
        let state = match (outcome.training_state(), background.training.state.clone(), place) {
            (Some(TrainingState::Failed(cause)), _, Some(place)) => TrainingState::Failed(format!("{cause} ({place})")),
            (Some(failure), ..) => failure,
            // A dashboard or a cell may still rewind from a break at the very last step.
            (None, paused @ TrainingState::Paused(Pause::AtBreak), _) => paused,
            (None, ..) if ranks.steps >= background.training.until || outcome.halted.is_some() => TrainingState::Done,
            (None, state, _) => state,
        };
        let checked = self.check_outcome(&outcome);
        if state != TrainingState::Running {
            self.set_training_state(state, show);
            self.record_pause(show);
        }
        checked
    }

    /// Has the ranks record that background training has stopped, so that dashboards see it.
    pub(super) fn record_pause(&mut self, show: Sink<'_>) {
        if let Some(ranks) = self.ranks.as_mut().filter(|ranks| !ranks.has_exits() && self.background.is_some()) {
            ranks.run_without_orders(Task::RunCommand(TrainerCommand { run: None, action: Action::Pause }), show);
        }
    }

    /// Changes the state of background training, if there is any, and redraws its bar.
    pub(super) fn set_training_state(&mut self, state: TrainingState, show: Sink<'_>) {
        let Some(BackgroundTraining { training, failure, .. }) = &mut self.background else { return };
        // Ranks that are lost or have a newer trainer do not know its step.
        let ranks =
            self.ranks.as_ref().filter(|ranks| !ranks.has_exits() && !matches!(state, TrainingState::Replaced(_)));
        training.step = ranks.map_or(training.step, |ranks| ranks.steps);
        (training.from, training.state) = (training.from.min(training.step), state);
        show(training.draw_bar());
        match training.state {
            TrainingState::Running => *failure = None,
            TrainingState::Done => {
                show(stdout_text(training.describe()));
                let done = self.background.take().map(|background| background.training);
                self.ranks.iter_mut().for_each(|ranks| ranks.last_training.clone_from(&done));
            }
            TrainingState::Replaced(_) => self.background = None,
            _ => {}
        }
    }

    /// Resumes the training if only a lost rank has stopped it.
    pub(super) fn resume_after_lost_rank(&mut self, show: Sink<'_>) {
        let failure = self.background.as_ref().and_then(|background| background.failure.as_ref());
        if failure.is_some_and(|failure| failure.kind == ErrorKind::RankLost) {
            self.set_training_state(TrainingState::Running, show);
        }
    }

    /// Shows background training in the running cell too. A page that was reloaded no longer updates earlier cells.
    pub(super) fn show_training(&mut self, show: Sink<'_>) {
        let Some(BackgroundTraining { training, bar_cell, plot_cell, .. }) = &mut self.background else { return };
        let cell = self.running_cell.0;
        if std::mem::replace(bar_cell, cell) != cell {
            training.bar.show_again();
            show(training.draw_bar());
        }
        if training.state == TrainingState::Running && std::mem::replace(plot_cell, cell) != cell {
            training.plot.show_again();
            show(training.plot.plot(plain_text("")));
        }
    }

    /// Gives a line about background training or else the last training, or nothing if steps have been taken since.
    pub(super) fn describe_training(&self) -> String {
        let last =
            self.ranks.as_ref().and_then(|ranks| ranks.last_training.as_ref().filter(|it| it.step == ranks.steps));
        self.background.as_ref().map(|it| &it.training).or(last).map(Training::describe).unwrap_or_default()
    }
}
