pub mod completions;
pub mod demo;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod import;
#[cfg(feature = "kernel")]
pub mod install;
pub mod internal;
#[cfg(feature = "kernel")]
pub mod kernel;
pub mod manage_runs;
pub mod new;
#[cfg(feature = "kernel")]
pub mod prepare;
pub mod record;
pub mod replay;
pub mod report;
#[cfg(feature = "kernel")]
pub mod run;
pub mod runs;
pub mod watch;

use std::io::IsTerminal;

use rankbook_runs::Store;
use rankbook_tui::{Direction, Mode, Theme};

use crate::watcher::Watcher;

/// The flags of every command that shows the dashboard.
#[derive(clap::Args)]
struct DashboardArgs {
    /// Draws the dashboard in ASCII alone
    #[arg(long)]
    ascii: bool,
}

/// The flags of the commands that start a job.
#[derive(clap::Args)]
struct WatchArgs {
    /// Shows the dashboard while it trains, and the output once that closes; with no terminal it does nothing
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    dashboard: DashboardArgs,
    /// Runs this shell command for each new warning or error, which it gets as JSON on its standard input
    #[arg(long, value_name = "COMMAND")]
    on_finding: Option<String>,
}

impl WatchArgs {
    fn theme(&self) -> Option<Theme> {
        self.dashboard.theme().ok().filter(|_| self.watch)
    }

    fn start(&self, store: &Store) -> Watcher {
        Watcher::new(store, self.theme(), self.on_finding.clone())
    }
}

impl DashboardArgs {
    /// Fails if there is no terminal to draw on.
    fn theme(&self) -> Result<Theme, crate::UsageError> {
        if !std::io::stdout().is_terminal() {
            return Err(crate::UsageError(
                "the dashboard needs a terminal\nhelp: `rankbook report RUN` gives the same figures as text".to_owned(),
            ));
        }
        Ok(Theme::from_environment(self.ascii))
    }

    /// Shows the dashboard. If `run` is `None`, it follows the newest run.
    fn show(&self, store: &Store, mode: Mode, run: Option<&str>) -> anyhow::Result<()> {
        let theme = self.theme()?;
        let (sender, directions) = std::sync::mpsc::channel();
        match run {
            Some(run) => sender.send(Direction::Show(Box::new(store.find(run)?)))?,
            None => rankbook_tui::follow_newest(store.clone(), sender)?,
        }
        Ok(rankbook_tui::show(store, mode, theme, &directions)?)
    }
}

#[cfg(feature = "kernel")]
fn rank_count() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=rankbook_server::MAX_RANKS as u64).into()
}

#[cfg(feature = "kernel")]
fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("it must be NAME=VALUE, as in steps=1000")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}
