pub mod doctor;
pub mod export;
pub mod import;
#[cfg(feature = "kernel")]
pub mod install;
pub mod internal;
#[cfg(feature = "kernel")]
pub mod kernel;
pub mod new;
pub mod replay;
pub mod report;
#[cfg(feature = "kernel")]
pub mod run;
pub mod runs;
pub mod tidy;
pub mod watch;

use std::io::IsTerminal;

use rankbook_tui::Theme;

/// The flags of every command that shows the dashboard.
#[derive(clap::Args)]
struct Look {
    /// Draws the dashboard in ASCII alone
    #[arg(long)]
    ascii: bool,
}

impl Look {
    /// Fails if there is no terminal to draw on.
    fn theme(&self) -> Result<Theme, crate::Usage> {
        if !std::io::stdout().is_terminal() {
            return Err(crate::Usage(
                "the dashboard needs a terminal\nhelp: `rankbook report RUN` gives the same figures as text".to_owned(),
            ));
        }
        Ok(Theme::from_environment(self.ascii))
    }
}

#[cfg(feature = "kernel")]
fn rank_count() -> clap::builder::RangedU64ValueParser<usize> {
    (1..=rankbook_server::MAX_RANKS as u64).into()
}
