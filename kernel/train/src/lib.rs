//! Data-parallel, mixed-precision training on candle.
//!
//! Cells see [`prelude`]. The rank's loop, and tests that give each thread a rank, use [`context`] and
//! [`recovery`].

mod checkpoint;
pub mod context;
mod data;
#[cfg(feature = "cuda")]
pub mod gpu;
mod gradients;
mod group;
mod kernels;
mod loss_scale;
mod memory;
mod nn;
mod optimizer;
mod params;
mod random;
pub mod recovery;
mod stopwatch;
#[cfg(test)]
mod tests;
mod trainer;

/// What every cell has in scope.
pub mod prelude {
    pub use candle_core::{self, DType, Device, Module, Tensor};
    pub use candle_nn::{self, VarBuilder};
    pub use rankbook_collective::Reduce;

    pub use crate::Result;
    pub use crate::checkpoint::Checkpoints;
    pub use crate::context::{device, rank, world_size};
    pub use crate::data::{Batch, Dataset, Loader, datasets};
    pub use crate::group::{Group, world};
    pub use crate::loss_scale::LossScale;
    pub use crate::nn::{Mlp, accuracy, cross_entropy};
    pub use crate::optimizer::{AdamW, Sgd};
    pub use crate::params::{Params, Precision};
    pub use crate::recovery::is_replaying;
    pub use crate::trainer::{StepOutcome, Trainer, TrainerBuilder};
}

/// The result of everything that can fail, so that `?` works alike in a cell, a loss and a `Module`.
pub type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

/// Like candle's `bail!`, but with no backtrace in the text: these messages are about the user's code.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(candle_core::Error::Msg(format!($($message)*)))
    };
}
use refuse;

/// A cell may panic at any point, and the next cell must still work.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
