//! Takes a trainer to an earlier step, by running forward from a snapshot or a checkpoint.
//!
//! Invariant: however a seek ends, even in a panic, the present state is restored unless the seek is committed.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rankbook_events::RankSet;

use super::timeline::{StepSummary, is_same};
use super::user_changes::{AppliedChange, Change, PastChange};
use super::{CommandError, CommandResult, Debugger, snapshots};
use crate::core::{Group, WeightVersion};
use crate::model::ParamKind;
use crate::train::checkpoint;
use crate::train::trainer::saved_tensor::SavedTensor;
use crate::train::trainer::{LocalCheckpoint, Muted, Snapshot, SnapshotTensors, StepOptions, resume};

/// A point between the step `after` and the next.
#[derive(Clone, Copy)]
pub(super) struct SeekTarget {
    pub(super) after: u64,
    /// Whether the point comes after the changes that the user made between those steps.
    pub(super) includes_changes: bool,
}

pub(super) struct SeekGuard<'a> {
    debugger: &'a Debugger,
    /// The state to restore, and the number of its loss.
    present: Option<(Snapshot, usize)>,
    /// The number of repeated steps that could not be verified, since their losses are not remembered.
    pub(super) unchecked: u64,
    /// The version of the weights to restore.
    version: WeightVersion,
    _muted: Muted<'a>,
}

impl SeekGuard<'_> {
    pub(super) fn commit(mut self) {
        self.present = None;
        self.debugger.trainer.params.tracker().note_trained();
    }
}

impl Drop for SeekGuard<'_> {
    fn drop(&mut self) {
        let trainer = &*self.debugger.trainer;
        // A model that keeps gradients between batches must drop those of a dry run.
        trainer.context.discarded_steps.fetch_add(1, SeqCst);
        if let Some((present, loss)) = self.present.take() {
            // Errors are ignored: a copy fails only if the device has, and then the next step fails too.
            let _ = trainer.restore(&present).and_then(|()| self.debugger.switch_loss(loss));
            trainer.is_out_of_sync.set(false);
            trainer.params.tracker().set(self.version);
        }
    }
}

#[track_caller]
pub(super) fn seek<'a>(debugger: &'a Debugger, world: &Group, to: SeekTarget) -> CommandResult<SeekGuard<'a>> {
    let trainer = &*debugger.trainer;
    trainer.check_in_sync()?;
    debugger.notice_new_weights()?;
    let muted = trainer.recording.mute();
    let applied = debugger.timeline.borrow().applied.clone();
    let base = choose_base(debugger, world, to, &applied)?;
    let from = base.counters.steps;
    let current = debugger.losses.borrow().current;
    // A checkpoint has the learning rates and the scale of its own step, but not the loss closure.
    let is_in_the_way = |it: &&PastChange| it.after_step >= from && (it.after_step <= to.after || !it.is_setting);
    let is_present = base.tensors.is_none() && from == to.after;
    if let Some(PastChange { after_step: after, description: change, .. }) =
        debugger.timeline.borrow().inherited.iter().find(is_in_the_way).filter(|_| !is_present)
    {
        return Err(CommandError::Refused(format!(
            "the {change} after step {after} came before a :recover, so it can be neither undone nor made again\n\
                 help: trainer.resume goes back to a checkpoint, with the present loss"
        )));
    }
    let loss_after = |step: u64| applied.iter().find(|it| it.counters.steps >= step).map_or(current, |it| it.loss);
    let passed = applied.iter().filter(|it| (from..=to.after).contains(&it.counters.steps));
    let set = passed.filter_map(|it| if let Change::Loss(number) = it.change { Some(number) } else { None });
    if !set.chain([loss_after(from)]).all(|number| debugger.losses.borrow().has(number)) {
        return Err(CommandError::Refused(
            "set_loss has been called too often since, so that step's loss is gone".to_owned(),
        ));
    }

    let moves_tensors = base.tensors.is_some() || from < to.after;
    let present = if moves_tensors {
        save_present(debugger, world)?
    } else {
        Snapshot { counters: trainer.counters(), tensors: None }
    };
    let version = trainer.params.tracker().version();
    let mut guard = SeekGuard { debugger, present: Some((present, current)), unchecked: 0, version, _muted: muted };
    trainer.restore(&base)?;
    debugger.switch_loss(loss_after(from))?;
    let applied_after = |step: u64| applied.iter().filter(move |it| it.counters.steps == step);
    for step in from..to.after {
        applied_after(step).try_for_each(|it| debugger.apply(&it.change))?;
        guard.unchecked += u64::from(!repeat_step(debugger, world, from)?);
    }
    if to.includes_changes {
        applied_after(to.after).try_for_each(|it| debugger.apply(&it.change))?;
        let pending = debugger.timeline.borrow().pending.clone();
        pending.iter().filter(|(after, _)| *after <= to.after).try_for_each(|(_, change)| debugger.apply(change))?;
    } else if let Some(first) = applied_after(to.after).next() {
        trainer.set_counters(first.counters.clone());
    }
    Ok(guard)
}

