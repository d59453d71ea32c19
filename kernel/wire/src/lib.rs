//! Messages between the kernel and a rank. They carry commands, results and events, and tensors only in a recovery.
//!
//! The kernel builds the ranks' runtime from sources that it embeds, so both ends always have the same definitions.

mod frame;

use std::path::PathBuf;

pub use rankbook_events::{Deadlock, Departure};
use rankbook_events::{Event, Overflow, Progress, Reply, RunId, RunSetup, TrainerChange, TrainerCommand};
use serde::{Deserialize, Serialize};

pub use frame::{receive, receive_descriptor, send, send_descriptor};

/// The name of the runtime library's `extern "C" fn()` that a rank process runs until it exits.
///
/// Its standard input is a Unix socket to the kernel.
pub const RANK_ENTRY: &str = "rankbook_rank_main";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToRank {
    /// The first message. `gpu` is an ordinal among those that the rank sees. The rank answers `Done`.
    Join { rank: usize, size: usize, transport: Transport, gpu: Option<usize> },
    /// The first message to a parameter server. It takes only `ServerSocket` and `Status` after that.
    Serve { transport: Transport },
    /// The next byte carries a socket between a rank and a parameter server. A rank gets one for each server, in order.
    ServerSocket,
    /// Work for the rank's main thread, which answers `Done`.
    Do(Task),
    /// The answer to `CellEnded`: whether the cell worked on every rank, so that its variables are kept.
    Verdict { keep: bool },
    /// These ranks will make no more collective calls in this task.
    Departed(Vec<(usize, Departure)>),
    /// Stops training after a step that all ranks agree on.
    Interrupt,
    /// A steering command. The rank carries it out after the next step, if its task takes one.
    TrainerCommand(TrainerCommand),
    /// Fails the collectives that are on the device.
    Abort,
    /// The rank answers with `Status`, even during a task.
    Status,
    /// Asks what the rank is waiting for. It answers with `Waiting`, even during a task.
    Probe { round: u64 },
}

/// How the ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// The byte after `Join` carries the descriptor of the memory.
    SharedMemory,
    Mpi,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Loads a compiled cell, and calls its function.
    Cell {
        library: PathBuf,
        function: String,
        lines: Vec<CellLines>,
        /// This number differs between any two cells, and is the same in a cell's replay.
        serial: u64,
        randomness: Randomness,
        replay: Option<Replay>,
    },
    /// Sends the state of all training to the kernel, as `StatePart` messages, before a recovery.
    ExportState,
    /// Keeps one rescued part before a replay, whose cells may need its weights.
    PreloadState(Vec<u8>),
    /// Restores one rescued part after a replay.
    Restore(Vec<u8>),
    /// Ends a recovery. The rank reports what it could not restore as `Unrestored`.
    FinishRecovery,
    /// Steps the newest trainer.
    Step { count: u64 },
    /// Steps the newest trainer under the profiler. A `Reply` has the profile.
    Profile { count: u64 },
    /// Trains the newest trainer up to step `until`. The progress bar begins at `from`.
    Train { from: u64, until: u64 },
    /// Carries out a steering command, such as a pause or a rewind, while the rank is not training.
    RunCommand(TrainerCommand),
    /// Saves the steps since the last checkpoints. A `Reply` says what is kept.
    Save {
        reason: SaveReason,
        /// Whether only this rank has the task, because another is lost or does not answer.
        is_alone: bool,
    },
    /// Resets the communicator, which forgets unfinished collectives.
    ResetCommunicator,
    /// Sends what is left of every run, and then ends the process.
    Exit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replay {
    /// All that this rank sent as `Journal` when the cell first ran.
    pub journal_entries: Vec<u8>,
    /// If the cell failed, its replay ends after it has built or changed a trainer this many times.
    pub stop_after: Option<usize>,
    /// If the cell lost a rank, its replay takes the held state where the memos end, and goes on training.
    pub goes_on: bool,
    /// Whether the cell built or changed a trainer.
    pub has_trainer_changes: bool,
}

/// What a cell's random numbers outside a step depend on. It is the same on every rank, and in the cell's replay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Randomness {
    /// The seed of `Tensor::rand` and `Tensor::randn`.
    pub seed: u64,
    /// The number of calls of `rand_uniform` and `rand_normal` so far, on the rank that has made the most.
    pub draws: u64,
}

