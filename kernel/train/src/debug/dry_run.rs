//! Takes the next step in some altered way, only to see whether it is finite. It leaves nothing behind.
//!
//! Invariant: every rank makes every dry run, since the loss may contain a collective.

use candle_core::Tensor;
use rankbook_events::{FirstFault, Origin, Role};
use serde::{Deserialize, Serialize};

use super::bad_gradient::FirstBadGradient;
use super::{CommandError, CommandResult, bad_feature, bad_operation, bad_value};
use crate::Result;
use crate::core::graph::is_finite;
use crate::core::{Context, Group, saved_tensors, user_calls};
use crate::data::BatchRows;
use crate::model::{Parameter, Params};
use crate::train::trainer::{DryRun, LossFn, StepProbe, TrainerCore};

pub(crate) struct Probe {
    /// The rank whose random numbers the dry run draws.
    pub(crate) rank: usize,
    pub(crate) scale: f32,
    pub(crate) params: Params,
    /// A loss to use in place of the trainer's own.
    pub(super) loss: Option<LossFn>,
    /// One batch's index in the step, and the rows that replace it. The standard step skips the other batches.
    pub(super) only: Option<(usize, BatchRows)>,
    pub(super) finds_first_tensor: bool,
    pub(super) batches: Vec<BatchRows>,
    faults: Vec<Fault>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fault {
    /// The index in the step of the last batch before the fault.
    pub(super) batch: Option<usize>,
    pub(super) origin: Origin,
    pub(super) first: Option<FirstFault>,
}

/// One rank's result of a dry run.
#[derive(Serialize, Deserialize)]
pub(super) struct DryRunResult {
    pub(super) loss: f32,
    pub(super) faults: Vec<Fault>,
}

impl Probe {
    /// Returns a probe that alters nothing.
    pub(super) fn of(trainer: &TrainerCore) -> Self {
        Self {
            rank: trainer.context.rank(),
            scale: trainer.state.borrow().scale.scale,
            params: trainer.params.clone(),
            loss: None,
            only: None,
            finds_first_tensor: false,
            batches: Vec::new(),
            faults: Vec::new(),
        }
    }

    /// Finds the first bad value. A batch is no part of the graph, so it is checked separately. A column that only
    /// overflows the working precision is at fault if the model has rounded it, which it does not do to a target.
    fn first_value(&self, loss: &Tensor) -> Result<FirstFault> {
        let (fault, has_bad_constant) = bad_value::first_fault(loss, &self.params.all())?;
        let Some(BatchRows { data, .. }) = self.batches.last() else { return Ok(fault) };
        for (name, column) in data.columns().iter().filter(|(_, column)| column.dtype().is_float()) {
            let rounded = column.to_dtype(self.params.precision().dtype())?;
            let (faulty, limit) = match is_finite(column)? {
                false => (column, f32::MAX),
                true if has_bad_constant && !is_finite(&rounded)? => (&rounded, half::f16::MAX.to_f32()),
                true => continue,
            };
            let feature = bad_feature::in_column(data, name, limit)?;
            return feature.map_or_else(|| bad_value::describe(Role::Column, Some(name), faulty), Ok);
        }
        Ok(fault)
    }
}

impl StepProbe for Probe {
    fn rows(&mut self, load: &mut dyn FnMut() -> Result<BatchRows>) -> Result<BatchRows> {
        let rows = self.only.as_ref().map_or_else(load, |(_, rows)| Ok(rows.clone()))?;
        self.batches.push(rows.clone());
        Ok(rows)
    }

    fn around_backward(
        &mut self,
        loss: &Tensor,
        trained: &[Parameter],
        backward: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let hook =
            FirstBadGradient { names: trained.iter().map(|it| (it.node.id(), it.name.clone())).collect(), found: None };
        let (hook, outcome) = Context::current().gradient_hooks.with_hook(hook, backward);
        let (origin, first) = match hook.found {
            _ if !is_finite(loss)? => (Origin::Forward, self.finds_first_tensor.then(|| self.first_value(loss))),
            Some((name, gradient)) => (
                Origin::Backward,
                self.finds_first_tensor.then(|| {
                    let role = bad_operation::with_infinite_slope(loss)?.map_or(Role::Gradient, Role::GradientThrough);
                    bad_value::describe(role, Some(&name), &gradient)
                }),
            ),
            None => return outcome,
        };
        self.faults.push(Fault { batch: self.batches.len().checked_sub(1), origin, first: first.transpose()? });
        outcome
    }
}

/// Makes a dry run, and returns every rank's result.
#[track_caller]
pub(super) fn run(trainer: &TrainerCore, world: &Group, probe: &mut Probe) -> CommandResult<Vec<DryRunResult>> {
    let mut other_loss = probe.loss.take();
    let finds_first_tensor = probe.finds_first_tensor;
    let only_batch = probe.only.as_ref().map(|(index, _)| *index);
    let dry_run = DryRun { rank: probe.rank, scale: probe.scale, params: probe.params.clone(), only_batch, probe };
    let loss = match finds_first_tensor {
        true => user_calls::tracing(|| saved_tensors::keeping_all(|| trainer.dry_run(dry_run, other_loss.as_mut()))),
        false => trainer.dry_run(dry_run, other_loss.as_mut()),
    };
    trainer.context.discarded_steps.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
    gather_results(trainer, world, loss.map(|loss| DryRunResult { loss, faults: std::mem::take(&mut probe.faults) }))
}

/// Returns every rank's value. An error or an interrupt on any rank becomes one on all.
#[track_caller]
pub(super) fn gather_results<T: Serialize + serde::de::DeserializeOwned>(
    trainer: &TrainerCore,
    world: &Group,
    local: Result<T>,
) -> CommandResult<Vec<T>> {
    let local = match local {
        Err(error) if trainer.context.communicator.monitor().is_broken() => return Err(error.into()),
        local => local.map_err(|error| error.to_string()),
    };
    let all = world.gather_objects(&(local, trainer.context.wants_stop()))?;
    if all.iter().any(|(_, stop)| *stop) {
        return Err(trainer.context.interrupted("interrupted, and nothing has changed").into());
    }
    let failed = |rank: usize, why: String| CommandError::Refused(format!("the step fails on rank {rank}: {why}"));
    all.into_iter().enumerate().map(|(rank, (local, _))| local.map_err(|why| failed(rank, why))).collect()
}
