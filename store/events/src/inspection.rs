//! The result of `:inspect`, which runs a step again. The store keeps these types by position.

use serde::{Deserialize, Serialize};

use crate::Origin;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub step: u64,
    pub verdict: Verdict,
    /// Whether the step gave the same result as the first time, if that is known.
    pub repeats: Option<bool>,
    /// Where a value first stopped being finite, or `None` if the step is finite.
    pub origin: Option<Origin>,
    /// The ranks on which the step is not finite, or has a loss spike.
    pub ranks: Vec<u32>,
    pub first: Option<FirstFault>,
    /// The rows that are not finite by themselves or, in a finite step, the rows with the highest loss.
    pub rows: Vec<SuspectRow>,
    /// Too many rows fail for any of them to be the cause.
    pub many_rows: bool,
    pub median_row_loss: Option<f32>,
    pub loss_scale: f32,
    /// The highest loss scale at which the step is finite, found by repeated halving.
    pub finite_at_scale: Option<f32>,
    /// Whether the step is finite in f32. It is `None` if the run is in f32 already, or has no `loss_with`.
    pub finite_in_f32: Option<bool>,
    /// Whether the same rows fail on another rank. It is `None` if there is only one rank.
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
    /// The step does not repeat, so the cause lies outside the trainer's state.
    Unknown,
    /// The model had fitted its rows, and the optimizer has since thrown it off.
    Unstable,
}

/// The first tensor of a step that is not finite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstFault {
    pub role: Role,
    /// The name of the column or parameter. For a computed value, it is the nearest parameter before it.
    pub name: Option<String>,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub nans: u64,
    pub infinities: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Column,
    Parameter,
    Value,
    Gradient,
    /// A value that this operation has computed from finite inputs.
    ValueOf(Operation),
    /// A gradient that has passed through this operation, where its slope is not finite.
    GradientThrough(Operation),
    /// A column, in which the same feature is at fault in many rows.
    Feature(Feature),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    /// The name of candle's method.
    pub name: String,
    /// Where the user's code calls it, as in `cell 4, line 7`.
    pub line: Option<String>,
    pub hazard: Option<Hazard>,
}

/// An input for which an operation has no finite value or slope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hazard {
    /// The input of a `log` holds a 0, and all of it lies between 0 and 1.
    ZeroProbability,
    Zero,
    Negative,
    /// The input of an `exp` is too large.
    LargeExponent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feature {
    /// The feature's index in a flattened row.
    pub index: u64,
    /// The name of its field, if it was read from a table.
    pub field: Option<String>,
    /// The numbers of the batch's rows in which it is at fault, and of other features that are too.
    pub rows: u64,
    pub other_features: u64,
    /// Its greatest magnitude, which may be NaN or infinite.
    pub magnitude: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuspectRow {
    pub rank: u32,
    /// The row's index in the data set, from 0.
    pub row: u32,
    pub loss: Option<f32>,
    /// A column in which the row is an outlier, and the row's greatest magnitude in that column.
    pub oddity: Option<(String, f32)>,
}