/// Copies the present state. If that fails on any rank, as on a full disk, the command is refused on all.
#[track_caller]
fn save_present(debugger: &Debugger, world: &Group) -> CommandResult<Snapshot> {
    let present = snapshots::saver(debugger).and_then(|mut saver| debugger.trainer.snapshot(|_| true, &mut saver));
    let errors = world.gather_objects(&present.as_ref().err().map(ToString::to_string))?;
    match errors.iter().enumerate().find_map(|(rank, error)| Some((rank, error.as_ref()?))) {
        Some((rank, why)) => Err(CommandError::Refused(format!(
            "rank {rank} cannot keep the present state in the cache folder meanwhile: {why}\nhelp: make room there"
        ))),
        None => Ok(present?),
    }
}

/// Repeats a step, and refuses if it differs from the first time. It returns false if it could not be compared.
#[track_caller]
fn repeat_step(debugger: &Debugger, world: &Group, from: u64) -> CommandResult<bool> {
    let trainer = &*debugger.trainer;
    let is_skipped = debugger.timeline.borrow().skips.contains(&(trainer.steps() + 1));
    let outcome = trainer.step(StepOptions { is_skipped, ..StepOptions::default() })?;
    if outcome.control_flags.stop {
        return Err(trainer.context.interrupted("interrupted, and nothing has changed").into());
    }
    let step = outcome.step;
    let now = StepSummary::of(&outcome);
    let recorded = debugger.timeline.borrow().summary(outcome.step);
    let difference = recorded.and_then(|recorded| {
        let pairs = [(false, recorded.loss, now.loss), (true, recorded.grad_norm, now.grad_norm)];
        let (is_norm, recorded, now) = pairs.into_iter().find(|(_, recorded, now)| !is_same(*recorded, *now))?;
        let what = if is_norm { "gradient's norm" } else { "loss" };
        Some((is_norm, format!("its {what} was {recorded}, and is now {now}")))
    });
    let by_rank = world.gather_objects(&difference)?;
    // The gradient's norm is the same on every rank, so a differing loss says more about where the cause is.
    let Some((is_norm, evidence)) = by_rank.iter().flatten().min_by_key(|(is_norm, _)| *is_norm) else {
        return Ok(recorded.is_some());
    };
    let ranks: RankSet =
        (0..by_rank.len()).filter(|&rank| by_rank[rank].as_ref().is_some_and(|it| it.0 == *is_norm)).collect();
    Err(CommandError::Refused(format!(
        "step {step} does not repeat on {ranks}: {evidence}. Nothing has changed.\n\
             help: the loss may keep state, read something that has changed, or draw numbers that the run's \
             seed does not decide; use rand_uniform and rand_normal\n\
             help: `:rewind {}` still works",
        (step - 1).max(from)
    )))
}

