//! What the Python package sends. Each message is a line of JSON. No run stores these, so their form may change.

use std::collections::BTreeMap;
use std::fmt;

use rankbook_events::{CollectiveOp, Phases};
use serde::{Deserialize, Serialize};

/// The first line of a connection.
#[derive(Deserialize)]
pub(crate) enum Opening {
    /// A rank has started, and its messages follow.
    Hello(Hello),
    /// Rank 0 asks for the address at which other hosts reach its recorder. The reply is a [`Leader`].
    Listen,
    /// A process has learnt how one of its children ended. A negative code is a signal.
    Reaped { pid: u32, code: i32 },
    /// Something cannot be recorded.
    Warning(String),
}

#[derive(Clone, Deserialize)]
pub(crate) struct Hello {
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    pub(crate) pid: u32,
    pub(crate) host: String,
    pub(crate) backend: String,
    pub(crate) pytorch: String,
    /// The process id of the torchrun that has started the rank, and that would start it again.
    pub(crate) torchrun: Option<u32>,
    pub(crate) leader: Option<Leader>,
}

/// The recorder on rank 0's host, which writes the run.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Leader {
    pub(crate) hosts: Vec<String>,
    pub(crate) port: u16,
    pub(crate) secret: String,
}

#[derive(Deserialize)]
pub(crate) enum Message {
    /// This comes before the first step.
    Setup(Setup),
    Step(Box<StepReport>),
    Log {
        step: u64,
        name: String,
        value: Float,
    },
    Status(Status),
    /// This many messages were dropped so that training would not wait.
    Missing(u64),
    /// The rank's run has ended, usually because Python is about to exit.
    Goodbye(Goodbye),
    /// The rank's recorder adds this when the socket closes. It has the rank's last calls, the newest last.
    Closed(Vec<IssuedCall>),
    /// The rank's recorder adds this last. It has the exit code or minus the signal, if the rank's parent has told it.
    Exited(Option<i32>),
}

/// A number that may not be finite. It is sent as text, since JSON has no NaN.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Float(pub(crate) f64);

impl TryFrom<String> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

#[derive(Deserialize)]
pub(crate) struct Setup {
    pub(crate) device: String,
    pub(crate) precision: String,
    pub(crate) has_scaler: bool,
    pub(crate) optimizers: Vec<String>,
    pub(crate) hyperparameters: Vec<(String, String)>,
    pub(crate) versions: Vec<(String, String)>,
    pub(crate) models: Vec<String>,
    pub(crate) parameters: u64,
    /// The count of updates that the optimizer has loaded from a checkpoint.
    pub(crate) updates_before: u64,
}

#[derive(Default, Deserialize)]
pub(crate) struct StepReport {
    pub(crate) step: u64,
    pub(crate) loss: Option<Float>,
    pub(crate) lr: Option<Float>,
    pub(crate) scale: Option<Scale>,
    pub(crate) gradients: Option<Gradients>,
    pub(crate) layers: Vec<LayerReport>,
    pub(crate) gradient_jumps: Vec<(String, f32)>,
    /// The sum of this rank's own gradients. It is `None` if the backward pass has reduced nothing.
    pub(crate) sum_before_reduction: Option<Float>,
    /// These are of the weights after the step before this one.
    pub(crate) checksums: Vec<(String, i64)>,
    pub(crate) ended_us: u64,
    pub(crate) duration_us: u64,
    pub(crate) phases: Phases,
    pub(crate) calls: Vec<TimedCall>,
}

#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Scale {
    pub(crate) used: Float,
    pub(crate) next: Float,
    pub(crate) is_skipped: bool,
}

/// A rank's gradients after the reduction, and before unscaling and clipping.
#[derive(Deserialize)]
pub(crate) struct Gradients {
    /// The sum of the squares of the plain tensors.
    pub(crate) squares: Float,
    /// This rank's share of the sum of the squares of the DTensors.
    pub(crate) shard_squares: Float,
    pub(crate) not_finite: Vec<String>,
    /// Each tensor's name, greatest magnitude and share of underflows, in the steps that are sampled.
    pub(crate) ranges: Vec<(String, Float, f32)>,
}

/// The norms of the part of a parameter that a rank holds. The gradient is still scaled.
#[derive(Deserialize)]
pub(crate) struct LayerReport {
    pub(crate) tensor: String,
    pub(crate) depth: u32,
    /// The number of ranks that hold this same part, if that is known.
    pub(crate) replicas: Option<u32>,
    pub(crate) lr: Float,
    pub(crate) gradient_norm: Float,
    pub(crate) weight_and_update_norms: Option<[Float; 2]>,
}

#[derive(Deserialize)]
pub(crate) struct TimedCall {
    pub(crate) op: CollectiveOp,
    pub(crate) bytes: u64,
    pub(crate) group: u64,
    pub(crate) sequence: u64,
    pub(crate) is_leader: bool,
    pub(crate) is_in_step: bool,
    pub(crate) duration_ns: u64,
}

/// A call that a rank has made. The ranks' calls that have the same group and sequence number are meant to meet.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct IssuedCall {
    pub(crate) op: Op,
    pub(crate) bytes: u64,
    pub(crate) group: u64,
    pub(crate) sequence: u64,
    pub(crate) step: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Op {
    Send,
    Recv,
    #[serde(untagged)]
    Collective(CollectiveOp),
}

impl fmt::Display for IssuedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = rankbook_runs::text::bytes(self.bytes);
        match self.op {
            Op::Send => write!(f, "send of {size}"),
            Op::Recv => write!(f, "recv of {size}"),
            Op::Collective(CollectiveOp::Barrier) => write!(f, "barrier"),
            Op::Collective(op) => write!(f, "{op} of {size}"),
        }
    }
}

/// Where a rank is. It says so once a second.
#[derive(Default, Deserialize)]
pub(crate) struct Status {
    /// The count of calls that the rank has made in each group.
    pub(crate) issued: Vec<(u64, u64)>,
    /// The calls that have lasted for over a second, the oldest first.
    pub(crate) waits: Vec<Wait>,
    /// The rank's last calls, the newest last. They are sent only while it waits.
    pub(crate) recent: Vec<IssuedCall>,
    /// The file and the line that the main thread is at.
    pub(crate) place: String,
    pub(crate) gauges: BTreeMap<String, f32>,
}

#[derive(Deserialize)]
pub(crate) struct Wait {
    pub(crate) call: IssuedCall,
    pub(crate) members: Vec<u32>,
    pub(crate) seconds: f32,
}

#[derive(Default, Deserialize)]
pub(crate) struct Goodbye {
    pub(crate) exception: Option<String>,
    /// The process has begun another run, so its exit code says nothing about this one.
    pub(crate) is_process_going_on: bool,
    pub(crate) is_interrupted: bool,
    /// A collective has failed on this rank, which usually means that another rank had gone.
    pub(crate) has_failed_collective: bool,
}
