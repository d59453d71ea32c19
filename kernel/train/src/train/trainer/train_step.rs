//! One training step. The numbers in the comments are those of "A step" in `docs/training.md`.
//!
//! Invariant: a step is atomic. Either nothing lasting changes before the ranks have agreed, or it can be undone until
//! they have. So a step that fails on any rank leaves every replica as it was, and can be taken again.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use candle_core::Device;
use candle_core::Tensor;
use rankbook_collective::Reduce;
use rankbook_events::{Event, Phase};

use super::agreement::{Agreement, ControlFlags, LocalStats, agree};
use super::means::{BatchMean, PooledMean};
use super::step::{Accumulated, LocalMeans};
use super::{
    BackwardTarget, CustomStep, DryRun, LossFn, Step, StepOutcome, StepRunner, TrainerCore, as_scalar, buffers,
    layer_health, step_events,
};
use crate::core::GradMode;
use crate::model::{ParamKind, Parameter};
use crate::train::gradients::{self, GradientSlot, PassOptions, Reducer};
use crate::{Result, refuse};

#[derive(Clone, Copy, Default)]
pub(crate) struct StepOptions {
    /// Whether the step only uses up its batches, as `:skip` asks. Every rank must pass the same value.
    pub(crate) is_skipped: bool,
    /// What this rank wants to happen after the step. The outcome has what all ranks have agreed on.
    pub(crate) requests: ControlFlags,
}

/// The results of a step that is yet to be committed.
struct StepResult {
    local: LocalMeans,
    mean_loss: f64,
    control_flags: ControlFlags,
    buffers: Vec<(Parameter, Tensor)>,
}

impl TrainerCore {
    #[track_caller]
    pub(crate) fn step(&self, options: StepOptions) -> Result<StepOutcome> {
        let number = self.steps() + 1;
        if options.is_skipped {
            return self.skip_step(number, options.requests);
        }
        let StepRunner { loss, custom_step, cache } = &mut *self.runner("step")?;
        let began = Instant::now();
        let stopwatch = self.context.stopwatch.start(&self.context.device);
        #[cfg(feature = "cuda")]
        let _index_checks = crate::core::gpu::indices::DeferredChecks::begin(&self.context.device);
        let _graph = GradMode::set(true);
        let scope = self.recording.enter(Some(number));
        let mut step = Step::begin(self, cache, options.requests, None)?;

        let losses = step.forward_and_backward(loss.as_mut(), custom_step.as_mut())?;
        let result = if self.settings.has_custom_step { step.finish_custom(&losses)? } else { step.finish()? };
        let outcome = step.commit(&result)?;
        step_events::record(&mut step, &outcome, &result.local.logged);
        let own = result.local.loss;
        self.recording.for_this_rank(Event::Step(rankbook_events::Step {
            step: number,
            // A rank with nothing to count has no loss of its own, and a 0 would look like a fault.
            loss: if own.weight == 0.0 { outcome.mean_loss } else { outcome.loss } as f32,
            weight: own.weight as f32,
            tokens: step.tokens as u32,
            has_perplexity: own.is_cross_entropy,
            ended_us: self.recording.elapsed_us(),
            duration_us: began.elapsed().as_micros() as u64,
            phases: stopwatch.read(),
        }));
        scope.complete();
        // A step counts even if the owners' new weights have not reached every rank. The next one is then refused.
        self.is_out_of_sync.set(step.findings.broadcast_error.is_some());
        step.findings.broadcast_error.take().map_or(Ok(outcome), Err)
    }

    /// Takes the next step as far as its backward passes, and commits nothing. It returns this rank's loss.
    ///
    /// A custom step depends on its own earlier updates, so it makes them, and they are undone afterwards.
    #[track_caller]
    pub(crate) fn dry_run(&self, dry_run: DryRun<'_>, other_loss: Option<&mut LossFn>) -> Result<f32> {
        let StepRunner { loss, custom_step, cache } = &mut *self.runner("step")?;
        let _graph = GradMode::set(true);
        let scope = self.recording.enter(Some(self.steps() + 1));
        let mut step = Step::begin(self, cache, ControlFlags::default(), Some(dry_run))?;
        let losses = step.forward_and_backward(other_loss.or(loss.as_mut()), custom_step.as_mut())?;
        let mean = step.read(&losses, &[])?.loss.mean();
        scope.complete();
        Ok(mean as f32)
    }

