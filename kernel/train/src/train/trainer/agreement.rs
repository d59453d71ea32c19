//! The one small collective in which all ranks agree whether a step overflowed, and the search for the cause.
//!
//! Invariant: a rank enters it only after its device has finished the step's collectives, and it runs on host memory.
//! So if NCCL fails on one rank, no rank updates.

use std::sync::atomic::Ordering::SeqCst;

use candle_core::{Device, Tensor};
use rankbook_collective::Reduce;
use rankbook_events::{GradientRange, Origin, Overflow, RankSet};

use super::means::PooledMean;
use crate::core::{Context, Group};
use crate::model::{Parameter, Params};
use crate::train::gradients::{Buckets, GradientSlot};
use crate::{Result, refuse};

/// One rank's statistics of a step, as read from its device before the ranks agree.
pub(crate) struct LocalStats {
    /// The values of the tensors that `take` was given.
    pub(crate) values: Vec<f64>,
    overflow_flags: Vec<f64>,
    /// The sum of squares of each slot's reduced and unscaled gradient.
    pub(super) squares: Vec<f64>,
    ranges: Vec<f64>,
}

pub(crate) struct Agreement {
    pub(crate) overflow: Option<Overflow>,
    pub(crate) control_flags: ControlFlags,
    /// The loss of all batches on all ranks.
    pub(crate) loss: PooledMean,
    /// The factor that turns the mean of the batches' weighted gradients into the mean over all counted labels.
    pub(crate) correction: f64,
    pub(crate) grad_norm: f64,
    /// For each slot, whether any rank's loss has used the parameter.
    pub(crate) is_used: Vec<bool>,
}

/// The requests for what is to happen after a step.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct ControlFlags {
    pub(crate) stop: bool,
    pub(crate) has_commands: bool,
    /// Whether to pause, because the dashboard asked for a single step.
    pub(crate) pause: bool,
    pub(crate) snapshot: bool,
}

impl ControlFlags {
    /// Sets `stop` if this rank has been interrupted, and `has_commands` if it has been sent a command.
    pub(crate) fn with_pending_commands(self, context: &Context) -> Self {
        Self { stop: context.wants_stop(), has_commands: context.command_queue.has_commands(), ..self }
    }

    /// Sums `values` and combines the flags over the ranks. A snapshot needs every rank, and the others need only one.
    #[track_caller]
    pub(crate) fn all_reduce(self, world: &Group, values: &[f64]) -> Result<(Vec<f64>, Self)> {
        let local = [values, &[self.stop, self.has_commands, self.pause, !self.snapshot].map(f64::from)].concat();
        let mut sums = world.all_reduce(&Tensor::new(local, &Device::Cpu)?, Reduce::Sum)?.to_vec1::<f64>()?;
        let votes = sums.split_off(values.len());
        let any = |flag: usize| votes[flag] > 0.0;
        Ok((sums, Self { stop: any(0), has_commands: any(1), pause: any(2), snapshot: !any(3) }))
    }
}

impl LocalStats {
    /// Reads the statistics and the f64 `more`. This is the step's one wait for the device.
    pub(crate) fn take(context: &Context, buckets: &Buckets, more: &[Tensor]) -> Result<Self> {
        let tensors = [&buckets.overflow_flags, &buckets.squares, &buckets.ranges].into_iter().chain(more);
        let mut overflow_flags = context.read_from_device(&Vec::from_iter(tensors))?;
        let mut squares = overflow_flags.split_off(buckets.slots.len());
        let mut ranges = squares.split_off(buckets.slots.len());
        Ok(Self { values: ranges.split_off(3 * buckets.slots.len()), overflow_flags, squares, ranges })
    }

    /// Returns the last measured range of each gradient, with its maximum multiplied by `scale`.
    pub(crate) fn gradient_ranges(&self, buckets: &Buckets, scale: f64) -> Vec<GradientRange> {
        let ranges = buckets.slots.iter().zip(self.ranges.as_chunks().0).zip(&self.overflow_flags);
        let range = |((slot, [max, present, small]), flag): ((&GradientSlot, &[f64; 3]), &f64)| GradientRange {
            tensor: slot.parameter.name.clone(),
            max: if *flag > 0.0 || max.is_nan() { f32::INFINITY } else { (max * scale) as f32 },
            underflow: (small / present.max(1.0)) as f32,
        };
        ranges.map(range).collect()
    }
}

