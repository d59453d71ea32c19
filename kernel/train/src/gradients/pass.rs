//! One backward pass. Each gradient is tested as it arrives, before any sum can spread a NaN to the other ranks, and
//! a full bucket is reduced while the pass goes on.
//!
//! Invariant: every rank reduces every bucket, in one order, whatever it has found. No rank may branch around a
//! collective on something that only it knows.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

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

#[derive(Clone, Copy)]
pub(crate) struct PassKind {
    /// It overwrites the buckets, where a later one adds to them.
    pub(crate) is_first: bool,
    /// It leaves the sum over the ranks in them.
    pub(crate) reduces: bool,
    /// The number of passes so far, if the gradients are to be surveyed.
    pub(crate) surveyed: Option<u64>,
    pub(crate) is_timed: bool,
}

struct Pass {
    context: Arc<Context>,
    buckets: Rc<Buckets>,
    kind: PassKind,
    began: Instant,
    /// By slot: the seconds until its gradient came, which are 0 unless the pass is timed.
    arrived: Vec<Option<f64>>,
    started: Vec<Pending<InPlace>>,
}

/// Adds the gradients of `loss` to the buckets, and gives the seconds until each came.
pub(crate) fn backward(
    context: &Arc<Context>,
    buckets: &Rc<Buckets>,
    loss: &Tensor,
    kind: PassKind,
) -> Result<Vec<f64>> {
    struct Uninstall;
    impl Drop for Uninstall {
        fn drop(&mut self) {
            UNDER_WAY.take();
        }
    }

    let (context, buckets, arrived) = (context.clone(), buckets.clone(), vec![None; buckets.slots.len()]);
    UNDER_WAY.set(Some(Pass { context, buckets, kind, began: Instant::now(), arrived, started: Vec::new() }));
    let _even_on_panic = Uninstall;
    loss.backward()?;
    UNDER_WAY.take().map_or(Ok(Vec::new()), Pass::finish)
}

/// The hook. It does nothing outside a step, or for a parameter that the step does not train.
pub(crate) fn on_gradient(node: TensorId, gradient: &Tensor) -> Result<()> {
    super::watch::see(node, gradient)?;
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
        kernels::accumulate(gradient, &slot.gradient, self.kind.is_first, &slot.fault)?;
        if self.kind.is_timed {
            self.context.device.synchronize()?;
        }
        self.arrived[index] = Some(if self.kind.is_timed { self.began.elapsed().as_secs_f64() } else { 0.0 });
        self.kind.surveyed.map_or(Ok(()), |passes| slot.survey(1.0 / passes as f32))
    }

    fn start_full_buckets(&mut self) -> Result<()> {
        // The tail has nothing left to overlap with, so `finish` reduces it with no change of thread.
        while self.kind.reduces && self.started.len() + 1 < self.buckets.buckets.len() {
            let bucket = &self.buckets.buckets[self.started.len()];
            if self.arrived[bucket.slots.clone()].contains(&None) {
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

    fn finish(mut self) -> Result<Vec<f64>> {
        for index in 0..self.arrived.len() {
            if self.arrived[index].is_none() {
                self.store(index, &self.buckets.slots[index].gradient.zeros_like()?)?;
            }
        }
        if self.kind.reduces {
            while_blocked(|| self.reduce_the_rest())?;
        }
        Ok(self.arrived.into_iter().flatten().collect())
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
