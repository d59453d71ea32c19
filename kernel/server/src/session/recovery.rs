//! Carries out `:recover`, which starts new ranks and gives them the old ranks' variables and model.
//!
//! Invariant: the old ranks are stopped only once their state is saved, and that is dropped only once the new ranks
//! have it. So a recovery that fails at any point can be run again.

use std::collections::BTreeSet;
use std::fmt::Write;

use rankbook_events::{Action, RankSet, TrainerCommand};
use rankbook_wire::{SaveReason, Task};

use super::journal::{Entry, ReplayExtent};
use super::pending_cell::{self, has_lost_a_rank};
use super::{Session, failure};
use crate::cell_output::{CellError, CellOutput, DisplayHandle, ErrorKind, Sink, bar, stdout_text};
use crate::compiler::{Request, RunResult};
use crate::ranks::{Outcome, Ranks, RescuedState};

pub(super) struct Recovery {
    /// `None` if no rank survived.
    rescue: Option<RescuedState>,
    variables: BTreeSet<String>,
    pub(super) had_trainer: bool,
}

pub(super) fn recover(session: &mut Session, show: Sink<'_>) -> Result<(), CellError> {
    let recovery = begin(session, show)?;
    let has_survivor = recovery.rescue.is_some();
    let rebuilt = replay(session, &recovery, false, show).and_then(|is_held| {
        if !is_held {
            send_parts(session, &recovery, Task::Restore, show)?;
        }
        run_or_fail(session, Task::FinishRecovery, show)
    });
    let unrestored = rebuilt.map_err(|error| keep_for_later(session, recovery, error))?.unrestored;
    session.pending_cell = None;
    let steps = session.steps();
    let undone = session.journal.changes.extract_if(.., |(step, _)| !has_survivor && *step > steps);
    let undone = Vec::from_iter(undone.map(|(_, command)| command)).join("; ");
    if !undone.is_empty() {
        show(stdout_text(format!("Not restored, since no rank survived: {undone}.\n")));
    }
    let unrestored = Vec::from_iter(unrestored);
    if unrestored.is_empty() { Ok(()) } else { Err(CellError::new(ErrorKind::NotRestored, unrestored.join("\n"))) }
}

/// Recovers, and then finishes the cell that lost a rank, to the step at which it would have ended.
pub(super) fn recover_and_continue(session: &mut Session, show: Sink<'_>) -> Result<(), CellError> {
    let Some(rest) = session.pending_cell.clone() else {
        return Err(CellError::command(
            "there is no cell to continue: the last one that ran Rust or took steps has not lost a rank\n\
             help: :recover alone starts the ranks again",
        ));
    };
    if !rest.has_begun {
        recover(session, show)?;
        session.resume_after_lost_rank(show);
        return pending_cell::finish_commands(session, rest, show);
    }
    let recovery = begin(session, show)?;
    if recovery.rescue.is_none() && !session.journal.changes.is_empty() {
        let all = Vec::from_iter(session.journal.changes.iter().map(|(_, command)| command.as_str())).join("; ");
        let text = format!("No rank survived, so of these only what a checkpoint holds is restored: {all}.\n");
        show(stdout_text(text));
    }
    session.journal.needs_compiling |= rest.has_moved_variables;
    if let Err(error) = replay(session, &recovery, true, show) {
        return Err(keep_for_later(session, recovery, error));
    }
    session.resume_after_lost_rank(show);
    let outcome = pending_cell::finish_code(session, rest, show);
    if session.ranks.as_ref().is_some_and(Ranks::are_restored) {
        return outcome;
    }
    let may_try_again = has_lost_a_rank(&outcome) || session.signals.wants_stop();
    let other_way =
        || CellError::new(ErrorKind::NotRestored, "the cell took another way through its code than it first did");
    let error = outcome.err().unwrap_or_else(other_way);
    if may_try_again {
        return Err(keep_for_later(session, recovery, error));
    }
    session.recovery = Some(recovery);
    recover(session, show)?;
    let text = format!("{}\nThe ranks have the model again, but the cell is not finished.", error.text);
    Err(CellError { text, ..error })
}

/// Fetches a survivor's state, or takes up an unfinished recovery. No rank is changed.
pub(super) fn begin(session: &mut Session, show: Sink<'_>) -> Result<Recovery, CellError> {
    if let Some(unfinished) = session.recovery.take() {
        return Ok(unfinished);
    }
    // A failed save is ignored, because the recovery itself says what is lost.
    let _ = session.save(SaveReason::Recovery, show);
    let none = || CellError::command("no ranks have been started, so there is nothing to recover");
    let ranks = session.ranks.as_mut().ok_or_else(none)?;
    let rescue = ranks.rescue(show).map_err(|error| {
        let text = format!("the ranks' state was not saved, so they are left as they were: {error:#}");
        if session.signals.wants_stop() { CellError::interrupted(text) } else { CellError::command(text) }
    })?;
    let variables = session.compiler.variables.keys().cloned().collect();
    Ok(Recovery { rescue, variables, had_trainer: ranks.has_trainer })
}

