use anyhow::{Context, Result};
use rankbook_runs::Store;
use rankbook_tui::Mode;

/// `scripts/record-demo` writes it.
const RUN: &[u8] = include_bytes!("../../notebooks/demo.rkb");

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    look: super::Look,
}

impl Args {
    /// It has a store of its own, so the user's is not touched.
    pub fn run(self) -> Result<()> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder\nhelp: set TMPDIR")?;
        std::fs::write(folder.path().join("demo.rkb"), RUN).context("cannot write the demo's run\nhelp: set TMPDIR")?;
        self.look.show(&Store::at(Some(folder.path().to_owned()))?, Mode::Replay, Some("demo"))
    }
}
