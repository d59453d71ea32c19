//! The thread that writes the runs of one set of ranks into the store.
//!
//! Invariant: a store that fails or stalls never fails or stalls a cell. The user is told, and training goes on.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use rankbook_events::{KernelObservation, Progress};
use rankbook_runs::ViewerRequest;
use rankbook_wire::Record;

use super::open_runs::{OpenRuns, RETRY_INTERVAL, RecordingOptions};
use crate::cell_output::CellOutput;
use crate::rank_process::RankExit;

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// `None` ends the thread.
type Job = Option<Box<dyn FnOnce(&mut OpenRuns) + Send>>;

pub(super) struct Recorder {
    pub(super) sender: RecorderSender,
    notices: Receiver<CellOutput>,
    thread: Option<JoinHandle<()>>,
}

/// The channel is bounded. If the disk falls behind, the ranks' own queues fill, and they count what they drop.
#[derive(Clone)]
pub(super) struct RecorderSender(SyncSender<Job>);

impl RecorderSender {
    pub(super) fn record(&self, rank: usize, record: Record) {
        let _ = self.0.send(Some(Box::new(move |open_runs| open_runs.record(rank, record))));
    }

    pub(super) fn record_progress(&self, progress: Progress) {
        let _ = self.0.send(Some(Box::new(move |open_runs| open_runs.record_progress(progress))));
    }

    pub(super) fn record_exit(&self, rank: usize, exit: RankExit) {
        let _ = self.0.send(Some(Box::new(move |open_runs| open_runs.record_exit(rank, exit))));
    }
}

impl Recorder {
    pub(super) fn start(options: RecordingOptions, ranks: usize, requests: Sender<ViewerRequest>) -> Self {
        let (sender, jobs) = sync_channel::<Job>(256);
        let (outbox, notices) = channel();
        let thread = std::thread::spawn(move || {
            let mut open_runs = OpenRuns::new(options, ranks, outbox, requests);
            loop {
                match jobs.recv_timeout(RETRY_INTERVAL) {
                    Ok(Some(job)) => job(&mut open_runs),
                    Err(RecvTimeoutError::Timeout) => open_runs.retry_writes(),
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            open_runs.seal_all();
        });
        Self { sender: RecorderSender(sender), notices, thread: Some(thread) }
    }

    /// Waits a little for what has been sent to be stored, so that a report right after a cell has all of it.
    pub(super) fn flush(&self) {
        self.ask(|_| ());
    }

    pub(super) fn notices(&self) -> impl Iterator<Item = CellOutput> {
        self.notices.try_iter()
    }

    pub(super) fn witness(&self, witnessed: KernelObservation) {
        self.submit(move |open_runs| open_runs.witness(witnessed));
    }

    /// Drops the job and gives false if the disk is far behind.
    pub(super) fn submit(&self, job: impl FnOnce(&mut OpenRuns) + Send + 'static) -> bool {
        self.sender.0.try_send(Some(Box::new(job))).is_ok()
    }

    /// From now on, a rank that exits is not recorded as lost.
    pub(super) fn expect_exits(&self) {
        let _ = self.sender.0.send(Some(Box::new(|open_runs| open_runs.exits_expected = true)));
    }

    /// Gives `None` if the disk is too far behind to answer in time.
    pub(super) fn ask<T: Send + 'static>(&self, query: impl FnOnce(&mut OpenRuns) -> T + Send + 'static) -> Option<T> {
        let (reply, answer) = channel();
        self.submit(move |open_runs| drop(reply.send(query(open_runs))))
            .then(|| answer.recv_timeout(REPLY_TIMEOUT).ok())?
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.sender.0.send(None);
        self.thread.take().map(JoinHandle::join);
        // There may be no cell left to show these in.
        for notice in self.notices() {
            if let CellOutput::Text(_, text) = notice {
                eprint!("{text}");
            }
        }
    }
}
