//! The lowest layer: the rank's context, collectives on tensors, randomness, and the kernels of the CPU and the GPU.

pub(crate) mod activation_checkpoint;
pub(crate) mod atomic_file;
mod command_queue;
mod communication_costs;
pub(crate) mod context;
pub(crate) mod counts;
mod custom_backward;
pub(crate) mod forward_context;
pub(crate) mod free_memory;
pub(crate) mod fused;
#[cfg(feature = "cuda")]
pub mod gpu;
mod gradient_hooks;
pub(crate) mod graph;
pub(crate) mod group;
pub(crate) mod host_memory;
pub(crate) mod indices;
pub(crate) mod kernels;
pub(crate) mod names;
mod optimizer_args;
pub(crate) mod profiler;
pub(crate) mod random;
pub(crate) mod recorder;
pub(crate) mod saved_tensors;
pub(crate) mod server_connections;
pub(crate) mod sharded_weights;
pub(crate) mod stock_gradients;
mod stopwatch;
pub(crate) mod storage_map;
mod thread_slot;
pub(crate) mod user_calls;
pub(crate) mod weight_version;

pub(crate) use context::{Context, ErrorCause, PassWeight, device, rank, world_size};
pub(crate) use custom_backward::with_backward;
pub(crate) use forward_context::{ForwardScope, GradMode};
pub(crate) use gradient_hooks::GradientHook;
pub(crate) use group::{DEFAULT_BUCKET_BYTES, Group, world};
pub(crate) use names::{abbreviate_list, has_prefix};
pub(crate) use optimizer_args::{AdamStep, ParamTensors, SgdStep};
pub(crate) use random::Random;
pub(crate) use server_connections::Servers;
pub(crate) use weight_version::{VersionTracker, WeightVersion};
