//! The module that rankbook adds to candle. The patches call into it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use crate::backprop::GradStore;
use crate::op::{BackpropOp, Op, ReduceOp};
use crate::{CpuStorage, CustomOp3, DType, Device, Layout, Result, Shape, Storage, Tensor, TensorId, Var};

/// Functions of rankbook's that candle asks first. One that returns `None` leaves the work to candle.
pub struct Hooks {
    /// Computes an operation on the CPU, with a result of this type.
    pub cpu_kernel: fn(CpuOp, &[(&CpuStorage, &Layout)], DType) -> Option<CpuStorage>,
    /// Copies a strided tensor on the CPU to an offset in other storage, or returns false.
    pub cpu_copy: fn(&CpuStorage, &Layout, &mut CpuStorage, usize) -> bool,
    pub fused_layer: fn(Layer) -> Result<Option<Tensor>>,
    /// Is given each operation that goes into the graph, and may drop the values of its inputs.
    pub record: fn(&mut Op),
    /// Given a node and its gradient, adds to the gradients of its inputs, or returns false.
    pub backward: fn(&Tensor, &Tensor, &mut GradStore) -> Result<bool>,
    /// While `IS_PROFILED` is set, these are shown each operation, and each tensor that has new storage.
    pub profile_op: fn(&Op),
    pub profile_result: fn(&Tensor),
    /// While `IS_TRACED` is set, this is shown the name and the caller of each element-wise operation.
    pub call: fn(&'static str, &'static Location<'static>),
    /// Is shown each broadcasting operation on two tensors whose numbers of dimensions differ by one.
    pub broadcast: fn(&'static str, [&Tensor; 2], &'static Location<'static>),
    /// Returns indices that the named operation can safely use on a GPU, in a dimension of this size.
    pub gpu_indices: fn(&'static str, &Tensor, usize) -> Result<Option<Tensor>>,
    /// Computes `argmin` or `argmax` on a GPU, and keeps the dimension.
    pub gpu_arg_reduce: fn(&Tensor, usize, ReduceOp) -> Result<Option<Tensor>>,
    /// Writes NaN into each element of the last tensor that was computed from a NaN of the first, on a GPU. The
    /// dimension is the one that was reduced, if any was.
    pub gpu_keep_nans: fn(&Tensor, Option<usize>, &Tensor) -> Result<()>,
    pub dropout: fn(&Tensor, f32) -> Result<Tensor>,
    /// Given the factors of a product and the product, returns what takes its place.
    pub after_matmul: fn(&Tensor, &Tensor, Tensor) -> Result<Tensor>,
    /// Is told the address of each storage that is about to be read.
    pub read: fn(usize),
    /// Draws numbers on the CPU: normal ones if the flag is set, and otherwise uniform ones from 0 and below 1.
    pub random: fn(bool, &Shape, DType) -> Result<Option<Tensor>>,
    /// Gives the value that this step has left for a buffer.
    pub staged: fn(&Tensor) -> Option<Tensor>,
    /// Leaves a value that a buffer takes if this step updates.
    pub stage: fn(&Tensor, &Tensor) -> Result<()>,
}

/// The operations for which rankbook may have a faster kernel on the CPU.
#[derive(Clone, Copy, Debug)]
pub enum CpuOp<'a> {
    Add,
    Sub,
    Mul,
    Div,
    Gelu,
    GeluErf,
    Silu,
    Matmul,
    ToDType,
    Relu,
    Affine(f64, f64),
    Reduce(ReduceOp, &'a [usize]),
    Where,
}

/// The layers for which rankbook may have a fused kernel, both ways.
pub enum Layer<'a> {
    Linear {
        x: &'a Tensor,
        weight: &'a Tensor,
        bias: Option<&'a Tensor>,
    },
    Norm {
        x: &'a Tensor,
        weight: &'a Tensor,
        bias: Option<&'a Tensor>,
        is_centred: bool,
        eps: f32,
    },
    BatchNorm {
        x: &'a Tensor,
        weight: &'a Tensor,
        bias: &'a Tensor,
        running: [&'a RunningStatistic; 2],
        momentum: f64,
        eps: f64,
    },
    Softmax {
        x: &'a Tensor,
        dim: usize,
        is_log: bool,
    },
    Rope {
        x: &'a Tensor,
        cos: &'a Tensor,
        sin: &'a Tensor,
        time_dim: usize,
    },
    Conv2d {
        x: &'a Tensor,
        kernel: &'a Tensor,
        padding: usize,
        stride: usize,
        dilation: usize,
        groups: usize,
    },
    Pool2d {
        x: &'a Tensor,
        size: (usize, usize),
        stride: (usize, usize),
        is_max: bool,
    },
}

/// The name of the operation whose result is a parameter of rankbook's.
pub const PARAMETER_OP: &str = "rankbook-parameter";
/// That operation's name while the parameter is frozen.
pub const FROZEN_OP: &str = "rankbook-parameter-frozen";

pub type WeakStorage = Weak<parking_lot::RwLock<Storage>>;
/// Values that a tensor passes on to what is computed from it, for as long as someone else keeps them alive.
pub type Tags = Option<Arc<Vec<Weak<dyn Any + Send + Sync>>>>;

pub static HOOKS: OnceLock<Hooks> = OnceLock::new();
static IS_SEEDED_BY_USER: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// While it is false, operations record no graph, as under PyTorch's `no_grad`.
    pub static GRAD_ENABLED: Cell<bool> = const { Cell::new(true) };
    pub static IS_PROFILED: Cell<bool> = const { Cell::new(false) };
    pub static IS_TRACED: Cell<bool> = const { Cell::new(false) };
    /// The storage of every tensor whose values have been dropped. Each thread has its own, so that none wait for it.
    static NO_VALUES: Arc<parking_lot::RwLock<Storage>> = Arc::new(Storage::Cpu(CpuStorage::F4(Vec::new())).into());
    /// One scalar zero for each device and type that has had a gradient.
    static ZEROS: RefCell<Vec<Tensor>> = const { RefCell::new(Vec::new()) };
    /// The tensors at which the running backward pass ends, beside the variables.
    static LEAVES: RefCell<Option<HashSet<TensorId>>> = const { RefCell::new(None) };
}

/// Does `work` in f32 if the tensor is in half precision, and rounds its result once.
pub fn in_f32(tensor: &Tensor, work: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    match tensor.dtype() {
        DType::F16 | DType::BF16 => work(&tensor.to_dtype(DType::F32)?)?.to_dtype(tensor.dtype()),
        _ => work(tensor),
    }
}

/// The type in which floats of two different types are combined element by element.
pub fn promoted_type(a: DType, b: DType) -> Option<DType> {
    (a != b && a.is_float() && b.is_float()).then_some(if [a, b].contains(&DType::F64) {
        DType::F64
    } else {
        DType::F32
    })
}

/// The type in which floats of two different types are multiplied as matrices. Of f16 and bf16 it is the second's.
pub fn rounded_type(a: DType, b: DType) -> Option<DType> {
    promoted_type(a, b).map(|_| if a.size_in_bytes() < b.size_in_bytes() { a } else { b })
}

pub(crate) fn promoted(a: &Tensor, b: &Tensor) -> Option<DType> {
    promoted_type(a.dtype(), b.dtype())
}

pub(crate) fn rounded(a: &Tensor, b: &Tensor) -> Option<DType> {
    rounded_type(a.dtype(), b.dtype())
}

/// Whether candle's kernels pass over a NaN of this tensor when they compare. Those for half precision keep it.
pub(crate) fn drops_nans(tensor: &Tensor) -> bool {
    tensor.device().is_cuda() && matches!(tensor.dtype(), DType::F32 | DType::F64)
}

pub(crate) fn keep_nans(input: &Tensor, reduced: Option<usize>, result: &Tensor) -> Result<()> {
    HOOKS.get().filter(|_| drops_nans(input)).map_or(Ok(()), |hooks| (hooks.gpu_keep_nans)(input, reduced, result))
}

pub(crate) fn note_read(storage_address: usize) {
    if let Some(hooks) = HOOKS.get() {
        (hooks.read)(storage_address);
    }
}

/// While this lives, the operations that a traced one is made of are not traced.
pub(crate) struct TracedCall;

impl Drop for TracedCall {
    fn drop(&mut self) {
        IS_TRACED.set(true);
    }
}

#[track_caller]
pub(crate) fn note_call(name: &'static str) -> Option<TracedCall> {
    let hooks = HOOKS.get().filter(|_| IS_TRACED.replace(false))?;
    (hooks.call)(name, Location::caller());
    Some(TracedCall)
}

#[track_caller]
pub(crate) fn note_broadcast(name: &'static str, left: &Tensor, right: &Tensor) {
    if let Some(hooks) = HOOKS.get().filter(|_| left.rank().abs_diff(right.rank()) == 1) {
        (hooks.broadcast)(name, [left, right], Location::caller());
    }
}

pub(crate) fn note_seeded() {
    IS_SEEDED_BY_USER.store(true, Relaxed);
}

/// `bounds` are the mean and the deviation of normal numbers, or the ends of the range of uniform ones.
pub(crate) fn seeded_random(
    is_normal: bool,
    bounds: [f64; 2],
    shape: &Shape,
    dtype: DType,
    device: &Device,
) -> Result<Option<Tensor>> {
    let hooks = HOOKS.get().filter(|_| dtype.is_float() && (device.is_cpu() || !IS_SEEDED_BY_USER.load(Relaxed)));
    let drawn = hooks.map_or(Ok(None), |hooks| (hooks.random)(is_normal, shape, dtype))?;
    let scale = if is_normal { bounds[1] } else { bounds[1] - bounds[0] };
    drawn.map(|drawn| drawn.affine(scale, bounds[0])?.to_device(device)).transpose()
}

/// candle's generic kernels know their operation only by its name.
pub(crate) fn cpu_kernel(name: &str, inputs: &[(&crate::Storage, &Layout)], dtype: DType) -> Option<crate::Storage> {
    let operation = match name {
        "add" => CpuOp::Add,
        "sub" => CpuOp::Sub,
        "mul" => CpuOp::Mul,
        "div" => CpuOp::Div,
        "gelu" => CpuOp::Gelu,
        "gelu_erf" => CpuOp::GeluErf,
        "silu" => CpuOp::Silu,
        "relu" => CpuOp::Relu,
        "matmul" => CpuOp::Matmul,
        "to_dtype" => CpuOp::ToDType,
        _ => return None,
    };
    on_cpu(operation, inputs, dtype)
}

pub(crate) fn on_cpu(operation: CpuOp, inputs: &[(&Storage, &Layout)], dtype: DType) -> Option<Storage> {
    let on_the_cpu = inputs.iter().map(|&(storage, layout)| match storage {
        crate::Storage::Cpu(storage) => Some((storage, layout)),
        _ => None,
    });
    (HOOKS.get()?.cpu_kernel)(operation, &on_the_cpu.collect::<Option<Vec<_>>>()?, dtype).map(crate::Storage::Cpu)
}

pub(crate) fn copy_on_cpu(from: &CpuStorage, layout: &Layout, to: &mut CpuStorage, offset: usize) -> Result<()> {
    match HOOKS.get().is_some_and(|hooks| (hooks.cpu_copy)(from, layout, to, offset)) {
        true => Ok(()),
        false => crate::backend::BackendStorage::copy_strided_src(from, to, offset, layout),
    }
}

pub fn fused(layer: Layer) -> Result<Option<Tensor>> {
    HOOKS.get().map_or(Ok(None), |hooks| (hooks.fused_layer)(layer))
}

/// Returns the operation as the graph holds it, if it does.
pub(crate) fn recorded(is_tracked: bool, op: impl FnOnce() -> Op) -> Option<Op> {
    let is_profiled = IS_PROFILED.get();
    let mut op = (is_tracked || is_profiled).then(op)?;
    if let Some(hooks) = HOOKS.get() {
        if is_profiled {
            (hooks.profile_op)(&op);
        }
        (hooks.record)(&mut op);
    }
    is_tracked.then_some(op)
}

pub(crate) fn note_result(result: Tensor) -> Tensor {
    if let Some(hooks) = HOOKS.get().filter(|_| IS_PROFILED.get()) {
        (hooks.profile_result)(&result);
    }
    result
}

/// Returns the same node of the graph, with its shape and type but with no values.
pub fn without_values(tensor: &Tensor) -> Tensor {
    tensor.with_storage(NO_VALUES.with(Arc::clone))
}

pub fn has_values(tensor: &Tensor) -> bool {
    tensor.weak_storage().upgrade().is_some_and(|storage| storage.read_recursive().dtype() == tensor.dtype())
}

pub fn op_of(tensor: &Tensor) -> Option<&Op> {
    tensor.op().as_ref()
}

/// Like `track_op`, but it does not ask whether a graph is being recorded now.
pub fn requires_grad(tensor: &Tensor) -> bool {
    (tensor.is_variable() || tensor.op().is_some()) && !is_frozen(tensor)
}

pub(crate) fn checked_indices(name: &'static str, indices: &Tensor, size: usize) -> Result<Tensor> {
    let hooks = HOOKS.get().filter(|_| indices.device().is_cuda());
    let checked = hooks.map_or(Ok(None), |hooks| (hooks.gpu_indices)(name, indices, size))?;
    Ok(checked.unwrap_or_else(|| indices.clone()))
}

/// What a tensor's gradient starts as: zeros that take no memory.
///
/// A variable's gradient is the user's to change in place, so it gets storage of its own.
pub(crate) fn zero_gradient(tensor: &Tensor) -> Result<Tensor> {
    if tensor.is_variable() {
        return tensor.zeros_like();
    }
    ZEROS.with_borrow_mut(|zeros| {
        let suits = |zero: &Tensor| zero.dtype() == tensor.dtype() && zero.device().same_device(tensor.device());
        if let Some(zero) = zeros.iter().find(|zero| suits(zero)) {
            return zero.broadcast_as(tensor.shape());
        }
        zeros.push(Tensor::zeros((), tensor.dtype(), tensor.device())?);
        zeros[zeros.len() - 1].broadcast_as(tensor.shape())
    })
}

/// The backward pass calls `add` on a `&mut Tensor` only to add to a gradient. Where this trait is in scope, Rust
/// prefers this method for such a receiver, so no call has to be patched.
pub(crate) trait AddToGradient {
    fn add(&mut self, term: &Tensor) -> Result<Tensor>;
}

impl AddToGradient for Tensor {
    fn add(&mut self, term: &Tensor) -> Result<Tensor> {
        let is_zero = ZEROS.with_borrow(|zeros| zeros.iter().any(|zero| zero.same_storage(self)));
        if is_zero && self.shape() == term.shape() && self.dtype() == term.dtype() {
            term.contiguous()
        } else {
            Tensor::add(self, term)
        }
    }
}

/// The tensors from which this one was computed, if it has a graph.
pub fn inputs(tensor: &Tensor) -> Vec<&Tensor> {
    let Some(op) = tensor.op() else { return Vec::new() };
    match op {
        Op::Cat(all, _) => all.iter().collect(),
        Op::Scatter(a, b, c, _)
        | Op::ScatterAdd(a, b, c, _)
        | Op::IndexAdd(a, b, c, _)
        | Op::WhereCond(a, b, c)
        | Op::CustomOp3(a, b, c, _) => vec![a, b, c],
        Op::Binary(a, b, _)
        | Op::Matmul(a, b)
        | Op::Gather(a, b, _)
        | Op::IndexSelect(a, b, _)
        | Op::SliceScatter0(a, b, _)
        | Op::CustomOp2(a, b, _)
        | Op::Conv1D { arg: a, kernel: b, .. }
        | Op::ConvTranspose1D { arg: a, kernel: b, .. }
        | Op::Conv2D { arg: a, kernel: b, .. }
        | Op::ConvTranspose2D { arg: a, kernel: b, .. } => vec![a, b],
        Op::Unary(a, _)
        | Op::Cmp(a, _)
        | Op::Reduce(a, ..)
        | Op::ToDType(a)
        | Op::Copy(a)
        | Op::Broadcast(a)
        | Op::Narrow(a, ..)
        | Op::Reshape(a)
        | Op::ToDevice(a)
        | Op::Transpose(a, ..)
        | Op::Permute(a, _)
        | Op::Elu(a, _)
        | Op::Powf(a, _)
        | Op::CustomOp1(a, _)
        | Op::Affine { arg: a, .. }
        | Op::AvgPool2D { arg: a, .. }
        | Op::MaxPool2D { arg: a, .. }
        | Op::UpsampleNearest1D { arg: a, .. }
        | Op::UpsampleNearest2D { arg: a, .. }
        | Op::UpsampleBilinear2D { arg: a, .. } => vec![a],
    }
}

/// Whether one tensor is a view of the other's storage.
pub fn share_storage(a: &Tensor, b: &Tensor) -> bool {
    a.same_storage(b)
}

pub fn is_frozen(tensor: &Tensor) -> bool {
    matches!(tensor.op(), Some(Op::CustomOp1(_, op)) if op.name() == FROZEN_OP)
}

pub(crate) fn is_leaf(tensor: &Tensor) -> bool {
    tensor.is_variable() || LEAVES.with_borrow(|leaves| leaves.as_ref().is_some_and(|it| it.contains(&tensor.id())))
}

/// Runs a backward pass that ends at `leaves`, and returns their gradients.
pub fn backward_until(root: Tensor, leaves: &[Tensor]) -> Result<GradStore> {
    struct Restore(Option<HashSet<TensorId>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            LEAVES.set(self.0.take());
        }
    }
    let _outer = Restore(LEAVES.replace(Some(leaves.iter().map(Tensor::id).collect())));
    root.into_backward()
}

/// Makes `value` the result of `op` on these inputs, without running it or copying anything.
pub fn as_result_of(value: &Tensor, [a, b, c]: [&Tensor; 3], op: impl CustomOp3 + Send + Sync + 'static) -> Tensor {
    let op: Arc<Box<dyn CustomOp3 + Send + Sync>> = Arc::new(Box::new(op));
    let recorded = BackpropOp::new3(a, b, c, |a, b, c| Op::CustomOp3(a, b, c, op.clone()));
    value.with_op(BackpropOp(recorded.0, value.backprop_op().1.clone().or(recorded.1)))
}

/// Exchanges the elements of `storage`, and so of all its views, with those of `other`. It returns false if an
/// operation is reading them.
pub fn swap_storage(storage: &WeakStorage, other: &Tensor) -> bool {
    let Some(storage) = storage.upgrade() else { return true };
    let swapped = storage.try_write().map(|mut own| std::mem::swap(&mut *own, &mut *other.storage_mut()));
    swapped.is_some()
}

pub(crate) fn after_matmul(left: &Tensor, right: &Tensor, product: Tensor) -> Result<Tensor> {
    match HOOKS.get() {
        Some(hooks) => (hooks.after_matmul)(left, right, product),
        None => Ok(product),
    }
}

/// Returns the same value with this one tag.
pub fn tagged(tensor: &Tensor, tag: Weak<dyn Any + Send + Sync>) -> Tensor {
    let op = BackpropOp::new1(tensor, Op::Reshape);
    tensor.with_op(BackpropOp(op.0, Some(Arc::new(vec![tag]))))
}

pub fn tags(tensor: &Tensor) -> impl Iterator<Item = Arc<dyn Any + Send + Sync>> + '_ {
    tensor.backprop_op().1.iter().flat_map(|tags| tags.iter()).filter_map(Weak::upgrade)
}

