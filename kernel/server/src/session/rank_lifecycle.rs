//! Starts, stops and restarts the ranks, with a runtime that suits them. Unsaved steps are saved before they stop.

use rankbook_wire::SaveReason;

use super::journal::Journal;
use super::recovery::UNFINISHED;
use super::{Session, failure};
use crate::cell_output::{CellError, CellOutput, Sink, plain_text, stderr_text};
use crate::compiler::{Request, Runtime};
use crate::ranks::TrainingState;
use crate::ranks::{Allocation, LaunchConfig, Ranks, reply_text};
use crate::{MAX_RANKS, gpus};

const RANKS_WITHOUT_GPUS: usize = 2;

impl Session {
    /// Gives the ranks, and starts them if this is their first use.
    pub(super) fn ranks(&mut self, show: Sink<'_>) -> Result<&mut Ranks, CellError> {
        if self.recovery.is_some() {
            return Err(CellError::command(UNFINISHED));
        } else if self.ranks.is_none() {
            let announcement = self.start_ranks(None, show)?;
            show(CellOutput::Display(plain_text(announcement.trim_end())));
        }
        Ok(self.ranks.as_mut().expect("they have been started"))
    }

    pub(super) fn restart(&mut self, allocation: Option<Allocation>, show: Sink<'_>) -> Result<String, CellError> {
        let dropped = self.stop_ranks(show)?;
        match self.start_ranks(allocation, show) {
            Ok(announcement) => Ok(announcement + &dropped),
            Err(error) => Err(CellError { text: format!("{}\n{dropped}", error.text), ..error }),
        }
    }

    /// Gives lines that say what was saved and dropped, if anything was.
    pub(super) fn stop_ranks(&mut self, show: Sink<'_>) -> Result<String, CellError> {
        let saved = self.save_before_restart(show)?;
        let mut dropped: Vec<String> = self.compiler.variables.keys().cloned().collect();
        self.compiler.forget_variables()?;
        self.set_training_state(TrainingState::Replaced("the ranks were restarted"), show);
        for name in &dropped {
            self.gone_variables.insert(
                name.clone(),
                format!("`{name}` was dropped when the ranks were restarted; run the cell that made it again"),
            );
        }
        (self.breaks, self.pending_cell, self.unsaved_step) = Default::default();
        self.journal = Journal { earlier_definitions: self.compiled_cells.definitions(), ..Journal::default() };
        if self.ranks.take().is_some_and(|ranks| ranks.has_trainer)
            | self.recovery.take().is_some_and(|it| it.had_trainer)
        {
            dropped.push("Trainer::latest()".to_owned());
        }
        Ok(if dropped.is_empty() { saved } else { format!("{saved}Dropped: {}.\n", dropped.join(", ")) })
    }

    /// Acquires an allocation unless one is given. Gives lines that say what was started.
    pub(super) fn start_ranks(&mut self, allocation: Option<Allocation>, show: Sink<'_>) -> Result<String, CellError> {
        let mut allocation = match allocation {
            Some(allocation) => allocation,
            None => Allocation::acquire(self.config()?, &self.signals, show)?,
        };
        if self.compiler.set_target(&allocation.target) {
            // If the journal has entries, their replay gives the new compiler the definitions.
            self.journal.needs_compiling = !self.journal.entries.is_empty();
            self.needs_definitions = !self.journal.needs_compiling;
        }
        let runtime = self.ready_compiler(show)?;
        let announcement = std::mem::take(&mut allocation.announcement);
        self.ranks = Some(Ranks::start(allocation, &runtime, &self.recording, &self.signals, show)?);
        Ok(announcement)
    }

    pub(super) fn ready_compiler(&mut self, show: Sink<'_>) -> Result<Runtime, CellError> {
        let runtime = self.compiler.wait_until_ready(&self.signals, show)?;
        if std::mem::take(&mut self.needs_definitions) {
            self.redefine(self.compiled_cells.definitions(), show);
        }
        Ok(runtime)
    }

