//! The cells that the present ranks have run, which `:recover` runs again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use rankbook_events::{RunId, TrainerChange};
use rankbook_wire::{CellLines, Randomness, Replay, Task};

use crate::ranks::ReplayLog;
use crate::source::Cell;

#[derive(Default)]
pub(super) struct Journal {
    /// The functions and types from before the ranks started.
    pub(super) earlier_definitions: Vec<String>,
    /// An entry's serial number is its index here.
    pub(super) entries: Vec<Entry>,
    /// Whether the libraries no longer match the runtime or evcxr's list of variables.
    pub(super) needs_compiling: bool,
    /// The count of draws for the next cell's [`Randomness`].
    pub(super) draws: u64,
    /// Each `:set` and `:skip`, with the first step that it affects. If no rank survives, only this list has them.
    pub(super) changes: Vec<(u64, String)>,
}

pub(super) struct Entry {
    pub(super) number: u64,
    pub(super) cell: Arc<Cell>,
    /// The library, its function, and where the user's lines are in it.
    pub(super) compiled: (PathBuf, String, Vec<CellLines>),
    pub(super) replay_logs: BTreeMap<usize, ReplayLog>,
    pub(super) succeeded: bool,
    pub(super) randomness: Randomness,
    /// Whether the cell's own code has read weights that had been trained or loaded.
    pub(super) has_read_weights: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ReplayExtent {
    Whole,
    /// The replay stops once the cell has built or changed a trainer this many times.
    UpTo(usize),
    NotAtAll,
}

impl Journal {
    /// Plans each entry's replay. A failed cell runs only until it last built or changed a trainer that outlived it.
    pub(super) fn plan(&self) -> Vec<ReplayExtent> {
        let built = |trainer_change: &TrainerChange| {
            if let TrainerChange::Built(id) = trainer_change { Some(*id) } else { None }
        };
        let newest = self.entries.iter().flat_map(Entry::trainer_changes).filter_map(built).next_back();
        let successes = self.entries.iter().filter(|entry| entry.succeeded);
        let kept: Vec<RunId> = successes.flat_map(Entry::trainer_changes).filter_map(built).chain(newest).collect();
        let lasts = |(TrainerChange::Built(id) | TrainerChange::Changed(id)): &TrainerChange| kept.contains(id);
        let extent = |entry: &Entry| match entry.trainer_changes().iter().rposition(lasts) {
            _ if entry.succeeded => ReplayExtent::Whole,
            Some(last) => ReplayExtent::UpTo(last + 1),
            None => ReplayExtent::NotAtAll,
        };
        self.entries.iter().map(extent).collect()
    }
}

impl Entry {
    pub(super) fn task(&self, serial: usize, extent: ReplayExtent, rank: usize) -> Task {
        let stop_after = if let ReplayExtent::UpTo(count) = extent { Some(count) } else { None };
        let (library, function, lines) = self.compiled.clone();
        let replay = Some(Replay { stop_after, ..self.replay(rank) });
        Task::Cell { library, function, lines, serial: serial as u64, randomness: self.randomness, replay }
    }

    pub(super) fn replay(&self, rank: usize) -> Replay {
        // A rank that was lost before or in the cell takes the memos of one that was not.
        let is_complete =
            |own: &&ReplayLog| self.succeeded || own.trainer_changes.len() == self.trainer_changes().len();
        let log = self.replay_logs.get(&rank).filter(is_complete).or(self.longest_log());
        let journal_entries = log.map(|log| log.journal_entries.clone()).unwrap_or_default();
        Replay {
            journal_entries,
            stop_after: None,
            goes_on: false,
            has_trainer_changes: !self.trainer_changes().is_empty(),
        }
    }

    fn trainer_changes(&self) -> &[TrainerChange] {
        self.longest_log().map_or(&[], |log| &log.trainer_changes)
    }

    fn longest_log(&self) -> Option<&ReplayLog> {
        self.replay_logs.values().max_by_key(|log| (log.trainer_changes.len(), log.journal_entries.len()))
    }
}

#[cfg(test)]
mod tests {
    use rankbook_events::TrainerChange::{Built, Changed};

    use super::*;

    #[test]
    fn a_failed_cell_is_replayed_only_for_a_trainer_that_outlived_it() {
        let [kept, replaced, newest] = [(); 3].map(|()| RunId::random());
        let entries = [
            (true, vec![Built(kept)]),
            (false, vec![]),
            (false, vec![Built(replaced), Changed(replaced)]),
            (false, vec![Changed(kept), Changed(replaced)]),
            (false, vec![Changed(replaced), Built(newest)]),
        ];
        let entry = |(succeeded, trainer_changes)| Entry {
            number: 0,
            cell: Arc::new(Cell::new(String::new())),
            compiled: Default::default(),
            replay_logs: [(0, ReplayLog::default()), (1, ReplayLog { journal_entries: Vec::new(), trainer_changes })]
                .into(),
            succeeded,
            randomness: Randomness::default(),
            has_read_weights: false,
        };
        let journal = Journal { entries: entries.map(entry).into(), ..Journal::default() };
        assert_eq!(
            journal.plan(),
            [
                ReplayExtent::Whole,
                ReplayExtent::NotAtAll,
                ReplayExtent::NotAtAll,
                ReplayExtent::UpTo(1),
                ReplayExtent::UpTo(2)
            ]
        );
    }
}
