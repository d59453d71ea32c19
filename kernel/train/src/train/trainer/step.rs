//! The state of a step that is under way, and the calls that a custom step makes on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Tensor;
use rankbook_events::{GradientRange, Overflow, Phase, layers};

use super::layer_health::LayerSample;
use super::means::{BatchMean, PooledMean};
use super::undo::Undo;
use super::{BackwardTarget, ControlFlags, StepCache, TrainerCore, stale_graph};
use crate::core::{ForwardScope, Group, user_calls};
use crate::data::{Batch, BatchRows, LoggedValues};
use crate::model::{Parameter, Params};
use crate::train::gradients::{self, Buckets, ReductionGroup};
use crate::{Result, refuse};

/// The ranges of gradients are measured every this many steps, at a run's first step, and at each overflow.
const SAMPLE_INTERVAL: u64 = 10;

/// A step that is being taken. Every rank must make the same calls on it.
///
/// If any part of it overflows or fails, all of its updates are undone.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let params = Params::new(Precision::F32, 7);
/// let w = params.builder().get((), "w")?;
/// let trainer = Trainer::builder(&params).optimizer(Sgd::new(0.25)).step_with(move |step| {
///     let loss = (&w - 1.0)?.sqr()?;
///     step.minimize("default", &loss)?;
///     Ok(loss)
/// });
/// trainer.build()?.step()?;
/// assert_eq!(params.get("w")?.to_scalar::<f32>()?, 0.5);
/// # Result::<()>::Ok(())
/// ```
pub struct Step<'a> {
    pub(super) trainer: &'a TrainerCore,
    pub(super) cache: &'a mut StepCache,
    pub(super) world: Group,
    pub(super) number: u64,
    pub(super) scale: f32,
    forward_context: ForwardScope,
    pub(super) is_sampled: bool,
    /// The indices of this rank's rows in each batch so far.
    pub(super) rows: Vec<Vec<u32>>,
    /// The values logged on the step itself, and then those of each batch.
    logs: Vec<LoggedValues>,
    /// The accumulated gradients that wait for their last backward pass, with their losses.
    pub(super) pending: BTreeMap<BackwardTarget, Accumulated>,
    /// The number of tokens in this rank's batches so far.
    pub(super) tokens: usize,
    /// The number of updates that each group has made in this step.
    pub(super) updates: Vec<u64>,
    /// For each group and parameter, the number of updates that skipped it because no rank had used it.
    pub(super) missed_updates: BTreeMap<(usize, String), u64>,
    pub(super) update_log: stale_graph::UpdateLog,
    pub(super) undo: Option<Undo>,
    pub(super) findings: StepFindings,
    pub(super) requests: ControlFlags,
    pub(super) dry_run: Option<DryRun<'a>>,
}

pub(super) struct Accumulated {
    pub(super) buckets: Arc<Buckets>,
    pub(super) losses: Vec<BatchMean>,
    /// The sum of the factors by which the passes' gradients were multiplied as they were added up.
    pub(super) factors: f64,
}

impl Accumulated {
    /// Returns what the sum of the gradients must be divided by to have the size of one pass's.
    pub(super) fn factor_sum(&self) -> f64 {
        if self.factors > 0.0 { self.factors } else { 1.0 }
    }
}

/// The ways in which a dry run differs from the step that the trainer would take next.
pub(crate) struct DryRun<'a> {
    /// The rank whose random numbers are drawn.
    pub(crate) rank: usize,
    pub(crate) scale: f32,
    /// The parameters of the model that the loss uses.
    pub(crate) params: Params,
    /// If this is set, the standard step computes the loss of this batch only.
    pub(crate) only_batch: Option<usize>,
    pub(crate) probe: &'a mut (dyn StepProbe + 'static),
}

/// Watches a dry run, and chooses its rows.
pub(crate) trait StepProbe {
    /// Returns the rows of the next batch. `load` returns those that a real step would take.
    fn rows(&mut self, load: &mut dyn FnMut() -> Result<BatchRows>) -> Result<BatchRows>;

