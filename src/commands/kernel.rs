use std::path::PathBuf;

use anyhow::Result;
use rankbook_runs::Store;
use rankbook_server::{KernelOptions, LastSteps, run_kernel};

#[derive(clap::Args)]
pub struct Args {
    connection_file: PathBuf,
    /// Overrides a notebook's `:ranks`
    #[arg(long, value_name = "N", value_parser = super::rank_count())]
    ranks: Option<usize>,
    /// Records a setting with each run
    #[arg(long, hide = true, value_parser = super::parse_assignment)]
    param: Vec<(String, String)>,
}

impl Args {
    pub fn run(self, store: Store) -> Result<()> {
        let Self { connection_file, ranks, param: parameters } = self;
        match run_kernel(KernelOptions { connection_file, store, ranks, parameters })? {
            LastSteps::Saved => Ok(()),
            // The kernel has already logged why it could not save.
            LastSteps::Unsaved => std::process::exit(crate::runner::UNSAVED_EXIT_CODE),
        }
    }
}
