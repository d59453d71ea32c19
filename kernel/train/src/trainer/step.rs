//! The training step: gradients, agreement, update, record.
//!
//! Invariant: nothing that outlasts the step changes before the ranks have agreed. So a step that fails on any rank
//! leaves every replica as it was, and can be taken again.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use candle_core::{DType, Tensor};
use rankbook_events::{Decision, Event, Overflow, Phase, ScaleChange, Step};

use super::agreement::{Readings, agree, check_replicas};
use super::{Machinery, Run};
use crate::gradients::{self, Buckets};
use crate::group::Group;
use crate::kernels::Weights;
use crate::stopwatch::{self, Stopwatch};
use crate::{Result, refuse};

/// Gradients are surveyed at these steps, at a run's first, and at each overflow.
const SAMPLE_INTERVAL: u64 = 10;
const CHECKSUM_INTERVAL: u64 = 100;
/// Half of the least jump that the store calls a bad batch.
const SUSPECT_JUMP: f64 = 0.5;

/// What a step did.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct StepOutcome {
    /// Its number, from 1.
    pub step: u64,
    /// This rank's loss, unscaled.
    pub loss: f64,
    /// The mean of the ranks' losses.
    pub mean_loss: f64,
    /// The L2 norm of the unscaled gradient, before clipping.
    pub grad_norm: f64,
    /// The scale that the step used, or 1 if there is none.
    pub loss_scale: f64,
    /// The scale that the next step will use.
    pub next_loss_scale: f64,
    /// Whether it overflowed, so that no rank changed its weights.
    pub skipped: bool,
    /// The ranks that caused the overflow.
    pub overflow_ranks: Vec<usize>,
    pub(crate) overflow: Option<Overflow>,
    pub(super) stop: bool,
}

impl std::fmt::Debug for StepOutcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StepOutcome")
            .field("step", &self.step)
            .field("loss", &(self.loss as f32))
            .field("grad_norm", &(self.grad_norm as f32))
            .field("loss_scale", &self.loss_scale)
            .field("skipped", &self.skipped)
            .field("overflow_ranks", &self.overflow_ranks)
            .finish_non_exhaustive()
    }
}

/// The gradients of a step, summed over its batches and the ranks, and what this rank's loss gave.
struct Passes {
    buckets: Rc<Buckets>,
    /// f64: the mean loss, and then the mean of each logged value.
    means: Tensor,
    logged_names: Vec<String>,
}

impl Run {
    pub(super) fn step(&self) -> Result<StepOutcome> {
        let mut machinery = self.machinery("step")?;

        let (began, stopwatch) = (Instant::now(), Stopwatch::start());
        let (step, scale, lr) = {
            let state = self.state.borrow();
            (state.steps + 1, state.scale.scale, state.lr)
        };
        let scope = self.recording.enter(Some(step));
        let world = Group::world_of(&self.context).on_behalf_of("trainer.step");

        let is_sampled = step.is_multiple_of(SAMPLE_INTERVAL) || self.recording.has_no_steps();
        let Passes { buckets, means, logged_names } = self.passes(&mut machinery, &world, step, scale, is_sampled)?;
        stopwatch::enter(Phase::Update);
        buckets.unscale(f64::from(scale) * self.settings.accumulate as f64 * world.size() as f64)?;
        let own = Readings::take(&self.context, &buckets, &means)?;
        let agreed = agree(&world, step, &buckets, &own, self.context.wants_stop())?;
        let skipped = agreed.overflow.is_some();
        let ranges = match (is_sampled, skipped) {
            (true, _) => Some(own.gradient_ranges(&buckets, 1.0 / self.settings.accumulate as f64)),
            // This rank's own gradients are gone by now, so it is their mean that is surveyed.
            (false, true) => {
                buckets.slots.iter().try_for_each(|slot| slot.survey(scale))?;
                Some(Readings::take(&self.context, &buckets, &means)?.gradient_ranges(&buckets, scale.into()))
            }
            (false, false) => None,
        };
        if !skipped {
            self.update(&buckets, agreed.grad_norm)?;
        }
        let next_scale = self.advance(skipped);

        for (name, &value) in logged_names.into_iter().zip(&own.means[1..]) {
            self.recording.for_this_rank(Event::Logged { step, name, value: value as f32 });
        }
        ranges.into_iter().for_each(|ranges| self.recording.for_this_rank(Event::Gradients { step, ranges }));
        self.record_rows_if_suspect(&mut machinery, step, own.means[0], agreed.mean_loss);
        let decision =
            Decision { step, updated: !skipped, loss_scale: scale, lr: lr as f32, grad_norm: agreed.grad_norm as f32 };
        let change =
            (next_scale != scale).then_some(Event::ScaleChange(ScaleChange { step, from: scale, to: next_scale }));
        for event in [Some(Event::Decision(decision)), agreed.overflow.clone().map(Event::Overflow), change]
            .into_iter()
            .flatten()
        {
            self.recording.for_whole_run(event);
        }
        self.recording.for_this_rank(Event::Step(Step {
            step,
            loss: own.means[0] as f32,
            ended_us: self.recording.elapsed_us(),
            duration_us: began.elapsed().as_micros() as u64,
            phases: stopwatch.read(),
        }));
        scope.complete();
        drop(stopwatch);
        if step.is_multiple_of(CHECKSUM_INTERVAL) {
            self.record_checksums();
        }
        self.checkpoint_if_due(step)?;

        Ok(StepOutcome {
            step,
            loss: own.means[0],
            mean_loss: agreed.mean_loss,
            grad_norm: agreed.grad_norm,
            loss_scale: scale.into(),
            next_loss_scale: next_scale.into(),
            skipped,
            overflow_ranks: agreed
                .overflow
                .iter()
                .flat_map(|overflow| &overflow.ranks)
                .map(|&rank| rank as usize)
                .collect(),
            overflow: agreed.overflow,
            stop: agreed.stop,
        })
    }

