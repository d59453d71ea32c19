//! The samples of each parameter's weight, gradient and update, and the rules for when they are taken.

use serde::{Deserialize, Serialize};

/// The ranks' rows are compared in this many steps at the start of a run.
pub const COMPARED_STEPS: u64 = 8;
/// A gradient has jumped if its norm is this many times its moving average.
pub const JUMP_FACTOR: f32 = 5.0;
/// A rank reports at most this many jumps in a step, the greatest first.
pub const MAX_JUMPS: usize = 3;

/// After the first 200 steps, the layers are sampled once in this many.
pub const INTERVAL: u64 = 50;

/// Whether the layers are sampled at this step. They are also sampled at a run's first update, and whenever the
/// learning rate has more than doubled since the last sample.
pub fn is_due(step: u64) -> bool {
    step.is_multiple_of(if step <= 200 { 10 } else { INTERVAL })
}

/// Sums of squares over the part of a parameter that one rank measures. The ranks' sums add up to the whole.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorSample {
    pub tensor: String,
    /// The tensors of a model are numbered from its input to its output.
    pub depth: u32,
    pub lr: f32,
    /// The gradient is unscaled, averaged over the ranks, and not yet clipped.
    pub gradient_squares: f64,
    /// The squares of the weights before the update, and of the update. A sparse table has none.
    pub weight_and_update_squares: Option<[f64; 2]>,
}
