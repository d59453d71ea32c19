//! Compiles a cell's Rust once, and runs it on every rank.

use std::collections::BTreeSet;
use std::sync::Arc;

use rankbook_events::{RankSet, TrainerChange};
use rankbook_wire::{Randomness, Replay, Task};

use super::journal::Entry;
use super::{Session, failure};
use crate::cell_output::{CellError, CellOutput, ErrorKind, Sink, stderr_text};
use crate::compiler::{Request, RunResult};
use crate::ranks::{Outcome, Pause, TrainingState};
use crate::source::{Cell, check_statics, render_compile_errors};
use crate::tables;

const NOT_RUN: &str = "interrupted before the cell ran, so nothing has changed";

impl Session {
    pub(super) fn run_code(&mut self, cell: &Arc<Cell>, number: u64, show: Sink<'_>) -> Result<(), CellError> {
        self.require_survivors(show)?;
        cell.on.iter().try_for_each(|chosen| self.check_chosen(chosen, show))?;
        let earlier = self.journal.entries.iter().map(|entry| (entry.number, &*entry.cell));
        check_statics(cell, &self.compiled_cells.definitions(), earlier)
            .map_err(|text| CellError::new(ErrorKind::CompileError, text))?;
        let stale = self.compiled_cells.stale_variables(cell, &self.compiler.variables);
        if !stale.is_empty() {
            // The cell is checked first, so that no variable is dropped for a cell that does not compile.
            self.check(cell).map_err(|error| self.compile_error(error, cell, number))?;
            let drops = Arc::new(Cell::new(stale.iter().map(|name| format!("::std::mem::drop({name});")).collect()));
            self.compile_and_run(&drops, number, None, show)?;
            let notice =
                format!("This cell redefines their types, so these variables were dropped: {}\n", stale.join(", "));
            show(stderr_text(notice));
            let why =
                |name: &String| format!("`{name}` was dropped, since cell {number} redefined its type; make it again");
            self.gone_variables.extend(stale.iter().map(|name| (name.clone(), why(name))));
        }
        self.compile_and_run(cell, number, None, show)
    }

    fn check_chosen(&mut self, chosen: &RankSet, show: Sink<'_>) -> Result<(), CellError> {
        let ranks = self.ranks(show)?;
        let absent: RankSet = chosen.iter().filter(|&rank| rank >= ranks.size()).collect();
        let lost: RankSet = ranks.lost().filter(|&rank| chosen.contains(rank)).collect();
        if !absent.is_empty() {
            let all: RankSet = (0..ranks.size()).collect();
            Err(CellError::command(format!(":on names {absent}, but the kernel has only {all}")))
        } else if !lost.is_empty() {
            Err(CellError::new(
                ErrorKind::RankLost,
                format!(":on names the lost {lost}\nhelp: :recover starts all ranks again"),
            ))
        } else {
            Ok(())
        }
    }

    fn check(&mut self, cell: &Cell) -> Result<(), evcxr::Error> {
        self.compiler
            .request(Request::Check(cell.code.clone()), Some(&self.signals), |_, _| RunResult::Failed)
            .map(drop)
    }

