//! The real binary, with real rank processes, Jupyter clients and terminals.
//!
//! A kernel is slow to start, so the scenarios that can share one do. The first to need the rank runtime builds it,
//! in the same cache that `rankbook run` uses.

mod advice;
mod afar;
mod batch;
mod cells;
mod cluster;
mod command_line;
mod comparing;
mod cuda;
mod debugger;
mod examples;
mod failures;
mod findings;
mod gpus;
mod help;
mod hub;
mod jupyter;
mod last_steps;
mod learning;
mod manual;
mod notebook_life;
mod privacy;
mod quickstart;
mod record;
mod recovery;
mod rich_output;
mod sharding;
mod soak;
mod storage;
mod support;
mod terminal;
mod training;
mod training_state;