/// `loss` is this rank's, over that many backward passes.
pub(crate) fn agree(
    world: &Group,
    step: u64,
    buckets: &Buckets,
    local: &LocalStats,
    (loss, passes): (PooledMean, usize),
    control_flags: ControlFlags,
) -> Result<Agreement> {
    let mut squares = 0.0;
    let mut sliced_squares = None;
    for (slot, local) in buckets.slots.iter().zip(&local.squares) {
        match slot.parameter.slicing.is_sliced() {
            // Each replica of a slice adds an equal part, so that every element counts once.
            true => *sliced_squares.get_or_insert(0.0) += local / slot.reduction.replicas.len() as f64,
            false => squares += local,
        }
    }
    // Sums of f32 values cannot overflow in f64, so each sum is finite exactly if all of its terms are.
    let has_unused = f64::from(buckets.slots.iter().any(|slot| !slot.is_used.load(SeqCst)));
    let values = [loss.sum, local.overflow_flags.iter().sum(), squares, has_unused, loss.weight];
    let values = values.into_iter().chain(loss.count_products).chain(sliced_squares);
    let (sums, control_flags) = control_flags.all_reduce(world, &Vec::from_iter(values))?;
    let pooled = PooledMean { sum: sums[0], weight: sums[4], count_products: [sums[5], sums[6], sums[7]], ..loss };
    pooled.check_counts_agree()?;
    let correction = if pooled.weight > 0.0 { (passes * world.size()) as f64 / pooled.weight } else { 1.0 };
    let overflow_flags = sums[1];
    let sliced_squares = sums.get(8).copied().unwrap_or(0.0);
    let all_squares = sums[2] + sliced_squares;
    let squares = squares + sliced_squares;

    let origin = if !pooled.sum.is_finite() {
        Some(Origin::Forward)
    } else if overflow_flags > 0.0 {
        Some(Origin::Backward)
    } else {
        (!all_squares.is_finite()).then_some(Origin::Reduce)
    };
    Ok(Agreement {
        overflow: origin.map(|origin| locate_overflow(world, step, buckets, local, loss.sum, origin)).transpose()?,
        control_flags,
        loss: pooled,
        correction,
        grad_norm: squares.sqrt() * correction,
        is_used: if sums[3] == world.size() as f64 {
            used_by_any(world, buckets)?
        } else {
            vec![true; buckets.slots.len()]
        },
    })
}

/// Returns whether any rank used each parameter. It is needed only if every rank has left out some parameter.
fn used_by_any(world: &Group, buckets: &Buckets) -> Result<Vec<bool>> {
    let local = Tensor::from_iter(buckets.slots.iter().map(|slot| u8::from(slot.is_used.load(SeqCst))), &Device::Cpu)?;
    Ok(world.all_reduce(&local, Reduce::Max)?.to_vec1::<u8>()?.into_iter().map(|flag| flag > 0).collect())
}

/// Fails if the ranks' weights differ. Otherwise training would go on silently, and the replicas would never agree.
pub(crate) fn check_replicas(world: &Group, params: &Params) -> Result<()> {
    let local = (params.hash(|it| !it.is_distributed())?, params.hashes(Parameter::is_distributed)?);
    let all = world.gather_objects(&local)?;
    let mut groups = Vec::from_iter(
        RankSet::group(all.iter().map(|(whole, _)| whole).enumerate()).iter().map(|it| it.0.to_string()),
    );
    for (index, parameter) in params.local_params().filter(Parameter::is_distributed).enumerate() {
        let pairs = (0..world.size()).map(|rank| [parameter.slicing.replicas(rank)[0], rank]);
        let unlike = pairs.into_iter().find(|[first, rank]| all[*first].1.get(index) != all[*rank].1.get(index));
        if let Some(pair) = unlike.filter(|_| groups.len() == 1) {
            groups = pair.map(|rank| format!("rank {rank}")).to_vec();
        }
    }
    if groups.len() > 1 {
        refuse!(
            "the weights differ between {}, so the replicas would part\n\
             help: give every rank the same seed and model, and call params.load on all ranks or on none",
            groups.join(" and ")
        );
    }
    Ok(())
}

fn locate_overflow(
    world: &Group,
    step: u64,
    buckets: &Buckets,
    local: &LocalStats,
    loss: f64,
    origin: Origin,
) -> Result<Overflow> {
    let tests = if origin == Origin::Reduce { &local.squares } else { &local.overflow_flags };
    let local_row = Tensor::new([&[loss], &tests[..]].concat(), &Device::Cpu)?;
    let table = world.all_gather(&local_row.unsqueeze(0)?)?.to_vec2::<f64>()?;
    let failed = |test: f64| if origin == Origin::Reduce { !test.is_finite() } else { test > 0.0 };
    let has_overflowed = |row: &[f64]| match origin {
        Origin::Forward => !row[0].is_finite(),
        Origin::Backward | Origin::Reduce => row[1..].iter().any(|&test| failed(test)),
    };
    let ranks: Vec<usize> = (0..table.len()).filter(|&rank| has_overflowed(&table[rank])).collect();
    let slots =
        buckets.slots.iter().zip(1..).filter(|(_, column)| ranks.iter().any(|&rank| failed(table[rank][*column])));
    Ok(Overflow {
        step,
        tensors: slots.map(|(slot, _)| slot.parameter.name.clone()).collect(),
        ranks: ranks.into_iter().map(|rank| rank as u32).collect(),
        origin,
    })
}
