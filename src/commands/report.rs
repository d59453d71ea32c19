use std::io::{Write, stdout};

use anyhow::Result;
use rankbook_runs::{Store, report};

#[derive(clap::Args)]
pub struct Args {
    run: String,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let run = store.load(&store.find(&self.run)?)?;
        let text = if self.json { format!("{:#}\n", report::json(&run)) } else { report::text(&run) };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}