    /// Uses up the step's batches. The loss closure is skipped too, since the batch may be what makes it panic.
    #[track_caller]
    fn skip_step(&self, number: u64, requests: ControlFlags) -> Result<StepOutcome> {
        let scope = self.recording.enter(Some(number));
        let (_, control_flags) =
            requests.with_pending_commands(&self.context).all_reduce(&self.world("a skipped step"), &[])?;
        let mut state = self.state.borrow_mut();
        let mean_batches = (state.batches + state.steps / 2).checked_div(state.steps);
        state.batches += mean_batches.filter(|_| self.settings.has_custom_step).unwrap_or(self.settings.accumulate);
        state.steps = number;
        self.recording.for_this_rank(Event::SkippedByUser { step: number });
        scope.complete();
        Ok(StepOutcome { skipped: true, control_flags, ..StepOutcome::placeholder(number, state.scale.scale) })
    }
}

impl Step<'_> {
    /// Runs the user's code, and returns its losses. A custom step calls `backward` and `reduce_and_update`
    /// itself, through `accumulate` and `minimize`.
    #[track_caller]
    fn forward_and_backward(
        &mut self,
        loss: Option<&mut LossFn>,
        custom_step: Option<&mut CustomStep>,
    ) -> Result<Vec<BatchMean>> {
        if let Some(custom_step) = custom_step {
            self.enter(Phase::Forward);
            return Ok(vec![BatchMean::of(&as_scalar(&custom_step(self)?)?)?]);
        }
        let loss = loss.expect("a trainer has a loss or a hand-written step");
        let batches = self.trainer.settings.accumulate as usize;
        let mut losses = Vec::new();
        for index in 0..batches {
            let batch = self.batch()?;
            if self.dry_run.as_ref().is_none_or(|dry_run| dry_run.only_batch.is_none_or(|only| only == index)) {
                let value = loss(&batch)?;
                losses.push(BatchMean::of(&as_scalar(&value)?)?);
                self.backward(BackwardTarget::All, value, index + 1 == batches)?;
            }
        }
        Ok(losses)
    }

    /// 1. Scales the loss and runs the backward pass, which tests each gradient and adds it up in f32, weighted by
    ///    the count of labels.
    /// 2. In the last pass, each bucket is summed over the ranks as soon as it is full.
    #[track_caller]
    pub(super) fn backward(&mut self, target: BackwardTarget, value: Tensor, is_last: bool) -> Result<()> {
        let scale = f64::from(self.scale);
        let loss = as_scalar(&value)?;
        let mean = BatchMean::of(&loss)?;
        // A dry run of the standard step makes no update, so it needs no buckets. It may have other parameters too.
        if let Some(DryRun { probe, params, .. }) = self.dry_run.as_mut().filter(|_| target == BackwardTarget::All) {
            let backward =
                &mut || mean.weighted(&loss, mean.total().unwrap_or(1.0))?.affine(scale, 0.0)?.backward().map(drop);
            return probe.around_backward(&loss, &params.of_kind(ParamKind::Trained), backward);
        }
        self.update_log.check(&loss, &self.trainer.params)?;
        let is_first = !self.pending.contains_key(&target);
        let buckets = self.plan(target, &loss, is_first)?;
        // The count is applied in two parts, so that f16 never sees a large factor: its share of `divisor` before the
        // backward pass, and the rest as the gradients are added up in f32.
        let rows = self.rows_per_batch();
        let divisor = self.common_divisor(target, mean.total().unwrap_or(rows))?;
        let scaled = match mean.total() {
            None if divisor != rows => (&loss * (rows / divisor))?,
            _ => mean.weighted(&loss, divisor)?,
        }
        .affine(scale, 0.0)?;
        let fresh = || Accumulated { buckets: buckets.clone(), losses: Vec::new(), factors: 0.0 };
        let accumulated = self.pending.entry(target).or_insert_with(fresh);
        if !Arc::ptr_eq(&accumulated.buckets, &buckets) {
            refuse!(
                "a parameter was made or frozen between two batches of step {}; build the whole model before training",
                self.number
            );
        }
        accumulated.losses.push(mean);
        accumulated.factors += divisor / rows;
        let kind = PassOptions {
            is_first,
            reduces: is_last,
            factor: (divisor / rows) as f32,
            measured_factors: (is_last && self.is_sampled).then(|| accumulated.factor_sum() as f32),
            is_timed: is_last && self.cache.plans[&target].tuner.is_some(),
        };
        self.enter(Phase::Backward);
        let backward = |scaled: Tensor| gradients::backward(&self.trainer.context, &buckets, scaled, kind);
        let mut ready = Vec::new();
        if let Some(dry_run) = &mut self.dry_run {
            let backward = &mut || backward(scaled.clone()).map(|seconds| ready = seconds);
            dry_run.probe.around_backward(&loss, &buckets.parameters(), backward)?;
        } else {
            // The pass can free only those activations that nothing else holds.
            drop((value, loss));
            ready = backward(scaled)?;
        }
        // The tuner gets these only at the commit, or a rank whose step failed would count more passes than the others.
        self.cache.pass_timings.extend(kind.is_timed.then_some((target, ready)));
        self.enter(Phase::Forward);
        Ok(())
    }

    /// A collective in the model mixes the ranks' gradients before they are added up, so all must then use one divisor.
    #[track_caller]
    fn common_divisor(&self, target: BackwardTarget, own: f64) -> Result<f64> {
        if !self.cache.plans[&target].needs_common_divisor {
            return Ok(own);
        }
        let world = self.world.clone().with_purpose("weighting the loss by its count");
        Ok(world.all_reduce(&Tensor::new(&[own], &Device::Cpu)?, Reduce::Max)?.to_vec1::<f64>()?[0])
    }

    /// Runs after the last backward pass. The losses and `logged` share the step's one read from the device.
    #[track_caller]
    pub(super) fn reduce_and_update(
        &mut self,
        target: BackwardTarget,
        logged: &[(String, Vec<BatchMean>)],
    ) -> Result<(LocalMeans, Agreement)> {
        self.enter(Phase::Update);
        let context = &self.trainer.context;
        let accumulated = self.pending.remove(&target).expect("a backward pass has been made");
        let factors = accumulated.factor_sum();
        let Accumulated { buckets, losses, .. } = accumulated;
        let scale = f64::from(self.scale);
        let passes = losses.len() as f64;

        // 2. Divide by the scale, the batches and the ranks, and test the result.
        buckets.merge_table_gradients(&self.world.clone().on_bucket_lane())?;
        buckets.unscale(|ranks| scale * passes * ranks)?;
        if self.trainer.settings.reducer == Reducer::AdaSumGrad {
            self.adasum(&buckets, &buckets.slots.iter().map(GradientSlot::values).collect::<Result<Vec<_>>>()?)?;
            buckets.unscale(|_| 1.0)?;
        }

        // 3. Agree: the step has overflowed if any test has failed on any rank.
        let local = LocalStats::take(context, &buckets, &self.tensors_to_read(&losses, logged)?)?;
        let means = self.pool(&losses, logged, &local.values);
        let requests = self.requests.with_pending_commands(context);
        let agreed = agree(&self.world, self.number, &buckets, &local, (means.loss, losses.len()), requests)?;
        if self.is_sampled {
            self.findings.ranges.extend(local.gradient_ranges(&buckets, factors.recip()));
        } else if agreed.overflow.is_some() {
            // This rank's own gradients are gone by now, so their mean over the ranks is measured instead.
            let scale = scale * passes / factors;
            buckets.slots.iter().try_for_each(|slot| slot.measure_range(scale as f32))?;
            self.findings.ranges.extend(LocalStats::take(context, &buckets, &[])?.gradient_ranges(&buckets, scale));
        }
        self.findings.squares += agreed.grad_norm.powi(2);
        self.findings.overflow = self.findings.overflow.take().or(agreed.overflow.clone());

        // 4. On overflow every rank skips the update. 5. Otherwise it clips, and updates the weights.
        if self.findings.overflow.is_none() {
            if self.dry_run.is_none() {
                let averages = self.cache.usual_gradient_norms.entry(target).or_default();
                let jumps = layer_health::find_jumps(context.rank(), &buckets, &local.squares, averages);
                self.findings.gradient_jumps.extend(jumps);
            }
            self.update(target, &buckets, &agreed, &local.squares)?;
        }
        self.update_log.add(buckets);
        Ok((means, agreed))
    }

    #[track_caller]
    fn finish(&mut self) -> Result<StepResult> {
        let logged = self.take_logged()?;
        let buffers = buffers::averaged(&self.trainer.params, &self.world)?;
        let (local, Agreement { loss, control_flags, .. }) = self.reduce_and_update(BackwardTarget::All, &logged)?;
        if self.undo.is_some() {
            self.confirm(local.loss)?;
        }
        Ok(StepResult { local, mean_loss: loss.mean(), control_flags, buffers })
    }

    #[track_caller]
    fn finish_custom(&mut self, loss: &[BatchMean]) -> Result<StepResult> {
        if let Some(target) = self.pending.keys().next() {
            let name = self.trainer.settings.name_of(*target);
            refuse!(
                "the step accumulated a gradient for {name:?} that it never used; end with step.minimize({name:?}, &loss)"
            );
        }
        self.enter(Phase::Update);
        let logged = self.take_logged()?;
        let buffers = buffers::averaged(&self.trainer.params, &self.world)?;
        let local = self.read(loss, &logged)?;
        let (mean_loss, control_flags) = self.confirm(local.loss)?;
        Ok(StepResult { local, mean_loss, control_flags, buffers })
    }

    /// Waits until every rank has made its updates, which until then may have to be undone, and returns the mean loss.
    #[track_caller]
    fn confirm(&self, loss: PooledMean) -> Result<(f64, ControlFlags)> {
        let (sums, control_flags) = self
            .requests
            .with_pending_commands(&self.trainer.context)
            .all_reduce(&self.world, &[loss.sum, loss.weight])?;
        Ok((PooledMean { sum: sums[0], weight: sums[1], ..loss }.mean(), control_flags))
    }

    /// 6. Counts the step, and updates the loss scale.
    fn commit(&mut self, result: &StepResult) -> Result<StepOutcome> {
        let trainer = self.trainer;
        let overflow = self.findings.overflow.take();
        let skipped = overflow.is_some();
        let mut state = trainer.state.borrow_mut();
        let lr = trainer.settings.scheduled_lr(&state.optimizers[0], 0);
        if skipped {
            drop(self.undo.take());
            trainer.context.discarded_steps.fetch_add(1, SeqCst);
        } else {
            self.undo.take().into_iter().for_each(|undo| undo.forget());
            trainer.params.tracker().note_trained();
            for ((group, name), missed) in std::mem::take(&mut self.missed_updates) {
                *state.optimizers[group].missed_updates.entry(name).or_default() += missed;
            }
            result.buffers.iter().try_for_each(|(buffer, value)| buffer.set(value))?;
            state.updates += 1;
            state.optimizers.iter_mut().zip(&self.updates).for_each(|(optimizer, more)| optimizer.updates += more);
        }
        for (target, ready) in std::mem::take(&mut self.cache.pass_timings) {
            if let Some(tuner) = self.cache.plans.get_mut(&target).and_then(|plan| plan.tuner.as_mut()) {
                tuner.add(ready);
            }
        }
        state.steps = self.number;
        state.batches += self.rows.len() as u64;
        state.scale = trainer.settings.loss_scale.after_step(state.scale, skipped);
        let counted = result.local.logged.iter().filter(|(_, pooled)| pooled.weight > 0.0);
        Ok(StepOutcome {
            step: self.number,
            loss: result.local.loss.mean(),
            mean_loss: result.mean_loss,
            grad_norm: self.findings.squares.sqrt(),
            lr,
            loss_scale: self.scale.into(),
            next_loss_scale: state.scale.scale.into(),
            skipped,
            overflow_ranks: overflow.iter().flat_map(|it| &it.ranks).map(|&rank| rank as usize).collect(),
            overflow,
            logged: counted.map(|(name, pooled)| (name.clone(), pooled.mean())).collect(),
            control_flags: result.control_flags,
        })
    }
}
