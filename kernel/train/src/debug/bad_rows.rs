//! Finds the rows of a batch that make a step fail, or that have the highest losses.

use std::ops::Range;

use candle_core::{DType, Device, Error, Tensor};
use rankbook_events::SuspectRow;

use super::dry_run::Probe;
use super::timeline::median;
use super::{CommandError, CommandResult, bad_value, dry_run};
use crate::Result;
use crate::core::{ForwardScope, GradMode, Group};
use crate::data::{Batch, BatchRows, Dataset, LoggedValues};
use crate::train::trainer::{TrainerCore, as_scalar};

/// With more bad rows than this in one batch, the cause lies elsewhere.
const MAX_FAILING_ROWS: usize = 8;
/// A row is an outlier if its largest magnitude is this many times the batch's median.
const OUTLIER_FACTOR: f32 = 100.0;

/// One rank's batch, which has been broadcast to every rank.
pub(super) struct SuspectBatch {
    pub(super) rank: usize,
    /// The batch's index in the step, and its rows. A custom step may have no batch.
    pub(super) batch: Option<(usize, BatchRows)>,
}

impl SuspectBatch {
    /// `local` has this rank's batches, of which `rank` sends the one at `index`.
    #[track_caller]
    pub(super) fn broadcast(world: &Group, rank: usize, index: Option<usize>, local: &[BatchRows]) -> Result<Self> {
        let Some(index) = index else { return Ok(Self { rank, batch: None }) };
        let local = local.get(index).filter(|_| world.rank() == rank);
        let header = local.map(|rows| {
            let columns = rows.data.columns().iter();
            let kinds = columns.map(|(name, it)| (name.clone(), it.dtype().as_str().to_owned(), it.dims().to_vec()));
            (rows.row_ids.clone(), kinds.collect::<Vec<_>>(), (*rows.data.fields).clone())
        });
        let (row_ids, kinds, fields) = world.gather_objects(&header)?.swap_remove(rank).unwrap_or_default();
        let mut columns = Vec::new();
        for (name, dtype, shape) in kinds {
            let column = match local {
                Some(rows) => rows.data[name.as_str()].to_device(&Device::Cpu)?,
                None => Tensor::zeros(shape, dtype.parse::<DType>().map_err(Error::wrap)?, &Device::Cpu)?,
            };
            columns.push((name, world.broadcast(&column, rank)?));
        }
        let mut data = Dataset::new(columns)?;
        data.fields = fields.into();
        Ok(Self { rank, batch: Some((index, BatchRows { data, row_ids })) })
    }

    /// Makes every rank take the `kept` rows, with the suspect rank's random numbers. They repeat to fill the batch.
    pub(super) fn probe(&self, trainer: &TrainerCore, kept: Option<Range<usize>>) -> Result<Probe> {
        let narrowed = |(index, rows): &(usize, BatchRows)| {
            let kept = kept.unwrap_or(0..rows.row_ids.len());
            let source = |index| if kept.contains(&index) { index } else { kept.start + index % kept.len() } as u32;
            let sources: Vec<u32> = (0..rows.row_ids.len()).map(source).collect();
            rows.data.select(&sources).map(|data| (*index, BatchRows { data, row_ids: rows.row_ids.clone() }))
        };
        let mut probe = Probe::of(trainer);
        (probe.rank, probe.only) = (self.rank, self.batch.as_ref().map(narrowed).transpose()?);
        Ok(probe)
    }
}

/// Returns, for each row, a float column in which it is not finite or far larger than the others, and its magnitude.
pub(super) fn find_outliers(rows: &BatchRows) -> Result<Vec<Option<(String, f32)>>> {
    let mut found = vec![None; rows.row_ids.len()];
    for (name, column) in rows.data.columns().iter().filter(|(_, it)| it.dtype().is_float() && it.elem_count() > 0) {
        let greatest = |row: &[f32]| row.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        let sizes: Vec<f32> =
            bad_value::values_on_host(column)?.chunks(column.elem_count() / found.len()).map(greatest).collect();
        let usual = median(&mut sizes.clone()).unwrap_or(0.0).max(1.0);
        for (found, size) in
            found.iter_mut().zip(sizes).filter(|(_, size)| !size.is_finite() || *size > OUTLIER_FACTOR * usual)
        {
            found.get_or_insert((name.clone(), size));
        }
    }
    Ok(found)
}

