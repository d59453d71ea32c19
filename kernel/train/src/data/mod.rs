//! Data sets, readers of data files, and the loaders that divide batches among the ranks.

mod batch;
mod dataset;
pub mod datasets;
mod fake;
mod images;
mod loader;
mod preprocessor;
mod rank_loader;
mod records;

mod sampler;
mod stream_sampler;

pub use batch::Batch;
pub(crate) use batch::LoggedValues;
pub use dataset::Dataset;
pub use dataset::RowSource;
pub(crate) use dataset::for_model;
pub use fake::Fake;
pub use images::ImagePipeline;
pub use loader::Loader;
pub use preprocessor::{Preprocessor, PreprocessorBuilder};
pub(crate) use rank_loader::RankLoader;
pub use records::{Records, Table};
pub(crate) use sampler::BatchRows;
