//! One rank, on this host or behind an agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::SyncSender;

use anyhow::Context;
use rankbook_wire::{FromRank, ToRank};

use super::process::{Heard, Loss, Process};
use super::recorder::Inlet;
use crate::launch::Remote;

pub(super) enum Handle {
    Local(Process),
    Remote(Remote),
}

pub(super) struct Rank {
    handle: Handle,
    exited: Arc<AtomicBool>,
    /// Set once the supervisor has heard of the exit.
    pub(super) loss: Option<Loss>,
}

impl Rank {
    /// `start` is given what takes all that is heard from the rank. Events go straight to the recorder, even between
    /// two cells.
    pub(super) fn start(
        rank: usize,
        outbox: SyncSender<(usize, Heard)>,
        recorder: Inlet,
        start: impl FnOnce(Box<dyn FnMut(Heard) + Send>) -> anyhow::Result<Handle>,
    ) -> anyhow::Result<Self> {
        let exited = Arc::new(AtomicBool::new(false));
        let has_exited = exited.clone();
        let handle = start(Box::new(move |heard| {
            if let Heard::Exit(loss) = &heard {
                has_exited.store(true, SeqCst);
                recorder.note_exit(rank, loss.clone());
            }
            match heard {
                Heard::Message(FromRank::Record(record)) => recorder.record(rank, record),
                heard => drop(outbox.send((rank, heard))),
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
