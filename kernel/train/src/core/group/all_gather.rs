//! Variants of all-gather whose backward passes need fewer collectives.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use candle_core::{DType, Tensor};
use parking_lot::Mutex;
use rankbook_collective::{Op, Reduce};

use super::Group;
use crate::core::PassWeight;
use crate::{Result, refuse};

/// The settings of `all_gather_with`.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let gathered = world().all_gather_with(&[rand_normal((2, 3))?], Gather::new().fused())?;
/// assert_eq!(gathered[0].dims(), [2 * world_size(), 3]);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Gather {
    is_fused: bool,
    is_mean: bool,
}

impl Gather {
    /// The default settings, which act as `all_gather` does: the backward pass is a reduce-scatter for each tensor.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes the tensors share one all-gather, and their gradients one all-reduce. They must have the same type.
    pub fn fused(self) -> Self {
        Self { is_fused: true, ..self }
    }

    /// Divides the gradients by the number of ranks. A trainer does that itself, so use this only without one.
    pub fn mean(self) -> Self {
        Self { is_mean: true, ..self }
    }

    fn reduce(self) -> Reduce {
        if self.is_mean { Reduce::Mean } else { Reduce::Sum }
    }
}

impl Group {
    /// Applies `all_gather` to each tensor, with these settings.
    #[track_caller]
    pub fn all_gather_with(&self, tensors: &[Tensor], gather: Gather) -> Result<Vec<Tensor>> {
        let reduce = gather.reduce();
        if !gather.is_fused || tensors.is_empty() {
            let adjoint = move |group: &Self, _: &Tensor, gradient: &Tensor| group.reduce_scatter(gradient, reduce);
            return tensors.iter().map(|it| self.with_adjoint(it, self.all_gather_no_grad(it)?, adjoint)).collect();
        }
        let flatten = |tensor: &Tensor| self.call(Op::AllGather, tensor).and_then(|_| tensor.flatten_all());
        let packed = Tensor::cat(&tensors.iter().map(flatten).collect::<Result<Vec<_>>>()?, 0)?.unsqueeze(0)?;
        let all = self.with_adjoint(&packed, self.all_gather_no_grad(&packed)?, move |group, _, gradient| {
            group.local_block(&group.all_reduce(gradient, reduce)?)
        })?;
        let mut end = 0;
        let unpack = |tensor: &Tensor| {
            let start = end;
            let mut shape = tensor.dims().to_vec();
            (end, shape[0]) = (end + tensor.elem_count(), shape[0] * self.size());
            all.narrow(1, start, tensor.elem_count())?.reshape(shape)
        };
        tensors.iter().map(unpack).collect()
    }
}

/// An all-gather for gradient accumulation: only the last of every few backward passes communicates. Clones share it.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let gather = MiniStepGather::new(&world(), 4, Gather::new())?;
/// assert_eq!(gather.forward(&rand_normal((2, 3))?)?.dims(), [2 * world_size(), 3]);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct MiniStepGather {
    group: Group,
    passes: u64,
    gather: Gather,
    accumulated: Arc<Mutex<Accumulated>>,
}

#[derive(Debug, Default)]
struct Accumulated {
    /// The sum of the gradients so far, in f32, each weighted as the trainer weights its pass.
    sum: Option<Tensor>,
    passes: u64,
    discarded_steps: u64,
}

impl MiniStepGather {
    /// Makes a gather that communicates after `passes` backward passes, and in the last one of a trainer's step.
    pub fn new(group: &Group, passes: u64, gather: Gather) -> Result<Self> {
        if passes == 0 {
            refuse!("MiniStepGather: passes is 0, but it must be at least 1");
        }
        Ok(Self { group: group.clone(), passes, gather, accumulated: Arc::default() })
    }

    /// Acts as `all_gather`. The input gets its whole gradient in the last pass and zeros before, so pass a parameter.
    #[track_caller]
    pub fn forward(&self, tensor: &Tensor) -> Result<Tensor> {
        let this = self.clone();
        self.group.with_adjoint(tensor, self.group.all_gather_no_grad(tensor)?, move |group, _, gradient| {
            let mut accumulated = this.accumulated.lock();
            let discarded_steps = group.context.discarded_steps.load(SeqCst);
            let before = Some(std::mem::take(&mut *accumulated)).filter(|it| it.discarded_steps == discarded_steps);
            let before = before.unwrap_or_default();
            let pass = *group.context.pass_weight.lock();
            let PassWeight { factor, is_last } = pass.unwrap_or(PassWeight { factor: 1.0, is_last: false });
            let (gradient, passes) = (gradient.to_dtype(DType::F32)?, before.passes + 1);
            if factor > 0.0 {
                let weighted = (&gradient * factor)?;
                let sum = before.sum.map_or(Ok(weighted.clone()), |sum| sum + weighted)?;
                if is_last || passes >= this.passes {
                    // The trainer will multiply the whole sum by this pass's factor.
                    return group.reduce_scatter(&(sum / factor)?, this.gather.reduce());
                }
                *accumulated = Accumulated { sum: Some(sum), passes, discarded_steps };
            } else if !is_last {
                *accumulated = Accumulated { passes, discarded_steps, ..before };
            } else if before.sum.is_some() {
                refuse!(
                    "MiniStepGather: the step's last batch has no labels on any rank, so it cannot carry the gradients \
                     of the others\nhelp: use all_gather in its place"
                );
            }
            group.local_block(&gradient)?.zeros_like()
        })
    }
}
