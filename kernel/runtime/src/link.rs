//! The rank's way to the kernel.
//!
//! Invariant: recording never waits. Events gather in a bounded queue that a thread sends, and what does not fit
//! is counted.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankbook_events::{Event, Progress, RunSetup};
use rankbook_train::context::Recorder;
use rankbook_wire::{self as wire, FromRank, Record};

use crate::lock;

const SEND_INTERVAL: Duration = Duration::from_millis(100);
const MAX_QUEUED_EVENTS: usize = 200_000;

pub(crate) struct Link {
    socket: Mutex<UnixStream>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    records: Vec<Record>,
    events: usize,
    dropped_by_run: BTreeMap<u64, u64>,
    progress: Option<Progress>,
}

impl Link {
    pub(crate) fn open(socket: UnixStream) -> std::io::Result<Arc<Self>> {
        let link = Arc::new(Self { socket: Mutex::new(socket), queue: Mutex::default() });
        let sender = link.clone();
        std::thread::Builder::new().name("events".to_owned()).spawn(move || {
            loop {
                std::thread::sleep(SEND_INTERVAL);
                sender.flush();
            }
        })?;
        Ok(link)
    }

    /// A closed link is no error here: the thread that listens ends the process.
    pub(crate) fn send(&self, message: &FromRank) {
        let _ = wire::send(&*lock(&self.socket), message);
    }

    pub(crate) fn flush(&self) {
        // Taken before the queue, so that two flushes cannot overtake each other.
        let socket = lock(&self.socket);
        let mut queue = std::mem::take(&mut *lock(&self.queue));
        queue.own_up_to_drops();
        for message in queue.records.into_iter().map(FromRank::Record).chain(queue.progress.map(FromRank::Progress)) {
            let _ = wire::send(&*socket, &message);
        }
    }
}

impl Queue {
    fn own_up_to_drops(&mut self) {
        let dropped = std::mem::take(&mut self.dropped_by_run);
        self.records.extend(
            dropped.into_iter().map(|(run, events)| Record::Events { run, events: vec![Event::Missing { events }] }),
        );
    }
}

impl Recorder for Link {
    fn begin(&self, run: u64, setup: RunSetup) {
        lock(&self.queue).records.push(Record::Begin { run, setup });
        self.flush();
    }

    fn event(&self, run: u64, event: Event) {
        let mut queue = lock(&self.queue);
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

    fn failing(&self, run: u64, failing: bool) {
        lock(&self.queue).records.push(Record::Failing { run, failing });
    }

    fn end(&self, run: u64) {
        let mut queue = lock(&self.queue);
        queue.own_up_to_drops();
        queue.records.push(Record::End { run });
    }

    fn progress(&self, progress: Progress) {
        lock(&self.queue).progress = Some(progress);
        // The steps are over, and the bar must be complete before whatever the cell prints next.
        if progress.step == progress.until {
            self.flush();
        }
    }
}
