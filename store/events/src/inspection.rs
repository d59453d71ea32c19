//! What came of running a step again. The store keeps these types by position.

use serde::{Deserialize, Serialize};

use crate::Origin;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub step: u64,
    pub verdict: Verdict,
    /// Whether it went as it first did, where that is known.
    pub repeats: Option<bool>,
    /// `None` if the step is finite.
    pub origin: Option<Origin>,
    /// Those at which it is not finite, or has a spike.
    pub ranks: Vec<u32>,
    pub first: Option<FirstFault>,
    /// Those that are not finite by themselves or, in a finite step, those with the highest loss.
    pub rows: Vec<SuspectRow>,
    /// Too many rows fail for any of them to be the cause.
    pub many_rows: bool,
    pub median_row_loss: Option<f32>,
    pub loss_scale: f32,
    /// The highest scale, of those that halving gives, at which it is finite.
    pub finite_at_scale: Option<f32>,
    /// `None` in a run that is in f32 already, or has no `loss_with`.
    pub finite_in_f32: Option<bool>,
    /// Whether the same rows fail on another rank. `None` if there is no other.
    pub repeats_on_another_rank: Option<bool>,
}

/// What is at fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    #[default]
    Nothing,
    Data,
    Precision,
    Model,
    /// Only a run in f32 could tell.
    PrecisionOrModel,
    Device,
    /// Something outside the trainer's state, since the step does not repeat.
    Unknown,
}

/// The first tensor of a step that is not finite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstFault {
    pub role: Role,
    /// The column, the parameter, or for a value the nearest parameter before it.
    pub name: Option<String>,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub nans: u64,
    pub infinities: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Column,
    Parameter,
    Value,
    Gradient,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuspectRow {
    pub rank: u32,
    /// Its place in the data set, from 0.
    pub row: u32,
    pub loss: Option<f32>,
    /// A column in which it stands out, and its greatest size there.
    pub oddity: Option<(String, f32)>,
}
