//! Queues the kernels of `kernels.cu` on one stream. Nothing here waits for the device.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg, result};
use rankbook_collective::{DeviceSpan, Element, Reduce, Result};

use crate::cuda_error;

const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));
/// As in `kernels.cu`.
const BLOCK: usize = 256;
/// Enough to fill any GPU. It is fixed, so that a sum has one order on every device.
const MAX_BLOCKS: usize = 2048;

pub struct Kernels {
    stream: Arc<CudaStream>,
    accumulate: CudaFunction,
    unscale: CudaFunction,
    add_up: CudaFunction,
    sgd: CudaFunction,
    adamw: CudaFunction,
    combine: CudaFunction,
    block_sums: CudaSlice<f64>,
}

/// One parameter. `master` and `gradient` are f32.
pub struct Weights {
    pub master: DeviceSpan,
    pub working: (DeviceSpan, Element),
    pub gradient: DeviceSpan,
    /// What clipping multiplies the gradient by.
    pub clip: f32,
}

/// A kernel's first argument is its count of elements.
macro_rules! launch {
    ($kernels:ident.$function:ident, $blocks:expr, $count:expr, $($argument:expr),+) => {{
        let config = LaunchConfig { grid_dim: ($blocks as u32, 1, 1), block_dim: (BLOCK as u32, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the arguments have the types of the kernel's parameters, and `holding` has checked each length.
        unsafe { $kernels.stream.launch_builder(&$kernels.$function).arg(&($count as u64))$(.arg(&$argument))+.launch(config) }
            .map(drop)
            .map_err(cuda_error)
    }};
}

impl Kernels {
    pub fn load(stream: Arc<CudaStream>) -> Result<Self> {
        let load = || {
            let module = stream.context().load_module(PTX.into())?;
            Ok(Self {
                accumulate: module.load_function("accumulate")?,
                unscale: module.load_function("unscale")?,
                add_up: module.load_function("add_up")?,
                sgd: module.load_function("sgd")?,
                adamw: module.load_function("adamw")?,
                combine: module.load_function("combine")?,
                block_sums: stream.alloc_zeros(MAX_BLOCKS)?,
                stream: stream.clone(),
            })
        };
        load().map_err(cuda_error)
    }

    /// Sets or adds `gradient` to the f32 `total`, and sets the f64 `fault` to whether the result is not finite.
    pub fn accumulate(
        &self,
        gradient: (DeviceSpan, Element),
        total: DeviceSpan,
        first: bool,
        fault: DeviceSpan,
    ) -> Result<()> {
        let (count, fault) = (total.bytes() / 4, holding(fault, 1, Element::F64));
        let (gradient, element) = floats(gradient, count);
        self.stream.context().bind_to_thread().map_err(cuda_error)?;
        // SAFETY: `fault` is a span of 8 bytes, and the stream is alive.
        unsafe { result::memset_d8_async(fault, 0, 8, self.stream.cu_stream()) }.map_err(cuda_error)?;
        launch!(self.accumulate, blocks(count), count, gradient, element, total.address(), u32::from(first), fault)
    }

    /// Multiplies the f32 `gradient` by `factor`, and sets the f64 `squares` to the sum of the results' squares.
    pub fn unscale(&self, gradient: DeviceSpan, factor: f64, squares: DeviceSpan) -> Result<()> {
        let (count, squares) = (gradient.bytes() / 4, holding(squares, 1, Element::F64));
        if blocks(count) == 1 {
            return launch!(self.unscale, 1, count, gradient.address(), factor, squares);
        }
        let (block_sums, _in_use) = self.block_sums.device_ptr(&self.stream);
        launch!(self.unscale, blocks(count), count, gradient.address(), factor, block_sums)?;
        launch!(self.add_up, 1, blocks(count), block_sums, squares)
    }

    /// Updates the master, and rounds it into the working copy.
    pub fn sgd(
        &self,
        weights: &Weights,
        velocity: Option<DeviceSpan>,
        [lr, momentum, weight_decay]: [f32; 3],
    ) -> Result<()> {
        let (count, master, (working, element), gradient) = weights.checked();
        let velocity = velocity.map_or(0, |velocity| holding(velocity, count, Element::F32));
        launch!(
            self.sgd,
            blocks(count),
            count,
            master,
            working,
            element,
            gradient,
            weights.clip,
            velocity,
            lr,
            momentum,
            weight_decay
        )
    }

    /// Updates the master, and rounds it into the working copy. `moments` are the mean and the variance.
    pub fn adamw(
        &self,
        weights: &Weights,
        moments: [DeviceSpan; 2],
        [keep, mean_rate, beta2, variance_rate, step_size, correction, eps]: [f32; 7],
    ) -> Result<()> {
        let (count, master, (working, element), gradient) = weights.checked();
        let [mean, variance] = moments.map(|moment| holding(moment, count, Element::F32));
        launch!(
            self.adamw,
            blocks(count),
            count,
            master,
            working,
            element,
            gradient,
            weights.clip,
            mean,
            variance,
            keep,
            mean_rate,
            beta2,
            variance_rate,
            step_size,
            correction,
            eps
        )
    }

    /// Sets `out` to the reduction of `parts`, which has as much from each of `ranks`.
    pub(crate) fn combine(
        &self,
        element: Element,
        reduce: Reduce,
        out: DeviceSpan,
        parts: DeviceSpan,
        ranks: usize,
    ) -> Result<()> {
        let count = out.bytes() / element.bytes();
        let parts = holding(parts, count * ranks, element);
        launch!(self.combine, blocks(count), count, out.address(), parts, ranks as u32, element as u32, reduce as u32)
    }
}

impl Weights {
    fn checked(&self) -> (usize, u64, (u64, u32), u64) {
        let count = self.master.bytes() / 4;
        (count, self.master.address(), floats(self.working, count), holding(self.gradient, count, Element::F32))
    }
}

fn blocks(count: usize) -> usize {
    count.div_ceil(4 * BLOCK).clamp(1, MAX_BLOCKS)
}

/// The address of a span that a kernel will take for `count` elements.
fn holding(span: DeviceSpan, count: usize, element: Element) -> u64 {
    assert_eq!(span.bytes(), count * element.bytes(), "a kernel's arrays differ in length");
    span.address()
}

fn floats((span, element): (DeviceSpan, Element), count: usize) -> (u64, u32) {
    assert!(matches!(element, Element::Bf16 | Element::F16 | Element::F32 | Element::F64), "{element:?} is no float");
    (holding(span, count, element), element as u32)
}
