//! The state of one rank: its communicator, device, recorder, counters and stop flag.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use candle_core::{Device, Tensor};
use parking_lot::Mutex;
use rankbook_collective::{Communicator, Departure, Error, Timing, shm};
use rankbook_events::{Deadlock, Event, RunId};

use super::Servers;
use super::gradient_hooks::GradientHooks;
use super::recorder::NoticePrinter;
use super::stopwatch::Stopwatch;
use crate::core::command_queue::CommandQueue;
use crate::core::communication_costs::CommunicationCosts;
use crate::core::recorder::Recorder;
use crate::core::sharded_weights::Gathered;

/// The details of an error that rankbook raised. They are kept here because candle's error type carries only text.
#[derive(Clone, Debug)]
pub struct RaisedError {
    pub message: String,
    pub cause: ErrorCause,
    pub caller: &'static Location<'static>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ErrorCause {
    /// Another rank failed, and this one was released from waiting for it.
    PeerFailed,
    Interrupted,
    Deadlock(Deadlock),
    Other,
}

/// The run that collectives are recorded in, and the step if one is under way.
#[derive(Clone, Copy, Default)]
pub(crate) struct RunPosition {
    pub(crate) run: Option<RunId>,
    pub(crate) step: Option<u64>,
}

/// How the trainer treats the gradients of the backward pass that is under way.
#[derive(Clone, Copy)]
pub(crate) struct PassWeight {
    /// The factor by which they are multiplied as they are added up.
    pub(crate) factor: f64,
    /// Whether the update follows this pass.
    pub(crate) is_last: bool,
}

impl PassWeight {
    /// Runs `backward` with this as the context's weight.
    pub(crate) fn during<T>(self, context: &Context, backward: impl FnOnce() -> T) -> T {
        struct Clear<'a>(&'a Context);
        impl Drop for Clear<'_> {
            fn drop(&mut self) {
                *self.0.pass_weight.lock() = None;
            }
        }
        *context.pass_weight.lock() = Some(self);
        let _even_on_panic = Clear(context);
        backward()
    }
}

pub struct Context {
    pub communicator: Communicator,
    pub device: Device,
    pub command_queue: CommandQueue,
    pub servers: Arc<Servers>,
    pub(crate) costs: Mutex<CommunicationCosts>,
    pub(crate) stopwatch: Stopwatch,
    pub(crate) gradient_hooks: GradientHooks,
    pub(crate) gathered: Gathered,
    pub(crate) recorder: Arc<dyn Recorder>,
    pub(crate) position: Mutex<RunPosition>,
    pub(crate) pass_weight: Mutex<Option<PassWeight>>,
    /// Counts the collectives in which the calls of the whole world did not match.
    pub(crate) mismatches: AtomicU64,
    pub(crate) collective_count: AtomicU64,
    /// Counts the steps whose gradients were thrown away, because they were skipped or failed.
    pub(crate) discarded_steps: AtomicU64,
    pub(crate) newest_trainer_steps: Mutex<Option<u64>>,
    pub(crate) replaying: AtomicBool,
    /// Whether the running cell has called `is_replaying`, so that its replay may do less than it did.
    pub(crate) has_asked_if_replaying: AtomicBool,
    /// Whether this step has made a collective whose backward function may make another.
    pub(crate) has_backward_collectives: AtomicBool,
    stop: AtomicBool,
    raised: Mutex<Option<RaisedError>>,
}

static PROCESS_CONTEXT: OnceLock<Arc<Context>> = OnceLock::new();

thread_local! {
    static THREAD_CONTEXT: RefCell<Option<Arc<Context>>> = const { RefCell::new(None) };
}

impl Context {
    pub(crate) fn new(communicator: Communicator, device: Device, recorder: Arc<dyn Recorder>) -> Arc<Self> {
        Arc::new(Self {
            communicator,
            device,
            command_queue: CommandQueue::default(),
            servers: Arc::default(),
            costs: Mutex::default(),
            stopwatch: Stopwatch::default(),
            gradient_hooks: GradientHooks::default(),
            gathered: Gathered::default(),

            recorder,
            position: Mutex::default(),
            pass_weight: Mutex::default(),
            mismatches: AtomicU64::new(0),
            collective_count: AtomicU64::new(0),
            discarded_steps: AtomicU64::new(0),
            newest_trainer_steps: Mutex::default(),
            replaying: AtomicBool::new(false),
            has_asked_if_replaying: AtomicBool::new(false),
            has_backward_collectives: AtomicBool::new(false),
            stop: AtomicBool::new(false),
            raised: Mutex::default(),
        })
    }

    /// Makes this the context of every thread in the process, including those that a cell starts.
    pub fn install_for_process(self: &Arc<Self>) {
        PROCESS_CONTEXT.get_or_init(|| self.clone());
    }

