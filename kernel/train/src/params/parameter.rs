//! One parameter, and the node of candle's graph that stands for it.
//!
//! The model holds a lasting node whose storage is the working copy. candle calls that node's backward function as
//! soon as its gradient is whole, with tied uses summed, which gives any model a gradient hook.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Layout, Shape, Tensor, Var};

use crate::{Result, gradients, kernels, mended};

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Kind {
    Trained,
    Frozen,
    /// Statistics that a layer keeps, which have no gradient.
    Buffer,
}

impl Kind {
    /// Until it is frozen. The buffers have PyTorch's names for the statistics of a batch norm.
    pub(crate) fn by_name(name: &str) -> Self {
        if matches!(name.rsplit('.').next(), Some("running_mean" | "running_var")) {
            Self::Buffer
        } else {
            Self::Trained
        }
    }
}

/// Clones share the tensors.
#[derive(Clone)]
pub(crate) struct Parameter {
    pub(crate) name: String,
    /// Flat f32. On the CPU, a working copy in f32 is this very tensor.
    pub(crate) master: Tensor,
    /// What the model holds.
    pub(crate) node: Tensor,
    /// A flat view of the node's storage, outside the graph.
    pub(crate) working: Tensor,
}

impl Parameter {
    pub(super) fn new(name: &str, shape: Shape, master: Tensor, dtype: DType) -> Result<Self> {
        // candle visits a node only if it descends from a variable.
        let _graph = mended::Graph::recorded(true);
        let anchor = Var::zeros((), DType::F32, master.device())?;
        let node = anchor.apply_op1(Mirror { shape, dtype })?;
        let working = node.detach().flatten_all()?;
        kernels::round(&master, &working)?;
        let master = if dtype == DType::F32 && master.device().is_cpu() { working.clone() } else { master };
        Ok(Self { name: name.to_owned(), master, node, working })
    }

    pub(crate) fn dims(&self) -> &[usize] {
        self.node.dims()
    }

    /// A view of the master in the parameter's shape.
    pub(crate) fn whole_master(&self) -> Result<Tensor> {
        self.master.reshape(self.dims())
    }

    pub(crate) fn set(&self, values: &Tensor) -> Result<()> {
        self.master.slice_set(&values.flatten_all()?, 0, 0)?;
        kernels::round(&self.master, &self.working)
    }
}

struct Mirror {
    shape: Shape,
    dtype: DType,
}

impl CustomOp1 for Mirror {
    fn name(&self) -> &'static str {
        "rankbook-parameter"
    }

    fn cpu_fwd(&self, _anchor: &CpuStorage, _layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuDevice.zeros_impl(&self.shape, self.dtype)?, self.shape.clone()))
    }

    fn cuda_fwd(&self, anchor: &CudaStorage, _layout: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((anchor.device().zeros_impl(&self.shape, self.dtype)?, self.shape.clone()))
    }

    fn bwd(&self, _anchor: &Tensor, node: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        gradients::on_gradient(node.id(), gradient)?;
        Ok(None)
    }
}