    /// Must call `backward`, which computes the gradients of `loss` for the parameters in `trained`.
    fn around_backward(
        &mut self,
        loss: &Tensor,
        trained: &[Parameter],
        backward: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()>;
}

#[derive(Default)]
pub(crate) struct StepFindings {
    pub(super) overflow: Option<Overflow>,
    pub(super) squares: f64,
    pub(super) ranges: Vec<GradientRange>,
    /// This is `None` unless the layers are sampled in this step.
    pub(super) layers: Option<LayerSample>,
    pub(super) gradient_jumps: Vec<(String, f32)>,
    /// A hash of the step's first batch, in the steps whose rows are compared between the ranks.
    pub(super) rows_hash: Option<u64>,
    /// The error that kept the owners' new weights from reaching this rank.
    pub(super) broadcast_error: Option<candle_core::Error>,
}

impl<'a> Step<'a> {
    #[track_caller]
    pub(super) fn begin(
        trainer: &'a TrainerCore,
        cache: &'a mut StepCache,
        requests: ControlFlags,
        dry_run: Option<DryRun<'a>>,
    ) -> Result<Self> {
        let TrainerCore { context, settings, .. } = trainer;
        let number = trainer.steps() + 1;
        let rank = dry_run.as_ref().map_or(context.rank(), |dry_run| dry_run.rank);
        trainer.claim_tables()?;
        cache.pass_timings.clear();
        context.gathered.release()?;
        context.costs.lock().clear();
        context.has_backward_collectives.store(false, std::sync::atomic::Ordering::SeqCst);
        let forward_context = ForwardScope::enter(true, trainer.params.seed(), vec![number, 0, rank as u64]);
        if dry_run.is_some() {
            forward_context.look_for_failed_block();
        }
        user_calls::take_broadcasts();
        let lr = settings.scheduled_lr(&trainer.state.borrow().optimizers[0], 0);
        let is_due = layers::is_due(number) || cache.sampled_lr.is_none_or(|sampled| lr > 2.0 * sampled);
        let layers = (is_due && dry_run.is_none()).then(LayerSample::default);
        Ok(Self {
            trainer,
            cache,
            world: trainer.world("trainer.step"),
            number,
            scale: dry_run.as_ref().map_or(trainer.state.borrow().scale.scale, |dry_run| dry_run.scale),
            forward_context,
            is_sampled: number.is_multiple_of(SAMPLE_INTERVAL) || trainer.recording.has_no_steps(),
            rows: Vec::new(),
            logs: vec![LoggedValues::default()],
            pending: BTreeMap::new(),
            tokens: 0,
            updates: vec![0; settings.groups.len()],
            missed_updates: BTreeMap::new(),
            update_log: stale_graph::UpdateLog::new(),
            undo: settings.needs_undo().then(Undo::default),
            findings: StepFindings { layers, ..StepFindings::default() },
            requests,
            dry_run,
        })
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.trainer.context.stopwatch.enter(phase);
    }

    /// Returns the step's number, counted from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Returns the loader's next batch.
    pub fn batch(&mut self) -> Result<Batch> {
        let Some(rank_loader) = &mut self.cache.rank_loader else {
            refuse!("the trainer has no data; add .data(Loader::new(dataset).global_batch(64))");
        };
        self.trainer.context.stopwatch.enter(Phase::Data);
        let trainer = self.trainer;
        let log = LoggedValues::default();
        let batches_taken = trainer.state.borrow().batches;
        self.forward_context.set_full_batch(rank_loader.is_full());
        let is_repeated = rank_loader.is_full() && trainer.context.rank() > 0;
        let mut load = || rank_loader.rows(batches_taken + self.rows.len() as u64);
        let (rows, params, rank) = match &mut self.dry_run {
            None => (load()?, &trainer.params, trainer.context.rank()),
            Some(dry_run) => (dry_run.probe.rows(&mut load)?, &dry_run.params, dry_run.rank),
        };
        let batch =
            Batch::new(&rows.data, params.precision().dtype(), &trainer.context.device, self.number, true, &log)?;
        // Hashing rows that are on a GPU would wait for it.
        let is_on_host = || rows.data.columns().iter().all(|(_, column)| column.device().is_cpu());
        if self.rows.is_empty() && self.compares_inputs() && is_on_host() {
            self.findings.rows_hash = Some(rows.data.fingerprint()?);
        }
        self.tokens += if is_repeated { 0 } else { rows.data.tokens };
        self.rows.push(rows.row_ids);
        self.logs.push(log);
        self.forward_context.set_random_key(vec![self.number, self.rows.len() as u64, rank as u64]);
        self.enter(Phase::Forward);
        Ok(batch)
    }