    /// Gives an empty compiler the dependencies, and then these items.
    pub(super) fn redefine(&mut self, items: Vec<String>, show: Sink<'_>) {
        let dependencies = self.dependencies.iter().cloned().map(Request::AddDependency);
        for request in dependencies.chain(items.into_iter().map(Request::Evaluate)) {
            if let Err(error) = self.compiler.run_without_ranks(request) {
                show(stderr_text(format!("An earlier definition does not build for these ranks: {}\n", error.text)));
            }
        }
    }

    pub(super) fn config(&self) -> Result<LaunchConfig, CellError> {
        let chosen = self.chosen.clone();
        let size = self.forced_size.or(chosen.as_ref().map(|chosen| chosen.size)).map_or_else(default_size, Ok)?;
        Ok(LaunchConfig { size, ..chosen.unwrap_or_default() })
    }

    /// Saves as the kernel exits, and says whether all that had to be saved is saved. No cell is left to show output
    /// in, so messages go to the kernel's log.
    pub(crate) fn save_before_exit(&mut self) -> bool {
        let is_preempted = self.signals.is_preempted();
        self.signals.begin_cell();
        let log = &mut |shown| {
            if let CellOutput::Text(_, text) = shown {
                eprint!("{text}");
            }
        };
        let saved = match self.recovery {
            Some(_) if is_preempted => Err("the last steps may not be saved: a recovery was not finished".to_owned()),
            _ => self.save(if is_preempted { SaveReason::Preemption } else { SaveReason::Stop }, log),
        };
        let (Ok(said) | Err(said)) = &saved;
        said.lines().for_each(|line| eprintln!("{line}"));
        if let Some(ranks) = self.ranks.as_ref().filter(|_| is_preempted) {
            ranks.mark_preempted(said.clone());
        }
        saved.is_ok()
    }

    /// Saves before a command drops the model, and gives lines to show. If healthy ranks cannot save, it fails once.
    fn save_before_restart(&mut self, show: Sink<'_>) -> Result<String, CellError> {
        let saved = self.save(SaveReason::Stop, show);
        let is_healthy = self.ranks.as_ref().is_some_and(|ranks| !ranks.has_exits());
        let step = self.steps();
        match saved {
            Err(why) if is_healthy && self.unsaved_step.replace(step) != Some(step) => {
                let help = "help: fix that and try again; a second attempt goes ahead even if it cannot save";
                Err(CellError::command(format!("{why}\nThe ranks are left as they were.\n{help}")))
            }
            Ok(said) | Err(said) => Ok(said.lines().map(|line| format!("{line}.\n")).collect()),
        }
    }

    /// Both `Ok` and `Err` hold text for the user.
    pub(super) fn save(&mut self, reason: SaveReason, show: Sink<'_>) -> Result<String, String> {
        let Some(ranks) = self.ranks.as_mut().filter(|ranks| ranks.has_trainer) else { return Ok(String::new()) };
        match ranks.save(reason, show) {
            None if reason == SaveReason::Preemption => Err("the last steps are not saved: no rank is left".to_owned()),
            None => Ok(String::new()),
            Some(outcome) if outcome.failures.is_empty() => {
                Ok(outcome.reply.as_ref().map(reply_text).unwrap_or_default())
            }
            Some(outcome) => Err(failure::explain(&outcome, &self.compiled_cells).text),
        }
    }
}

fn default_size() -> Result<usize, CellError> {
    match std::env::var("RANKBOOK_RANKS").unwrap_or_default().trim() {
        "" => Ok(gpus::visible().map(|gpus| gpus.len()).ok().filter(|&count| count > 0).unwrap_or(RANKS_WITHOUT_GPUS)),
        text => text.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size)).ok_or_else(|| {
            CellError::command(format!(
                "RANKBOOK_RANKS is {text:?}, but it must be a number from 1 to {MAX_RANKS}\n\
                 help: `:ranks N` overrides it"
            ))
        }),
    }
}
