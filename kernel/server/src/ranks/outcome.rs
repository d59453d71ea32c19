//! The results of one task, gathered from all ranks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankbook_events::{RankSet, Reply, TrainerChange};
use rankbook_wire::{Failure, FailureKind, Stepped, Value};

use super::training::TrainingState;
use crate::compiler::RunResult;
use crate::rank_process::RankExit;
use crate::source::undo_rewrites;

const MAX_HEADLINE_CHARS: usize = 400;

#[derive(Default)]
pub(crate) struct Outcome {
    /// A rank or a server was gone before the task began.
    pub(crate) had_exits: bool,
    pub(crate) failures: Vec<(usize, Failure)>,
    /// The ranks that were lost during the task, or since the last one.
    pub(crate) lost: Vec<(usize, RankExit)>,
    pub(crate) lost_servers: Vec<(usize, RankExit)>,
    pub(crate) values: BTreeMap<usize, Value>,
    /// The last steps of each rank.
    pub(crate) steps: Vec<VecDeque<Stepped>>,
    pub(crate) replay_logs: BTreeMap<usize, ReplayLog>,
    /// The most calls of `rand_uniform` and `rand_normal` that a rank has made so far.
    pub(crate) draws: Option<u64>,
    pub(crate) has_read_weights: bool,
    pub(crate) unrestored: BTreeSet<String>,
    /// The variables that evcxr's own check found to have another type.
    pub(crate) changed_types: Vec<String>,
    /// The reply, if the task was an order.
    pub(crate) reply: Option<Reply>,
    /// Why a break has stopped training.
    pub(crate) halted: Option<String>,
    pub(crate) killed_on_request: bool,
    pub(super) needs_communicator_reset: bool,
}

/// What one rank wants kept for a replay of a cell.
#[derive(Clone, Default)]
pub(crate) struct ReplayLog {
    pub(crate) journal_entries: Vec<u8>,
    pub(crate) trainer_changes: Vec<TrainerChange>,
}

impl Outcome {
    pub(crate) fn succeeded(&self) -> bool {
        self.failures.is_empty() && !self.has_exits()
    }

    pub(crate) fn has_exits(&self) -> bool {
        self.exits().next().is_some()
    }

    /// Gives each lost process with its name, such as "rank 2".
    pub(crate) fn exits(&self) -> impl Iterator<Item = (String, &RankExit)> {
        let servers = self.lost_servers.iter().map(|(server, exit)| (format!("parameter server {server}"), exit));
        servers.chain(self.lost.iter().map(|(rank, exit)| (format!("rank {rank}"), exit)))
    }

    /// Gives the first panic or error that ranks caused themselves: those ranks, a verb, and the message's first line.
    pub(super) fn first_cause(&self) -> Option<(RankSet, &'static str, String)> {
        let causes = self.failures.iter().filter(|(_, it)| it.deadlock.is_none()).filter_map(|(rank, failure)| {
            let verb = match failure.kind {
                FailureKind::Panic => "panicked",
                FailureKind::Error => "failed",
                FailureKind::PeerFailed | FailureKind::Interrupted => return None,
            };
            Some((*rank, (verb, failure.message.lines().next().unwrap_or_default())))
        });
        let (ranks, (verb, headline)) = RankSet::group(causes).into_iter().next()?;
        Some((ranks, verb, undo_rewrites(headline).chars().take(MAX_HEADLINE_CHARS).collect()))
    }

    /// Gives the state in which the task's failure, if it has one, leaves the training that was under way.
    pub(crate) fn training_state(&self) -> Option<TrainingState> {
        let exit =
            self.exits().next().filter(|_| !self.killed_on_request).map(|(who, exit)| format!("{who} {}", exit.how));
        let cause = self.first_cause().map(|(ranks, verb, headline)| format!("{ranks} {verb}: {headline}"));
        let is_interrupted =
            self.killed_on_request || self.failures.iter().any(|(_, it)| it.kind == FailureKind::Interrupted);
        let any = self
            .failures
            .first()
            .map(|(rank, it)| format!("rank {rank} {}", it.message.lines().next().unwrap_or_default()));
        match exit.or(cause) {
            None if is_interrupted => Some(TrainingState::Interrupted),
            cause => cause.or(any).map(TrainingState::Failed),
        }
    }

    pub(crate) fn run_result(&self) -> RunResult {
        match &self.changed_types[..] {
            [] if self.succeeded() => RunResult::Succeeded,
            [] => RunResult::Failed,
            names => RunResult::TypesChanged(names.to_vec()),
        }
    }
}
