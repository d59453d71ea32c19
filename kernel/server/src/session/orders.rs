//! The orders that steer the newest trainer, from a cell or from a dashboard.

use rankbook_events::{Action, Reply, TrainerCommand};
use rankbook_wire::Task;

use super::Session;
use crate::cell_output::{CellError, ErrorKind, Sink, stderr_text};
use crate::ranks::{Pause, TrainingState};

/// Says whether a dashboard had an order.
pub(super) fn serve_dashboard(session: &mut Session, show: Sink<'_>) -> bool {
    let Some(order) = session.ranks.as_mut().and_then(|ranks| ranks.command_queue.first()) else { return false };
    let reply = run_order(session, order, show).unwrap_or_else(|error| Reply::Refused(error.text));
    if let Reply::Branched { text, .. } = &reply {
        show(stderr_text(format!("From the dashboard: {text}\n")));
    }
    session.ranks.iter_mut().for_each(|ranks| ranks.command_queue.answer(reply.clone()));
    true
}

/// No step may be under way. A dashboard's next order waits until this one is over.
pub(super) fn run_order(session: &mut Session, order: TrainerCommand, show: Sink<'_>) -> Result<Reply, CellError> {
    session.trainer_ranks(show)?;
    let action = order.action.clone();
    if matches!(action, Action::Pause | Action::Resume) && session.background.is_none() {
        let why = "nothing is training\nhelp: `:train N` takes N steps in the background";
        return Ok(Reply::Refused(why.to_owned()));
    }
    let outcome = session.trainer_ranks(show)?.run_without_orders(Task::RunCommand(order), show);
    session.check_outcome(&outcome)?;
    let lost = || CellError::new(ErrorKind::RankLost, "rank 0 is lost\nhelp: :recover starts all ranks again");
    let reply = outcome.reply.ok_or_else(lost)?;
    match (action, &reply) {
        (_, Reply::Refused(_)) => {}
        // The bar must go on saying why training has stopped.
        (Action::Pause, _) if !session.is_training() => {}
        (Action::Pause | Action::Rewind { .. }, _) => {
            session.set_training_state(TrainingState::Paused(Pause::Requested), show)
        }
        (Action::Resume, _) => session.set_training_state(TrainingState::Running, show),
        (Action::SetLr { lr, .. }, _) => record_setting(session, format!("lr {lr}")),
        (Action::SetLossScale(scale), _) => record_setting(session, format!("loss_scale {scale}")),
        (Action::Skip(Some(step)), _) => session.journal.changes.push((step, format!(":skip {step}"))),
        (Action::Step, _) => {
            let stepped = session.trainer_ranks(show)?.run_without_orders(Task::Step { count: 1 }, show);
            session.check_outcome(&stepped)?;
            session.set_training_state(TrainingState::Paused(Pause::Requested), show);
            session.record_pause(show);
        }
        _ => {}
    }
    Ok(reply)
}

fn record_setting(session: &mut Session, setting: String) {
    let steps = session.steps();
    session.journal.changes.push((steps + 1, format!(":set {setting} after step {steps}")));
}
