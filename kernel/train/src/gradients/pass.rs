//! One backward pass. Each gradient is tested as it arrives, before any sum can spread a NaN to the other ranks, and
//! a full bucket is reduced while the pass goes on.
//!
//! Invariant: every rank reduces every bucket, in one order, whatever it has found. No rank may branch around a
//! collective on something that only it knows.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::{Tensor, TensorId};
use rankbook_collective::{Call, Op, Pending, Reduce};
use rankbook_events::Lane;

use super::Buckets;
use crate::context::Context;
use crate::group::Group;
use crate::memory::InPlace;
use crate::stopwatch::while_blocked;
use crate::{Result, kernels};

thread_local! {
    /// candle gives a hook no argument of ours, and runs it on the thread that called `backward`.
    static UNDER_WAY: RefCell<Option<Pass>> = const { RefCell::new(None) };
}

struct Pass {
    context: Arc<Context>,
    buckets: Rc<Buckets>,
    first: bool,
    last: bool,
    /// The number of passes, if the gradients are to be surveyed.
    surveyed: Option<u64>,
    arrived: Vec<bool>,
    started: Vec<Pending<InPlace>>,
}

/// Adds the gradients of `loss` to the buckets, which the `first` pass of a step overwrites. After the `last` pass
/// they hold the sum over the ranks.
pub(crate) fn backward(
    context: &Arc<Context>,
    buckets: &Rc<Buckets>,
    loss: &Tensor,
    first: bool,
    last: bool,
    surveyed: Option<u64>,
) -> Result<()> {
    struct Uninstall;
    impl Drop for Uninstall {
        fn drop(&mut self) {
            UNDER_WAY.take();
        }
    }

    let arrived = vec![false; buckets.slots.len()];
    UNDER_WAY.set(Some(Pass {
        context: context.clone(),
        buckets: buckets.clone(),
        first,
        last,
        surveyed,
        arrived,
        started: Vec::new(),
    }));
    let _even_on_panic = Uninstall;
    loss.backward()?;
    UNDER_WAY.take().map_or(Ok(()), Pass::finish)
}

/// The hook. It does nothing outside a step, or for a parameter that the step does not train.
pub(crate) fn on_gradient(node: TensorId, gradient: &Tensor) -> Result<()> {
    UNDER_WAY.with_borrow_mut(|pass| {
        let Some(pass) = pass else { return Ok(()) };
        let Some(&slot) = pass.buckets.slot_of_node.get(&node) else { return Ok(()) };
        pass.store(slot, gradient)?;
        pass.start_full_buckets()
    })
}

impl Pass {
    fn store(&mut self, index: usize, gradient: &Tensor) -> Result<()> {
        let slot = &self.buckets.slots[index];
        self.arrived[index] = true;
        kernels::accumulate(gradient, &slot.gradient, self.first, &slot.fault)?;
        self.surveyed.filter(|_| self.last).map_or(Ok(()), |passes| slot.survey(1.0 / passes as f32))
    }

    fn start_full_buckets(&mut self) -> Result<()> {
        // The tail has nothing left to overlap with, so `finish` reduces it with no change of thread.
        while self.last && self.started.len() + 1 < self.buckets.buckets.len() {
            let bucket = &self.buckets.buckets[self.started.len()];
            if self.arrived[bucket.slots.clone()].contains(&false) {
                break;
            }
            let communicator = &self.context.communicator;
            let call = self.call(&bucket.flat)?;
            self.started.push(communicator.start(
                Lane::Buckets,
                communicator.world(),
                call,
                InPlace(bucket.flat.clone()),
            ));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        for index in 0..self.arrived.len() {
            if !self.arrived[index] {
                self.store(index, &self.buckets.slots[index].gradient.zeros_like()?)?;
            }
        }
        if !self.last {
            return Ok(());
        }
        while_blocked(|| self.reduce_the_rest())
    }

    fn reduce_the_rest(&mut self) -> Result<()> {
        let waiting = &self.buckets.buckets[self.started.len()..];
        for pending in self.started.drain(..) {
            self.context.settle(pending.wait())?;
        }
        let communicator = &self.context.communicator;
        for bucket in waiting {
            let timing = communicator.run(
                Lane::Buckets,
                communicator.world(),
                &self.call(&bucket.flat)?,
                &mut InPlace(bucket.flat.clone()),
            );
            self.context.settle(timing.map(|timing| ((), timing)))?;
        }
        Ok(())
    }

    fn call(&self, flat: &Tensor) -> Result<Call> {
        Group::world_of(&self.context).on_behalf_of("trainer.step").call(Op::AllReduce(Reduce::Sum), flat)
    }
}
