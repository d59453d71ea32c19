//! Everything beside the parameters that a run's future depends on.
//!
//! The place in the data and all randomness are functions of the count of steps, so they need no state of their own.

use std::collections::BTreeMap;

use candle_core::Tensor;

use crate::loss_scale::ScaleState;

pub(super) struct TrainerState {
    pub(super) steps: u64,
    pub(super) updates: u64,
    pub(super) lr: f64,
    pub(super) scale: ScaleState,
    /// The optimizer's flat f32 tensors, by parameter name.
    pub(super) moments: BTreeMap<String, Vec<Tensor>>,
}
