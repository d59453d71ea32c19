//! Notices a loss that was computed from weights which the same step has updated since. Its backward pass would mix the
//! new weights with the old activations.

use std::hash::{Hash, Hasher};
use std::rc::Rc;

use candle_core::{Device, Tensor, TensorId};

use crate::gradients::Buckets;
use crate::{Result, refuse};

/// Where a step began, and where it made each update, in the order in which candle numbers its tensors.
pub(super) struct Updates {
    began: usize,
    made: Vec<(usize, Rc<Buckets>)>,
}

impl Updates {
    pub(super) fn none() -> Self {
        Self { began: now(), made: Vec::new() }
    }

    pub(super) fn add(&mut self, buckets: Rc<Buckets>) {
        self.made.push((now(), buckets));
    }

    /// candle hides its graph's edges, but lists a parameter right after an operation that reads it. So one use of
    /// each is checked, and the loss itself.
    pub(super) fn check(&self, loss: &Tensor) -> Result<()> {
        let nodes = if self.made.is_empty() { Vec::new() } else { loss.sorted_nodes() };
        for ((reader, node), (updated, buckets)) in
            nodes.iter().zip(nodes.iter().skip(1)).flat_map(|pair| self.made.iter().map(move |it| (pair, it)))
        {
            let is_older =
                |tensor: &Tensor| !tensor.is_variable() && (self.began..*updated).contains(&number(tensor.id()));
            if let Some(slot) = buckets.slot_of(node.id()).filter(|_| is_older(reader) || is_older(loss)) {
                refuse!(
                    "this loss was computed from {}, which the step has updated since\n\
                     help: run that part of the model again after the update, or detach its result",
                    slot.parameter.name
                );
            }
        }
        Ok(())
    }
}

fn now() -> usize {
    Tensor::new(0_u8, &Device::Cpu).map_or(0, |marker| number(marker.id()))
}

/// An id shows its number only to a hasher.
pub(super) fn number(id: TensorId) -> usize {
    struct Number(usize);
    impl Hasher for Number {
        fn write(&mut self, bytes: &[u8]) {
            self.0 = bytes.try_into().map_or(0, usize::from_ne_bytes);
        }

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }
    let mut number = Number(0);
    id.hash(&mut number);
    number.0
}
