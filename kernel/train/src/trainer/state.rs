//! Everything beside the parameters that a run's future depends on.
//!
//! The place in the data and all randomness are functions of the count of steps, so they need no state of their own.

use std::collections::BTreeMap;

use candle_core::Tensor;
use rankbook_events::{Resumption, Scaling};

use super::Run;
use crate::checkpoint::{Facts, Lineage, Snapshot};
use crate::loss_scale::ScaleState;
use crate::params::Tensors;
use crate::{Result, refuse};

pub(super) struct TrainerState {
    pub(super) steps: u64,
    pub(super) updates: u64,
    pub(super) lr: f64,
    pub(super) scale: ScaleState,
    /// The optimizer's flat f32 tensors, by parameter name.
    pub(super) moments: BTreeMap<String, Vec<Tensor>>,
    pub(super) lineage: Lineage,
}

impl Run {
    pub(crate) fn facts(&self) -> Facts {
        let state = self.state.borrow();
        Facts {
            run: self.recording.id().to_string(),
            lineage: state.lineage.clone(),
            ranks: self.context.world_size(),
            steps: state.steps,
            updates: state.updates,
            lr: state.lr,
            loss_scale: (self.settings.loss_scale.scaling == Scaling::Dynamic).then_some(state.scale),
            optimizer: self.settings.optimizer.kind().to_owned(),
            settings: self.recording.setup.settings.iter().cloned().collect(),
        }
    }

    /// Views of the optimizer's state, in the parameters' shapes, under `NAME/INDEX`.
    pub(crate) fn moments(&self) -> Result<Tensors> {
        let (state, mut all) = (self.state.borrow(), Tensors::new());
        for parameter in self.params.all() {
            for (index, moment) in state.moments.get(&parameter.name).into_iter().flatten().enumerate() {
                all.insert(format!("{}/{index}", parameter.name), moment.reshape(parameter.dims())?);
            }
        }
        Ok(all)
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot { facts: self.facts(), masters: self.params.masters()?, moments: self.moments()? })
    }

    /// The inverse of [`Run::moments`]. It changes nothing, and is the last part of a restore that can be refused.
    pub(crate) fn arrange_moments(&self, mut flat: Tensors) -> Result<BTreeMap<String, Vec<Tensor>>> {
        let mut arranged = BTreeMap::new();
        for parameter in self.params.all() {
            let keys = (0..self.settings.optimizer.moments()).map(|index| format!("{}/{index}", parameter.name));
            let found: Vec<Tensor> = keys.filter_map(|key| flat.remove(&key)).collect();
            // A parameter has none until it is first trained.
            if found.is_empty() {
                continue;
            } else if found.len() < self.settings.optimizer.moments()
                || found.iter().any(|moment| moment.dims() != parameter.dims())
            {
                refuse!("the optimizer's state does not fit {}", parameter.name);
            }
            let own = found.iter().map(|moment| moment.flatten_all()?.to_device(&self.context.device));
            arranged.insert(parameter.name.clone(), own.collect::<Result<_>>()?);
        }
        match flat.keys().min() {
            Some(extra) => refuse!("the optimizer's state has {extra}, which fits no parameter"),
            None => Ok(arranged),
        }
    }

    /// Takes over another run's state, as a new run that has the other for its parent.
    pub(crate) fn continue_from(&self, facts: &Facts, moments: BTreeMap<String, Vec<Tensor>>) {
        let mut state = self.state.borrow_mut();
        let scale = facts.loss_scale.filter(|_| self.settings.loss_scale.scaling == Scaling::Dynamic);
        *state = TrainerState {
            steps: facts.steps,
            updates: facts.updates,
            lr: facts.lr,
            scale: scale.unwrap_or(state.scale),
            moments,
            lineage: facts.lineage.clone(),
        };
        self.recording.note_resumption(Resumption {
            parent: facts.run.clone(),
            steps: facts.steps,
            updates: facts.updates,
        });
    }
}
