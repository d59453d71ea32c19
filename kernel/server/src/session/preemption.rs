//! The kernel's last act when its job is ended from outside.

use rankbook_wire::Task;

use super::{Session, failure};
use crate::ranks::text_of;
use crate::shown::Shown;

impl Session {
    /// No cell is left to show anything in, so it speaks in the kernel's log.
    pub(crate) fn save_for_later(&mut self) {
        if self.recovery.is_some() {
            eprintln!("the last steps are not saved: a recovery was not finished");
        }
        let Some(ranks) = self.ranks.as_mut().filter(|ranks| ranks.has_trainer) else { return };
        let log = &mut |shown| {
            if let Shown::Text(_, text) = shown {
                eprint!("{text}");
            }
        };
        let outcome = ranks.run_undisturbed(Task::SaveForLater, &self.signals, log);
        let said = match &outcome.reply {
            Some(reply) if outcome.succeeded() => text_of(reply),
            _ => format!("the last steps are not saved: {}", failure::explain(&outcome, &self.history).text),
        };
        eprintln!("{said}");
        ranks.note_preemption(said);
    }
}
