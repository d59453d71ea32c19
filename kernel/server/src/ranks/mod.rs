//! The supervisor: starts the rank processes, gives them tasks, and knows what has become of each.

mod merge;
mod output;
mod process;
mod recorder;
mod task;
mod waits;

use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rankbook_runs::Store;
use rankbook_wire::{Departure, FromRank, Status, Task, ToRank};

use process::{Heard, Rank};
use recorder::Recorder;
pub(crate) use task::Outcome;

use crate::compiler::Runtime;
use crate::shown::Sink;
use crate::signals::Signals;

/// How long a rank that is not in a task has to answer.
const PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Ranks {
    ranks: Vec<Rank>,
    inbox: Receiver<(usize, Heard)>,
    pub(crate) has_trainer: bool,
    /// Last, so that it is dropped once every rank's events are in.
    recorder: Recorder,
}

impl Ranks {
    pub(crate) fn start(
        size: usize,
        runtime: &Runtime,
        store: &Store,
        signals: &Signals,
        show: Sink<'_>,
    ) -> Result<Self> {
        // It has no name, so it is gone when the ranks are, and the size of /dev/shm does not matter.
        let memory = rustix::fs::memfd_create("rankbook", rustix::fs::MemfdFlags::CLOEXEC)
            .context("cannot make shared memory")?;
        // Bounded, so that a flood of output slows the ranks down and does not fill the kernel's memory.
        let (outbox, inbox) = sync_channel(256);
        let mut ranks =
            Self { ranks: Vec::new(), inbox, has_trainer: false, recorder: Recorder::start(store.clone(), size) };
        for rank in 0..size {
            let started = Rank::start(rank, size, runtime, &memory, outbox.clone(), ranks.recorder.inlet());
            ranks.ranks.push(started.with_context(|| format!("cannot start rank {rank}"))?);
        }
        if let Some((rank, loss)) = task::supervise(&mut ranks, signals, show).lost.into_iter().next() {
            bail!("rank {rank} {} as it started\n{}", loss.how, loss.last_output);
        }
        Ok(ranks)
    }

    pub(crate) fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The ranks that are known to be gone.
    pub(crate) fn lost(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|&rank| self.ranks[rank].has_exited())
    }

    /// Runs a task on every living rank.
    pub(crate) fn run(&mut self, task: Task, signals: &Signals, show: Sink<'_>) -> Outcome {
        self.tell_all(&ToRank::Do(task));
        let mut outcome = task::supervise(self, signals, show);
        if outcome.needs_regroup {
            self.tell_all(&ToRank::Do(Task::Regroup));
            outcome.lost.extend(task::supervise(self, signals, show).lost);
        }
        outcome
    }

    /// Each rank's status, or why it has none.
    pub(crate) fn status(&mut self) -> Vec<Result<Status, String>> {
        self.tell_all(&ToRank::Status);
        let deadline = Instant::now() + PATIENCE;
        let mut statuses = vec![None; self.size()];
        while (0..self.size()).any(|rank| statuses[rank].is_none() && self.ranks[rank].loss.is_none())
            && let Ok((rank, heard)) = self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            match heard {
                Heard::Message(FromRank::Status(status)) => statuses[rank] = Some(status),
                Heard::Exit(loss) => self.note_loss(rank, loss),
                _ => {}
            }
        }
        let absence =
            |rank: &Rank| rank.loss.as_ref().map_or("does not answer".to_owned(), |loss| format!("lost: {}", loss.how));
        statuses.into_iter().zip(&self.ranks).map(|(status, rank)| status.ok_or_else(|| absence(rank))).collect()
    }

    fn note_loss(&mut self, rank: usize, loss: process::Loss) {
        self.ranks[rank].loss = Some(loss);
        self.tell_all(&ToRank::Departed(vec![(rank, Departure::Lost)]));
    }

    fn tell_all(&self, message: &ToRank) {
        self.ranks.iter().for_each(|rank| rank.tell(message));
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.recorder.expect_exits();
        self.tell_all(&ToRank::Do(Task::Exit));
        while self.ranks.iter().any(|rank| rank.loss.is_none()) {
            match self.inbox.recv_timeout(PATIENCE) {
                Ok((rank, Heard::Exit(loss))) => self.ranks[rank].loss = Some(loss),
                Ok(_) => {}
                Err(_) => break,
            }
        }
    }
}
