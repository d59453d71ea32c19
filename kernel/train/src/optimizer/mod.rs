//! Update rules. An optimizer is only settings: its state is kept by the trainer, with the rest of a run's.

mod adamw;
mod ftrl;
mod own;
mod schedule;
mod sgd;

use candle_core::Tensor;

pub use adamw::AdamW;
pub use ftrl::Ftrl;
pub use own::Optimizer;
pub use schedule::Schedule;
pub use sgd::Sgd;

use crate::kernels::Weights;
use crate::{Result, refuse};

/// Cells cannot name this trait, so it is free to change.
pub trait Rule: std::fmt::Debug + 'static {
    /// Optimizers of one kind can take over each other's state. It is written into checkpoints.
    fn kind(&self) -> String;

    fn check(&self) -> Result<()>;

    fn initial_lr(&self) -> f64;

    /// How many f32 tensors of state each parameter has. They start at zero.
    fn moments(&self) -> usize;

    /// Changes the master and the working copy. `update` counts from 1.
    fn apply(&self, weights: &Weights<'_>, moments: &[Tensor], lr: f64, update: u64) -> Result<()>;

    /// Whether `apply` runs a user's code, which may fail half-way.
    fn can_fail(&self) -> bool {
        false
    }

    fn portable(&self) -> Option<Portable> {
        None
    }
}

/// The rules that a parameter server can run. It has none of a user's code.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub enum Portable {
    Sgd(Sgd),
    AdamW(AdamW),
    Ftrl(Ftrl),
}

impl Portable {
    pub(crate) fn rule(&self) -> &dyn Rule {
        match self {
            Self::Sgd(rule) => rule,
            Self::AdamW(rule) => rule,
            Self::Ftrl(rule) => rule,
        }
    }
}

fn check_not_negative(optimizer: &str, settings: &[(&str, f64)]) -> Result<()> {
    match settings.iter().find(|(_, value)| !(value.is_finite() && *value >= 0.0)) {
        Some((name, value)) => refuse!("{optimizer}: {name} is {value}, but it must be finite and at least 0"),
        None => Ok(()),
    }
}
