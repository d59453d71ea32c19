//! The rank's GPU, and the hot loop's kernels on its tensors.
#![allow(unsafe_code)]

use std::sync::OnceLock;

use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::{Device, Error, Storage, Tensor};
use rankbook_collective::{Communicator, DeviceSpan, Element};
use rankbook_cuda::driver::DevicePtr;
use rankbook_cuda::{Kernels, Sensors, nccl};

use crate::kernels::{AdamStep, SgdStep, Weights};
use crate::memory::{element_of, offsets};
use crate::{Result, refuse};

struct Gpu {
    device: Device,
    kernels: Kernels,
    sensors: Option<Sensors>,
}

static OF_PROCESS: OnceLock<Gpu> = OnceLock::new();

/// Makes this GPU the process's own, and sends `host`'s calls on its memory through NCCL.
pub fn open(ordinal: usize, host: Communicator) -> Result<(Communicator, Device)> {
    // `new_cuda` would give each thread a stream of its own.
    let device = Device::new_cuda_with_stream(ordinal)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    // SAFETY: nothing has been allocated yet. candle uses one stream, and the NCCL backend orders its own against it.
    unsafe { stream.context().disable_event_tracking() };
    let kernels = Kernels::load(stream.clone()).map_err(failed)?;
    if OF_PROCESS.set(Gpu { device: device.clone(), kernels, sensors: Sensors::of(stream.context()) }).is_err() {
        refuse!("this process has a GPU already");
    }
    Ok((nccl::attach(host, stream).map_err(failed)?, device))
}

/// Series and their values.
pub fn read_sensors() -> Vec<(&'static str, f32)> {
    OF_PROCESS.get().and_then(|gpu| gpu.sensors.as_ref()).map(Sensors::read).unwrap_or_default()
}

pub(crate) fn accumulate(gradient: &Tensor, total: &Tensor, first: bool, fault: &Tensor) -> Result<()> {
    let gradient = gradient.contiguous()?;
    own(total)?.kernels.accumulate(typed(&gradient)?, span(total)?, first, span(fault)?).map_err(failed)
}

pub(crate) fn unscale(gradient: &Tensor, factor: f64, squares: &Tensor) -> Result<()> {
    own(gradient)?.kernels.unscale(span(gradient)?, factor, span(squares)?).map_err(failed)
}

pub(crate) fn sgd(weights: &Weights<'_>, velocity: Option<&Tensor>, step: SgdStep) -> Result<()> {
    own(weights.master)?.kernels.sgd(&spans(weights)?, velocity.map(span).transpose()?, step.scalars()).map_err(failed)
}

pub(crate) fn adamw(weights: &Weights<'_>, mean: &Tensor, variance: &Tensor, step: AdamStep) -> Result<()> {
    own(weights.master)?.kernels.adamw(&spans(weights)?, [span(mean)?, span(variance)?], step.scalars()).map_err(failed)
}

/// The memory of a contiguous tensor. Work on it must be queued while the tensor lives.
pub(crate) fn span(tensor: &Tensor) -> Result<DeviceSpan> {
    let stream = own(tensor)?.device.as_cuda_device()?.cuda_stream();
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { unreachable!("the tensor is on the GPU") };
    let start = match &storage.slice {
        Slice::U8(values) => values.device_ptr(&stream).0,
        Slice::U32(values) => values.device_ptr(&stream).0,
        Slice::I16(values) => values.device_ptr(&stream).0,
        Slice::I32(values) => values.device_ptr(&stream).0,
        Slice::I64(values) => values.device_ptr(&stream).0,
        Slice::BF16(values) => values.device_ptr(&stream).0,
        Slice::F16(values) => values.device_ptr(&stream).0,
        Slice::F32(values) => values.device_ptr(&stream).0,
        Slice::F64(values) => values.device_ptr(&stream).0,
        _ => refuse!("types narrower than f16 have no in-place operations"),
    };
    let (range, size) = (offsets(layout)?, tensor.dtype().size_in_bytes());
    // SAFETY: the range lies in the storage, which is freed in the order of candle's stream. The kernels run on that
    // stream, and a collective makes it wait.
    Ok(unsafe { DeviceSpan::new(start + (range.start * size) as u64, range.len() * size) })
}

fn typed(tensor: &Tensor) -> Result<(DeviceSpan, Element)> {
    Ok((span(tensor)?, element_of(tensor.dtype())?))
}

fn spans(&Weights { master, working, gradient, clip, .. }: &Weights<'_>) -> Result<rankbook_cuda::Weights> {
    Ok(rankbook_cuda::Weights { master: span(master)?, working: typed(working)?, gradient: span(gradient)?, clip })
}

/// Another `Device` has another stream, even on the same GPU.
fn own(tensor: &Tensor) -> Result<&'static Gpu> {
    match OF_PROCESS.get().filter(|gpu| gpu.device.same_device(tensor.device())) {
        Some(gpu) => Ok(gpu),
        None => {
            refuse!("the tensor is on a GPU, but not on this rank's device\nhelp: move it with to_device(&device())")
        }
    }
}

fn failed(error: rankbook_collective::Error) -> Error {
    Error::Msg(error.to_string())
}