    fn passes(
        &self,
        machinery: &mut Machinery,
        world: &Group,
        step: u64,
        scale: f32,
        is_sampled: bool,
    ) -> Result<Passes> {
        let count = self.settings.accumulate;
        let (mut losses, mut logged) = (Vec::new(), BTreeMap::<String, Vec<Tensor>>::new());
        let mut planned: Option<Rc<Buckets>> = None;
        for index in 0..count {
            stopwatch::enter(Phase::Data);
            let rows = machinery.feed.rows((step - 1) * count + index)?;
            let (loss, values) = self.forward(&mut machinery.loss, &rows, step, true)?;
            let buckets = self.plan(machinery, world, &loss)?;
            if !Rc::ptr_eq(planned.get_or_insert_with(|| buckets.clone()), &buckets) {
                refuse!(
                    "a parameter was made or frozen between two batches of step {step}; build the whole model \
                     before training"
                );
            }
            stopwatch::enter(Phase::Backward);
            gradients::backward(
                &self.context,
                &buckets,
                &loss.affine(scale.into(), 0.0)?,
                index == 0,
                index + 1 == count,
                is_sampled.then_some(count),
            )?;
            losses.push(loss.detach().to_dtype(DType::F64)?.reshape(1)?);
            values.into_iter().for_each(|(name, value)| logged.entry(name).or_default().push(value));
        }
        let mean = |values: &Vec<Tensor>| Tensor::cat(values, 0)?.mean_keepdim(0)?.to_device(&self.context.device);
        let means = std::iter::once(&losses).chain(logged.values()).map(mean).collect::<Result<Vec<_>>>()?;
        let buckets = planned.expect("a step has one batch or more");
        Ok(Passes { buckets, means: Tensor::cat(&means, 0)?, logged_names: logged.into_keys().collect() })
    }

    /// The buckets for the parameters as they are now. The first graph of each loss decides their order.
    fn plan(&self, machinery: &mut Machinery, world: &Group, loss: &Tensor) -> Result<Rc<Buckets>> {
        // A disagreement may have been that only some ranks wanted a new plan. All saw it, so all plan again.
        let revision = [self.params.revision(), self.context.disagreements.load(SeqCst)];
        if let Some((_, buckets)) = machinery.plan.as_ref().filter(|(planned_for, _)| *planned_for == revision) {
            return Ok(buckets.clone());
        }
        let purpose = "the first step after build, set_loss, freeze or load, which every rank must call";
        let world = world.clone().among_buckets().on_behalf_of(purpose);
        check_replicas(&world, &self.params).inspect_err(|_| self.record_checksums())?;
        let order = gradients::backward_order(loss, &self.params, &self.settings.optional, &world)?;
        // Made here, so that a shortage of memory cannot stop an update half-way.
        for parameter in &order {
            if !self.state.borrow().moments.contains_key(&parameter.name) {
                let moments = (0..self.settings.optimizer.moments())
                    .map(|_| parameter.master.zeros_like())
                    .collect::<Result<_>>()?;
                self.state.borrow_mut().moments.insert(parameter.name.clone(), moments);
            }
        }
        let buckets = Rc::new(Buckets::new(order, self.settings.bucket_bytes, &self.context.device)?);
        machinery.plan = Some((revision, buckets.clone()));
        Ok(buckets)
    }

    fn update(&self, buckets: &Buckets, grad_norm: f64) -> Result<()> {
        let state = self.state.borrow();
        let clip = self.settings.clip_norm.map_or(1.0, |limit| (limit / (grad_norm + 1e-6)).min(1.0)) as f32;
        buckets.slots.iter().try_for_each(|slot| {
            let parameter = &slot.parameter;
            let weights =
                Weights { master: &parameter.master, working: &parameter.working, gradient: &slot.gradient, clip };
            self.settings.optimizer.apply(&weights, &state.moments[&parameter.name], state.lr, state.updates + 1)
        })
    }

    fn record_rows_if_suspect(&self, machinery: &mut Machinery, step: u64, loss: f64, mean_loss: f64) {
        if !loss.is_finite() || loss > machinery.usual_loss + SUSPECT_JUMP {
            let batches = (step - 1) * self.settings.accumulate..step * self.settings.accumulate;
            let rows = batches.flat_map(|batch| machinery.feed.row_numbers(batch)).collect();
            self.recording.for_this_rank(Event::Rows { step, rows });
        }
        if mean_loss.is_finite() {
            machinery.usual_loss = mean_loss;
        }
    }

    /// The store compares the ranks', so this needs no collective. It never fails a step.
    pub(super) fn record_checksums(&self) {
        if let Some(Ok(hashes)) = (self.context.world_size() > 1).then(|| self.params.hashes()) {
            self.recording.for_this_rank(Event::Checksums { step: self.counts().0, hashes });
        }
    }

    /// Counts the step, and gives the next one's scale.
    fn advance(&self, skipped: bool) -> f32 {
        let mut state = self.state.borrow_mut();
        state.steps += 1;
        state.updates += u64::from(!skipped);
        state.scale = self.settings.loss_scale.after_step(state.scale, skipped);
        state.scale.scale
    }
}
