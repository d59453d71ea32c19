//! Sends the rank's messages and events to the kernel.
//!
//! Invariant: recording never waits. Events gather in a bounded queue that a thread sends, and those that do not fit
//! are counted.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankbook_events::{Event, Placement, Progress, Reply, RunId, RunSetup, TrainerChange};
use rankbook_train::rank::Recorder;
use rankbook_wire::{
    FromRank, Record, {self as wire},
};

use crate::{machine, source_map};

const SEND_INTERVAL: Duration = Duration::from_millis(100);
const GAUGE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_QUEUED_EVENTS: usize = 200_000;

pub(crate) struct Link {
    socket: Mutex<UnixStream>,
    queue: Mutex<Queue>,
    placement: Placement,
    /// The run that was last given a gauge, and when.
    last_gauge: Mutex<Option<(RunId, Instant)>>,
}

#[derive(Default)]
struct Queue {
    records: Vec<Record>,
    events: usize,
    dropped_by_run: BTreeMap<RunId, u64>,
    progress: Option<Progress>,
}

impl Link {
    pub(crate) fn open(socket: UnixStream, placement: Placement) -> std::io::Result<Arc<Self>> {
        let socket = Mutex::new(socket);
        let link = Arc::new(Self { socket, queue: Mutex::default(), placement, last_gauge: Mutex::default() });
        let sender = link.clone();
        std::thread::Builder::new().name("events".to_owned()).spawn(move || {
            loop {
                std::thread::sleep(SEND_INTERVAL);
                sender.flush();
            }
        })?;
        Ok(link)
    }

    /// Sends a message at once. A closed socket is no error here, since the control loop then ends the process.
    pub(crate) fn send(&self, message: &FromRank) {
        let _ = wire::send(&*self.socket.lock(), message);
    }

    pub(crate) fn flush(&self) {
        // The socket is locked before the queue, so that two flushes cannot overtake each other.
        let socket = self.socket.lock();
        let mut queue = std::mem::take(&mut *self.queue.lock());
        queue.record_dropped_events();
        self.add_gauges(&mut queue.records);
        for message in queue.records.into_iter().map(FromRank::Record).chain(queue.progress.map(FromRank::Progress)) {
            let _ = wire::send(&*socket, &message);
        }
    }

    /// Adds the machine's gauges here rather than in the step, so that measuring costs the step nothing.
    fn add_gauges(&self, records: &mut [Record]) {
        let Some(Record::Events { run, events }) =
            records.iter_mut().rfind(|record| matches!(record, Record::Events { .. }))
        else {
            return;
        };
        let last_step =
            events.iter().rev().find_map(|event| if let Event::Step(step) = event { Some(step.step) } else { None });
        let mut last_gauge = self.last_gauge.lock();
        if let Some(step) =
            last_step.filter(|_| last_gauge.is_none_or(|(last, at)| last != *run || at.elapsed() >= GAUGE_INTERVAL))
        {
            *last_gauge = Some((*run, Instant::now()));
            let gauges = machine::gauges().into_iter();
            events.extend(gauges.map(|(name, value)| Event::Gauge { step, name: name.to_owned(), value }));
        }
    }
}

impl Queue {
    fn record_dropped_events(&mut self) {
        let dropped = std::mem::take(&mut self.dropped_by_run);
        self.records.extend(
            dropped.into_iter().map(|(run, events)| Record::Events { run, events: vec![Event::Missing { events }] }),
        );
    }
}

impl Recorder for Link {
    fn begin(&self, run: RunId, setup: RunSetup) {
        self.queue.lock().records.push(Record::Begin { run, setup });
        self.event(run, Event::Placed(self.placement.clone()));
        self.flush();
    }

    fn event(&self, run: RunId, event: Event) {
        let mut queue = self.queue.lock();
        if queue.events == MAX_QUEUED_EVENTS {
            *queue.dropped_by_run.entry(run).or_default() += 1;
            return;
        }
        queue.events += 1;
        match queue.records.last_mut() {
            Some(Record::Events { run: open, events }) if *open == run => events.push(event),
            _ => queue.records.push(Record::Events { run, events: vec![event] }),
        }
    }

    fn set_failing_step(&self, run: RunId, step: Option<u64>) {
        self.queue.lock().records.push(Record::Failing { run, step });
    }

    fn end(&self, run: RunId) {
        // The last progress tells the kernel whether the run was cut short, so it must arrive first.
        self.flush();
        let mut queue = self.queue.lock();
        queue.record_dropped_events();
        queue.records.push(Record::End { run });
    }

    fn notice(&self, text: String) {
        self.send(&FromRank::Notice(text));
    }

    fn reply(&self, reply: Reply) {
        self.flush();
        self.send(&FromRank::Reply(reply));
    }

    fn halted(&self, why: String, is_break: bool) {
        // The bar must show the last step before the reason is printed.
        self.flush();
        self.send(&FromRank::Halted { why, is_break });
    }

    fn append_journal(&self, journal_entries: Vec<u8>, trainer_change: Option<TrainerChange>) {
        self.send(&FromRank::Journal { journal_entries, trainer_change });
    }

    fn restored(&self, unrestored: Vec<String>) {
        self.send(&FromRank::Unrestored(unrestored));
    }

    fn describe_line(&self, caller: &Location<'_>) -> Option<String> {
        source_map::describe(caller)
    }

    fn progress(&self, progress: Progress) {
        self.queue.lock().progress = Some(progress);
        // The steps are over, and the bar must be complete before whatever the cell prints next.
        if progress.is_done() {
            self.flush();
        }
    }
}
