//! What a launcher tells a process, and which MPI library suits that launcher.
//!
//! The agent, the rank and `rankbook doctor` all ask here, so they agree.

mod job;
mod libraries;

pub use job::{JOB_VARIABLES, Job, Launcher};
pub use libraries::{LIBRARY_VARIABLE, running_hydra};
