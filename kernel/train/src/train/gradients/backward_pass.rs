//! Runs one backward pass. Each gradient is tested as it arrives, before a sum can spread a NaN to the other ranks, and
//! a full bucket is reduced while the pass goes on.
//!
//! Invariant: every rank reduces every bucket, in the same order, whatever it has found. No rank may branch around a
//! collective on something that only it knows.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use candle_core::DType;
use candle_core::{Tensor, TensorId};
use rankbook_collective::{Call, Op, Pending, Reduce};
use rankbook_events::Lane;

use super::GradientSlot;
use super::{Bucket, Buckets};
use crate::Result;
use crate::core::group::InPlace;
use crate::core::{Context, GradientHook, Group, PassWeight, kernels};
use crate::model::Parameter;
use crate::model::RowGradient;

#[derive(Clone, Copy)]
pub(crate) struct PassOptions {
    /// The first pass overwrites the buckets, and later ones add to them.
    pub(crate) is_first: bool,
    /// Whether the pass all-reduces the buckets.
    pub(crate) reduces: bool,
    /// The factor by which each gradient is multiplied as it is added up.
    pub(crate) factor: f32,
    /// The sum of the passes' factors so far, if the ranges of the gradients are to be measured.
    pub(crate) measured_factors: Option<f32>,
    pub(crate) is_timed: bool,
}

struct BackwardPass {
    context: Arc<Context>,
    buckets: Arc<Buckets>,
    options: PassOptions,
    began: Instant,
    /// For each slot whose gradient has arrived, the seconds that this took, or 0 unless the pass is timed.
    arrived: Vec<Option<f64>>,
    /// The all-reduce of each bucket that has been started, or `None` for one that needs none.
    started: Vec<Option<Pending<InPlace>>>,
}

/// Adds the gradients of `loss` to the buckets, and returns the seconds until each arrived. The pass frees each part of the
/// graph as it leaves it, unless the caller still holds that part.
pub(crate) fn backward(
    context: &Arc<Context>,
    buckets: &Arc<Buckets>,
    loss: Tensor,
    options: PassOptions,
) -> Result<Vec<f64>> {
    if options.is_first {
        buckets.overflow_flags.zero_set()?;
    }
    for slot in buckets.slots.iter().filter(|_| options.is_first) {
        slot.is_used.store(false, SeqCst);
        if let Some(mut rows) = slot.rows.as_ref().map(|rows| rows.lock()) {
            *rows = RowGradient::empty(rows.rows.dim(1)?, &context.device)?;
        }
    }
    let pass = BackwardPass {
        context: context.clone(),
        buckets: buckets.clone(),
        options,
        began: Instant::now(),
        arrived: vec![None; buckets.slots.len()],
        started: Vec::new(),
    };
    let weight = PassWeight { factor: options.factor.into(), is_last: options.reduces };
    let backward = || weight.during(context, || loss.into_backward().map(drop));
    let (pass, gradients) = context.gradient_hooks.with_hook(pass, backward);
    gradients?;
    pass.finish()
}

/// The hook ignores any parameter that this pass does not train.
impl GradientHook for BackwardPass {
    fn on_gradient(&mut self, node: TensorId, gradient: &Tensor) -> Result<()> {
        let Some(&slot) = self.buckets.slot_of_node.get(&node) else { return Ok(()) };
        self.buckets.slots[slot].is_used.store(true, SeqCst);
        // A batch with nothing to count adds nothing, even if its gradient is NaN.
        let gradient = if self.options.factor == 0.0 { gradient.zeros_like()? } else { gradient.clone() };
        self.store(slot, Some(&gradient))?;
        self.start_full_buckets()
    }

    fn on_rows(&mut self, node: TensorId, ids: &[u32], rows: &Tensor) -> Result<()> {
        if let Some(mut sum) = self.buckets.slot_of(node).and_then(|slot| Some(slot.rows.as_ref()?.lock())) {
            let rows =
                if self.options.factor == 0.0 { rows.zeros_like() } else { rows * f64::from(self.options.factor) }?;
            *sum = sum.plus(RowGradient { ids: ids.to_vec(), rows })?;
        }
        Ok(())
    }
}

