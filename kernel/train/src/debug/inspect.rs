//! Implements `:inspect`, which repeats a step in several ways to find what is at fault.

use rankbook_events::SuspectRow;
use rankbook_events::{FirstFault, Hazard, Inspection, Origin, Role, Verdict};

use super::bad_rows::{SuspectBatch, find_outliers};
use super::dry_run::{DryRunResult, Fault, Probe};
use super::seek::SeekTarget;
use super::timeline::{is_same, median};
use super::{CommandError, CommandResult, Debugger, bad_feature, bad_rows, dry_run, seek};
use crate::core::Group;
use crate::data::BatchRows;
use crate::model::Precision;

/// At most this many batches are searched for failing rows.
const MAX_SUSPECTS: usize = 4;
/// The report of a finite step shows this many rows with the highest losses.
const HIGHEST_ROWS: usize = 5;

#[track_caller]
pub(super) fn inspect(debugger: &Debugger, step: u64) -> CommandResult<Inspection> {
    let trainer = &*debugger.trainer;
    let world = trainer.world(":inspect");
    let next = trainer.steps() + 1;
    if !(1..=next).contains(&step) {
        return Err(CommandError::Refused(format!(
            "the steps that can be inspected are 1 to {next}, which is the next"
        )));
    }
    let _guard = seek::seek(debugger, &world, SeekTarget { after: step - 1, includes_changes: true })?;
    let mut probe = Probe::of(trainer);
    probe.finds_first_tensor = true;
    let results = dry_run::run(trainer, &world, &mut probe)?;

    let recorded =
        debugger.timeline.borrow().summary(step).filter(|_| !debugger.timeline.borrow().skips.contains(&step));
    let overflowed = recorded.and_then(|it| it.overflow);
    let faults_of = |rank: usize| results[rank].faults.iter().map(move |fault| (rank, fault.clone()));
    let mut faults: Vec<(usize, Fault)> = (0..results.len()).flat_map(faults_of).collect();
    let is_as_faulty = faults.is_empty() == matches!(overflowed, None | Some(Origin::Reduce));
    let repeats =
        world.gather_objects(&recorded.map(|it| is_same(it.loss, results[world.rank()].loss) && is_as_faulty))?;
    let repeats = repeats.into_iter().collect::<Option<Vec<bool>>>().map(|all| !all.contains(&false));
    let mut report = Inspection { step, repeats, loss_scale: probe.scale, ..Inspection::default() };

    // Through a collective in the loss, one rank's bad rows spoil the others' losses too.
    faults.sort_by_key(|(_, it)| {
        (
            it.origin != Origin::Forward,
            !it.first.as_ref().is_some_and(|it| matches!(it.role, Role::Column | Role::Feature(_))),
        )
    });
    if !faults.is_empty() {
        explain_faults(debugger, &world, &faults, &probe.batches, &mut report)?;
        // A spike has large gradients, so the overflow that comes with it is not its cause.
        if report.finite_at_scale.is_some() && report.verdict == Verdict::Precision {
            let mut of_spike = report.clone();
            explain_loss(debugger, &world, &results, &probe.batches, &mut of_spike)?;
            report = if of_spike.verdict == Verdict::Nothing { report } else { of_spike };
        }
    } else if repeats == Some(false) {
        report.verdict = Verdict::Unknown;
    } else if overflowed.is_some() {
        (report.origin, report.ranks) = (overflowed, (0..world.size() as u32).collect());
        report.verdict = if report.loss_scale > 1.0 { Verdict::Precision } else { Verdict::Model };
    } else {
        explain_loss(debugger, &world, &results, &probe.batches, &mut report)?;
    }
    Ok(report)
}

