//! Takes back the updates of a step that did not end well.

use std::collections::BTreeMap;

use candle_core::Tensor;

use crate::Result;
use crate::params::Parameter;

/// Dropping it restores what it has kept, even in a panic.
#[derive(Default)]
pub(super) struct Undo(BTreeMap<String, Kept>);

struct Kept {
    parameter: Parameter,
    master: Tensor,
    /// Each moment, and its copy.
    moments: Vec<(Tensor, Tensor)>,
}

impl Undo {
    /// The first time that a step keeps a parameter is the one that counts.
    pub(super) fn keep(&mut self, parameter: &Parameter, moments: &[Tensor]) -> Result<()> {
        if !self.0.contains_key(&parameter.name) {
            let moments = moments.iter().map(|moment| Ok((moment.clone(), moment.copy()?))).collect::<Result<_>>()?;
            let kept = Kept { parameter: parameter.clone(), master: parameter.master.copy()?, moments };
            self.0.insert(parameter.name.clone(), kept);
        }
        Ok(())
    }

    pub(super) fn forget(mut self) {
        self.0.clear();
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        // A copy between tensors of one shape fails only with the device, and then the next step does too.
        for Kept { parameter, master, moments } in self.0.values() {
            let _ = parameter.set(master);
            moments.iter().for_each(|(moment, copy)| drop(moment.slice_set(copy, 0, 0)));
        }
    }
}
