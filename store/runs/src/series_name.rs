//! The keys of a run's series.
//!
//! Invariant: these are stored by position, so variants are only ever added at the end.

use rankbook_events::{CollectiveOp, Phase};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Name {
    /// A series that users know by this name, with values for each rank.
    ByRank(String),
    /// A series that users know by this name, with one value for the whole run.
    Whole(String),
    OfRank(OfRank),
    OfRun(OfRun),
    Calls(CallClass, CallFigure),
    /// The greatest magnitude in a tensor's scaled gradient, on any rank. Only sampled steps have it.
    GradientMax(String),
    /// The greatest share of that gradient that underflows f16, on any rank.
    Underflow(String),
    /// A figure of one parameter. Only sampled steps have it.
    Tensor(LayerFigure, String),
    /// The same figure of all the parameters of a block, such as `model.layers.3`, taken as one vector.
    Block(LayerFigure, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LayerFigure {
    /// The norm of the update, divided by that of the weights before it.
    UpdateRatio,
    GradientNorm,
    WeightNorm,
}

impl LayerFigure {
    pub const ALL: [Self; 3] = [Self::UpdateRatio, Self::GradientNorm, Self::WeightNorm];

    pub fn title(self) -> &'static str {
        match self {
            Self::UpdateRatio => "update / weight",
            Self::GradientNorm => "gradient norm",
            Self::WeightNorm => "weight norm",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::UpdateRatio => "update_ratio",
            Self::GradientNorm => "grad_norm",
            Self::WeightNorm => "weight_norm",
        }
    }
}

/// The milliseconds that one rank spent in a part of each step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OfRank {
    Phase(Phase),
    /// The time outside collectives.
    Work,
    /// The time in collectives, beyond that of the rank that came last.
    Wait,
    /// The time in collectives while the backward pass went on. Only steps with some overlap have it.
    Overlap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OfRun {
    /// The mean is not finite if any rank's loss is not.
    MeanLoss,
    /// These three cover only the finite losses, and exist only in a run of more than four ranks.
    LowestLoss,
    MedianLoss,
    HighestLoss,
    /// The step time of the slowest rank.
    StepUs,
    /// This and `WaitUs` are sums over the step's collectives.
    TransferUs,
    WaitUs,
    /// The time that the step takes in a replay.
    PaceUs,
    /// The number of the rank that came last to the call with the longest wait.
    LastRank,
    /// Only skipped steps have it: 0 for the origin reduce, 1 for backward and 2 for forward.
    Skipped,
}

/// Collectives of one operation, one number of ranks and about one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallClass {
    pub op: CollectiveOp,
    /// The number of bits in the call's count of bytes.
    pub magnitude: u8,
    pub ranks: u32,
}

/// A figure about one class's calls in one step.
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

    /// The name in an export, such as `loss` or `layers/grad_norm/head.weight`.
    pub(crate) fn exported(&self) -> Option<String> {
        match self {
            Self::Tensor(figure, tensor) => Some(format!("layers/{}/{tensor}", figure.name())),
            other => other.shown().map(String::from),
        }
    }

    /// Reads the name that `exported` gives to a figure of a parameter.
    pub(crate) fn of_exported_tensor(name: &str) -> Option<Self> {
        let (figure, tensor) = name.strip_prefix("layers/")?.split_once('/')?;
        LayerFigure::ALL
            .into_iter()
            .find(|it| it.name() == figure)
            .map(|figure| Self::Tensor(figure, tensor.to_owned()))
    }

    pub fn shown(&self) -> Option<&str> {
        if let Self::ByRank(name) | Self::Whole(name) = self { Some(name) } else { None }
    }
}
