//! Applies the optimizers to gradients that the ranks have agreed on.

use super::Step;
use super::groups::Target;
use crate::Result;
use crate::gradients::{Buckets, Reducer};
use crate::kernels::Weights;

impl Step<'_> {
    #[track_caller]
    pub(super) fn update(&mut self, target: Target, buckets: &Buckets, grad_norm: f64) -> Result<()> {
        let (run, places) = (self.run, &self.work.plans[&target].places);
        let (settings, state) = (&run.settings, run.state.borrow());
        let clip = settings.clip_norm.map_or(1.0, |limit| (limit / (grad_norm + 1e-6)).min(1.0)) as f32;
        let mut olds = Vec::new();
        for (slot, place) in buckets.slots.iter().zip(places) {
            let (parameter, moments) =
                (&slot.parameter, state.moments.get(&slot.parameter.name).map_or(&[][..], Vec::as_slice));
            self.undo.iter_mut().try_for_each(|undo| undo.keep(parameter, moments))?;
            if settings.reducer == Reducer::AdaSumDelta {
                olds.push(parameter.master.copy()?);
            }
            if place.owner.is_none_or(|owner| owner == run.context.rank()) {
                let (master, working, gradient) = (&parameter.master, &parameter.working, &slot.gradient);
                let (own, earlier) = (&state.optimizers[place.group], self.updates[place.group]);
                let weights = Weights { shape: parameter.dims(), master, working, gradient, clip };
                let rule = &settings.groups[place.group].rule;
                rule.apply(&weights, moments, settings.scheduled_lr(own, earlier), own.updates + earlier + 1)?;
            }
        }
        for (group, count) in self.updates.iter_mut().enumerate() {
            *count += u64::from(target.covers(group));
        }

        if settings.reducer == Reducer::AdaSumDelta && self.world.size() > 1 {
            let slots = || buckets.slots.iter().zip(&olds);
            slots().try_for_each(|(slot, old)| slot.gradient.slice_set(&(old - &slot.parameter.master)?, 0, 0))?;
            self.adasum(buckets)?;
            slots().try_for_each(|(slot, old)| slot.parameter.set(&(old - &slot.gradient)?))?;
        }
        let owned = buckets.slots.iter().zip(places).filter_map(|(slot, place)| Some((&slot.parameter, place.owner?)));
        match run.broadcast_owned(owned) {
            // With nothing to undo it by, the step stands, and the next is refused until the broadcast is made.
            Err(error) if self.undo.is_none() => self.found.torn_by = Some(error),
            sent => sent?,
        }
        Ok(())
    }
}
