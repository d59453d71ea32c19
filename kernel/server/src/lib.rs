//! The Jupyter kernel.
//!
//! - `jupyter` speaks the protocol, and knows nothing of Rust or ranks.
//! - `session` runs one cell after another, and has the cell commands. It uses `source` to read a cell, `compiler` to
//!   build it once, and `ranks` to run it everywhere and to record what the ranks report.
//! - `assist` completes and describes names, and `tables` draws what each rank reports.
//! - `rank_process` runs a rank on this host, `launch` reaches ranks on other hosts, and `gpus` finds their devices.
//! - `hub` fetches pretrained models for the ranks.
//!
//! This crate never reads a tensor, and it links neither candle nor CUDA.

mod assist;
mod cell_output;
pub mod checks;
mod compiler;
mod gpus;
pub mod hub;
mod jupyter;
mod launch;
mod names;
mod prepare;
mod programs;
mod rank_process;
mod ranks;
mod session;
mod signals;
mod source;
mod tables;
mod unsafe_calls;

use std::path::PathBuf;

pub use compiler::{BuildFolder, BuildProgress, relay};
pub use gpus::print_visible as print_visible_gpus;
pub use launch::agent;
pub use prepare::{Devices, precompile, prepare};
pub use source::parameters;
pub use unsafe_calls::become_rank;

/// The most ranks that a kernel runs.
pub const MAX_RANKS: usize = 256;

pub struct KernelOptions {
    pub connection_file: PathBuf,
    pub store: rankbook_runs::Store,
    /// Overrides the notebook's `:ranks`.
    pub ranks: Option<usize>,
    /// The names and values of `--param`, which are recorded with each run.
    pub parameters: Vec<(String, String)>,
}

/// Whether the steps since the last checkpoints were saved as the kernel ended. With nothing to save, they were.
#[derive(PartialEq)]
pub enum LastSteps {
    Saved,
    Unsaved,
}

/// Runs the kernel until it is shut down. The process must have no other thread yet.
pub fn run_kernel(options: KernelOptions) -> anyhow::Result<LastSteps> {
    let private = private_dir()?;
    let signals = std::sync::Arc::new(signals::Signals::default());
    let recording = ranks::RecordingOptions { store: options.store, parameters: options.parameters };
    let session = session::Session::new(recording, options.ranks, private.path(), signals.clone());
    jupyter::serve(&options.connection_file, private.path(), session, signals)
}

/// Makes a folder for evcxr's settings and sockets. evcxr and rust-analyzer find it through the environment.
fn private_dir() -> anyhow::Result<tempfile::TempDir> {
    let private = tempfile::Builder::new().prefix("kernel-").tempdir_in(rankbook_runs::socket_dir()?)?;
    // This call remembers the user's own `RUST_SRC_PATH`, before it is replaced.
    compiler::user_library_sources();
    unsafe_calls::set_variable("EVCXR_CONFIG_DIR", private.path());
    unsafe_calls::set_variable("RUST_SRC_PATH", compiler::library_in(private.path()));
    unsafe_calls::set_variable("PATH", programs::path_with_cargo());
    if let Some(Ok(cache)) = std::env::var_os("RANKBOOK_CACHE").map(std::path::absolute) {
        unsafe_calls::set_variable("RANKBOOK_CACHE", cache);
    }
    Ok(private)
}
