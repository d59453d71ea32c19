//! Process groups, and their collectives on tensors.

mod all_gather;
mod collectives;
mod tensor_lists;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

pub use all_gather::{Gather, MiniStepGather};
use candle_core::{DType, Device, Error, Tensor};
use rankbook_collective::{Buffer, Call, Memory, Op, Reduce};
use rankbook_events::Lane;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use tensor_lists::Packing;

use crate::core::host_memory::element_of;
use crate::core::{Context, host_memory};
use crate::{Result, refuse};

/// The default size of a bucket of gradients, and of a call on a list. It is the same as in PyTorch's DDP.
pub(crate) const DEFAULT_BUCKET_BYTES: usize = 25 << 20;

/// Returns the group of all ranks.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let count = world().all_reduce(&Tensor::new(1_u32, &device())?, Reduce::Sum)?;
/// assert_eq!(count.to_scalar::<u32>()? as usize, world_size());
/// # Result::<()>::Ok(())
/// ```
pub fn world() -> Group {
    Group::world_of(&Context::current())
}

/// A group of ranks that make collective calls together, like a `ProcessGroup` in PyTorch.
///
/// Every member must make the same calls in the same order, with the same shape and type. Each call is timed and
/// recorded. Unless a call is in place, it never changes its inputs, and gradients flow through it.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let pair = world().split(rank() / 2)?;
/// assert_eq!(pair.broadcast(&Tensor::new(pair.rank() as u32, &device())?, 0)?.to_scalar::<u32>()?, 0);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Group {
    context: Arc<Context>,
    members: rankbook_collective::Group,
    purpose: Cow<'static, str>,
    /// Whether `purpose` names an operation of the model, whose communication cost is recorded.
    is_operation: bool,
    lane: Lane,
    packing: Option<Packing>,
}

impl Group {
    pub(crate) fn world_of(context: &Arc<Context>) -> Self {
        Self {
            context: context.clone(),
            members: context.communicator.world().clone(),
            purpose: "".into(),
            is_operation: false,
            lane: Lane::Model,
            packing: None,
        }
    }

    /// Sets the name that errors give these calls, since the user does not know that rankbook makes them.
    pub(crate) fn with_purpose(self, purpose: impl Into<Cow<'static, str>>) -> Self {
        Self { purpose: purpose.into(), is_operation: false, ..self }
    }

    pub(crate) fn for_operation(self, name: String) -> Self {
        Self { purpose: name.into(), is_operation: true, ..self }
    }

    /// Notes that the backward pass will make a collective, if `input` needs a gradient.
    pub(crate) fn expect_backward_collective(&self, input: &Tensor) {
        if input.track_op() {
            self.context.has_backward_collectives.store(true, std::sync::atomic::Ordering::SeqCst);
        }
    }

    fn for_backward(&self, input: &Tensor) -> Self {
        self.expect_backward_collective(input);
        match self.is_operation {
            true => self.clone().for_operation(format!("{}, backward", self.purpose)),
            false => self.clone().with_purpose("the backward pass of a collective"),
        }
    }

    /// Returns the group of these world ranks, in this order. Each of them must pass the same list.
    pub(crate) fn subgroup(&self, members: &[usize]) -> Self {
        Self { members: self.members.among(members), ..self.clone() }
    }

    /// Moves calls to the buckets' lane, so that a mismatch is detected if another rank is reducing a bucket instead.
    pub(crate) fn on_bucket_lane(self) -> Self {
        Self { lane: Lane::Buckets, ..self }
    }

    /// Returns this rank's number in the group, counted from 0.
    pub fn rank(&self) -> usize {
        self.members.rank()
    }

    /// Returns the number of ranks in the group.
    pub fn size(&self) -> usize {
        self.members.size()
    }

    /// Like `all_reduce`, but it overwrites the tensor, and so every view of it. No gradient flows through it.
    #[track_caller]
    pub fn all_reduce_in_place(&self, flat: &Tensor, reduce: Reduce) -> Result<()> {
        if flat.track_op() || !flat.is_contiguous() {
            refuse!("all_reduce_in_place: the tensor must be contiguous and need no gradient; use all_reduce");
        }
        self.run(&self.call(Op::AllReduce(reduce), flat)?, flat.clone()).map(drop)
    }