    /// With a `first_attempt` that lost a rank, the cell is replayed as far as that got, and goes on from there.
    pub(super) fn compile_and_run(
        &mut self,
        cell: &Arc<Cell>,
        number: u64,
        first_attempt: Option<&Entry>,
        show: Sink<'_>,
    ) -> Result<(), CellError> {
        let known_before: BTreeSet<String> = self.compiler.variables.keys().cloned().collect();
        let mut outcome = None::<Outcome>;
        let mut builds_a_trainer = false;
        let request = Request::Evaluate(cell.code.clone());
        let evaluated = self.compiler.request(request, Some(&self.signals), |compiled, generated| {
            let Some(ranks) = self.ranks.as_mut().filter(|_| !self.signals.wants_stop()) else {
                return RunResult::NotRun;
            };
            let lines = self.compiled_cells.add(number, cell, &compiled.library, &generated);
            let (library, function) = (compiled.library.clone(), compiled.function.clone());
            let serial = self.journal.entries.len() as u64;
            let fresh = || Randomness { seed: uuid::Uuid::new_v4().as_u64_pair().0, draws: self.journal.draws };
            let randomness = first_attempt.map_or_else(fresh, |entry| entry.randomness);
            let task = |rank| {
                let replay = first_attempt.map(|entry| Replay { goes_on: true, ..entry.replay(rank) });
                Task::Cell {
                    library: library.clone(),
                    function: function.clone(),
                    lines: lines.clone(),
                    serial,
                    randomness,
                    replay,
                }
            };
            let outcome = outcome.insert(ranks.run_each(task, cell.on.as_ref(), show));
            let mut trainer_changes = outcome.replay_logs.values().flat_map(|log| &log.trainer_changes);
            builds_a_trainer |= trainer_changes.any(|trainer_change| matches!(trainer_change, TrainerChange::Built(_)));
            self.journal.draws = outcome.draws.unwrap_or(self.journal.draws);
            // A lost rank has not sent its last memos.
            let lost: RankSet = ranks.lost().collect();
            if outcome.replay_logs.keys().any(|&rank| !lost.contains(rank)) {
                outcome.replay_logs.retain(|&rank, _| !lost.contains(rank));
            }
            if outcome.changed_types.is_empty() {
                self.journal.entries.push(Entry {
                    number,
                    cell: cell.clone(),
                    compiled: (library, function, lines),
                    replay_logs: std::mem::take(&mut outcome.replay_logs),
                    succeeded: outcome.succeeded(),
                    randomness,
                    has_read_weights: outcome.has_read_weights,
                });
            }
            outcome.run_result()
        });
        if builds_a_trainer {
            self.journal.changes.clear();
            self.set_training_state(TrainingState::Replaced("a newer trainer was built"), show);
        } else if outcome.as_ref().is_some_and(|outcome| outcome.halted.is_some()) {
            self.set_training_state(TrainingState::Paused(Pause::AtBreak), show);
        }
        if let Err(error) = evaluated {
            // evcxr loses the place of an error in a `use`, except when it only checks.
            let has_no_place = matches!(&error, evcxr::Error::CompilationErrors(errors)
                if errors.iter().flat_map(|error| error.spanned_messages()).all(|label| label.span.is_none()));
            let error = if has_no_place { self.check(cell).err().unwrap_or(error) } else { error };
            return Err(self.compile_error(error, cell, number));
        }

        self.gone_variables.retain(|name, _| !self.compiler.variables.contains_key(name));
        let Some(outcome) = outcome else { return Ok(()) };
        let mut lost = known_before;
        lost.extend(cell.bound.iter().cloned());
        lost.retain(|name| !self.compiler.variables.contains_key(name));
        self.gone_variables
            .extend(lost.iter().map(|name| (name.clone(), explain_gone(name, number, outcome.succeeded()))));
        if outcome.succeeded() {
            tables::values(outcome.values).into_iter().for_each(|bundle| show(CellOutput::Value(bundle)));
            return Ok(());
        }
        let mut error = failure::explain(&outcome, &self.compiled_cells);
        let mut awaited = outcome.failures.iter().filter_map(|(_, failure)| failure.deadlock.as_ref()?.awaited);
        if cell.on.is_some() && awaited.any(|(_, why)| why == rankbook_wire::Departure::Finished) {
            error.text +=
                "\nnote: the ranks that :on leaves out make no call; use `if rank() == ...` around a part of the cell";
        }
        error.text += &failure::what_survives(&lost, self.ranks.as_ref());
        Err(error)
    }

    fn compile_error(&self, error: evcxr::Error, cell: &Cell, number: u64) -> CellError {
        match error {
            _ if self.signals.wants_stop() => CellError::interrupted(NOT_RUN),
            evcxr::Error::CompilationErrors(errors) => CellError::new(
                ErrorKind::CompileError,
                render_compile_errors(&errors, number, cell, &self.gone_variables),
            ),
            other => CellError::new(ErrorKind::CompileError, other.to_string()),
        }
    }
}

fn explain_gone(name: &str, cell: u64, has_succeeded: bool) -> String {
    match has_succeeded {
        true => format!(
            "`{name}` is gone, since cell {cell} moved it; run the cell that made it again\n\
             help: to keep it next time, pass `{name}.clone()`, or move a clone into the closure"
        ),
        false => format!("`{name}` was lost when cell {cell} failed; run the cell that made it again"),
    }
}