/// A result has the tags of all its inputs, unless one of those is more than a number and has none.
pub(crate) fn joined_tags(inputs: &[impl AsRef<Tensor>]) -> Tags {
    let inputs = || inputs.iter().map(AsRef::as_ref);
    let is_tagged = |input: &Tensor| input.backprop_op().1.is_some();
    if !inputs().any(is_tagged) || inputs().any(|input| input.elem_count() > 1 && !is_tagged(input)) {
        return None;
    }
    let mut seen = HashSet::new();
    let all = inputs().flat_map(tags).filter(|tag| seen.insert(Arc::as_ptr(tag).addr()));
    Some(Arc::new(all.map(|tag| Arc::downgrade(&tag)).collect()))
}

/// A batch norm's running mean or variance. It has those methods of `Var` that the layer calls.
#[derive(Clone, Debug)]
pub enum RunningStatistic {
    /// rankbook changes it when a step updates.
    Buffer(Tensor),
    Own(Var),
}

impl RunningStatistic {
    pub fn from_tensor(tensor: &Tensor) -> Result<Self> {
        match tensor.op() {
            Some(Op::CustomOp1(_, op)) if op.name().starts_with(PARAMETER_OP) => Ok(Self::Buffer(tensor.clone())),
            _ => Var::from_tensor(tensor).map(Self::Own),
        }
    }

    pub fn as_tensor(&self) -> &Tensor {
        self
    }

    pub fn as_detached_tensor(&self) -> Tensor {
        self.detach()
    }

    /// Its value with the changes that this step has made so far.
    pub fn latest(&self) -> Tensor {
        HOOKS.get().and_then(|hooks| (hooks.staged)(self)).unwrap_or_else(|| self.detach())
    }

    pub fn set(&self, value: &Tensor) -> Result<()> {
        match self {
            Self::Buffer(buffer) => HOOKS.get().map_or(Ok(()), |hooks| (hooks.stage)(buffer, value)),
            Self::Own(variable) => variable.set(&value.to_dtype(variable.dtype())?),
        }
    }
}

impl std::ops::Deref for RunningStatistic {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        match self {
            Self::Buffer(buffer) => buffer,
            Self::Own(variable) => variable,
        }
    }
}
