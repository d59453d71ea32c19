//! The trait through which a rank sends events and messages to its kernel.

use std::panic::Location;

use rankbook_events::{Event, Progress, Reply, RunId, RunSetup, TrainerChange};

/// Receives a rank's events and messages. By default each method ignores them.
///
/// A method that is called between two steps of `trainer.run` must not wait for a disk or a peer.
pub trait Recorder: Send + Sync {
    fn begin(&self, _run: RunId, _setup: RunSetup) {}
    fn event(&self, _run: RunId, _event: Event) {}
    /// Reports the step whose last attempt failed, or `None` once a later attempt has succeeded.
    fn set_failing_step(&self, _run: RunId, _step: Option<u64>) {}
    fn end(&self, _run: RunId) {}
    /// Is called after every step of `run`, so it must be cheap. Only the newest value need be shown.
    fn progress(&self, _progress: Progress) {}
    /// Shows the user a line that concerns all ranks.
    fn notice(&self, _text: String) {}
    /// Answers the oldest command that has no answer yet.
    fn reply(&self, _reply: Reply) {}
    /// Says why training has stopped at a `:break`.
    fn halted(&self, _why: String, _is_break: bool) {}
    /// Stores more of the running cell's journal outside this rank, so that a replay has it even if the rank dies.
    fn append_journal(&self, _entries: Vec<u8>, _trainer_change: Option<TrainerChange>) {}
    /// Reports that `:recover` has finished. `unrestored` has a line for each thing that it could not restore.
    fn restored(&self, _unrestored: Vec<String>) {}
    /// Names a line as the user knows it. It returns `None` for a line of rankbook or of candle.
    fn describe_line(&self, caller: &Location<'_>) -> Option<String> {
        Some(format!("{}:{}", caller.file(), caller.line()))
    }
}

/// Prints notices and records nothing. It serves code that runs with no kernel, such as doc tests.
pub(super) struct NoticePrinter;

impl Recorder for NoticePrinter {
    fn notice(&self, text: String) {
        eprintln!("{text}");
    }
}