    #[track_caller]
    fn run_on_copy(&self, op: Op, tensor: &Tensor) -> Result<Tensor> {
        self.run(&self.call(op, tensor)?, compact_copy(tensor)?)
    }

    #[track_caller]
    fn all_gather_no_grad(&self, tensor: &Tensor) -> Result<Tensor> {
        let call = self.call(Op::AllGather, tensor)?;
        let mut shape = call.shape.clone();
        shape[0] *= self.size();
        let part = on_copyable_device(tensor)?;
        let whole = Tensor::zeros(shape, part.dtype(), part.device())?;
        if part.elem_count() > 0 {
            whole.slice_set(&part.contiguous()?, 0, self.rank() * call.shape[0])?;
        }
        self.run(&call, whole.to_device(tensor.device())?)
    }

    /// Joins the ranks' flat tensors, each padded with zeros to `length`.
    #[track_caller]
    pub(crate) fn all_gather_padded(&self, local: &Tensor, length: usize) -> Result<Tensor> {
        let whole = Tensor::zeros(length * self.size(), local.dtype(), local.device())?;
        whole.slice_set(local, 0, length * self.rank())?;
        self.run(&self.call(Op::AllGather, &whole.narrow(0, 0, length)?)?, whole)
    }

    /// Sums a flat tensor in place, and returns a view of this rank's block. The other blocks are left undefined.
    #[track_caller]
    pub(crate) fn reduce_scatter_in_place(&self, flat: Tensor) -> Result<Tensor> {
        let length = flat.elem_count() / self.size();
        self.run(&self.call(Op::ReduceScatter(Reduce::Sum), &flat)?, flat)?.narrow(0, length * self.rank(), length)
    }

    /// Returns a copy of this rank's block of dimension 0.
    fn local_block(&self, whole: &Tensor) -> Result<Tensor> {
        let rows = whole.dim(0)? / self.size();
        compact_copy(&whole.narrow(0, self.rank() * rows, rows)?)
    }

