//! Each CUDA kernel, compiled for the CPU by the test double, against the CPU path.
#![allow(unsafe_code)]

use std::sync::Arc;

use half::{bf16, f16};
use rand::Rng;
use rankbook_collective::DeviceSpan;
use rankbook_cuda::Kernels;
use rankbook_cuda::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};

use crate::kernels::{self, AdamStep, SgdStep, Weights};
use crate::memory::{element_of, read};
use crate::prelude::*;

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];
/// Empty, odd, either side of one block's share, and more than the whole grid's.
const LENGTHS: [usize; 6] = [0, 1, 255, 1024, 1025, 2_100_003];

struct Gpu {
    stream: Arc<CudaStream>,
    kernels: Kernels,
}

/// A tensor, and a copy of it on the device.
struct Twins {
    cpu: Tensor,
    gpu: CudaSlice<u8>,
}

impl Gpu {
    fn open() -> Option<Self> {
        rankbook_cuda_double::load()?;
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        Some(Self { kernels: Kernels::load(stream.clone()).unwrap(), stream })
    }

    fn twins(&self, cpu: Tensor) -> Twins {
        Twins { gpu: read(&cpu, |bytes: &[u8]| self.stream.clone_htod(bytes).unwrap()).unwrap(), cpu }
    }

    /// Values of both signs, from 1e-10 to 1e4.
    fn random(&self, length: usize, seed: u64, dtype: DType) -> Twins {
        let mut generator = crate::random::stream(seed, "values", &[]);
        let values =
            (0..length).map(|_| generator.random_range(-1.0..1.0) * 10_f32.powi(generator.random_range(-10..5)));
        self.twins(Tensor::from_iter(values, &Device::Cpu).unwrap().to_dtype(dtype).unwrap())
    }

    fn zeros(&self, length: usize, dtype: DType) -> Twins {
        self.twins(Tensor::zeros(length, dtype, &Device::Cpu).unwrap())
    }
}

impl Twins {
    fn span(&self) -> DeviceSpan {
        // SAFETY: the memory is freed on the stream that the kernels run on.
        unsafe { DeviceSpan::new(self.gpu.device_ptr(self.gpu.stream()).0, self.gpu.len()) }
    }

    fn typed(&self) -> (DeviceSpan, rankbook_collective::Element) {
        (self.span(), element_of(self.cpu.dtype()).unwrap())
    }

    /// The CPU's values and the device's, widened.
    fn values(&self) -> [Vec<f64>; 2] {
        let theirs = self.cpu.copy().unwrap();
        crate::memory::write(&theirs, |bytes: &mut [u8]| self.gpu.stream().memcpy_dtoh(&self.gpu, bytes).unwrap())
            .unwrap();
        [&self.cpu, &theirs].map(|tensor| tensor.to_dtype(DType::F64).unwrap().to_vec1().unwrap())
    }

    #[track_caller]
    fn assert_same_bits(&self) {
        let [cpu, gpu] = self.values();
        let differs = |(a, b): &(&f64, &f64)| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
        assert_eq!(cpu.iter().zip(&gpu).find(differs), None, "in {:?}", self.cpu);
    }
}

#[test]
fn accumulating_widens_adds_and_finds_any_value_that_is_not_finite() -> Result<()> {
    let Some(gpu) = Gpu::open() else { return Ok(()) };
    let fault = gpu.zeros(1, DType::F64);
    let check = |gradient: Twins, total: &Twins, first: bool, expected: f64| {
        kernels::accumulate(&gradient.cpu, &total.cpu, first, &fault.cpu).unwrap();
        gpu.kernels.accumulate(gradient.typed(), total.span(), first, fault.span()).unwrap();
        total.assert_same_bits();
        assert_eq!(fault.values(), [[expected]; 2]);
    };
    for (dtype, length) in FLOATS.into_iter().flat_map(|dtype| LENGTHS.map(|length| (dtype, length))) {
        let total = gpu.random(length, 1, DType::F32);
        check(gpu.random(length, 2, dtype), &total, true, 0.0);
        check(gpu.random(length, 3, dtype), &total, false, 0.0);
        for (place, spoiler) in [(0, f32::NAN), (length.wrapping_sub(1), f32::NEG_INFINITY)].into_iter().take(length) {
            let spoiled = Tensor::from_iter((0..length).map(|i| if i == place { spoiler } else { 1.0 }), &Device::Cpu)?;
            check(gpu.twins(spoiled.to_dtype(dtype)?), &total, true, 1.0);
        }
    }
    let total = gpu.zeros(65_536, DType::F32);
    check(gpu.twins(Tensor::from_iter((0..=u16::MAX).map(f16::from_bits), &Device::Cpu)?), &total, true, 1.0);
    check(gpu.twins(Tensor::from_iter((0..=u16::MAX).map(bf16::from_bits), &Device::Cpu)?), &total, true, 1.0);
    // Only the sum is infinite.
    let total = gpu.twins(Tensor::new(&[3e38_f32], &Device::Cpu)?);
    check(gpu.twins(total.cpu.copy()?), &total, false, 1.0);
    Ok(())
}

