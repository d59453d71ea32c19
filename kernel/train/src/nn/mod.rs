//! Layers and losses that train correctly in half precision.

mod classify;
mod mlp;

pub use classify::{accuracy, cross_entropy};
pub use mlp::Mlp;
