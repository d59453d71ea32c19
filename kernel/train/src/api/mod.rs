//! The top layer. It joins the others into what cells and a rank's loop call.

mod build_trainer;
mod candle_hooks;
pub mod commands;
pub mod extension;
mod hooks;
mod params;
mod profile;
mod saved_preprocessor;
mod saved_state;
mod sharded_model;
mod trainer;
mod trainer_builder;

use std::sync::Arc;

use candle_core::Device;
pub use profile::Profile;
use rankbook_collective::Communicator;
pub use saved_state::SavedState;
pub use sharded_model::ShardedModel;
pub use trainer::Trainer;
pub use trainer_builder::TrainerBuilder;

use crate::core::Context;
use crate::core::recorder::Recorder;

/// Makes a rank's context, which must then be installed for its process or its thread.
pub fn new_context(communicator: Communicator, device: Device, recorder: Arc<dyn Recorder>) -> Arc<Context> {
    candle_hooks::install();
    Context::new(communicator, device, recorder)
}
