//! The buffers that hold a step's gradients, and what has been found out about them.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{DType, Device, Tensor, TensorId};

use crate::params::Parameter;
use crate::{Result, kernels};

pub(crate) struct Buckets {
    /// In backward order.
    pub(crate) slots: Vec<Slot>,
    /// In the order in which they are reduced.
    pub(crate) buckets: Vec<Bucket>,
    pub(super) slot_of_node: HashMap<TensorId, usize>,
    /// f64 for each slot: 1 if this rank's own gradient was not finite.
    pub(crate) faults: Tensor,
    /// f64 for each slot: the sum of squares of its reduced and unscaled gradient.
    pub(crate) squares: Tensor,
    /// Three f64 for each slot, from the last survey of its gradient.
    pub(crate) ranges: Tensor,
}

/// One parameter's views into the shared buffers.
pub(crate) struct Slot {
    pub(crate) parameter: Parameter,
    pub(crate) gradient: Tensor,
    pub(super) fault: Tensor,
    squares: Tensor,
    range: Tensor,
}

pub(crate) struct Bucket {
    /// `None` for a parameter that is not in the plan.
    pub(crate) number: Option<usize>,
    pub(crate) slots: Range<usize>,
    pub(super) flat: Tensor,
}

impl Buckets {
    /// Neighbours with the same one of `numbers` share a bucket.
    pub(crate) fn new(order: Vec<Parameter>, numbers: &[Option<usize>], device: &Device) -> Result<Self> {
        let lengths: Vec<_> = order.iter().map(|parameter| parameter.master.elem_count()).collect();
        let (faults, squares) =
            (Tensor::zeros(order.len(), DType::F64, device)?, Tensor::zeros(order.len(), DType::F64, device)?);
        let ranges = Tensor::zeros(3 * order.len(), DType::F64, device)?;
        let (mut slots, mut buckets) = (Vec::new(), Vec::new());
        for same in numbers.chunk_by(|a, b| a.is_some() && a == b) {
            let range = slots.len()..slots.len() + same.len();
            let flat = Tensor::zeros(lengths[range.clone()].iter().sum::<usize>(), DType::F32, device)?;
            let mut offset = 0;
            for index in range.clone() {
                slots.push(Slot {
                    parameter: order[index].clone(),
                    gradient: flat.narrow(0, offset, lengths[index])?,
                    fault: faults.narrow(0, index, 1)?,
                    squares: squares.narrow(0, index, 1)?,
                    range: ranges.narrow(0, 3 * index, 3)?,
                });
                offset += lengths[index];
            }
            buckets.push(Bucket { number: same[0], slots: range, flat });
        }
        let slot_of_node = order.iter().map(|parameter| parameter.node.id()).zip(0..).collect();
        Ok(Self { slots, buckets, slot_of_node, faults, squares, ranges })
    }

    pub(crate) fn slot_of(&self, node: TensorId) -> Option<&Slot> {
        Some(&self.slots[*self.slot_of_node.get(&node)?])
    }

    pub(crate) fn gradients_of(&self, bucket: &Bucket) -> Vec<&Tensor> {
        self.slots[bucket.slots.clone()].iter().map(|slot| &slot.gradient).collect()
    }

    /// Divides the summed gradients, and fills `squares`.
    pub(crate) fn unscale(&self, divisor: f64) -> Result<()> {
        self.slots.iter().try_for_each(|slot| kernels::unscale(&slot.gradient, divisor.recip(), &slot.squares))
    }
}

impl Slot {
    /// `scale` is what the gradient must be multiplied by to be as the backward pass had it.
    pub(crate) fn survey(&self, scale: f32) -> Result<()> {
        kernels::survey(&self.gradient, half::f16::MIN_POSITIVE.to_f32() / scale, &self.range)
    }
}
