//! A cell's text: what it holds, what the kernel adds to it, and how places in compiled code map back to it.
//!
//! Invariant: no edit adds or removes a line before the cell's end, so line numbers need no translation.

mod command;
mod diagnostics;
mod history;
mod rewrite;

pub(crate) use command::{Command, HELP, split_commands};
pub(crate) use diagnostics::render_compile_errors;
pub(crate) use history::History;
pub(crate) use rewrite::{Cell, as_written};
