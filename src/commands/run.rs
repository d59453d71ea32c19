use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::{Result, bail};
use rankbook_runs::Store;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};

use crate::Preempted;
use crate::runner::{Kernel, Notebook, Presenter, Reply};

#[derive(clap::Args)]
pub struct Args {
    notebook: PathBuf,
    /// Overrides the notebook's `:ranks`
    #[arg(long, value_name = "N", value_parser = super::rank_count())]
    ranks: Option<usize>,
    /// Gives another value to a `let` or a `const` of the notebook
    #[arg(long, value_name = "NAME=VALUE", value_parser = super::parse_assignment)]
    param: Vec<(String, String)>,
    /// When a rank is lost, starts the ranks again and finishes that cell, up to N times
    #[arg(long, value_name = "N", default_value_t = 0)]
    recover: u32,
    /// Writes the notebook here with its outputs, even if a cell fails
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Goes on after a cell fails, and exits with 0
    #[arg(long)]
    allow_errors: bool,
    #[command(flatten)]
    watch: super::WatchArgs,
}

impl Args {
    pub fn run(self, store: &Store) -> Result<()> {
        let mut notebook = Notebook::read(&self.notebook)?;
        self.param.iter().try_for_each(|(name, value)| notebook.set_parameter(name, value))?;
        // Check the output path now, and not after a night of training.
        self.output.as_deref().map(Notebook::check_writable).transpose()?;
        let mut presenter = Presenter::new(self.watch.start(store));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            let _ignores_hangup = self.watch.watch.then(|| signal(SignalKind::hangup())).transpose()?;
            let mut kernel = Kernel::start(&self.notebook, store, self.ranks, &self.param).await?;
            let outcome = self.run_cells(&mut notebook, &mut kernel, &mut presenter).await;
            let stopped = kernel.stop(&mut presenter).await;
            outcome.and(stopped)
        });
        let written = self.output.map_or(Ok(()), |path| notebook.write(&path));
        let presented = presenter.finish(outcome.is_ok());
        written.and(outcome).and(presented)
    }

    async fn run_cells(&self, notebook: &mut Notebook, kernel: &mut Kernel, presenter: &mut Presenter) -> Result<()> {
        let mut recoveries = 1..=self.recover;
        for (number, cell) in (1..).zip(notebook.code_cells()) {
            let record = &mut |kind: &str, content: &_| notebook.record(Some(cell.index), kind, content);
            match self.run_cell(&cell.source, &mut recoveries, kernel, presenter, record).await? {
                Reply::Failed if cell.may_fail => {}
                reply => self.check_reply(reply, &format!("cell {number}"))?,
            }
        }
        let record = &mut |kind: &str, content: &_| notebook.record(None, kind, content);
        let reply = self.run_cell(":wait", &mut recoveries, kernel, presenter, record).await?;
        self.check_reply(reply, "the background training")
    }

    async fn run_cell(
        &self,
        code: &str,
        recoveries: &mut RangeInclusive<u32>,
        kernel: &mut Kernel,
        presenter: &mut Presenter,
        record: &mut dyn FnMut(&str, &Value),
    ) -> Result<Reply> {
        let mut reply = kernel.execute(code, true, presenter, record).await?;
        while let Reply::RankLost = reply
            && let Some(count) = recoveries.next()
        {
            presenter.log(&format!("Recovery {count} of at most {}. The cell then goes on.", self.recover));
            reply = kernel.execute(":recover --continue", false, presenter, record).await?;
        }
        Ok(reply)
    }

    fn check_reply(&self, reply: Reply, part: &str) -> Result<()> {
        let name = self.notebook.display();
        match reply {
            Reply::Preempted => Err(Preempted(format!("preempted in {part} of {name}")).into()),
            Reply::Interrupted => bail!("interrupted in {part} of {name}"),
            Reply::Failed | Reply::RankLost if !self.allow_errors => bail!("{part} of {name} failed"),
            Reply::Failed | Reply::RankLost | Reply::Ok => Ok(()),
        }
    }
}
