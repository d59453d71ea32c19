use std::path::Path;

use anyhow::Result;
use rankbook_runs::Store;
use rankbook_tui::Mode;

#[derive(clap::Args)]
pub struct Args {
    run: Option<String>,
    /// No key pauses, steps, inspects or rewinds the run
    #[arg(long)]
    read_only: bool,
    /// Watches the store of another host, through a command such as "ssh HOST"
    #[arg(long, value_name = "COMMAND")]
    via: Option<String>,
    #[command(flatten)]
    look: super::Look,
}

impl Args {
    /// `named` is the folder that `--store` gives.
    pub fn run(self, named: Option<&Path>, local: impl FnOnce() -> Result<Store>) -> Result<()> {
        self.look.theme()?;
        let store = match &self.via {
            Some(command) => Store::via(command, named)?,
            None => local()?,
        };
        self.look.show(&store, if self.read_only { Mode::ReadOnly } else { Mode::Watch }, self.run.as_deref())
    }
}