fn keep_for_later(session: &mut Session, recovery: Recovery, error: CellError) -> CellError {
    let kept = if recovery.rescue.is_some() { "The model is safe in the kernel. " } else { "" };
    (session.ranks, session.recovery) = (None, Some(recovery));
    CellError { text: format!("{}\n{kept}{UNFINISHED}", error.text.trim_end()), ..error }
}

/// Starts new ranks and runs the cells again, except the last if it `continues`. It says whether the ranks hold the
/// rescued state already, which they must if a cell reads weights.
fn replay(session: &mut Session, recovery: &Recovery, continues: bool, show: Sink<'_>) -> Result<bool, CellError> {
    let is_held = continues || session.journal.entries.iter().any(|entry| entry.has_read_weights);
    let start = |session: &mut Session, show: Sink<'_>| {
        session.ranks = None;
        let announcement = session.start_ranks(None, show)?;
        is_held.then(|| send_parts(session, recovery, Task::PreloadState, show)).transpose()?;
        Ok::<_, CellError>(announcement)
    };
    let announcement = start(session, show)?;
    show(stdout_text(announcement));
    let mut plan = session.journal.plan();
    let mut remarks = String::new();
    plan.truncate(plan.len() - usize::from(continues));
    if !session.journal.needs_compiling && !replay_libraries(session, &plan, show)? {
        // A cell has failed. The later libraries need its variables, and would abort a rank that lacks them.
        session.journal.needs_compiling = true;
        start(session, show)?;
    }
    if session.journal.needs_compiling {
        remarks = replay_sources(session, &plan, show)?;
    }
    show(stdout_text(describe_replay(session, &plan, recovery) + &remarks));
    run_or_fail(
        session,
        Task::RunCommand(TrainerCommand { run: None, action: Action::Breaks(session.breaks.clone()) }),
        show,
    )?;
    Ok(is_held)
}

fn send_parts(
    session: &mut Session,
    recovery: &Recovery,
    task: fn(Vec<u8>) -> Task,
    show: Sink<'_>,
) -> Result<(), CellError> {
    let Some(rescue) = &recovery.rescue else { return Ok(()) };
    rescue.parts()?.try_for_each(|part| run_or_fail(session, task(part?), show).map(drop))
}

/// Runs the cells' existing libraries again, and says whether every cell worked.
fn replay_libraries(session: &mut Session, plan: &[ReplayExtent], show: Sink<'_>) -> Result<bool, CellError> {
    let mut progress = DisplayHandle::default();
    for (serial, &extent) in plan.iter().enumerate() {
        if extent != ReplayExtent::NotAtAll {
            let entry = &session.journal.entries[serial];
            let ranks = session.ranks.as_mut().expect("they have started");
            let task = |rank| entry.task(serial, extent, rank);
            let outcome = ranks.run_each(task, Some(&RankSet::default()), show);
            check_replay(session, serial, &outcome)?;
            if !outcome.succeeded() {
                return Ok(false);
            }
        }
        show(replay_progress(&mut progress, serial + 1, plan.len()));
    }
    Ok(true)
}

/// Compiles each cell again, so that one may fail and the rest go on. It gives a line for each that does.
fn replay_sources(session: &mut Session, plan: &[ReplayExtent], show: Sink<'_>) -> Result<String, CellError> {
    session.compiler.run_without_ranks(Request::Clear)?;
    session.redefine(session.journal.earlier_definitions.clone(), show);
    let mut progress = DisplayHandle::default();
    let mut remarks = String::new();
    let mut failed = Vec::new();
    for (serial, &extent) in plan.iter().enumerate() {
        let problem = if extent == ReplayExtent::NotAtAll { None } else { recompile(session, serial, extent, show)? };
        let entry = &session.journal.entries[serial];
        if (extent == ReplayExtent::NotAtAll || problem.is_some()) && !entry.cell.definitions().is_empty() {
            // A failed cell's functions and types stay defined. Any error in them is the one that was just met.
            let _ = session.compiler.run_without_ranks(Request::Evaluate(entry.cell.definitions()));
        }
        if let Some(problem) = problem {
            let _ = writeln!(remarks, "Cell {} failed this time: {problem}", entry.number);
            failed.push(serial);
        }
        show(replay_progress(&mut progress, serial + 1, plan.len()));
    }
    // A cell that got as far as its trainer is needed up to there, so only its variables are given up.
    failed.into_iter().for_each(|serial| session.journal.entries[serial].succeeded = false);
    session.journal.needs_compiling = false;
    Ok(remarks)
}

