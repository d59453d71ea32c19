//! Rows of data, and how they are dealt to the ranks.

mod batch;
mod dataset;
pub mod datasets;
mod loader;

pub use batch::Batch;
pub use dataset::Dataset;
pub(crate) use loader::Feed;
pub use loader::Loader;
