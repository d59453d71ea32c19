use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use rankbook_runs::{Store, import};

#[derive(clap::Args)]
pub struct Args {
    /// A TensorBoard event file or folder, a CSV file, or a sealed run
    path: PathBuf,
    /// The run's name [default: that of the file or folder]
    #[arg(long)]
    name: Option<String>,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let imported = import::import(store, &self.path, self.name.as_deref())?;
        imported.remarks.iter().for_each(|remark| eprintln!("note: {remark}"));
        Ok(writeln!(stdout(), "{}", imported.id)?)
    }
}
