//! The run store: recording, sealed files, queries, findings, import and export.
//!
//! A [`Writer`] aggregates the ranks' events into [`Update`]s. A [`Run`] is a snapshot and the updates since, so the
//! writer, a live viewer and a replay all hold the same type, and query it in the same way.

mod aggregator;
mod archive;
pub mod diff;
mod error;
pub mod evaluations;
pub mod export;
mod files;
pub mod findings;
#[doc(hidden)]
pub mod fixture;
mod format;
mod host;
pub mod import;
pub mod layers;
mod live;
pub mod plot;
mod remote;
pub mod report;
mod run;
mod run_reader;
mod series;
mod series_name;
pub mod settings;
mod statistics;
mod step_parts;
mod store;
mod summary;
pub mod text;
mod tfevents;
mod update;

pub use error::{Error, Result};
pub use files::{make_private, replace_file};
pub use host::{host_name, socket_dir};
pub use live::{ViewerRequest, Writer, salvage};
pub use remote::serve_viewer;
pub use run::Run;
pub use run_reader::{RunReader, StreamItem};
pub use series::{Extent, Series};
pub use series_name::{CallClass, CallFigure, LayerFigure, Name, OfRank, OfRun};
pub use statistics::quantile;
pub use step_parts::StepPart;
pub use store::{Entry, Listing, Store};
pub use summary::{Ending, Header, State};
pub use update::{Note, NoteKind, Update};