/// Returns the latest state that every rank has, and from which steps alone lead to `to`.
#[track_caller]
fn choose_base(
    debugger: &Debugger,
    world: &Group,
    to: SeekTarget,
    applied: &[AppliedChange],
) -> CommandResult<Rc<Snapshot>> {
    let trainer = &*debugger.trainer;
    let timeline = debugger.timeline.borrow();
    let unchanged = timeline.before_overflow.iter().cloned().chain([trainer.counters()]);
    let served = trainer.params.server_tables();
    let unchanged = unchanged.map(|counters| Rc::new(Snapshot { counters, tensors: None }));
    let local: Vec<_> = timeline.snapshots.all().filter(|_| served.is_empty()).chain(unchanged).collect();
    // These are the steps after which a load or a freeze changed the weights.
    let loads: Vec<u64> =
        applied.iter().filter(|it| matches!(it.change, Change::Weights)).map(|it| it.counters.steps).collect();
    let all = world.gather_objects(&(local.iter().map(|it| it.counters.steps).collect::<Vec<_>>(), loads))?;

    let loads = || all.iter().flat_map(|(_, loads)| loads).copied();
    let last_load = loads().filter(|&step| step < to.after || step == to.after && to.includes_changes).max();
    let is_too_late =
        |step: u64| step > to.after || !to.includes_changes && step == to.after && loads().any(|it| it == step);
    let is_usable =
        |step: u64| !is_too_late(step) && Some(step) >= last_load && all.iter().all(|(steps, _)| steps.contains(&step));
    let in_memory = local.into_iter().filter(|it| is_usable(it.counters.steps)).max_by_key(|it| it.counters.steps);

    let reached = in_memory.as_ref().map(|it| it.counters.steps);
    if let Some(table) = served.first().filter(|_| reached != Some(to.after)) {
        return Err(CommandError::Refused(format!(
            "{} is on the parameter servers, which keep no snapshots\n\
                 help: the next step can be inspected, and the last if it overflowed; trainer.resume goes back to a checkpoint",
            table.name
        )));
    }
    let interval = trainer.settings.checkpoints.as_ref().map_or(0, |writer| writer.every);
    if reached.is_none_or(|step| to.after - step > interval)
        && let Some(on_disk) =
            read_base(debugger, world, |step| Some(step) > reached.max(last_load) && step <= to.after)?
    {
        return Ok(Rc::new(on_disk));
    }
    in_memory.ok_or_else(|| {
        let since = last_load.map(|step| format!(", since the load or freeze after step {step}")).unwrap_or_default();
        CommandError::Refused(format!(
            "no snapshot or checkpoint lies before that step{since}\n\
                 help: build the trainer with .checkpoints(..), or with a .snapshot_budget(bytes) above 0"
        ))
    })
}

#[track_caller]
fn read_base(debugger: &Debugger, world: &Group, is_wanted: impl Fn(u64) -> bool) -> CommandResult<Option<Snapshot>> {
    let trainer = &*debugger.trainer;
    let lineage = trainer.state.borrow().lineage.clone();
    let mut folders: Vec<(u64, PathBuf)> = world.on_rank_zero(|| {
        Ok(trainer.checkpoint_dirs().iter().flat_map(|dir| checkpoint::of_lineage(dir, &lineage)).collect())
    })?;
    folders.sort_by_key(|(step, _)| std::cmp::Reverse(*step));
    for (_, folder) in folders.iter().filter(|(step, _)| is_wanted(*step)) {
        let LocalCheckpoint { metadata, mut masters, moments, .. } = match resume::load(trainer, world, folder, None) {
            Ok(fetched) => fetched,
            Err(error) if trainer.context.communicator.monitor().is_broken() => return Err(error.into()),
            Err(error) => {
                trainer.context.notice(format!("warning: {error}"));
                continue;
            }
        };
        let moments =
            moments.into_iter().map(|(name, all)| (name, all.into_iter().map(SavedTensor::InMemory).collect()));
        let mut tensors = SnapshotTensors { masters: Vec::new(), moments: moments.collect() };
        for (parameter, kind) in trainer.params.with_kinds() {
            let kind = match kind {
                _ if metadata.frozen.contains(&parameter.name) => ParamKind::Frozen,
                ParamKind::Frozen => ParamKind::by_name(&parameter.name),
                kind => kind,
            };
            let master = masters.remove(&parameter.name).map(SavedTensor::InMemory);
            tensors.masters.push((parameter, kind, master));
        }
        return Ok(Some(Snapshot { counters: trainer.counters_from(&metadata), tensors: Some(tensors) }));
    }
    Ok(None)
}