#[track_caller]
fn explain_faults(
    debugger: &Debugger,
    world: &Group,
    faults: &[(usize, Fault)],
    local: &[BatchRows],
    report: &mut Inspection,
) -> CommandResult<()> {
    let trainer = &*debugger.trainer;
    let Fault { origin, first, .. } = faults[0].1.clone();
    let ranks = faults.iter().filter(|(_, fault)| fault.origin == origin).map(|(rank, _)| *rank as u32);
    (report.origin, report.first) = (Some(origin), first);
    report.ranks = ranks.collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    if origin == Origin::Backward {
        report.finite_at_scale = highest_finite_scale(debugger, world, report.loss_scale)?;
    }
    report.finite_in_f32 = is_finite_in_f32(debugger, world)?;
    if let Some(first) = &mut report.first {
        match first.role {
            Role::Feature(_) => {
                report.verdict = Verdict::Data;
                return Ok(());
            }
            // An infinite slope is infinite at every scale, so this root of 0 was not the cause.
            Role::GradientThrough(_) if report.finite_at_scale.is_some() => first.role = Role::Gradient,
            _ => {}
        }
    }

    let mut tried = Vec::new();
    for (rank, fault) in faults.iter().filter(|(_, fault)| fault.origin == origin).take(MAX_SUSPECTS) {
        if tried.contains(&(*rank, fault.batch)) {
            continue;
        }
        tried.push((*rank, fault.batch));
        let suspect = SuspectBatch::broadcast(world, *rank, fault.batch, local)?;
        let results = dry_run::run(trainer, world, &mut suspect.probe(trainer, None)?)?;
        let failing = results.iter().filter(|result| !result.faults.is_empty()).count();
        if results[*rank].faults.is_empty() {
            continue;
        }
        let repeats = report.repeats_on_another_rank.or((world.size() > 1).then_some(failing > 1));
        report.repeats_on_another_rank = repeats;
        if let Some((_, rows)) =
            suspect.batch.as_ref().filter(|_| may_be_out_of_range(report, trainer.params.precision()))
            && let Some(feature) = bad_feature::far_larger_than_the_rest(&rows.data)?
        {
            (report.first, report.verdict) = (Some(feature), Verdict::Data);
            return Ok(());
        }
        let outliers = suspect.batch.as_ref().map(|(_, rows)| find_outliers(rows)).transpose()?.unwrap_or_default();
        // A loss scale that is too high fails for most rows, so they are worth a search only if some are outliers.
        if repeats != Some(false) && (report.finite_at_scale.is_none() || outliers.iter().any(Option::is_some)) {
            match bad_rows::failing_rows(trainer, world, &suspect)? {
                Some(rows) => report.rows.extend(rows),
                None => report.many_rows = true,
            }
        }
        if report.many_rows {
            break;
        }
    }
    report.verdict = verdict(report, trainer.params.precision());
    Ok(())
}

#[track_caller]
fn is_finite_with(debugger: &Debugger, world: &Group, mut probe: Probe) -> CommandResult<bool> {
    Ok(dry_run::run(&debugger.trainer, world, &mut probe)?.iter().all(|result| result.faults.is_empty()))
}

#[track_caller]
fn highest_finite_scale(debugger: &Debugger, world: &Group, used: f32) -> CommandResult<Option<f32>> {
    let lower: Vec<f32> =
        std::iter::successors(Some(used / 2.0), |it| Some(it / 2.0)).take_while(|it| *it >= 1.0).collect();
    let mut low = 0;
    let mut high = lower.len();
    while low < high {
        let middle = (low + high) / 2;
        let mut probe = Probe::of(&debugger.trainer);
        probe.scale = lower[middle];
        if is_finite_with(debugger, world, probe)? { high = middle } else { low = middle + 1 }
    }
    Ok(lower.get(low).copied())
}

