//! Divides the time and the memory of this thread's steps among operations and layers.
//!
//! The clock is read whenever an operation has made its result, or the backward pass turns to another node, and the
//! time since the last reading goes to that operation. An operation's layer is the one whose weights were read last.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use candle_core::hooks::{IS_PROFILED, WeakStorage, op_of};
use candle_core::op::Op;
use candle_core::{Device, Tensor, TensorId};
use rankbook_events::Phase;
use serde::{Deserialize, Serialize};

pub(crate) const WAITING: &str = "(waiting for ranks)";

/// What an operation or a layer has cost over all steps. Times are in seconds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Cost {
    pub(crate) forward: f64,
    pub(crate) backward: f64,
    /// The time that belongs to neither pass.
    pub(crate) other: f64,
    /// The bytes of all the tensors that it made.
    pub(crate) allocated: u64,
    /// The bytes of those that were alive when a backward pass began, and did not outlast the step.
    pub(crate) saved: u64,
}

/// The name of an operation, and that of its layer, which may be empty.
pub(crate) type Key = (String, String);

struct Profiler {
    device: Device,
    /// The layer of each weight, by the address of its storage.
    layers: HashMap<usize, String>,
    costs: BTreeMap<Key, Cost>,
    phase: Option<Phase>,
    since: Instant,
    layer: String,
    /// The name of the stock operation whose result comes next.
    next_name: Option<String>,
    /// The number of fused operations that have begun and not ended. All inside the first belongs to it.
    depth: usize,
    /// The node that the backward pass is at.
    backward_key: Key,
    /// What has been made since the clock was last read.
    new_nodes: Vec<TensorId>,
    new_storage: Vec<(WeakStorage, u64)>,
    keys_of_nodes: HashMap<TensorId, Key>,
    /// What this forward pass has made, and what was alive at the ends of earlier ones.
    activations: Vec<(WeakStorage, u64, Key)>,
    saved: Vec<(WeakStorage, u64, Key)>,
}

thread_local! {
    static PROFILER: RefCell<Option<Profiler>> = const { RefCell::new(None) };
}

/// Runs `work`, and returns the costs of the steps that it takes.
pub(crate) fn measure<T>(
    device: &Device,
    layers: HashMap<usize, String>,
    work: impl FnOnce() -> T,
) -> (T, BTreeMap<Key, Cost>) {
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            IS_PROFILED.set(false);
            PROFILER.take();
        }
    }
    let _even_on_panic = Stop;
    PROFILER.set(Some(Profiler {
        device: device.clone(),
        layers,
        costs: BTreeMap::new(),
        phase: None,
        since: Instant::now(),
        layer: String::new(),
        next_name: None,
        depth: 0,
        backward_key: Key::default(),
        new_nodes: Vec::new(),
        new_storage: Vec::new(),
        keys_of_nodes: HashMap::new(),
        activations: Vec::new(),
        saved: Vec::new(),
    }));
    IS_PROFILED.set(true);
    (work(), PROFILER.take().map(|profiler| profiler.costs).unwrap_or_default())
}

fn with(update: impl FnOnce(&mut Profiler)) {
    if IS_PROFILED.get() {
        PROFILER.with_borrow_mut(|profiler| profiler.as_mut().map(update));
    }
}

/// Begins a phase of a step, or with `None` the time between steps.
pub(super) fn enter(phase: Option<Phase>) {
    with(|profiler| {
        profiler.charge("other");
        if profiler.phase == Some(Phase::Forward) && phase == Some(Phase::Backward) {
            let alive = profiler.activations.drain(..).filter(|(storage, ..)| storage.strong_count() > 0);
            profiler.saved.extend(alive);
            profiler.backward_key = ("other".to_owned(), String::new());
        } else if matches!(phase, None | Some(Phase::Data)) {
            profiler.layer.clear();
        }
        if phase.is_none() {
            profiler.keys_of_nodes.clear();
            profiler.activations.clear();
            for (_, bytes, key) in profiler.saved.drain(..).filter(|(storage, ..)| storage.strong_count() == 0) {
                profiler.costs.entry(key).or_default().saved += bytes;
            }
        }
        profiler.phase = phase;
    });
}

