//! Carries gradients from the backward pass into flat f32 buckets, and sums those over the ranks.

mod buckets;
mod pass;
mod plan;

pub(crate) use buckets::{Buckets, Slot};
pub(crate) use pass::{backward, on_gradient};
pub(crate) use plan::{DEFAULT_BUCKET_BYTES, backward_order};