#[track_caller]
fn is_finite_in_f32(debugger: &Debugger, world: &Group) -> CommandResult<Option<bool>> {
    let trainer = &*debugger.trainer;
    let mut probe = Probe::of(trainer);
    {
        let losses = &mut *debugger.losses.borrow_mut();
        let applies =
            losses.current == 0 && trainer.params.precision() != Precision::F32 && !trainer.settings.has_custom_step;
        let Some(make) = losses.factory.as_mut().filter(|_| applies) else { return Ok(None) };
        (probe.params, probe.scale) = (trainer.params.with_f32_compute()?, 1.0);
        probe.loss = Some(make(probe.params.builder())?);
    }
    match is_finite_with(debugger, world, probe) {
        Err(CommandError::Refused(why)) => {
            trainer.context.notice(format!("warning: in f32 {why}"));
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

#[track_caller]
fn explain_loss(
    debugger: &Debugger,
    world: &Group,
    results: &[DryRunResult],
    local: &[BatchRows],
    report: &mut Inspection,
) -> CommandResult<()> {
    let limits = world.gather_objects(
        &debugger.timeline.borrow().spike_limit(report.step).filter(|_| !debugger.trainer.settings.has_custom_step),
    )?;
    let is_spike = |rank: &u32| limits[*rank as usize].is_some_and(|limit| results[*rank as usize].loss > limit);
    report.ranks = (0..world.size() as u32).filter(is_spike).collect();
    if report.origin.is_some() && report.ranks.is_empty() {
        report.verdict = Verdict::Nothing;
        return Ok(());
    }
    report.rows = bad_rows::row_losses(&debugger.trainer, world, local)?;
    report.median_row_loss = median(&mut report.rows.iter().filter_map(|row| row.loss).collect::<Vec<_>>());
    report.rows.truncate(HIGHEST_ROWS);
    let is_general = report.ranks.len() == world.size() && report.median_row_loss > limits[0];
    let is_unstable =
        world.gather_objects(&debugger.timeline.borrow().is_rising_after_a_fit(report.step))?.contains(&true);
    let has_outlier = report.rows.iter().any(|row| row.oddity.is_some());
    // One such row can wreck the weights, though the batch's mean loss hides it.
    let is_hidden = |row: &&SuspectRow| {
        row.oddity.is_some() && limits[row.rank as usize].is_some_and(|limit| row.loss > Some(limit))
    };
    if let Some(row) = report.rows.first().filter(is_hidden).filter(|_| report.ranks.is_empty()) {
        report.ranks = vec![row.rank];
    }
    report.verdict = match report.ranks.len() {
        0 => Verdict::Nothing,
        _ if is_unstable && !has_outlier => Verdict::Unstable,
        _ if is_general => Verdict::Model,
        _ => Verdict::Data,
    };
    Ok(())
}

/// Returns whether f16's small range may be what has made the step fail, whatever the loss scale.
fn may_be_out_of_range(report: &Inspection, precision: Precision) -> bool {
    let is_explained =
        |first: &FirstFault| matches!(first.role, Role::Column | Role::Parameter) || hazard_of(first).is_some();
    precision == Precision::F16
        && report.finite_at_scale.is_none()
        && report.finite_in_f32 != Some(false)
        && report.repeats_on_another_rank != Some(false)
        && !report.first.as_ref().is_some_and(is_explained)
}

fn hazard_of(first: &FirstFault) -> Option<Hazard> {
    if let Role::ValueOf(operation) | Role::GradientThrough(operation) = &first.role { operation.hazard } else { None }
}

/// Chooses the verdict for a step that is not finite.
fn verdict(report: &Inspection, precision: Precision) -> Verdict {
    let has_bad_weights = report.first.as_ref().is_some_and(|first| first.role == Role::Parameter);
    match report.finite_in_f32 {
        _ if report.repeats_on_another_rank == Some(false) => Verdict::Device,
        _ if !has_bad_weights && report.rows.iter().any(|row| row.oddity.is_some()) => Verdict::Data,
        // Another precision would only put such a fault off, and other rows would meet it too.
        _ if report.first.as_ref().and_then(hazard_of).is_some() => Verdict::Model,
        _ if report.finite_at_scale.is_some() => Verdict::Precision,
        Some(true) => Verdict::Precision,
        _ if !has_bad_weights && !report.rows.is_empty() && !report.many_rows => Verdict::Data,
        None if precision == Precision::F16 => Verdict::PrecisionOrModel,
        _ => Verdict::Model,
    }
}
