//! The thread that writes the runs of one set of ranks into the store.
//!
//! Invariant: a store that fails never fails a cell. The user is told, and training goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rankbook_events::{RankSet, RunId};
use rankbook_runs::{State, Store, Writer};
use rankbook_wire::Record;

use crate::rich::{Curves, plot};
use crate::shown::{Forms, Shown, aside};

enum Message {
    Record(usize, Record),
    Exit(usize, String),
    ExpectExits,
    DropOldCurves,
    /// Answered by being dropped.
    Settle(Sender<()>),
    Stop,
}

pub(super) struct Recorder {
    inlet: Inlet,
    notices: Receiver<Shown>,
    curves: CurvesByRun,
    thread: Option<JoinHandle<()>>,
}

/// Those of the open runs, and of any that ended in the running task.
#[derive(Clone, Default)]
struct CurvesByRun(Arc<Mutex<BTreeMap<RunId, Curves>>>);

impl CurvesByRun {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<RunId, Curves>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Bounded: if the disk falls behind, the ranks' own queues fill, and they count what they drop.
#[derive(Clone)]
pub(super) struct Inlet(SyncSender<Message>);

impl Inlet {
    pub(super) fn record(&self, rank: usize, record: Record) {
        let _ = self.0.send(Message::Record(rank, record));
    }

    pub(super) fn note_exit(&self, rank: usize, how: &str) {
        let _ = self.0.send(Message::Exit(rank, how.to_owned()));
    }
}

impl Recorder {
    pub(super) fn start(store: Store, ranks: usize) -> Self {
        let ((inlet, messages), (outbox, notices)) = (sync_channel(256), channel());
        let book = Book {
            store,
            ranks,
            runs: BTreeMap::new(),
            exited: BTreeSet::new(),
            exits_expected: false,
            notices: outbox,
            curves: CurvesByRun::default(),
        };
        let curves = book.curves.clone();
        Self { inlet: Inlet(inlet), notices, curves, thread: Some(std::thread::spawn(|| book.keep(messages))) }
    }

    pub(super) fn inlet(&self) -> Inlet {
        self.inlet.clone()
    }

    /// Waits a little for what has been sent to be stored, so that a report right after a cell has all of it.
    pub(super) fn settle(&self) {
        let (done, settled) = channel();
        if self.inlet.0.try_send(Message::Settle(done)).is_ok() {
            let _ = settled.recv_timeout(Duration::from_secs(2));
        }
    }

    pub(super) fn notices(&self) -> impl Iterator<Item = Shown> {
        self.notices.try_iter()
    }

    pub(super) fn plot(&self, run: RunId) -> Option<Forms> {
        plot(self.curves.lock().get(&run)?)
    }

    /// Forgets the curves of the runs that have ended.
    pub(super) fn drop_old_curves(&self) {
        let _ = self.inlet.0.try_send(Message::DropOldCurves);
    }

    /// From now on a rank that exits is not lost.
    pub(super) fn expect_exits(&self) {
        let _ = self.inlet.0.send(Message::ExpectExits);
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.inlet.0.send(Message::Stop);
        self.thread.take().map(JoinHandle::join);
        // There may be no cell left to show these in.
        for notice in self.notices() {
            if let Shown::Text(_, text) = notice {
                eprint!("{text}");
            }
        }
    }
}

struct Book {
    store: Store,
    ranks: usize,
    runs: BTreeMap<RunId, OpenRun>,
    exited: BTreeSet<usize>,
    exits_expected: bool,
    notices: Sender<Shown>,
    curves: CurvesByRun,
}

#[derive(Default)]
struct OpenRun {
    /// `None` if the store refused the run.
    writer: Option<Writer>,
    ended_on: BTreeSet<usize>,
    failing_on: BTreeSet<usize>,
    first_loss: Option<String>,
    warned: bool,
}

impl Book {
    fn keep(mut self, messages: Receiver<Message>) {
        for message in messages {
            match message {
                Message::Record(rank, record) => self.record(rank, record),
                Message::Exit(rank, how) => {
                    self.exited.insert(rank);
                    for run in
                        self.runs.values_mut().filter(|run| !self.exits_expected && !run.ended_on.contains(&rank))
                    {
                        run.first_loss.get_or_insert_with(|| format!("rank {rank} {how}"));
                    }
                }
                Message::ExpectExits => self.exits_expected = true,
                Message::DropOldCurves => self.curves.lock().retain(|run, _| self.runs.contains_key(run)),
                Message::Settle(done) => drop(done),
                Message::Stop => break,
            }
            self.seal_where(|book, run| run.ended_on.union(&book.exited).count() == book.ranks);
        }
        self.seal_where(|_, _| true);
    }

    fn record(&mut self, rank: usize, record: Record) {
        let (Record::Begin { run, .. }
        | Record::Events { run, .. }
        | Record::Failing { run, .. }
        | Record::End { run }) = record;
        match (record, self.runs.get_mut(&run)) {
            (Record::Begin { setup, .. }, None) => {
                let name = setup.name.clone();
                self.curves.lock().insert(run, Curves::new(&setup));
                let writer = Writer::create(&self.store, run, setup);
                let _ = self.notices.send(match &writer {
                    Ok(_) => Shown::RunStarted { id: run.to_string(), name },
                    Err(error) => warning(format!(
                        "this run is not recorded: {error}\nhelp: name another store with --store or RANKBOOK_STORE"
                    )),
                });
                self.runs.insert(run, OpenRun { writer: writer.ok(), ..OpenRun::default() });
            }
            (Record::Events { events, .. }, Some(open)) => {
                if let Some(curves) = self.curves.lock().get_mut(&run) {
                    events.iter().for_each(|event| curves.add(rank, event));
                }
                if let Some(Err(error)) = open.writer.as_mut().map(|writer| writer.append(rank as u32, events))
                    && !std::mem::replace(&mut open.warned, true)
                {
                    let _ = self
                        .notices
                        .send(warning(format!("{error}\nTraining goes on, and the run counts its missing events.")));
                }
            }
            (Record::Failing { failing: true, .. }, Some(open)) => drop(open.failing_on.insert(rank)),
            (Record::Failing { failing: false, .. }, Some(open)) => drop(open.failing_on.remove(&rank)),
            (Record::End { .. }, Some(open)) => drop(open.ended_on.insert(rank)),
            _ => {}
        }
    }

    fn seal_where(&mut self, is_over: impl Fn(&Self, &OpenRun) -> bool) {
        let over: Vec<RunId> =
            self.runs.iter().filter(|(_, run)| is_over(self, run)).map(|(&number, _)| number).collect();
        for run in over.into_iter().filter_map(|number| self.runs.remove(&number)) {
            let failing: RankSet = run.failing_on.into_iter().collect();
            let reason =
                run.first_loss.or_else(|| (!failing.is_empty()).then(|| format!("its last step failed on {failing}")));
            let state = if reason.is_some() { State::Failed } else { State::Finished };
            if let Some(Err(error)) = run.writer.map(|writer| writer.seal(state, reason)) {
                let _ = self.notices.send(warning(format!(
                    "{error}\nThe run stays unsealed, and will open as crashed once there is room."
                )));
            }
        }
    }
}

fn warning(text: String) -> Shown {
    aside(format!("warning: {text}\n"))
}
