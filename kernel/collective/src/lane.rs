//! Runs the calls of one lane in order, on the caller's thread or behind it, and times each.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use rankbook_events::{CallId, Collective, Lane};

use crate::monitor::lock;
use crate::{Backend, Buffer, Call, Error, Group, Memory, Monitor, Result};

type Job = Box<dyn FnOnce(&mut Runner) + Send>;

pub(crate) struct LaneEnd {
    lane: Lane,
    runner: Arc<Mutex<Runner>>,
    monitor: Arc<Monitor>,
    background: OnceLock<Sender<Job>>,
}

struct Runner {
    lane: Lane,
    backend: Box<dyn Backend>,
    monitor: Arc<Monitor>,
    calls_by_group: HashMap<u32, u64>,
}

impl LaneEnd {
    pub(crate) fn new(lane: Lane, backend: Box<dyn Backend>, monitor: Arc<Monitor>) -> Self {
        let runner = Runner { lane, backend, monitor: monitor.clone(), calls_by_group: HashMap::new() };
        Self { lane, runner: Arc::new(Mutex::new(runner)), monitor, background: OnceLock::new() }
    }

    pub(crate) fn run(&self, group: &Group, call: &Call, buffer: &mut dyn Buffer) -> Result<Collective> {
        self.monitor.note_queued(self.lane);
        self.monitor.while_blocked(|| lock(&self.runner).run(group, call, buffer))
    }

    pub(crate) fn start<B: Buffer + 'static>(&self, group: Group, call: Call, mut buffer: B) -> Pending<B> {
        self.monitor.note_queued(self.lane);
        let (done, result) = channel();
        let job = move |runner: &mut Runner| {
            let timing = runner.run(&group, &call, &mut buffer);
            let _ = done.send(timing.map(|timing| (buffer, timing)));
        };
        // If the thread is gone the job is dropped, which `Pending::wait` reports.
        let _ = self.background.get_or_init(|| self.spawn()).send(Box::new(job));
        Pending { result: Some(result), monitor: self.monitor.clone() }
    }

    pub(crate) fn reset(&self) -> Result<()> {
        let mut runner = lock(&self.runner);
        runner.calls_by_group.clear();
        runner.backend.reset()
    }

    fn spawn(&self) -> Sender<Job> {
        let (sender, jobs) = channel::<Job>();
        let runner = self.runner.clone();
        let serve = move || jobs.into_iter().for_each(|job| job(&mut lock(&runner)));
        let _ = std::thread::Builder::new().name("collectives".to_owned()).spawn(serve);
        sender
    }
}

impl Runner {
    fn run(&mut self, group: &Group, call: &Call, buffer: &mut dyn Buffer) -> Result<Collective> {
        let outcome = self.timed(group, call, buffer);
        self.monitor.note_over(self.lane);
        outcome
    }

    fn timed(&mut self, group: &Group, call: &Call, buffer: &mut dyn Buffer) -> Result<Collective> {
        call.check(group.size())?;
        let bytes = call.buffer_bytes(group.size());
        let began = Instant::now();
        if group.size() > 1 {
            if self.monitor.is_broken() {
                return Err(Error::Broken);
            }
            self.monitor.note_opened(self.lane, call, began);
            let outcome = buffer.lend(&mut |memory| {
                let Memory::Host(host) = &memory;
                if host.len() != bytes {
                    let rule = format!("the buffer holds {} bytes, but {call} needs {bytes}", host.len());
                    return Err(Error::BadArgument { op: call.op.kind(), rule });
                }
                self.backend.run(group, call, memory, &self.monitor)
            });

            if outcome.as_ref().is_err_and(Error::breaks_the_group) {
                self.monitor.abort();
            }
            outcome?;
        }
        let sequence = self.calls_by_group.entry(group.number).or_default();
        *sequence += 1;
        Ok(Collective {
            step: call.step,
            op: call.op.kind(),
            id: CallId { group: group.id(), lane: self.lane, sequence: *sequence },
            leader: group.rank() == 0,
            bytes: bytes as u64,
            duration_ns: began.elapsed().as_nanos() as u64,
        })
    }
}

/// A call that has been started. Dropping it aborts the call, and the communicator then needs a reset.
#[must_use]
pub struct Pending<B> {
    result: Option<Receiver<Result<(B, Collective)>>>,
    monitor: Arc<Monitor>,
}

impl<B> Pending<B> {
    pub fn wait(mut self) -> Result<(B, Collective)> {
        let outcome = self.result.take().and_then(|result| self.monitor.while_blocked(|| result.recv().ok()));
        outcome.unwrap_or_else(|| Err(Error::Backend("the thread that runs collectives has stopped".to_owned())))
    }
}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        if let Some(result) = self.result.take() {
            self.monitor.abort();
            // The call must be over before a reset, or it could pair with a later one.
            let _ = result.recv();
        }
    }
}