#[test]
fn unscaling_gives_the_same_gradient_and_sum_of_squares() -> Result<()> {
    let Some(gpu) = Gpu::open() else { return Ok(()) };
    let extremes =
        [f32::MAX, f32::INFINITY, f32::NAN].map(|value| Tensor::new(&[1.0, value, 1.0], &Device::Cpu).unwrap());
    let random = LENGTHS.map(|length| gpu.random(length, 4, DType::F32));
    for gradient in random.into_iter().chain(extremes.map(|tensor| gpu.twins(tensor))) {
        let squares = gpu.random(1, 5, DType::F64);
        kernels::unscale(&gradient.cpu, 1.0 / 3.0, &squares.cpu)?;
        gpu.kernels.unscale(gradient.span(), 1.0 / 3.0, squares.span()).unwrap();

        gradient.assert_same_bits();
        // The two add in different orders.
        let [cpu, gpu] = squares.values().map(|values| values[0]);
        assert!(
            (cpu - gpu).abs() <= 1e-12 * cpu || !cpu.is_finite() && cpu.to_string() == gpu.to_string(),
            "{cpu} {gpu}"
        );
    }
    Ok(())
}

/// Runs one update on both twins of the master, the working copy and the gradient.
fn update(
    [master, working, gradient]: [&Twins; 3],
    on_cpu: impl Fn(&Weights<'_>) -> Result<()>,
    on_gpu: impl Fn(&rankbook_cuda::Weights) -> rankbook_collective::Result<()>,
) {
    let clip = 0.75;
    on_cpu(&Weights { shape: &[], master: &master.cpu, working: &working.cpu, gradient: &gradient.cpu, clip }).unwrap();
    on_gpu(&rankbook_cuda::Weights {
        master: master.span(),
        working: working.typed(),
        gradient: gradient.span(),
        clip,
    })
    .unwrap();
    master.assert_same_bits();
    working.assert_same_bits();
}

#[test]
fn sgd_and_adamw_give_the_same_bits_for_many_updates() {
    let Some(gpu) = Gpu::open() else { return };
    for (dtype, length, updates) in
        FLOATS.map(|dtype| (dtype, 1025, 50)).into_iter().chain([(DType::F16, LENGTHS[5], 1)])
    {
        let (master, working) = (gpu.random(length, 6, DType::F32), gpu.zeros(length, dtype));
        let [velocity, mean, variance] = [(); 3].map(|()| gpu.zeros(length, DType::F32));
        let sgd = SgdStep { lr: 0.01, momentum: 0.9, weight_decay: 0.02 };
        let adam = AdamStep {
            keep: 0.99,
            mean_rate: 0.1,
            beta2: 0.999,
            variance_rate: 0.001,
            step_size: 0.03,
            correction: 0.2,
            eps: 1e-8,
        };
        for seed in 0..updates {
            let twins = [&master, &working, &gpu.random(length, 100 + seed, DType::F32)];
            for velocity in [None, Some(&velocity)] {
                update(
                    twins,
                    |weights| kernels::sgd(weights, velocity.map(|velocity| &velocity.cpu), sgd),
                    |weights| gpu.kernels.sgd(weights, velocity.map(Twins::span), sgd.scalars()),
                );
            }
            update(
                twins,
                |weights| kernels::adamw(weights, &mean.cpu, &variance.cpu, adam),
                |weights| gpu.kernels.adamw(weights, [mean.span(), variance.span()], adam.scalars()),
            );
        }
        [velocity, mean, variance].iter().for_each(Twins::assert_same_bits);
    }
}

#[test]
fn the_working_copy_is_rounded_to_nearest_even_at_every_boundary() -> Result<()> {
    let Some(gpu) = Gpu::open() else { return Ok(()) };
    // Every f32 whose low 12 bits are 0, which includes each tie of f16 and bf16, and its two neighbours.
    let masters =
        (0..1_u32 << 20).flat_map(|high| [u32::MAX, 0, 1].map(|step| f32::from_bits((high << 12).wrapping_add(step))));
    let master = gpu.twins(Tensor::from_iter(masters, &Device::Cpu)?);
    let (gradient, still) = (gpu.zeros(3 << 20, DType::F32), SgdStep { lr: 0.0, momentum: 0.0, weight_decay: 0.0 });
    for dtype in [DType::F16, DType::BF16] {
        let twins = [&master, &gpu.zeros(3 << 20, dtype), &gradient];
        update(
            twins,
            |weights| kernels::sgd(weights, None, still),
            |weights| gpu.kernels.sgd(weights, None, still.scalars()),
        );
    }
    Ok(())
}