/// Finds the rows that fail by themselves, by bisection. It returns `None` if there are too many to be the cause.
#[track_caller]
pub(super) fn failing_rows(
    trainer: &TrainerCore,
    world: &Group,
    suspect: &SuspectBatch,
) -> CommandResult<Option<Vec<SuspectRow>>> {
    let Some((_, rows)) = &suspect.batch else { return Ok(Some(Vec::new())) };
    let count = rows.row_ids.len();
    let outliers = find_outliers(rows)?;
    let mut failing = Vec::new();
    let mut untried = vec![Range { start: 0, end: count }];
    while let Some(part) = untried.pop().filter(|_| failing.len() <= MAX_FAILING_ROWS) {
        let results = || dry_run::run(trainer, world, &mut suspect.probe(trainer, Some(part.clone()))?);
        let fails = part.len() == count || !results()?[suspect.rank].faults.is_empty();
        let middle = part.start + part.len() / 2;
        match part.len() {
            _ if !fails => {}
            1 => failing.push(part.start),
            _ => untried.extend([middle..part.end, part.start..middle]),
        }
    }
    if failing.len() > MAX_FAILING_ROWS || failing.len() * 2 > count {
        failing = (0..count).filter(|&index| outliers[index].is_some()).take(MAX_FAILING_ROWS).collect();
        if failing.is_empty() {
            return Ok(None);
        }
    }
    let describe = |index: usize| SuspectRow {
        rank: suspect.rank as u32,
        row: rows.row_ids[index],
        loss: None,
        oddity: outliers[index].clone(),
    };
    Ok(Some(failing.into_iter().map(describe).collect()))
}

/// Returns every rank's rows, each with the loss that it has by itself, the highest first. Dropout is off.
#[track_caller]
pub(super) fn row_losses(trainer: &TrainerCore, world: &Group, local: &[BatchRows]) -> CommandResult<Vec<SuspectRow>> {
    let by_rank = match dry_run::gather_results(trainer, world, local_row_losses(trainer, local, false)) {
        // The loss may need a fixed batch size, so each row is tried again as a whole batch of copies.
        Err(CommandError::Refused(_)) => {
            dry_run::gather_results(trainer, world, local_row_losses(trainer, local, true))
        }
        other => other,
    };
    let mut all: Vec<_> = by_rank?.into_iter().flatten().collect();
    all.sort_by(|a, b| b.loss.unwrap_or(0.0).total_cmp(&a.loss.unwrap_or(0.0)));
    Ok(all)
}

fn local_row_losses(trainer: &TrainerCore, local: &[BatchRows], fills_batch: bool) -> Result<Vec<SuspectRow>> {
    let number = trainer.steps() + 1;
    let dtype = trainer.params.precision().dtype();
    let mut runner = trainer.runner("step")?;
    let _graph = GradMode::set(false);
    let (Some(loss), mut all) = (&mut runner.loss, Vec::new()) else { return Ok(Vec::new()) };
    for rows in local {
        for ((index, &row), oddity) in (0..).zip(&rows.row_ids).zip(find_outliers(rows)?) {
            let _randomness = ForwardScope::enter(false, trainer.params.seed(), vec![number]);
            let alone = rows.data.select(&vec![index; if fills_batch { rows.row_ids.len() } else { 1 }])?;
            let batch = Batch::new(&alone, dtype, &trainer.context.device, number, true, &LoggedValues::default())?;
            let value = as_scalar(&loss(&batch)?)?.to_scalar::<f32>()?;
            all.push(SuspectRow { rank: trainer.context.rank() as u32, row, loss: Some(value), oddity });
        }
    }
    Ok(all)
}

/// Returns the text of each row that has one. Each rank describes its own, since ranks may hold different data.
#[track_caller]
pub(super) fn texts_of(trainer: &TrainerCore, rows: &[SuspectRow]) -> Result<Vec<Option<String>>> {
    let _muted = trainer.recording.mute();
    let runner = trainer.runner("step")?;
    let loader =
        |row: &SuspectRow| runner.cache.rank_loader.as_ref().filter(|_| row.rank as usize == trainer.context.rank());
    let own: Vec<_> = rows.iter().map(|row| loader(row)?.describe_row(row.row)).collect();
    let mut by_rank = trainer.world(":inspect").gather_objects(&own)?;
    Ok(rows.iter().enumerate().map(|(index, row)| by_rank[row.rank as usize][index].take()).collect())
}
