//! One rank or parameter server, on this host or behind an agent.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::Instant;

use anyhow::Context;
use rankbook_wire::{FromRank, Status, ToRank};

use super::REPLY_TIMEOUT;
use super::recorder::RecorderSender;
use crate::launch::Remote;
use crate::rank_process::{OnEvent, Process, RankEvent, RankExit};

pub(super) enum Handle {
    Local(Process),
    Remote(Remote),
}

pub(super) struct Rank {
    pub(super) handle: Handle,
    exited: Arc<AtomicBool>,
    /// This is set once the supervisor has handled the exit.
    pub(super) exit: Option<RankExit>,
}

impl Rank {
    /// `start` is given the callback for the rank's events. Records go straight to the recorder, even between two
    /// cells. A parameter server has no recorder.
    pub(super) fn start(
        rank: usize,
        outbox: SyncSender<(usize, RankEvent)>,
        recorder: Option<RecorderSender>,
        start: impl FnOnce(OnEvent) -> anyhow::Result<Handle>,
    ) -> anyhow::Result<Self> {
        let exited = Arc::new(AtomicBool::new(false));
        let has_exited = exited.clone();
        let handle = start(Box::new(move |event| {
            if let RankEvent::Exit(exit) = &event {
                has_exited.store(true, SeqCst);
                recorder.iter().for_each(|recorder| recorder.record_exit(rank, exit.clone()));
            }
            if let RankEvent::Message(FromRank::Progress(progress)) = &event {
                recorder.iter().for_each(|recorder| recorder.record_progress(*progress));
            }
            match (event, &recorder) {
                (RankEvent::Message(FromRank::Record(record)), Some(recorder)) => recorder.record(rank, record),
                (event, _) => drop(outbox.send((rank, event))),
            }
        }))
        .with_context(|| format!("cannot start rank {rank}"))?;
        Ok(Self { handle, exited, exit: None })
    }

    pub(super) fn has_exited(&self) -> bool {
        self.exited.load(SeqCst)
    }

    pub(super) fn send(&self, message: &ToRank) {
        match &self.handle {
            Handle::Local(process) => process.send(message),
            Handle::Remote(remote) => remote.send(message),
        }
    }

    pub(super) fn kill(&self) {
        match &self.handle {
            Handle::Local(process) => process.kill(),
            Handle::Remote(remote) => remote.kill(),
        }
    }
}

/// Gives each process's status or the reason why it has none, and the processes that are found to be lost meanwhile.
pub(super) fn statuses(
    all: &mut [Rank],
    inbox: &Receiver<(usize, RankEvent)>,
) -> (Vec<Result<Status, String>>, Vec<usize>) {
    all.iter().for_each(|it| it.send(&ToRank::Status));
    let deadline = Instant::now() + REPLY_TIMEOUT;
    let mut statuses = vec![None; all.len()];
    let mut lost = Vec::new();
    while statuses.iter().zip(&*all).any(|(status, it)| status.is_none() && it.exit.is_none())
        && let Ok((index, event)) = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    {
        match event {
            RankEvent::Message(FromRank::Status(status)) => statuses[index] = Some(status),
            RankEvent::Exit(exit) => {
                all[index].exit = Some(exit);
                lost.push(index);
            }
            _ => {}
        }
    }
    let absence =
        |it: &Rank| it.exit.as_ref().map_or("does not answer".to_owned(), |exit| format!("lost: {}", exit.how));
    (statuses.into_iter().zip(&*all).map(|(status, it)| status.ok_or_else(|| absence(it))).collect(), lost)
}
