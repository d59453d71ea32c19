//! Tensors that are cut among the ranks, and models whose operations each say how.
//!
//! Invariant: every move of data is a differentiable collective or a slice. So one rule gives every gradient: sum over
//! the ranks that hold the same slice, and divide by the size of the world.

mod cut;
mod model;
mod moves;
mod operations;
mod plan;
mod slicing;
mod strategy;
mod trace;

pub(crate) use cut::{Cut, batch_cuts, peers};
pub use model::ShardedModel;
pub(crate) use moves::redistribute;
pub use operations::Sharded;
pub(crate) use slicing::Slicing;
pub use trace::Shards;
