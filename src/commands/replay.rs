use std::sync::mpsc::channel;

use anyhow::Result;
use rankbook_runs::Store;
use rankbook_tui::{Direction, Mode};

#[derive(clap::Args)]
pub struct Args {
    run: String,
    #[command(flatten)]
    look: super::Look,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let (theme, (director, directions)) = (self.look.theme()?, channel());
        director.send(Direction::Show(Box::new(store.find(&self.run)?)))?;
        Ok(rankbook_tui::show(store, Mode::Replay, theme, &directions)?)
    }
}
