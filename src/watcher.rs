//! What `run` and `record` do with each run that begins: show it in the dashboard, and follow it for `--on-finding`.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
use rankbook_runs::Store;
use rankbook_tui::{Direction, Mode, Theme};

use crate::finding_hook::FindingHook;

type DashboardThread = JoinHandle<Result<(), rankbook_tui::Error>>;

pub struct Watcher {
    store: Store,
    /// The theme is `Some` while a dashboard is wanted and has not been opened yet.
    theme: Option<Theme>,
    dashboard: Option<(Sender<Direction>, DashboardThread)>,
    dashboard_failure: Option<anyhow::Error>,
    hook: Option<FindingHook>,
    warnings: Receiver<String>,
}

impl Watcher {
    pub fn new(store: &Store, theme: Option<Theme>, on_finding: Option<String>) -> Self {
        let (sender, warnings) = channel();
        let hook = on_finding.map(|command| FindingHook::start(command, store, sender));
        Self { store: store.clone(), theme, dashboard: None, dashboard_failure: None, hook, warnings }
    }

    pub fn add_run(&mut self, id: &str) {
        self.hook.iter().for_each(|hook| hook.follow(id));
        if let Some(theme) = self.theme.take() {
            let store = self.store.clone();
            let (sender, directions) = channel();
            let thread = std::thread::spawn(move || rankbook_tui::show(&store, Mode::Watch, theme, &directions));
            self.dashboard = Some((sender, thread));
        }
        if let Some((sender, _)) = &self.dashboard
            && let Ok(entry) = self.store.entry(id)
        {
            let _ = sender.send(Direction::Show(Box::new(entry)));
        }
    }

    /// Returns whether the dashboard has the terminal, so that other output must be held back.
    pub fn has_the_terminal(&mut self) -> bool {
        if self.dashboard.as_ref().is_some_and(|(_, thread)| thread.is_finished()) {
            self.close_dashboard(Direction::Close);
        }
        self.dashboard.is_some()
    }

    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.try_iter().collect()
    }

    /// Waits for the dashboard to close, and for the commands of `--on-finding`.
    pub fn finish(&mut self, how: Direction) -> Result<()> {
        self.close_dashboard(how);
        self.hook.take().into_iter().for_each(FindingHook::finish);
        self.dashboard_failure.take().map_or(Ok(()), Err)
    }

    fn close_dashboard(&mut self, how: Direction) {
        let Some((sender, thread)) = self.dashboard.take() else { return };
        let _ = sender.send(how);
        self.dashboard_failure = match thread.join() {
            // Losing the terminal is no failure, since training goes on without it.
            Ok(Ok(()) | Err(rankbook_tui::Error::Terminal(_))) => None,
            Ok(Err(error)) => Some(error.into()),
            Err(_) => Some(anyhow!("the dashboard panicked")),
        };
    }
}
