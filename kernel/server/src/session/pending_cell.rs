//! Runs a cell's commands and then its Rust. If a rank is lost, what is left is kept for `:recover --continue`.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Session;
use super::commands::{Call, Role, step};
use crate::cell_output::{CellError, ErrorKind, Sink, stdout_text};
use crate::ranks::TrainingState;
use crate::source::Cell;

#[derive(Clone, Default)]
pub(super) struct PendingCell {
    /// The cell's number and text.
    running_cell: (u64, String),
    commands: VecDeque<Call>,
    /// The step at which the first command, a `:step`, would have ended.
    last_step: Option<u64>,
    cell: Arc<Cell>,
    /// Whether the cell's Rust has run in part, and so is the journal's last entry.
    pub(super) has_begun: bool,
    /// Whether that partial run has moved variables, which evcxr has then forgotten.
    pub(super) has_moved_variables: bool,
}

pub(super) fn run_cell(
    session: &mut Session,
    calls: Vec<Call>,
    cell: Arc<Cell>,
    show: Sink<'_>,
) -> Result<(), CellError> {
    let running_cell = session.running_cell.clone();
    finish(session, PendingCell { running_cell, commands: calls.into(), cell, ..PendingCell::default() }, show)
}

/// Finishes a cell whose Rust had not begun, after a recovery.
pub(super) fn finish_commands(session: &mut Session, mut rest: PendingCell, show: Sink<'_>) -> Result<(), CellError> {
    session.running_cell = rest.running_cell.clone();
    if let Some(last_step) = rest.last_step.take() {
        rest.commands.pop_front();
        let left = last_step.saturating_sub(session.steps());
        (left > 0).then(|| rest.commands.push_front(step::call(left)));
    } else if rest.commands.front().is_some_and(|call| call.role == Role::Wait) {
        session.set_training_state(TrainingState::Running, show);
    }
    finish(session, rest, show)
}

/// Finishes a cell's Rust, after the earlier cells' replay. The ranks take the rescued state where it had stopped.
pub(super) fn finish_code(session: &mut Session, mut rest: PendingCell, show: Sink<'_>) -> Result<(), CellError> {
    session.running_cell = rest.running_cell.clone();
    session.require_survivors(show)?;
    let serial = session.journal.entries.len() - 1;
    let first_attempt = session.journal.entries.remove(serial);
    let known: Vec<String> = session.compiler.variables.keys().cloned().collect();
    let outcome = session.compile_and_run(&rest.cell, rest.running_cell.0, Some(&first_attempt), show);
    rest.has_moved_variables = known.iter().any(|name| !session.compiler.variables.contains_key(name));
    if !session.ranks.as_ref().is_some_and(|ranks| ranks.are_restored()) {
        session.journal.entries.truncate(serial);
        session.journal.entries.push(first_attempt);
        session.journal.needs_compiling = true;
    }
    session.pending_cell = has_lost_a_rank(&outcome).then_some(rest);
    outcome
}

fn finish(session: &mut Session, mut rest: PendingCell, show: Sink<'_>) -> Result<(), CellError> {
    while let Some(call) = rest.commands.front() {
        rest.last_step = if let Role::Step(count) = call.role { session.steps().checked_add(count) } else { None };
        let outcome = (call.run)(session, show);
        if has_lost_a_rank(&outcome) && call.role != Role::ContinueCell {
            session.pending_cell = Some(rest.clone());
        }
        let text = outcome?;
        if !text.is_empty() {
            show(stdout_text(text));
        }
        rest.commands.pop_front();
    }
    if rest.cell.is_empty {
        return Ok(());
    }
    let known: Vec<String> = session.compiler.variables.keys().cloned().collect();
    let outcome = session.run_code(&rest.cell, rest.running_cell.0, show);
    rest.last_step = None;
    rest.has_begun = session.journal.entries.last().is_some_and(|entry| Arc::ptr_eq(&entry.cell, &rest.cell));
    rest.has_moved_variables = known.iter().any(|name| !session.compiler.variables.contains_key(name));
    if rest.has_begun || has_lost_a_rank(&outcome) {
        session.pending_cell = has_lost_a_rank(&outcome).then_some(rest);
    }
    outcome
}

pub(super) fn has_lost_a_rank<T>(outcome: &Result<T, CellError>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::RankLost)
}
