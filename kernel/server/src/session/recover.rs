//! `:recover`: new ranks, with the old ones' variables and model.
//!
//! Invariant: the old ranks are stopped only once their state is saved, and that is dropped only once the new ranks
//! have it. So a recovery that fails at any point can be run again.

use std::collections::BTreeSet;
use std::fmt::Write;

use rankbook_events::{Action, Order, RankSet};
use rankbook_wire::Task;

use super::commands::as_command;
use super::journal::Extent;
use super::{Session, failure};
use crate::compiler::{Ran, Request};
use crate::ranks::{Outcome, Rescue};
use crate::shown::{CellError, Shown, Sink, Slot, Stream, bar};
use crate::source::Cell;

pub(super) struct Recovery {
    /// `None` if no rank survived.
    rescue: Option<Rescue>,
    variables: BTreeSet<String>,
}

impl Session {
    pub(super) fn recover(&mut self, show: Sink<'_>) -> Result<(), CellError> {
        let recovery = match (self.recovery.take(), &mut self.ranks) {
            (Some(unfinished), _) => unfinished,
            (None, None) => {
                return Err(CellError::command("no ranks have been started, so there is nothing to recover"));
            }
            (None, Some(ranks)) => Recovery {
                rescue: ranks.rescue(&self.signals, show).map_err(|error| {
                    let text = format!("the ranks' state was not saved, so they are left as they were: {error:#}");
                    if self.signals.wants_stop() { CellError::interrupted(text) } else { CellError::command(text) }
                })?,
                variables: self.compiler.variables.keys().cloned().collect(),
            },
        };
        match self.rebuild(&recovery, show) {
            Ok(unrestored) if unrestored.is_empty() => Ok(()),
            Ok(unrestored) => Err(CellError::new("NotRestored", unrestored.join("\n"))),
            Err(error) => {
                let kept = if recovery.rescue.is_some() { "The model is safe in the kernel. " } else { "" };
                (self.ranks, self.recovery) = (None, Some(recovery));
                Err(CellError { text: format!("{}\n{kept}{UNFINISHED}", error.text.trim_end()), ..error })
            }
        }
    }

    /// Gives a line for each trainer or set of parameters that is not restored.
    fn rebuild(&mut self, recovery: &Recovery, show: Sink<'_>) -> Result<Vec<String>, CellError> {
        self.ranks = None;
        let announcement = self.start_ranks(show)?;
        show(Shown::Text(Stream::Stdout, announcement));
        let (plan, mut remarks) = (self.journal.plan(), String::new());
        if !self.journal.needs_compiling && !self.replay_libraries(&plan, show)? {
            // The later libraries need that cell's variables, and would abort a rank that lacks them.
            (self.ranks, self.journal.needs_compiling) = (None, true);
            self.start_ranks(show)?;
        }
        if self.journal.needs_compiling {
            remarks = self.replay_sources(&plan, show)?;
        }
        show(Shown::Text(Stream::Stdout, self.account(&plan, recovery) + &remarks));

        for part in recovery.rescue.iter().map(Rescue::parts).collect::<Result<Vec<_>, _>>()?.into_iter().flatten() {
            self.run_or_fail(Task::Restore(part?), show)?;
        }
        self.run_or_fail(Task::Obey(Order { run: None, action: Action::Breaks(self.breaks.clone()) }), show)?;
        Ok(self.run_or_fail(Task::Revive, show)?.unrestored.into_iter().collect())
    }

    /// Says whether every cell worked.
    fn replay_libraries(&mut self, plan: &[Extent], show: Sink<'_>) -> Result<bool, CellError> {
        let mut progress = Slot::default();
        for (serial, &extent) in plan.iter().enumerate() {
            if extent != Extent::NotAtAll {
                let (entry, ranks) = (&self.journal.entries[serial], self.ranks.as_mut().expect("they have started"));
                let task = |rank| entry.replay(serial, extent, rank);
                let outcome = ranks.run_each(task, Some(&RankSet::default()), &self.signals, show);
                self.check_replay(serial, &outcome)?;
                if !outcome.succeeded() {
                    return Ok(false);
                }
            }
            show(replay_progress(&mut progress, serial + 1, plan.len()));
        }
        Ok(true)
    }

    /// Compiles each cell again, so that one may fail and the rest go on. It gives a line for each that does.
    fn replay_sources(&mut self, plan: &[Extent], show: Sink<'_>) -> Result<String, CellError> {
        as_command(self.compiler.ask_without_ranks(Request::Clear))?;
        self.define(self.journal.earlier_definitions.clone(), show);
        let (mut progress, mut remarks, mut failed) = (Slot::default(), String::new(), Vec::new());
        for (serial, &extent) in plan.iter().enumerate() {
            let problem = if extent == Extent::NotAtAll { None } else { self.recompile(serial, extent, show)? };
            let entry = &self.journal.entries[serial];
            if (extent == Extent::NotAtAll || problem.is_some()) && !entry.cell.definitions().is_empty() {
                // Its functions and types outlast a failed cell. Any error in them is the one just met.
                let _ = self.compiler.ask_without_ranks(Request::Evaluate(entry.cell.definitions()));
            }
            if let Some(problem) = problem {
                let _ = writeln!(remarks, "Cell {} failed this time: {problem}", entry.number);
                failed.push(serial);
            }
            show(replay_progress(&mut progress, serial + 1, plan.len()));
        }
        // A cell that got as far as its trainer is needed up to there, so only its variables are given up.
        failed.into_iter().for_each(|serial| self.journal.entries[serial].succeeded = false);
        self.journal.needs_compiling = false;
        Ok(remarks)
    }

