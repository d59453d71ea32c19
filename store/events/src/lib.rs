//! The types of what a run records. The store aggregates an [`Event`] and does not keep it, so its form may change.

mod departure;
mod inspection;
pub mod layers;
mod ranks;
pub mod series;
pub mod spike;
mod steering;
mod stored;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use departure::{Deadlock, Departure};
pub use inspection::{Feature, FirstFault, Hazard, Inspection, Operation, Role, SuspectRow, Verdict};
pub use ranks::RankSet;
pub use steering::{Action, Break, Reply, TrainerCommand};
pub use stored::{
    CollectiveOp, FusionPlan, Origin, Overflow, Phase, Placement, PlannedBucket, Resumption, ScaleChange,
};

/// A run's id, which is the same on its ranks, in its checkpoints and in the store. It displays as 12 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId(u64);

impl RunId {
    pub fn random() -> Self {
        use std::hash::BuildHasher;

        // The hasher's keys come from the system's source of randomness.
        Self(std::hash::RandomState::new().hash_one(std::time::SystemTime::now()) >> 16)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// Checks the name of a run, whether it comes from a trainer, an import or a rename.
pub fn check_run_name(name: &str) -> Result<(), String> {
    const MAX_BYTES: usize = 200;
    if name.trim().is_empty() || name.len() > MAX_BYTES || name == "latest" {
        return Err(format!("a run's name must have 1 to {MAX_BYTES} bytes, and cannot be `latest`"));
    }
    Ok(())
}

/// What is known about a run when its trainer is built.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunSetup {
    pub name: String,
    pub ranks: u32,
    pub backend: String,
    pub precision: String,
    pub scaling: Scaling,
    /// Whether the step is hand-written. The loss of such a run need not fall, as a GAN's does not.
    pub by_hand: bool,
    /// PyTorch's version, if this is a PyTorch job that `rankbook record` has recorded. Such a run has no kernel.
    pub pytorch: Option<String>,
    /// Further settings, as names and values for people to read.
    pub settings: Vec<(String, String)>,
    /// The user's own settings, and the values of `--param`.
    #[serde(default)]
    pub hyperparameters: Vec<(String, String)>,
    /// The name and the version of each library or tool that the run's results depend on.
    #[serde(default)]
    pub versions: Vec<(String, String)>,
}

/// How a run scales its loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scaling {
    #[default]
    Off,
    Fixed,
    Dynamic,
}

