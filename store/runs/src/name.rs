//! What a series is of.
//!
//! Invariant: these are stored by position, so variants are only ever added at the end.

use rankbook_events::{CollectiveOp, Phase};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Name {
    /// One that users know by this name, with a series for each rank.
    ByRank(String),
    /// The same, with one series for the whole run.
    Whole(String),
    OfRank(OfRank),
    OfRun(OfRun),
    Calls(CallClass, CallFigure),
    /// The greatest size in a tensor's scaled gradient, on any rank. Only sampled steps have it.
    GradientMax(String),
    /// The greatest share of that gradient that underflows f16, on any rank.
    Underflow(String),
}

/// Milliseconds of each step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OfRank {
    Phase(Phase),
    /// Outside collectives.
    Work,
    /// In collectives, beyond the time of the rank that came last.
    Wait,
    /// In collectives, while the backward pass went on. Only steps with some have it.
    Overlap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OfRun {
    /// Not finite if any rank's loss is not.
    MeanLoss,
    /// These three are of the finite losses, in a run of more than four ranks.
    LowestLoss,
    MedianLoss,
    HighestLoss,
    /// The slowest rank's.
    StepUs,
    /// Of a step's collectives together.
    TransferUs,
    WaitUs,
    /// The time that the step takes in a replay.
    PaceUs,
    /// The number of the rank that came last to the call with the longest wait.
    LastRank,
    /// Only skipped steps have it: 0 for the origin reduce, 1 for backward and 2 for forward.
    Skipped,
}

/// Collectives that are alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallClass {
    pub op: CollectiveOp,
    /// The number of bits in its count of bytes.
    pub magnitude: u8,
    pub ranks: u32,
}

/// Of one class's calls in one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CallFigure {
    Count,
    Bytes,
    TransferUs,
    WaitUs,
    /// The longest time that any rank spent in one of them.
    LongestUs,
    LastRank,
}

impl Name {
    pub(crate) fn is_by_rank(&self) -> bool {
        matches!(self, Self::ByRank(_) | Self::OfRank(_))
    }

    pub fn shown(&self) -> Option<&str> {
        if let Self::ByRank(name) | Self::Whole(name) = self { Some(name) } else { None }
    }
}