impl BackwardPass {
    /// `gradient` is `None` if the pass has not reached the parameter.
    fn store(&mut self, index: usize, gradient: Option<&Tensor>) -> Result<()> {
        let slot = &self.buckets.slots[index];
        let PassOptions { factor, is_first, .. } = self.options;
        match gradient {
            Some(gradient) if slot.parameter.is_sharded() => self.reduce_scatter(slot, gradient)?,
            Some(gradient) => kernels::accumulate(gradient, factor, &slot.gradient, is_first, &slot.overflow_flag)?,
            None if is_first => {
                kernels::accumulate(&slot.gradient.zeros_like()?, 1.0, &slot.gradient, true, &slot.overflow_flag)?
            }
            None => {}
        }
        if self.options.is_timed {
            self.context.device.synchronize()?;
        }
        self.arrived[index] = Some(if self.options.is_timed { self.began.elapsed().as_secs_f64() } else { 0.0 });
        self.options.measured_factors.map_or(Ok(()), |factors| slot.measure_range(1.0 / factors))
    }

    /// Sums a sharded weight's gradient over the ranks in every pass, so that a rank keeps only its own rows of it.
    fn reduce_scatter(&self, slot: &GradientSlot, gradient: &Tensor) -> Result<()> {
        let Parameter { name, slicing, .. } = &slot.parameter;
        let world = Group::world_of(&self.context).with_purpose(format!("the gradient of the sharded weight {name}"));
        let padded = Tensor::zeros(slicing.max_slice_elements() * world.size(), DType::F32, gradient.device())?;
        let whole = padded.narrow(0, 0, gradient.elem_count())?;
        kernels::accumulate(gradient, self.options.factor, &whole, true, &slot.overflow_flag)?;
        let rows = world.reduce_scatter_in_place(padded)?.narrow(0, 0, slot.gradient.elem_count())?;
        // The sum may hold another rank's overflow, which must not raise this rank's flag.
        kernels::accumulate(&rows, 1.0, &slot.gradient, self.options.is_first, &slot.overflow_flag.zeros_like()?)
    }

    fn start_full_buckets(&mut self) -> Result<()> {
        // NCCL needs one order of calls on all ranks, but a bucket may fill before a model's collective on one rank
        // and after it on another.

        if self.context.device.is_cuda()
            && (self.context.gathered.has_any() || self.context.has_backward_collectives.load(SeqCst))
        {
            return Ok(());
        }
        // The last bucket has nothing left to overlap with, so `finish` reduces it without a change of thread.
        while self.options.reduces && self.started.len() + 1 < self.buckets.buckets.len() {
            let bucket = &self.buckets.buckets[self.started.len()];
            if self.arrived[bucket.slots.clone()].contains(&None) {
                break;
            }
            // On a GPU starting an all-reduce waits until the other ranks start theirs.
            let start = |(group, call)| {
                self.context.stopwatch.while_blocked(|| {
                    self.context.communicator.start(Lane::Buckets, &group, call, InPlace(bucket.flat.clone()))
                })
            };
            self.started.push(self.call(bucket)?.map(start));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<f64>> {
        for index in 0..self.arrived.len() {
            if self.arrived[index].is_none() {
                self.store(index, None)?;
            }
        }
        if self.options.reduces {
            self.context.clone().stopwatch.while_blocked(|| self.reduce_the_rest())?;
        }
        Ok(self.arrived.into_iter().flatten().collect())
    }

    fn reduce_the_rest(&mut self) -> Result<()> {
        let waiting = &self.buckets.buckets[self.started.len()..];
        for pending in self.started.drain(..).flatten() {
            self.context.record_or_raise(pending.wait())?;
        }
        for bucket in waiting {
            let Some((group, call)) = self.call(bucket)? else { continue };
            let timing = self.context.communicator.run(Lane::Buckets, &group, &call, &mut InPlace(bucket.flat.clone()));
            self.context.record_or_raise(timing.map(|timing| ((), timing)))?;
        }
        Ok(())
    }

    /// Returns the bucket's all-reduce, if it needs one. A world of one rank still makes it, so that it is recorded.
    fn call(&self, bucket: &Bucket) -> Result<Option<(rankbook_collective::Group, Call)>> {
        let summed = &self.buckets.slots[bucket.slots.start].reduction.summed;
        let world = self.context.communicator.world();
        if summed.len() == 1 && world.size() > 1 {
            return Ok(None);
        }
        let call = Group::world_of(&self.context)
            .with_purpose("trainer.step")
            .call(Op::AllReduce(Reduce::Sum), &bucket.flat)?;
        Ok(Some((world.among(summed), call)))
    }
}
