//! Compiles a cell's Rust once, and runs it on every rank.

use std::collections::BTreeSet;
use std::sync::Arc;

use rankbook_events::RankSet;
use rankbook_wire::Task;

use super::{Session, failure};
use crate::compiler::{Ran, Request};
use crate::ranks::Outcome;
use crate::shown::{CellError, Shown, Sink, Stream, plain};
use crate::source::{Cell, render_compile_errors};

impl Session {
    pub(super) fn run_code(&mut self, cell: &Arc<Cell>, number: u64, show: Sink<'_>) -> Result<(), CellError> {
        self.require_survivors(show)?;
        let stale = self.history.made_stale_by(cell, &self.compiler.variables);
        if !stale.is_empty() {
            // A cell that does not compile must cost nothing.
            self.compiler
                .ask_without_ranks(Request::Check(cell.code.clone()))
                .map_err(|error| compile_error(error, cell, number))?;
            let drops = Arc::new(Cell::new(stale.iter().map(|name| format!("::std::mem::drop({name});")).collect()));
            self.compile_and_run(&drops, number, show)?;
            let notice =
                format!("This cell redefines their types, so these variables were dropped: {}\n", stale.join(", "));
            show(Shown::Text(Stream::Stderr, notice));
        }
        self.compile_and_run(cell, number, show)
    }

    pub(super) fn require_survivors(&mut self, show: Sink<'_>) -> Result<(), CellError> {
        let ranks = self.ranks(show)?;
        if ranks.lost().count() == ranks.size() {
            return Err(CellError::new("RankLost", "every rank is lost\nhelp: :restart starts new ones"));
        }
        Ok(())
    }

    fn compile_and_run(&mut self, cell: &Arc<Cell>, number: u64, show: Sink<'_>) -> Result<(), CellError> {
        let known_before: BTreeSet<String> = self.compiler.variables.keys().cloned().collect();
        let (mut outcome, mut withheld) = (None::<Outcome>, false);
        let evaluated = self.compiler.ask(Request::Evaluate(cell.code.clone()), |compiled, generated| {
            let Some(ranks) = self.ranks.as_mut().filter(|_| !self.signals.wants_stop()) else {
                withheld = true;
                return Ran::NotAtAll;
            };
            self.history.add(number, cell, &compiled.library, generated);
            let task = Task::Cell { library: compiled.library.clone(), function: compiled.function.clone() };
            match outcome.insert(ranks.run(task, &self.signals, show)) {
                outcome if !outcome.changed_types.is_empty() => Ran::WithChangedTypes(outcome.changed_types.clone()),
                outcome if outcome.succeeded() => Ran::Well,
                _ => Ran::Badly,
            }
        });
        match evaluated {
            _ if withheld => {
                return Err(CellError::interrupted("interrupted before the cell ran, so nothing has changed"));
            }
            // evcxr loses the place of an error in a `use`, except when it only checks.
            Err(evcxr::Error::CompilationErrors(errors))
                if errors.iter().all(|error| error.spanned_messages().iter().all(|label| label.span.is_none())) =>
            {
                let checked = self.compiler.ask_without_ranks(Request::Check(cell.code.clone())).err();
                return Err(compile_error(checked.unwrap_or(evcxr::Error::CompilationErrors(errors)), cell, number));
            }
            Err(error) => return Err(compile_error(error, cell, number)),
            Ok(_) => {}
        }

        let mut error = match outcome {
            Some(outcome) if outcome.succeeded() => {
                show_values(outcome.values, show);
                return Ok(());
            }
            Some(outcome) => failure::explain(&outcome, &self.history),
            None => return Ok(()),
        };
        let mut lost = known_before;
        lost.extend(cell.bound.iter().cloned());
        lost.retain(|name| !self.compiler.variables.contains_key(name));
        error.text += &failure::what_survives(&lost, self.ranks.as_ref());
        Err(error)
    }
}

fn compile_error(error: evcxr::Error, cell: &Cell, number: u64) -> CellError {
    match error {
        evcxr::Error::CompilationErrors(errors) => {
            CellError::new("CompileError", render_compile_errors(&errors, number, cell))
        }
        other => CellError::new("CompileError", other.to_string()),
    }
}

fn show_values(values: Vec<(usize, String)>, show: Sink<'_>) {
    let text = match RankSet::group(values).as_slice() {
        [] => return,
        [(_, value)] => value.clone(),
        groups => groups.iter().map(|(ranks, value)| format!("[{ranks}] {value}")).collect::<Vec<_>>().join("\n"),
    };
    show(Shown::Value(plain(text)));
}
