//! A rank's part in `:recover`.
//!
//! The old ranks keep a [`journal`] of each cell, and a survivor gives up its state by [`rescue`]. The new ranks run the
//! cells again with that journal, which rebuilds their variables without training, and a [`Restorer`] then puts the
//! state into them. The `registry` is how both sides find the same parameters and trainers.

pub mod journal;
pub(crate) mod registry;
mod rescue;
mod restore;

use std::sync::atomic::Ordering::SeqCst;

pub use rescue::rescue;
pub use restore::Restorer;

use crate::context::Context;

/// Whether `:recover` is running this cell again. A cell can then leave out a side effect that must not repeat.
///
/// ```
/// # use rankbook_train::prelude::*;
/// if !is_replaying() {
///     println!("this is said once");
/// }
/// # Result::<()>::Ok(())
/// ```
pub fn is_replaying() -> bool {
    Context::current().replaying.load(SeqCst)
}
