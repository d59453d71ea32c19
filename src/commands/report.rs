use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Result, bail};
use rankbook_runs::findings::{self, Level};
use rankbook_runs::{Store, report};

#[derive(clap::Args)]
pub struct Args {
    run: String,
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
    /// Also writes one page with plots, which needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Exits with 1 if a finding is an error
    #[arg(long)]
    check: bool,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let run = store.load(&store.find(&self.run)?)?;
        let text = if self.json { format!("{:#}\n", report::json(&run)) } else { report::text(&run) };
        let page = self.html.map(|path| (path, report::html(&run)));
        run.check()?;
        if let Some((path, page)) = page {
            super::export::write_file(&path, |mut file| file.write_all(page.as_bytes()))?;
        }
        let (printed, found) = (stdout().write_all(text.as_bytes()), findings::until(&run, run.steps()));
        match found.iter().find(|finding| self.check && finding.kind.level() == Level::Error) {
            Some(finding) => bail!("the run {} has a finding of error level: {}", run.header.id, finding.kind),
            None => Ok(printed?),
        }
    }
}