/// Why the ranks are about to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SaveReason {
    /// The kernel ends, or starts other ranks with no model.
    Stop,
    Preemption,
    Recovery,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromRank {
    /// The cell's last statement has run. The rank waits for a `Verdict`.
    CellEnded,
    /// The value of the cell's final expression.
    Value(Value),
    /// A line for the user, about all ranks.
    Notice(String),
    /// Rank 0's answer to an `Order`.
    Reply(Reply),
    /// Rank 0's account of why a `:break` has stopped training.
    Halted {
        why: String,
        is_break: bool,
    },
    /// What the cell's calls on a trainer returned, which the kernel keeps for a [`Replay`].
    Journal {
        journal_entries: Vec<u8>,
        trainer_change: Option<TrainerChange>,
    },
    /// One part of the state that `Task::ExportState` asks for.
    StatePart(Vec<u8>),
    /// What a recovery could not restore, as lines for the user.
    Unrestored(Vec<String>),
    Progress(Progress),
    Stepped(Stepped),
    Status(Status),
    Waiting {
        round: u64,
        wait: Option<Wait>,
    },
    Record(Record),
    /// The rank is about to exit, since it can do no more. The text completes a sentence, as "lost its GPU to …" does.
    Exiting(String),
    Done(Done),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Text(String),
    Tensor(TensorView),
}

/// The summary of a tensor that a cell shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorView {
    /// The type and shape, as in `f32 [2, 3]`.
    pub kind: String,
    /// The values as text, or only those at the corners if the tensor is large.
    pub values: String,
    /// The minimum, mean and maximum of the finite values, if there are any.
    pub spread: Option<[f32; 3]>,
    pub not_finite: u64,
    /// The hash covers every value, so that tensors which differ where nothing is shown are not taken for equal.
    pub hash: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Done {
    pub failure: Option<Failure>,
    /// Whether a collective was left unfinished, so that all ranks need `Task::ResetCommunicator`.
    pub needs_communicator_reset: bool,
    /// The step count of the newest trainer.
    pub steps: Option<u64>,
    /// This rank's count for [`Randomness::draws`].
    pub draws: u64,
    /// Whether the task was a cell whose own code read weights that had been trained or loaded.
    pub has_read_weights: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
    pub deadlock: Option<Deadlock>,
    /// Where the error or panic was raised.
    pub place: Option<Place>,
    /// The line of the running cell on which the statement that failed begins.
    pub statement: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    Panic,
    Error,
    /// The rank was only waiting for one that failed or was lost.
    PeerFailed,
    Interrupted,
}

/// A line of source. Every cell is compiled from a file of one name, so only the library tells cells apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub library: Option<PathBuf>,
    pub file: String,
    pub line: u32,
}

/// The file that evcxr generates for each library, as the compiler names it.
pub const GENERATED_FILE: &str = "cell/src/lib.rs";

/// Some lines of a library's generated file, and the place in a cell where they begin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CellLines {
    pub generated: std::ops::Range<u32>,
    pub cell: u64,
    pub first_line: u32,
}

impl CellLines {
    /// Returns the cell's line for a generated one, if that is among these.
    pub fn line_of(&self, generated: u32) -> Option<u32> {
        self.generated.contains(&generated).then(|| self.first_line + generated - self.generated.start)
    }
}

/// One rank's view of one step of a `Task::Step`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stepped {
    pub step: u64,
    pub loss: f32,
    /// The loss scale that the step used, and the one that the next step will use.
    pub scales: (f32, f32),
    pub overflow: Option<Overflow>,
    pub is_skipped: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub host: String,
    pub pid: u32,
    pub device: String,
    pub resident_bytes: u64,
    pub gpu_bytes: Option<u64>,
    /// The step count of the newest trainer.
    pub steps: Option<u64>,
    pub collective: Option<String>,
}

/// The collective that a rank waits in: one that another rank has not entered, or one that is still on the device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub call: String,
    /// This number differs between any two calls of this rank.
    pub serial: u64,
    /// The rank that is waited for, or `None` if every rank has entered the call and it is on the device.
    pub for_rank: Option<usize>,
    /// How many times the rank has checked and found another absent from this call.
    pub looks: u64,
    pub seconds: u64,
}

/// A part of a run's history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// The run has begun.
    Begin { run: RunId, setup: RunSetup },
    /// The rank's next events.
    Events { run: RunId, events: Vec<Event> },
    /// The step at which this rank's last attempt failed, or `None` once a later one has worked.
    Failing { run: RunId, step: Option<u64> },
    /// The rank will send nothing more for this run.
    End { run: RunId },
}
