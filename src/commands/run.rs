use std::path::PathBuf;

use anyhow::{Result, bail};
use rankbook_runs::Store;

use crate::runner::{Kernel, Notebook, Presenter, Reply};

#[derive(clap::Args)]
pub struct Args {
    notebook: PathBuf,
    /// Overrides the notebook's `:ranks`
    #[arg(long, value_name = "N", value_parser = super::rank_count())]
    ranks: Option<usize>,
    /// Writes the notebook here with its outputs, even if a cell fails
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Goes on after a cell fails, and exits with 0
    #[arg(long)]
    allow_errors: bool,
    /// Shows the dashboard while it trains; with no terminal, prints progress as usual
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    look: super::Look,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let mut notebook = Notebook::read(&self.notebook)?;
        // Found out now, and not after a night of training.
        self.output.as_deref().map(Notebook::check_writable).transpose()?;
        let mut presenter = Presenter::new(store, self.look.theme().ok().filter(|_| self.watch));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            let mut kernel = Kernel::start(&self.notebook, store, self.ranks).await?;
            let outcome = self.run_cells(&mut notebook, &mut kernel, &mut presenter).await;
            let stopped = kernel.stop(&mut presenter).await;
            outcome.and(stopped)
        });
        let written = self.output.map_or(Ok(()), |path| notebook.write(&path));
        let presented = presenter.finish(outcome.is_ok());
        written.and(outcome).and(presented)
    }

    async fn run_cells(&self, notebook: &mut Notebook, kernel: &mut Kernel, presenter: &mut Presenter) -> Result<()> {
        for (number, mut cell) in (1..).zip(notebook.code_cells()) {
            let code = cell.source();
            match kernel.execute(&code, presenter, &mut |kind, content| cell.record(kind, content)).await? {
                Reply::Interrupted => bail!("interrupted in cell {number} of {}", self.notebook.display()),
                Reply::Failed if !self.allow_errors => bail!("cell {number} of {} failed", self.notebook.display()),
                Reply::Failed | Reply::Ok => {}
            }
        }
        Ok(())
    }
}
