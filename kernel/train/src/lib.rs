//! Parallel, mixed-precision training on candle.
//!
//! Everything that a cell has in scope is in [`prelude`]. A first model needs four of its types:
//!
//! - [`Params`](prelude::Params) holds the weights, and chooses their precision.
//! - [`Dataset`](prelude::Dataset) holds the rows, and a [`Loader`](prelude::Loader) divides each batch among the ranks.
//! - [`Trainer`](prelude::Trainer) takes the steps. [`TrainerBuilder`](prelude::TrainerBuilder) lists its options.
//!
//! [`rank`] is for the process that runs the cells, and a cell has no use for it.

// The modules are layers, and each uses only those below it: `core`; `model` and `data`; `train`; `debug`; `recovery`; `api`.

mod api;
mod core;
mod data;
mod debug;
mod model;
mod recovery;
#[cfg(test)]
mod tests;
mod train;

/// What the loop of a rank process or a parameter server calls.
pub mod rank {
    pub use crate::api::{commands, new_context};
    pub use crate::core::context::{Context, ErrorCause};
    pub use crate::core::forward_context::{draws, set_draws};
    pub use crate::core::free_memory::free_bytes;
    #[cfg(feature = "cuda")]
    pub use crate::core::gpu;
    pub use crate::core::recorder::Recorder;
    pub use crate::core::server_connections::ServerConnection;
    pub use crate::recovery::{Restorer, export_state, journal, preloaded, versions};
    pub use crate::train::parameter_server::ParameterServer;
}

#[doc(hidden)]
pub use api::extension;

/// What every cell has in scope.
pub mod prelude {
    pub use candle_core::{self, DType, Device, Module, Tensor};
    pub use candle_nn::{self, VarBuilder};
    pub use rankbook_collective::Reduce;

    pub use crate::Result;
    pub use crate::api::{Profile, SavedState, ShardedModel, Trainer, TrainerBuilder};
    pub use crate::core::activation_checkpoint::{Checkpointed, activation_checkpoint};
    pub use crate::core::context::{device, rank, world_size};
    pub use crate::core::forward_context::inference;
    pub use crate::core::group::{Gather, Group, MiniStepGather, Packing, world};
    pub use crate::core::random::{Random, rand_normal, rand_uniform};
    pub use crate::data::{
        Batch, Dataset, Fake, ImagePipeline, Loader, Preprocessor, PreprocessorBuilder, Records, Table, datasets,
    };
    pub use crate::model::nn::{
        Attention, BatchNorm, Conv2d, CrossEntropy, Embedding, EmbeddingBuilder, LayerNorm, Linear, Mlp, RmsNorm,
        Slice, Target, accuracy, attention, avg_pool2d, binary_cross_entropy, causal_mask, cross_entropy, dropout,
        grouped_query_attention, masked_mean, max_pool2d, multi_head_attention, relu, softmax, with_count,
    };
    pub use crate::model::params::{Lora, Params, Precision, pretrained_file};
    pub use crate::model::shard::{Sharded, Shards};
    pub use crate::recovery::is_replaying;
    pub use crate::train::checkpoint::Checkpoints;
    pub use crate::train::gradients::{CostModel, Fusion, Reducer};
    pub use crate::train::loss_scale::LossScale;
    pub use crate::train::monitor::Best;
    pub use crate::train::optimizer::built_in::*;
    pub use crate::train::optimizer::{Optimizer, Schedule};
    pub use crate::train::trainer::{Step, StepOutcome};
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
