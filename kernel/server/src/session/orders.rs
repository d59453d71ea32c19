//! The orders that steer the newest trainer, from a cell or from a dashboard.

use rankbook_events::{Action, Reply, TrainerCommand};
use rankbook_wire::Task;

use super::Session;
use crate::cell_output::{CellError, ErrorKind, Sink, stderr_text};
use crate::ranks::{Pause, TrainingState};

impl Session {
    /// Says whether a dashboard had an order.
    pub(super) fn serve_dashboard(&mut self, show: Sink<'_>) -> bool {
        let Some(order) = self.ranks.as_mut().and_then(|ranks| ranks.command_queue.first()) else { return false };
        let reply = self.run_order(order, show).unwrap_or_else(|error| Reply::Refused(error.text));
        if let Reply::Branched { text, .. } = &reply {
            show(stderr_text(format!("From the dashboard: {text}\n")));
        }
        self.ranks.iter_mut().for_each(|ranks| ranks.command_queue.answer(reply.clone()));
        true
    }

    /// No step may be under way. A dashboard's next order waits until this one is over.
    pub(super) fn run_order(&mut self, order: TrainerCommand, show: Sink<'_>) -> Result<Reply, CellError> {
        self.trainer_ranks(show)?;
        let action = order.action.clone();
        if matches!(action, Action::Pause | Action::Resume) && self.background.is_none() {
            let why = "nothing is training\nhelp: `:train N` takes N steps in the background";
            return Ok(Reply::Refused(why.to_owned()));
        }
        let outcome = self.trainer_ranks(show)?.run_without_orders(Task::RunCommand(order), show);
        self.check_outcome(&outcome)?;
        let lost = || CellError::new(ErrorKind::RankLost, "rank 0 is lost\nhelp: :recover starts all ranks again");
        let reply = outcome.reply.ok_or_else(lost)?;
        match (action, &reply) {
            (_, Reply::Refused(_)) => {}
            // The bar must go on saying why training has stopped.
            (Action::Pause, _) if !self.is_training() => {}
            (Action::Pause | Action::Rewind { .. }, _) => {
                self.set_training_state(TrainingState::Paused(Pause::Requested), show)
            }
            (Action::Resume, _) => self.set_training_state(TrainingState::Running, show),
            (Action::SetLr { lr, .. }, _) => self.record_setting(format!("lr {lr}")),
            (Action::SetLossScale(scale), _) => self.record_setting(format!("loss_scale {scale}")),
            (Action::Skip(Some(step)), _) => self.journal.changes.push((step, format!(":skip {step}"))),
            (Action::Step, _) => {
                let stepped = self.trainer_ranks(show)?.run_without_orders(Task::Step { count: 1 }, show);
                self.check_outcome(&stepped)?;
                self.set_training_state(TrainingState::Paused(Pause::Requested), show);
                self.record_pause(show);
            }
            _ => {}
        }
        Ok(reply)
    }

    fn record_setting(&mut self, setting: String) {
        let steps = self.steps();
        self.journal.changes.push((steps + 1, format!(":set {setting} after step {steps}")));
    }
}
