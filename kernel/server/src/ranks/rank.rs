//! One rank or parameter server, on this host or behind an agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::Instant;

use anyhow::Context;
use rankbook_wire::{FromRank, Status, ToRank};

use super::PATIENCE;
use super::process::{Heard, Loss, Process};
use super::recorder::Inlet;
use crate::launch::Remote;

pub(super) enum Handle {
    Local(Process),
    Remote(Remote),
}

pub(super) struct Rank {
    pub(super) handle: Handle,
    exited: Arc<AtomicBool>,
    /// Set once the supervisor has heard of the exit.
    pub(super) loss: Option<Loss>,
}

impl Rank {
    /// `start` is given what takes all that is heard from the rank. Events go straight to the recorder, even between
    /// two cells. A server has none.
    pub(super) fn start(
        rank: usize,
        outbox: SyncSender<(usize, Heard)>,
        recorder: Option<Inlet>,
        start: impl FnOnce(Box<dyn FnMut(Heard) + Send>) -> anyhow::Result<Handle>,
    ) -> anyhow::Result<Self> {
        let exited = Arc::new(AtomicBool::new(false));
        let has_exited = exited.clone();
        let handle = start(Box::new(move |heard| {
            if let Heard::Exit(loss) = &heard {
                has_exited.store(true, SeqCst);
                recorder.iter().for_each(|recorder| recorder.note_exit(rank, loss.clone()));
            }
            match (heard, &recorder) {
                (Heard::Message(FromRank::Record(record)), Some(recorder)) => recorder.record(rank, record),
                (heard, _) => drop(outbox.send((rank, heard))),
            }
        }))
        .with_context(|| format!("cannot start rank {rank}"))?;
        Ok(Self { handle, exited, loss: None })
    }

    pub(super) fn has_exited(&self) -> bool {
        self.exited.load(SeqCst)
    }

    pub(super) fn tell(&self, message: &ToRank) {
        match &self.handle {
            Handle::Local(process) => process.tell(message),
            Handle::Remote(remote) => remote.tell(message),
        }
    }

    pub(super) fn kill(&self) {
        match &self.handle {
            Handle::Local(process) => process.kill(),
            Handle::Remote(remote) => remote.kill(),
        }
    }
}

/// Each one's status or why it has none, and those that are found to be lost meanwhile.
pub(super) fn statuses(
    all: &mut [Rank],
    inbox: &Receiver<(usize, Heard)>,
) -> (Vec<Result<Status, String>>, Vec<usize>) {
    all.iter().for_each(|it| it.tell(&ToRank::Status));
    let (deadline, mut statuses, mut lost) = (Instant::now() + PATIENCE, vec![None; all.len()], Vec::new());
    while statuses.iter().zip(&*all).any(|(status, it)| status.is_none() && it.loss.is_none())
        && let Ok((index, heard)) = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        match heard {
            Heard::Message(FromRank::Status(status)) => statuses[index] = Some(status),
            Heard::Exit(loss) => {
                all[index].loss = Some(loss);
                lost.push(index);
            }
            _ => {}
        }
    }
    let absence =
        |it: &Rank| it.loss.as_ref().map_or("does not answer".to_owned(), |loss| format!("lost: {}", loss.how));
    (statuses.into_iter().zip(&*all).map(|(status, it)| status.ok_or_else(|| absence(it))).collect(), lost)
}
