//! The run store: recording, sealed files, queries and export.
//!
//! A live run and a sealed one are the same series of frames, from a socket or from a file. So every reader builds a
//! [`Run`] from one [`Stream`], and live and replay are the same code.

mod error;
pub mod export;
pub mod findings;
#[doc(hidden)]
pub mod fixture;
mod format;
mod live;
mod local;
pub mod report;
mod run;
mod series;
mod store;
mod stream;
pub mod text;
mod timing;

pub use error::{Error, Result};
pub use format::{Ending, Header, State};
pub use live::{Writer, salvage};
pub use local::{host_name, socket_dir};
pub use run::Run;
pub use series::{Extent, Series};
pub use store::{Entry, Listing, Store};
pub use stream::{Stream, Update};
pub use timing::{Timing, quantile};
