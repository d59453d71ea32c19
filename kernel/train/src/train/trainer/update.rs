//! Applies the optimizers to gradients that the ranks have agreed on.

use candle_core::Tensor;
use rankbook_events::layers::TensorSample;

use super::agreement::Agreement;
use super::undo::Undo;
use super::{BackwardTarget, Step, layer_health, owners};
use crate::core::{Group, ParamTensors};
use crate::model::{Parameter, RowTensors, UndoMode, UpdateArgs};
use crate::train::gradients::{Buckets, GradientSlot, Reducer};
use crate::train::{AnyOptimizer, BuiltInOptimizer};
use crate::{Result, refuse};

impl Step<'_> {
    /// `squares` has the sum of squares of each slot's gradient.
    #[track_caller]
    pub(crate) fn update(
        &mut self,
        target: BackwardTarget,
        buckets: &Buckets,
        agreed: &Agreement,
        squares: &[f64],
    ) -> Result<()> {
        let trainer = self.trainer;
        let assignments = &self.cache.plans[&target].assignments;
        let assigned_slots = || buckets.slots.iter().zip(assignments);
        let settings = &trainer.settings;
        let state = trainer.state.borrow();
        for (group, current) in state.optimizers.iter().enumerate().filter(|(group, _)| target.covers(*group)) {
            settings.schedule.iter().try_for_each(|it| it.check_not_ended(current.updates + self.updates[group]))?;
        }
        let clip = settings.clip_norm.map_or(1.0, |limit| (limit / (agreed.grad_norm + 1e-6)).min(1.0));
        let clip = (clip * agreed.correction) as f32;
        let is_delta = settings.reducer == Reducer::AdaSumDelta && self.world.size() > 1;
        let old_masters = buckets.slots.iter().filter(|_| is_delta).map(|slot| slot.parameter.master.copy());
        let old_masters = old_masters.collect::<Result<Vec<_>>>()?;
        // A server may be lost, so its tables are updated before any parameter that the ranks could not restore.
        let (served, local): (Vec<_>, Vec<_>) =
            (0..buckets.slots.len()).partition(|&index| buckets.slots[index].parameter.server_table().is_some());
        let mut awaiting_adasum = Vec::new();
        for index in served.into_iter().chain(local) {
            let (slot, assigned, is_used) = (&buckets.slots[index], &assignments[index], agreed.is_used[index]);
            let key = (assigned.group, slot.parameter.name.clone());
            if !is_used {
                *self.missed_updates.entry(key).or_default() += 1;
                continue;
            }
            let current = &state.optimizers[assigned.group];
            let earlier = self.updates[assigned.group];
            let missed =
                current.missed_updates.get(&key.1).into_iter().chain(self.missed_updates.get(&key)).sum::<u64>();
            let lr = settings.scheduled_lr(current, earlier);
            let number = current.updates + earlier + 1 - missed;
            let change = ParameterUpdate {
                slot,
                optimizer: &*settings.groups[assigned.group].optimizer,
                moments: state.moments.get(&slot.parameter.name).map_or(&[], Vec::as_slice),
                update: UpdateArgs { lr, number, clip, is_dense: settings.reducer.is_adasum() },
            };
            let is_owner = assigned.owner.is_none_or(|owner| owner == trainer.context.rank());
            let is_measured = layer_health::is_measured_by(trainer.context.rank(), slot, index, assigned.owner);
            let layers = self.findings.layers.as_mut().filter(|_| is_measured);
            let Parameter { name, master, .. } = &slot.parameter;
            let has_weights = !slot.parameter.is_table() && master.elem_count() > 0;
            let old = (layers.is_some() && has_weights).then(|| master.force_contiguous()).transpose()?;
            change.apply(&self.world, self.undo.as_mut(), is_owner)?;
            if let Some(layers) = layers {
                let sample = TensorSample {
                    tensor: name.clone(),
                    // The slots are in the order of the backward pass.
                    depth: (buckets.slots.len() - 1 - index) as u32,
                    lr: lr as f32,
                    gradient_squares: squares[index] * agreed.correction.powi(2),
                    weight_and_update_squares: None,
                };
                if is_delta { awaiting_adasum.push((sample, old, master)) } else { layers.add(sample, old, master)? }
            }
        }
        trainer.context.gathered.release()?;
        for (group, count) in self.updates.iter_mut().enumerate() {
            *count += u64::from(target.covers(group));
        }

        if is_delta {
            let slots = || buckets.slots.iter().map(|slot| &slot.parameter).zip(&old_masters);
            let deltas = slots().map(|(parameter, old)| (old - &parameter.master)?.to_device(&trainer.context.device));
            let deltas = deltas.collect::<Result<Vec<_>>>()?;
            self.adasum(buckets, &deltas)?;
            // A collective on a GPU has only been queued, and may still fail.
            trainer.context.wait_for_device()?;
            slots().zip(deltas).try_for_each(|((it, old), delta)| it.set(&(old - delta.to_device(old.device())?)?))?;
        }
        if let Some(layers) = &mut self.findings.layers {
            awaiting_adasum.into_iter().try_for_each(|(sample, old, master)| layers.add(sample, old, master))?;
        }
        let owned = assigned_slots().filter_map(|(slot, assigned)| Some((&slot.parameter, assigned.owner?)));
        match owners::broadcast_owned(trainer, owned) {
            // With no backup the step counts, and the next one is refused until the broadcast is repeated.
            Err(error) if self.undo.is_none() => self.findings.broadcast_error = Some(error),
            sent => sent?,
        }
        Ok(())
    }
}

struct ParameterUpdate<'a> {
    slot: &'a GradientSlot,
    optimizer: &'a dyn AnyOptimizer,
    moments: &'a [Tensor],
    update: UpdateArgs,
}

impl ParameterUpdate<'_> {
    #[track_caller]
    fn apply(self, world: &Group, mut undo: Option<&mut Undo>, is_owner: bool) -> Result<()> {
        let Self { slot: GradientSlot { parameter, gradient, rows, .. }, optimizer, moments, update } = self;
        let Some(rows) = rows.as_ref().map(|rows| rows.lock()) else {
            undo.map_or(Ok(()), |undo| undo.back_up(parameter, moments))?;
            let (master, working) = (&parameter.master, &parameter.working);
            let weights = ParamTensors { shape: parameter.dims(), master, working, gradient, clip: update.clip };
            return if is_owner { optimizer.apply(&weights, moments, update.lr, update.number) } else { Ok(()) };
        };
        if let Some(table) = parameter.server_table() {
            let Some(built_in) = BuiltInOptimizer::of(optimizer) else {
                refuse!("{} is on the servers, which cannot run {optimizer:?}", table.name)
            };
            let encoded = postcard::to_stdvec(&built_in).map_err(candle_core::Error::wrap)?;
            let undo_mode = undo.as_mut().map_or(UndoMode::Never, |undo| undo.back_up_on_servers(table));
            let backup = table.update(
                world,
                &rows,
                (&optimizer.as_update_fn(), &encoded),
                UpdateArgs { is_dense: update.is_dense || !table.is_sparse, ..update },
                undo_mode,
            )?;
            undo.into_iter().zip(backup).for_each(|(undo, backup)| undo.rows.push(backup));
            return Ok(());
        }
        let tensors = [&parameter.master].into_iter().chain(moments).map(|flat| flat.reshape(parameter.dims()));
        let tensors = RowTensors(tensors.collect::<Result<_>>()?);
        if let Some(undo) = undo {
            undo.rows.push(tensors.backup(&rows, update)?);
        }
        tensors.update(&optimizer.as_update_fn(), &rows, update)
    }
}