/// One fact from one rank. Steps count from 1. Facts about the whole run come from rank 0 alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// This rank's loss and timings in a step. It is sent after the step's other events, except gauges.
    Step(Step),
    /// This rank's step has no loss, so the one in its `Step` means nothing.
    NoLoss {
        step: u64,
    },
    /// What all ranks decided at a step.
    Decision(Decision),
    /// A value that the loss logged on this rank.
    Logged {
        step: u64,
        name: String,
        value: f32,
        /// If the value is a mean over counted labels, their number, in a unit that all ranks share.
        weight: Option<f32>,
    },
    Collective(Collective),
    Overflow(Overflow),
    ScaleChange(ScaleChange),
    /// The steps after this one use another loss.
    LossReplaced {
        after_step: u64,
    },
    /// This many events were dropped so that training would not wait.
    Missing {
        events: u64,
    },
    /// The host and device that this rank runs on from now on.
    Placed(Placement),
    /// A system metric such as memory use, sampled about once a second, after this step.
    Gauge {
        step: u64,
        name: String,
        value: f32,
    },
    /// The run continues from another run's state. This event comes before the first step.
    Resumed(Resumption),
    /// A sample of this rank's scaled gradients.
    Gradients {
        step: u64,
        ranges: Vec<GradientRange>,
    },
    /// This rank's share of a sample of the layers.
    Layers {
        step: u64,
        tensors: Vec<layers::TensorSample>,
    },
    /// The tensors whose gradient norms have jumped in this step, each with its factor over its usual norm.
    GradientJumps {
        step: u64,
        jumps: Vec<(String, f32)>,
    },
    /// Hashes that should differ between the ranks, since each should have its own rows. Only the first steps have them.
    Inputs {
        step: u64,
        rows_hash: Option<u64>,
        loss_hash: Option<u64>,
    },
    /// The loss has combined a column of `rows` values with a vector of as many, which gives every pair of them.
    Broadcast {
        step: u64,
        rows: u64,
        operation: Operation,
    },
    Planned(FusionPlan),
    /// The data set's indices of this rank's rows. They are sent only if the loss has jumped or is not finite.
    Rows {
        step: u64,
        rows: Vec<u32>,
    },
    /// A hash of each of this rank's master weights, after this step.
    Checksums {
        step: u64,
        hashes: Vec<(String, u64)>,
    },
    /// One result of `evaluate`, after this step.
    Evaluated {
        step: u64,
        name: String,
        value: f32,
    },
    /// A `:set` command has changed the run. `text` is the command as a user would type it.
    Set {
        after_step: u64,
        text: String,
    },
    /// This is sent instead of `Step` for a step that `:skip` has left out.
    SkippedByUser {
        step: u64,
    },
    /// Training is paused. No event marks its resumption, since the next step shows that.
    Paused {
        after_step: u64,
    },
    Inspected(Box<Inspection>),
    /// A checkpoint was attempted after this step. If it is incomplete, `failure` says why.
    Checkpoint {
        step: u64,
        failure: Option<String>,
    },
    /// Something that the kernel observed about this rank, which the rank could not report itself.
    KernelObservation(KernelObservation),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum KernelObservation {
    /// The steps that follow are taken by this cell.
    Cell {
        number: u64,
        text: String,
    },
    /// This cell ran before the next steps, and took none of them.
    EarlierCell {
        number: u64,
        text: String,
    },
    Output(String),
    /// The rank's process has ended. `how` completes a sentence about the rank, as in "was killed by SIGKILL".
    Lost {
        how: String,
        last_output: String,
        was_asked_for: bool,
    },
    /// A collective can never end, because of these ranks.
    Deadlock {
        ranks: Vec<u32>,
        evidence: String,
    },
    /// A collective has been waiting for these ranks.
    LongWait {
        ranks: Vec<u32>,
        seconds: u64,
        evidence: String,
    },
    WaitOver,
    /// A panic or an error on these ranks has ended this step, or a hook after it.
    StepFailed {
        step: u64,
        ranks: Vec<u32>,
        evidence: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GradientRange {
    pub tensor: String,
    /// The greatest magnitude of any element, or infinity if any element is not finite.
    pub max: f32,
    /// The share of the nonzero elements that are below f16's smallest normal number.
    pub underflow: f32,
}

/// The milliseconds that a step spent in each [`Phase`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Phases {
    pub wall: [f32; 5],
    /// The same times without the waits for a CPU core, if the system reports those.
    pub net: Option<[f32; 5]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub step: u64,
    /// The unscaled loss, averaged over the step's batches.
    pub loss: f32,
    /// This rank's weight in the mean of the ranks' losses.
    pub weight: f32,
    /// The number of tokens in this rank's rows, without padding. It is 0 unless the data is text.
    pub tokens: u32,
    /// Whether the loss is a plain cross-entropy of tokens, whose exponential is a perplexity.
    pub has_perplexity: bool,
    /// When the step ended, by this rank's monotonic clock, from the start of the run.
    pub ended_us: u64,
    pub duration_us: u64,
    pub phases: Phases,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub step: u64,
    pub updated: bool,
    /// The scale that the step used.
    pub loss_scale: f32,
    pub lr: f32,
    /// The gradient's norm before clipping.
    pub grad_norm: f32,
}

/// One rank's time in one collective.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collective {
    /// The step that made the call, or `None` for a call between steps.
    pub step: Option<u64>,
    pub op: CollectiveOp,
    pub id: CallId,
    /// Calls that have the same purpose have the same tag.
    pub tag: u64,
    /// This is true on exactly one rank of the group, so that a call is counted once.
    pub leader: bool,
    /// The size of the whole array.
    pub bytes: u64,
    pub duration_ns: u64,
}

/// A call's id is the same on every rank that takes part, so their times can be compared with no shared clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallId {
    pub group: u64,
    pub lane: Lane,
    pub sequence: u64,
}

/// Calls are ordered within a lane. Gradient buckets have their own, so they never interleave with a model's calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Lane {
    Model,
    Buckets,
}

/// How far a call of `Trainer::run` has come. It is shown, not stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub run: RunId,
    /// The trainer's count of steps when the call began.
    pub from: u64,
    pub step: u64,
    pub until: u64,
    pub updates: u64,
    /// The loss, averaged over the ranks.
    pub loss: f32,
    pub loss_scale: Option<f32>,
    /// The rate since the call began or was last resumed.
    pub steps_per_second: f64,
    /// `stop_early` has ended training before `until`.
    pub has_stopped_early: bool,
}

impl Progress {
    pub fn is_done(&self) -> bool {
        self.step >= self.until || self.has_stopped_early
    }
}

/// A change to a trainer that stays in effect even if its cell fails, since the newest trainer does. It is not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TrainerChange {
    /// A trainer was built. A trainer is known by the id of its first run.
    Built(RunId),
    /// A trainer was changed by `set_loss` or `resume`.
    Changed(RunId),
}
