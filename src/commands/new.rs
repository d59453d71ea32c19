use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

#[derive(clap::Args)]
pub struct Args {
    file: PathBuf,
    #[arg(long, value_name = "EXAMPLE", default_value = "quickstart")]
    from: Example,
}

#[derive(Clone, clap::ValueEnum)]
enum Example {
    /// Trains on handwritten digits in f16, on 2 ranks
    Quickstart,
    /// Plants a bad batch, a collapsing scale and a straggler, on 4 ranks
    Diagnose,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let notebook = match self.from {
            Example::Quickstart => include_str!("../../notebooks/quickstart.ipynb"),
            Example::Diagnose => include_str!("../../notebooks/diagnose.ipynb"),
        };
        let path = self.file.display();
        match File::create_new(&self.file).and_then(|mut file| file.write_all(notebook.as_bytes())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("{path} already exists\nhelp: choose another name, or remove it first")
            }
            written => written.with_context(|| format!("cannot write {path}"))?,
        }
        println!("Wrote {path}. Open it in Jupyter, or give it to `rankbook run --watch`.");
        Ok(())
    }
}