/// Compiles and runs one cell again. It gives the first line of what went wrong, if anything did.
fn recompile(
    session: &mut Session,
    serial: usize,
    extent: ReplayExtent,
    show: Sink<'_>,
) -> Result<Option<String>, CellError> {
    let entry = &mut session.journal.entries[serial];
    let ranks = session.ranks.as_mut().expect("they have started");
    let request = Request::Evaluate(entry.cell.code.clone());
    let mut outcome = Outcome::default();
    let evaluated = session.compiler.request(request, Some(&session.signals), |compiled, generated| {
        let lines = session.compiled_cells.add(entry.number, &entry.cell, &compiled.library, &generated);
        entry.compiled = (compiled.library.clone(), compiled.function.clone(), lines);
        let task = |rank| entry.task(serial, extent, rank);
        outcome = ranks.run_each(task, Some(&RankSet::default()), show);
        if extent == ReplayExtent::Whole { outcome.run_result() } else { RunResult::Failed }
    });
    check_replay(session, serial, &outcome)?;
    let problem = match evaluated {
        Err(evcxr::Error::CompilationErrors(errors)) => errors.first().map(evcxr::CompilationError::message),
        Err(error) => Some(error.to_string()),
        Ok(_) => (!outcome.succeeded()).then(|| failure::explain(&outcome, &session.compiled_cells).text),
    };
    Ok(problem.map(|problem| problem.lines().next().unwrap_or_default().to_owned()))
}

fn run_or_fail(session: &mut Session, task: Task, show: Sink<'_>) -> Result<Outcome, CellError> {
    let outcome = session.ranks.as_mut().expect("they have started").run(task, show);
    check_for_stop(session, &outcome)?;
    if outcome.succeeded() { Ok(outcome) } else { Err(failure::explain(&outcome, &session.compiled_cells)) }
}

/// A cell that had to be killed counts as failed from now on, or no recovery could ever get past it.
fn check_replay(session: &mut Session, serial: usize, outcome: &Outcome) -> Result<(), CellError> {
    let entry = &mut session.journal.entries[serial];
    if !outcome.killed_on_request {
        return check_for_stop(session, outcome);
    } else if !std::mem::take(&mut entry.succeeded) {
        entry.replay_logs.clear();
    }
    session.journal.needs_compiling = true;
    Err(CellError::interrupted(format!("cell {} was stuck, so the next :recover leaves it out", entry.number)))
}

fn check_for_stop(session: &Session, outcome: &Outcome) -> Result<(), CellError> {
    if session.signals.wants_stop() {
        Err(CellError::interrupted("the recovery was interrupted"))
    } else if !outcome.has_exits() {
        Ok(())
    } else {
        Err(failure::explain(outcome, &session.compiled_cells))
    }
}

/// Says what the replay did, and what it could not restore.
fn describe_replay(session: &Session, plan: &[ReplayExtent], recovery: &Recovery) -> String {
    let cells = |is_wanted: fn(&Entry, ReplayExtent) -> bool| {
        let wanted = session.journal.entries.iter().zip(plan).filter(|(entry, extent)| is_wanted(entry, **extent));
        wanted.map(|(entry, _)| entry.number as usize).collect::<RankSet>().numbers()
    };
    let replayed = cells(|_, extent| extent != ReplayExtent::NotAtAll);
    let failed = cells(|_, extent| extent != ReplayExtent::Whole);
    let random = cells(|entry, extent| {
        extent != ReplayExtent::NotAtAll && ["rand::", "thread_rng"].iter().any(|word| entry.cell.text.contains(word))
    });
    let lost = recovery.variables.iter().filter(|name| !session.compiler.variables.contains_key(*name));
    let lines = [
        ("Ran these cells again, with no training; their other side effects were repeated", replayed),
        ("Not restored: what these failed cells changed in earlier variables", failed),
        ("Not restored: any values that these cells drew from another crate with no seed", random),
        ("Not restored: these variables", lost.cloned().collect::<Vec<_>>().join(", ")),
    ];
    lines.iter().filter(|(_, list)| !list.is_empty()).map(|(what, list)| format!("{what}: {list}.\n")).collect()
}

pub(super) const UNFINISHED: &str = "The recovery is not finished.\n\
    help: run :recover again, after a new :ranks line if a host is gone; :restart gives the model up";

fn replay_progress(handle: &mut DisplayHandle, done: usize, total: usize) -> CellOutput {
    let bar = bar(done as u64, total as u64);
    handle.progress(format!("{bar} {done}/{total}  running the cells again"), done == total)
}