/// Stands for a fused operation, which ends when this is dropped.
pub(crate) struct Operation(&'static str);

pub(crate) fn operation(name: &'static str) -> Operation {
    with(|profiler| profiler.depth += 1);
    Operation(name)
}

impl Drop for Operation {
    fn drop(&mut self) {
        with(|profiler| {
            profiler.depth = profiler.depth.saturating_sub(1);
            profiler.end_operation(self.0);
        });
    }
}

pub(crate) fn note_read(storage_address: usize) {
    with(|profiler| {
        profiler.layers.get(&storage_address).into_iter().for_each(|layer| profiler.layer.clone_from(layer))
    });
}

pub(crate) fn note_op(op: &Op) {
    with(|profiler| profiler.next_name = Some(name_of(op)).filter(|_| !is_view(op)));
}

pub(crate) fn note_result(result: &Tensor) {
    with(|profiler| {
        profiler
            .new_storage
            .push((result.weak_storage(), (result.elem_count() * result.dtype().size_in_bytes()) as u64));
        profiler.new_nodes.push(result.id());
        let name = profiler.next_name.take();
        profiler.end_operation(name.as_deref().unwrap_or("other"));
    });
}

/// Notes a node that was given a backward function of its own.
pub(super) fn note_node(node: &Tensor) {
    with(|profiler| {
        profiler.next_name = None;
        profiler.new_nodes.push(node.id());
        profiler.end_operation("other");
    });
}

/// Notes that the backward pass has come to this node.
pub(crate) fn note_backward(node: &Tensor) {
    with(|profiler| {
        profiler.charge("other");
        let weight_of = profiler.layers.get(&node.weak_storage().as_ptr().addr());
        profiler.backward_key = match (op_of(node), weight_of) {
            (Some(Op::CustomOp1(..)), Some(layer)) => ("(gradient accumulation)".to_owned(), layer.clone()),
            (op, _) => profiler.keys_of_nodes.remove(&node.id()).unwrap_or_else(|| {
                (op.map_or("other".to_owned(), name_of), std::mem::take(&mut profiler.backward_key.1))
            }),
        };
    });
}

impl Profiler {
    fn end_operation(&mut self, name: &str) {
        if self.depth > 0 {
            return;
        }
        // A checkpointed block makes its nodes during the backward pass, whose clock is not read for them.
        for node in self.new_nodes.drain(..) {
            self.keys_of_nodes.insert(node, (name.to_owned(), self.layer.clone()));
        }
        if self.phase == Some(Phase::Forward) {
            self.charge(name);
        }
    }

    /// Reads the clock. `name` is the operation, if this is a forward pass.
    fn charge(&mut self, name: &str) {
        // An error of the device is left for the step to find.
        let _ = self.device.synchronize();
        let seconds = std::mem::replace(&mut self.since, Instant::now()).elapsed().as_secs_f64();
        let storage = std::mem::take(&mut self.new_storage);
        let Some(phase) = self.phase else { return };
        let key = match phase {
            Phase::Forward => (name.to_owned(), self.layer.clone()),
            Phase::Backward => self.backward_key.clone(),
            Phase::Data => ("(data loading)".to_owned(), String::new()),
            Phase::Blocked => (WAITING.to_owned(), String::new()),
            Phase::Update => ("(optimizer step)".to_owned(), String::new()),
        };
        let cost = self.costs.entry(key.clone()).or_default();
        cost.allocated += storage.iter().map(|(_, bytes)| bytes).sum::<u64>();
        match phase {
            Phase::Forward => cost.forward += seconds,
            Phase::Backward => cost.backward += seconds,
            _ => cost.other += seconds,
        }
        if phase == Phase::Forward {
            self.activations.extend(storage.into_iter().map(|(storage, bytes)| (storage, bytes, key.clone())));
        }
    }
}

fn is_view(op: &Op) -> bool {
    match op {
        Op::Reshape(x) => x.is_contiguous(),
        _ => matches!(op, Op::Broadcast(_) | Op::Narrow(..) | Op::Transpose(..) | Op::Permute(..)),
    }
}

/// Returns the name of candle's method.
pub(crate) fn name_of(op: &Op) -> String {
    let name = match op {
        Op::Binary(_, _, binary) => return format!("{binary:?}").to_lowercase(),
        Op::Unary(_, unary) => return format!("{unary:?}").to_lowercase().replace("geluerf", "gelu_erf"),
        Op::Reduce(_, reduce, _) => return format!("{reduce:?}").to_lowercase(),
        Op::CustomOp1(_, custom) => custom.name(),
        Op::CustomOp2(.., custom) => custom.name(),
        Op::CustomOp3(.., custom) => custom.name(),
        Op::Cmp(..) => "cmp",
        Op::Matmul(..) => "matmul",
        Op::Gather(..) => "gather",
        Op::Scatter(..) | Op::ScatterAdd(..) | Op::SliceScatter0(..) => "scatter",
        Op::IndexSelect(..) => "index_select",
        Op::IndexAdd(..) => "index_add",
        Op::WhereCond(..) => "where_cond",
        Op::Conv1D { .. } => "conv1d",
        Op::Conv2D { .. } => "conv2d",
        Op::ConvTranspose1D { .. } | Op::ConvTranspose2D { .. } => "conv_transpose",
        Op::AvgPool2D { .. } => "avg_pool2d",
        Op::MaxPool2D { .. } => "max_pool2d",
        Op::UpsampleNearest1D { .. } | Op::UpsampleNearest2D { .. } | Op::UpsampleBilinear2D { .. } => "upsample",
        Op::Cat(..) => "cat",
        Op::Affine { .. } => "affine",
        Op::ToDType(_) => "to_dtype",
        Op::ToDevice(_) => "to_device",
        Op::Copy(_) | Op::Reshape(_) | Op::Transpose(..) | Op::Permute(..) => "copy",
        Op::Broadcast(_) => "broadcast",
        Op::Narrow(..) => "narrow",
        Op::Elu(..) => "elu",
        Op::Powf(..) => "powf",
    };
    name.to_owned()
}
