//! Tables that are updated by rows, on a rank or on the parameter servers.
//!
//! Invariant: one piece of code updates rows, wherever they are. So a server and a cache give a rank's own result.
//!
//! The runtime carries bytes between a rank's [`Servers`] and each [`Server`].

mod cache;
mod client;
mod protocol;
mod rows;
mod served;
mod server;

pub use client::{Line, Servers};
pub(crate) use protocol::Undoing;
pub(crate) use rows::{Kept, Planes, RowGradient, Update, distinct, select};
pub(crate) use served::Served;
pub use server::Server;