    /// Returns once every rank has called it.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.wait_unless_in_a_step()?;
        let nothing = Tensor::zeros(0, DType::U8, &Device::Cpu)?;
        self.run(&self.call(Op::Barrier, &nothing)?, nothing).map(drop)
    }

    /// Returns the group of the ranks that pass the same `color`, in their old order. Every rank must call it.
    #[track_caller]
    pub fn split(&self, color: usize) -> Result<Group> {
        let members = self.context.record_or_raise(self.context.communicator.split(&self.members, color as i64))?;
        Ok(Self { members, ..self.clone() })
    }

    /// Returns every rank's bytes, which may differ in length.
    #[track_caller]
    fn gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let device = &Device::Cpu;
        let lengths = self.all_gather(&Tensor::new(&[bytes.len() as u32], device)?)?.to_vec1::<u32>()?;
        let mut padded = bytes.to_vec();
        padded.resize(lengths.iter().fold(1, |longest, &length| longest.max(length as usize)), 0);
        let mut rows = self.all_gather(&Tensor::new(padded, device)?.unsqueeze(0)?)?.to_vec2::<u8>()?;
        rows.iter_mut().zip(lengths).for_each(|(row, length)| row.truncate(length as usize));
        Ok(rows)
    }

    /// Returns whether `flag` is true on any rank.
    #[track_caller]
    pub(crate) fn any(&self, flag: bool) -> Result<bool> {
        Ok(self.all_reduce(&Tensor::new(&[u8::from(flag)], &Device::Cpu)?, Reduce::Max)?.to_vec1::<u8>()? == [1])
    }

    /// Returns every rank's value, like PyTorch's `all_gather_object`.
    #[track_caller]
    pub(crate) fn gather_objects<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let all = self.gather_bytes(&postcard::to_stdvec(value).map_err(Error::wrap)?)?;
        all.iter().map(|bytes| postcard::from_bytes(bytes).map_err(Error::wrap)).collect()
    }

    /// Broadcasts the f32 tensor of the rank `holder` into every rank's host memory.
    #[track_caller]
    pub(crate) fn broadcast_to_host(&self, local: Option<&Tensor>, shape: &[usize], holder: usize) -> Result<Tensor> {
        let local = local.filter(|_| holder == self.rank());
        let local = local
            .map_or_else(|| Tensor::zeros(shape, DType::F32, &Device::Cpu), |local| local.to_device(&Device::Cpu))?;
        self.broadcast(&local, holder)
    }

    /// Runs `work` on rank 0 only, and returns its result or its error on every rank.
    #[track_caller]
    pub(crate) fn on_rank_zero<T: Serialize + DeserializeOwned>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = (self.rank() == 0).then(|| work().map_err(|error| error.to_string()));
        let first = self.gather_objects(&outcome)?.into_iter().flatten().next();
        first.expect("the first rank has answered").map_err(Error::Msg)
    }

    /// Like `on_rank_zero`, but `work` starts only once every rank has come this far.
    #[track_caller]
    pub(crate) fn on_rank_zero_after_barrier<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.barrier()?;
        self.on_rank_zero(work)
    }

    pub(crate) fn call(&self, op: Op, tensor: &Tensor) -> Result<Call> {
        let step = self.context.position.lock().step;
        let call = Call {
            purpose: self.purpose.to_string(),
            step,
            on_device: !tensor.device().is_cpu(),
            ..Call::new(op, element_of(tensor.dtype())?, tensor.dims())
        };
        call.check(self.size()).map_err(|error| Error::Msg(error.to_string()))?;
        if self.is_operation {
            self.context.costs.lock().register(&call);
        }
        Ok(call)
    }

    #[track_caller]
    fn run(&self, call: &Call, whole: Tensor) -> Result<Tensor> {
        self.context.collective_count.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        let mut buffer = InPlace(whole);
        let Context { stopwatch, communicator, .. } = &*self.context;
        let timing = stopwatch.while_blocked(|| communicator.run(self.lane, &self.members, call, &mut buffer));
        let result = self.context.record_or_raise(timing.map(|timing| (buffer.0, timing)))?;
        if call.on_device {
            self.wait_unless_in_a_step()?;
        }
        Ok(result)
    }

    /// A step waits for the device once, at its end. Elsewhere each call waits, so that it raises its own failure.
    #[track_caller]
    fn wait_unless_in_a_step(&self) -> Result<()> {
        let is_in_step = self.context.position.lock().step.is_some();
        if is_in_step { Ok(()) } else { self.context.wait_for_device() }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({})", self.members.members().iter().copied().collect::<rankbook_events::RankSet>())
    }
}

/// Makes a contiguous copy with its own storage. `Tensor::copy` would keep a view's whole storage and its strides.
fn compact_copy(tensor: &Tensor) -> Result<Tensor> {
    if tensor.elem_count() == 0 {
        return Tensor::zeros(tensor.shape(), tensor.dtype(), tensor.device());
    }
    on_copyable_device(tensor)?.force_contiguous()?.to_device(tensor.device())
}

/// Moves i16 and i32 tensors to the CPU, since candle has no GPU kernels that copy parts of them.
fn on_copyable_device(tensor: &Tensor) -> Result<Tensor> {
    match tensor.dtype() {
        DType::I16 | DType::I32 => tensor.to_device(&Device::Cpu),
        _ => Ok(tensor.detach()),
    }
}

/// A contiguous tensor that a collective overwrites.
pub(crate) struct InPlace(pub(crate) Tensor);

impl Buffer for InPlace {
    fn lend(
        &mut self,
        user: &mut dyn FnMut(Memory<'_>) -> rankbook_collective::Result<()>,
    ) -> rankbook_collective::Result<()> {
        let failed = |error: candle_core::Error| rankbook_collective::Error::Backend(error.to_string());
        #[cfg(feature = "cuda")]
        if self.0.device().is_cuda() {
            return user(Memory::Device(crate::core::gpu::span(&self.0).map_err(failed)?));
        }
        host_memory::write(&self.0, |bytes| user(Memory::Host(bytes))).map_err(failed)?
    }
}