    /// Gives the first line of what went wrong, if anything did.
    fn recompile(&mut self, serial: usize, extent: Extent, show: Sink<'_>) -> Result<Option<String>, CellError> {
        let (entry, ranks) = (&mut self.journal.entries[serial], self.ranks.as_mut().expect("they have started"));
        let (request, mut outcome) = (Request::Evaluate(entry.cell.code.clone()), Outcome::default());
        let evaluated = self.compiler.ask(request, Some(&self.signals), |compiled, generated| {
            self.history.add(entry.number, &entry.cell, &compiled.library, generated);
            entry.compiled = (compiled.library.clone(), compiled.function.clone());
            let task = |rank| entry.replay(serial, extent, rank);
            outcome = ranks.run_each(task, Some(&RankSet::default()), &self.signals, show);
            if extent == Extent::Whole { outcome.for_evcxr() } else { Ran::Badly }
        });
        self.check_replay(serial, &outcome)?;
        let problem = match evaluated {
            Err(evcxr::Error::CompilationErrors(errors)) => errors.first().map(evcxr::CompilationError::message),
            Err(error) => Some(error.to_string()),
            Ok(_) => (!outcome.succeeded()).then(|| failure::explain(&outcome, &self.history).text),
        };
        Ok(problem.map(|problem| problem.lines().next().unwrap_or_default().to_owned()))
    }

    fn run_or_fail(&mut self, task: Task, show: Sink<'_>) -> Result<Outcome, CellError> {
        let outcome = self.ranks.as_mut().expect("they have started").run(task, &self.signals, show);
        self.check_for_stop(&outcome)?;
        if outcome.succeeded() { Ok(outcome) } else { Err(failure::explain(&outcome, &self.history)) }
    }

    /// A cell that had to be killed counts as failed from now on, or no recovery could ever get past it.
    fn check_replay(&mut self, serial: usize, outcome: &Outcome) -> Result<(), CellError> {
        let entry = &mut self.journal.entries[serial];
        if !outcome.killed_on_request {
            return self.check_for_stop(outcome);
        } else if !std::mem::take(&mut entry.succeeded) {
            entry.memories.clear();
        }
        self.journal.needs_compiling = true;
        Err(CellError::interrupted(format!("cell {} was stuck, so the next :recover leaves it out", entry.number)))
    }

    fn check_for_stop(&self, outcome: &Outcome) -> Result<(), CellError> {
        if self.signals.wants_stop() {
            Err(CellError::interrupted("the recovery was interrupted"))
        } else if !outcome.has_losses() {
            Ok(())
        } else {
            Err(failure::explain(outcome, &self.history))
        }
    }

    /// What the replay did, and what it could not do.
    fn account(&self, plan: &[Extent], recovery: &Recovery) -> String {
        let entries = || self.journal.entries.iter().zip(plan);
        let cells = |is_wanted: fn(Extent) -> bool| -> RankSet {
            entries().filter(|(_, extent)| is_wanted(**extent)).map(|(entry, _)| entry.number as usize).collect()
        };
        let now = &self.compiler.variables;
        let is_restored = |of: &str| ["Trainer", "Params"].contains(&of.rsplit("::").next().unwrap_or_default());
        let replayed = || entries().filter(|(_, extent)| **extent != Extent::NotAtAll).map(|(entry, _)| entry);
        let is_doubtful = |(name, of): &(&String, &String)| {
            let since_bound =
                replayed().rev().position(|entry| entry.cell.bound.contains(name)).map_or(0, |back| back + 1);
            let cells: Vec<_> = replayed().rev().take(since_bound).collect();
            let is_mutable = ["Cell<", "Mutex<", "RwLock<", "Var"].iter().any(|word| of.contains(word))
                || cells.last().is_some_and(|entry| entry.cell.text.contains(&format!("mut {name}")));
            let writers = cells.iter().skip(if is_mutable { 0 } else { since_bound.saturating_sub(1) });
            !is_restored(of) && writers.filter(|entry| entry.saw_training).any(|entry| entry.cell.mentions(name))
        };
        let doubtful: Vec<&String> = now.iter().filter(is_doubtful).map(|(name, _)| name).collect();
        let is_random =
            |cell: &Cell| ["rand", "randn", "rand_like", "randn_like"].iter().any(|word| cell.mentions(word));
        let random: RankSet =
            replayed().filter(|entry| is_random(&entry.cell)).map(|entry| entry.number as usize).collect();
        let lost = recovery.variables.iter().filter(|name| !now.contains_key(*name));

        let lines = [
            (
                "Ran these cells again, with no training; their other side effects were repeated",
                cells(|extent| extent != Extent::NotAtAll).numbers(),
            ),
            (
                "Not restored: what these failed cells changed in earlier variables",
                cells(|extent| extent != Extent::Whole).numbers(),
            ),
            ("Not restored: any random values that these cells drew with no seed", random.numbers()),
            ("Not restored: these variables", lost.cloned().collect::<Vec<_>>().join(", ")),
            (
                "Made again before the weights were back, so wrong if computed from them",
                doubtful.into_iter().cloned().collect::<Vec<_>>().join(", "),
            ),
        ];
        lines.iter().filter(|(_, list)| !list.is_empty()).map(|(what, list)| format!("{what}: {list}.\n")).collect()
    }
}

pub(super) const UNFINISHED: &str = "The recovery is not finished.\n\
    help: run :recover again, after a new :ranks line if a host is gone; :restart gives the model up";

fn replay_progress(slot: &mut Slot, done: usize, total: usize) -> Shown {
    slot.progress(format!("{} {done}/{total}  running the cells again", bar(done as u64, total as u64)), done == total)
}