    /// Makes this the context of the calling thread only.
    pub fn install_for_thread(self: &Arc<Self>) {
        THREAD_CONTEXT.set(Some(self.clone()));
    }

    /// Returns the installed context. With none, as in doc tests, it makes a world of one rank that records nothing.
    pub(crate) fn current() -> Arc<Self> {
        let single_rank = || {
            let memory = shm::create_memory().expect("a process can have anonymous memory");
            Self::new(
                shm::connect(memory, 0, 1).expect("one rank's memory is small"),
                Device::Cpu,
                Arc::new(NoticePrinter),
            )
        };
        THREAD_CONTEXT.with_borrow(Clone::clone).unwrap_or_else(|| PROCESS_CONTEXT.get_or_init(single_rank).clone())
    }

    /// Sets the stop flag. While it is set on any rank, training stops after each step.
    pub fn set_stop(&self, stop: bool) {
        self.stop.store(stop, SeqCst);
        if stop {
            self.command_queue.close();
        }
    }

    pub(crate) fn wants_stop(&self) -> bool {
        self.stop.load(SeqCst)
    }

    /// Returns the newest trainer's step count. Unlike the trainer itself, this may be used from any thread.
    pub fn newest_trainer_steps(&self) -> Option<u64> {
        *self.newest_trainer_steps.lock()
    }

    pub fn take_raised(&self) -> Option<RaisedError> {
        self.raised.lock().take()
    }

    #[track_caller]
    pub(crate) fn raise(&self, cause: ErrorCause, message: String) -> candle_core::Error {
        *self.raised.lock() = Some(RaisedError { message: message.clone(), cause, caller: Location::caller() });
        candle_core::Error::Msg(message)
    }

    #[track_caller]
    pub(crate) fn interrupted(&self, message: impl Into<String>) -> candle_core::Error {
        self.raise(ErrorCause::Interrupted, message.into())
    }

    /// Records the timing of a collective that succeeded, or raises its error.
    #[track_caller]
    pub(crate) fn record_or_raise<T>(&self, outcome: rankbook_collective::Result<(T, Timing)>) -> crate::Result<T> {
        if let Err(Error::Mismatch { calls }) = &outcome
            && calls.iter().map(|(ranks, _)| ranks.len()).sum::<usize>() == self.world_size()
        {
            self.mismatches.fetch_add(1, SeqCst);
        }
        match outcome {
            Ok((value, timing)) => {
                let run = self.position.lock().run;
                if let Some((run, timing)) = run.zip(timing) {
                    self.costs.lock().add_collective(&timing);
                    self.recorder.event(run, Event::Collective(timing));
                }
                Ok(value)
            }
            Err(error @ Error::PeerLeft { departure: Departure::Failed | Departure::Lost, .. }) => {
                Err(self.raise(ErrorCause::PeerFailed, error.to_string()))
            }
            Err(error) => {
                Err(self.raise(error.deadlock().map_or(ErrorCause::Other, ErrorCause::Deadlock), error.to_string()))
            }
        }
    }

    /// Waits until the device is idle, and then records the collectives that ran on it or raises their error.
    #[track_caller]
    pub fn wait_for_device(&self) -> crate::Result<()> {
        let waited = self.stopwatch.while_blocked(|| {
            let timings = self.communicator.wait_for_device()?;
            #[cfg(feature = "cuda")]
            self.stopwatch.note_device_idle();
            Ok((timings, None))
        });
        self.record_or_raise(waited)?.into_iter().try_for_each(|timing| self.record_or_raise(Ok(((), Some(timing)))))
    }

    /// Waits for the device, and reads flat f64 tensors in one copy. It fails if the step used an invalid index.
    #[track_caller]
    pub(crate) fn read_from_device(&self, tensors: &[&Tensor]) -> crate::Result<Vec<f64>> {
        #[cfg(feature = "cuda")]
        if self.device.is_cuda() {
            return crate::core::gpu::indices::read_with_checks(&self.device, tensors, || self.wait_for_device());
        }
        Tensor::cat(tensors, 0)?.to_vec1()
    }

    /// Shows a message that is the same on every rank, so only rank 0 sends it.
    pub(crate) fn notice(&self, text: String) {
        if self.rank() == 0 {
            self.recorder.notice(text);
        }
    }

    pub(crate) fn rank(&self) -> usize {
        self.communicator.world().rank()
    }

    pub(crate) fn world_size(&self) -> usize {
        self.communicator.world().size()
    }
}

/// Returns this rank's number, counted from 0.
pub fn rank() -> usize {
    Context::current().rank()
}

/// Returns the number of ranks.
pub fn world_size() -> usize {
    Context::current().world_size()
}

/// Returns the device that this rank computes on.
pub fn device() -> Device {
    Context::current().device.clone()
}
