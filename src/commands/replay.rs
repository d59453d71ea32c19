use anyhow::Result;
use rankbook_runs::Store;
use rankbook_tui::Mode;

#[derive(clap::Args)]
pub struct Args {
    run: String,
    #[command(flatten)]
    look: super::Look,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        self.look.show(store, Mode::Replay, Some(&self.run))
    }
}
