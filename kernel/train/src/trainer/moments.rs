//! The optimizers' state as named tensors, on its way to and from a checkpoint or a recovery.
//!
//! A tensor is `NAME/INDEX`. Where each rank has one of its own, that of a rank above 0 is `NAME/INDEX@RANK`.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Tensor};

use super::Run;
use crate::gradients::Reducer;
use crate::group::Group;
use crate::params::{Shapes, Tensors, shapes_of};
use crate::{Result, refuse};

impl Run {
    /// Views of what this rank holds, in the parameters' shapes.
    pub(crate) fn moments(&self) -> Result<Tensors> {
        let (state, mut all, suffix) = (self.state.borrow(), Tensors::new(), self.suffix(self.context.rank()));
        for parameter in self.params.all() {
            for (index, moment) in state.moments.get(&parameter.name).into_iter().flatten().enumerate() {
                all.insert(format!("{}/{index}{suffix}", parameter.name), moment.reshape(parameter.dims())?);
            }
        }
        Ok(all)
    }

    /// What all ranks hold, on rank 0.
    #[track_caller]
    pub(super) fn gather_moments(&self, world: &Group) -> Result<Tensors> {
        let mut own = self.moments()?;
        for (holder, shapes) in world.gather(&shapes_of(&own))?.into_iter().enumerate().skip(1) {
            for (key, shape) in shapes {
                let moment = send(world, own.get(&key).filter(|_| holder == world.rank()), &shape, holder)?;
                own.extend((world.rank() == 0).then_some((key, moment)));
            }
        }
        Ok(own)
    }

    /// From rank 0's `all`, which `ranks` ranks wrote, what this rank is to hold.
    #[track_caller]
    pub(super) fn scatter_moments(
        &self,
        world: &Group,
        shapes: &Shapes,
        mut all: Tensors,
        ranks: usize,
    ) -> Result<Tensors> {
        let (owners, mut own, wanted) = (self.owners(), Tensors::new(), self.suffix(world.rank() % ranks.max(1)));
        for (key, shape) in shapes {
            let (moment, (name, plain)) = (send(world, all.remove(key).as_ref(), shape, 0)?, parts_of(key));
            let is_mine = owners.is_empty() || owners.get(name).copied().unwrap_or(0) == world.rank();
            let best =
                Some(format!("{plain}{wanted}")).filter(|key| shapes.contains_key(key)).unwrap_or(plain.to_owned());
            own.extend((is_mine && *key == best).then(|| (plain.to_owned(), moment)));
        }
        Ok(own)
    }

    /// Fails unless each parameter has all of its optimizer's tensors, or none as before it is first trained.
    pub(super) fn check_moments(&self, shapes: &Shapes) -> Result<()> {
        let masters = shapes_of(&self.params.masters()?);
        for (key, shape) in shapes {
            let name = parts_of(key).0;
            let Some(master) = masters.get(name) else {
                refuse!("the optimizer's state has {key}, which fits no parameter")
            };
            // A frozen one may have no optimizer now.
            let Ok(group) = self.settings.group_of(name) else { continue };
            let count = self.settings.groups[group].rule.moments();
            if shape != master
                || (0..=count).any(|index| shapes.contains_key(&format!("{name}/{index}")) != (index < count))
            {
                refuse!("the optimizer's state does not fit {name}");
            }
        }
        Ok(())
    }

    /// The inverse of [`Run::moments`].
    pub(crate) fn arrange_moments(&self, mut flat: Tensors) -> Result<BTreeMap<String, Vec<Tensor>>> {
        let mut arranged = BTreeMap::new();
        for parameter in self.params.all() {
            let found = (0..).map_while(|index| flat.remove(&format!("{}/{index}", parameter.name)));
            let own = found
                .map(|moment| moment.flatten_all()?.to_device(&self.context.device))
                .collect::<Result<Vec<_>>>()?;
            arranged.extend((!own.is_empty()).then_some((parameter.name, own)));
        }
        Ok(arranged)
    }

    fn suffix(&self, rank: usize) -> String {
        if self.settings.reducer == Reducer::AdaSumDelta && rank > 0 { format!("@{rank}") } else { String::new() }
    }
}

/// The parameter's name, and the key with no rank.
fn parts_of(key: &str) -> (&str, &str) {
    let (name, rest) = key.rsplit_once('/').unwrap_or((key, ""));
    (name, &key[..key.len() - rest.find('@').map_or(0, |at| rest.len() - at)])
}

/// The holder's tensor, on every rank's host.
#[track_caller]
pub(super) fn send(world: &Group, own: Option<&Tensor>, shape: &[usize], holder: usize) -> Result<Tensor> {
    let own = own.map_or_else(|| Tensor::zeros(shape, DType::F32, &Device::Cpu), |own| own.to_device(&Device::Cpu))?;
    world.broadcast(&own, holder)
}
