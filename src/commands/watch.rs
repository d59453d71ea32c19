use std::sync::mpsc::channel;

use anyhow::Result;
use rankbook_runs::Store;
use rankbook_tui::{Direction, Mode};

#[derive(clap::Args)]
pub struct Args {
    run: Option<String>,
    /// No key pauses, steps, inspects or rewinds the run
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    look: super::Look,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let (theme, (director, directions)) = (self.look.theme()?, channel());
        match self.run {
            Some(run) => director.send(Direction::Show(Box::new(store.find(&run)?)))?,
            None => rankbook_tui::follow_newest(store.clone(), director)?,
        }
        Ok(rankbook_tui::show(store, if self.read_only { Mode::ReadOnly } else { Mode::Watch }, theme, &directions)?)
    }
}
