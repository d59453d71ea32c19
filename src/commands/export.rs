use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rankbook_runs::{Store, export};

#[derive(clap::Args)]
pub struct Args {
    run: String,
    #[arg(long)]
    format: Format,
    /// Writes here, and not to standard output
    #[arg(long, value_name = "PATH")]
    output: Option<PathBuf>,
}

#[derive(Clone, clap::ValueEnum)]
enum Format {
    /// Columns step, rank, series and value
    Csv,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let run = store.load(&store.find(&self.run)?)?;
        match (self.format, self.output) {
            (_, Some(path)) if path.extension().is_some_and(|extension| extension == "rkb") => {
                bail!(
                    "{} is named like a sealed run, which CSV must not replace\nhelp: end the name in .csv",
                    path.display()
                )
            }
            (Format::Csv, None) => Ok(export::csv(&run, std::io::stdout().lock())?),
            (Format::Csv, Some(path)) => File::create(&path)
                .and_then(|file| export::csv(&run, file))
                .with_context(|| format!("cannot write {}", path.display())),
        }
    }
}