    /// Records a tensor of one element in the series `name`.
    pub fn log(&self, name: &str, value: &Tensor) {
        self.logs[0].add(name, value);
    }

    /// Computes the gradient of `loss` for that optimizer's parameters, and keeps it for `minimize`. Nothing is sent.
    #[track_caller]
    pub fn accumulate(&mut self, optimizer: &str, loss: &Tensor) -> Result<()> {
        self.backward(self.trainer.settings.target_named(optimizer)?, loss.clone(), false)
    }

    /// Computes the gradient of `loss` for that optimizer's parameters, averages it with any accumulated ones, reduces
    /// it over the ranks, and updates. The rest of the step sees the new weights.
    #[track_caller]
    pub fn minimize(&mut self, optimizer: &str, loss: &Tensor) -> Result<()> {
        let target = self.trainer.settings.target_named(optimizer)?;
        self.backward(target, loss.clone(), true)?;
        self.reduce_and_update(target, &[])?;
        self.enter(Phase::Forward);
        Ok(())
    }

    /// Combines `tensors`, which has one for each slot, over the ranks by AdaSum.
    #[track_caller]
    pub(crate) fn adasum(&self, buckets: &Buckets, tensors: &[Tensor]) -> Result<()> {
        let world = self.world.clone().on_bucket_lane();
        buckets.buckets.iter().try_for_each(|bucket| {
            let ReductionGroup { replicas, averaged, .. } = &buckets.slots[bucket.slots.start].reduction;
            gradients::adasum(&world, &world.subgroup(replicas), &tensors[bucket.slots.clone()], *averaged)
        })
    }

    /// Returns each logged name, with its value in each batch.
    pub(crate) fn take_logged(&mut self) -> Result<Vec<(String, Vec<BatchMean>)>> {
        let mut logged = BTreeMap::<String, Vec<BatchMean>>::new();
        for log in &self.logs {
            for (name, value) in log.take()? {
                logged.entry(name).or_default().push(BatchMean::of(&value)?);
            }
        }
        logged.keys().try_for_each(|name| self.cache.note_logged_name(name))?;
        Ok(logged.into_iter().collect())
    }

    /// Returns whether the ranks should have different rows, and this is one of the steps in which that is checked.
    pub(super) fn compares_inputs(&self) -> bool {
        let is_full = self.cache.rank_loader.as_ref().is_some_and(|loader| loader.is_full());
        self.cache.recorded_steps < layers::COMPARED_STEPS && self.world.size() > 1 && !is_full
    }

    /// Returns the count that has the weight 1, which is the same on every rank.
    pub(super) fn rows_per_batch(&self) -> f64 {
        self.cache.rank_loader.as_ref().map_or(1.0, |loader| loader.local_batch() as f64)
    }

    /// Returns the tensors that `pool` needs the values of, on the device.
    pub(super) fn tensors_to_read(
        &self,
        loss: &[BatchMean],
        logged: &[(String, Vec<BatchMean>)],
    ) -> Result<Vec<Tensor>> {
        let means = loss.iter().chain(logged.iter().flat_map(|(_, means)| means));
        means.flat_map(BatchMean::tensors).map(|tensor| tensor.to_device(&self.trainer.context.device)).collect()
    }

    pub(super) fn pool(&self, loss: &[BatchMean], logged: &[(String, Vec<BatchMean>)], values: &[f64]) -> LocalMeans {
        let values = &mut values.iter().copied();
        let mut pool = |means: &[BatchMean]| PooledMean::of(means, self.rows_per_batch(), values);
        LocalMeans {
            loss: pool(loss),
            logged: logged.iter().map(|(name, means)| (name.clone(), pool(means))).collect(),
        }
    }

    /// Waits for the device, and reads these means.
    #[track_caller]
    pub(super) fn read(&self, loss: &[BatchMean], logged: &[(String, Vec<BatchMean>)]) -> Result<LocalMeans> {
        let values = self.trainer.context.read_from_device(&Vec::from_iter(&self.tensors_to_read(loss, logged)?))?;
        Ok(self.pool(loss, logged, &values))
    }
}

/// One rank's means over the batches of a step.
pub(super) struct LocalMeans {
    pub(super) loss: PooledMean,
    pub(super) logged: Vec<(String, PooledMean)>,
}
