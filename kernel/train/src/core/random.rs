//! Random numbers that depend only on a key. candle's own generator cannot be seeded on the CPU.
//!
//! Invariant: a key gives the same numbers in every release, or runs would not be reproducible.

use std::hash::Hasher;

use candle_core::{DType, Device, Shape, Tensor};
use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use twox_hash::XxHash64;

use super::{device, rank};
use crate::Result;
use crate::core::{ForwardScope, forward_context};

/// Random numbers that are the same whenever the run is repeated or resumed.
#[derive(Debug)]
pub struct Random(ChaCha8Rng);

impl Random {
    /// Makes a generator whose numbers depend on `seed` alone.
    pub fn new(seed: u64) -> Self {
        Self::keyed(seed, "user", &[])
    }

    pub(crate) fn keyed(seed: u64, purpose: &str, position: &[u64]) -> Self {
        Self(keyed_rng(seed, purpose, position))
    }

    pub(crate) fn next(operation: &str) -> Result<Self> {
        let (seed, position) = forward_context::next_random_key(operation)?;
        Ok(Self::keyed(seed, "draw", &position))
    }

    pub(crate) fn key(&self) -> [u8; 32] {
        self.0.get_seed()
    }

    /// Returns a generator that gives the same numbers again, from the first.
    pub(crate) fn restarted(&self) -> Self {
        Self(ChaCha8Rng::from_seed(self.key()))
    }

    /// Enters training mode, in which all draws on this thread depend on this generator's key alone.
    pub(crate) fn scope(&self) -> ForwardScope {
        let [seed, position, ..] = bytemuck::cast::<_, [u64; 4]>(self.key());
        ForwardScope::enter(true, seed, vec![position])
    }

    pub(crate) fn fill(&mut self, bits: &mut [u32]) {
        self.0.fill(bits);
    }

    /// Returns an integer in `0..bound`, or 0 if `bound` is 0.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.next_u64()) * bound as u128) >> 64) as usize
    }

    /// Returns a uniform number in [0, 1).
    pub fn uniform(&mut self) -> f32 {
        (self.0.next_u32() >> 8) as f32 / (1 << 24) as f32
    }

    /// Returns a normal number with mean 0 and standard deviation 1.
    pub fn normal(&mut self) -> f32 {
        self.0.sample(StandardNormal)
    }
}

/// Returns uniform f32 numbers in [0, 1), on this rank's device.
///
/// In a step they depend on the seed, step, batch, rank and order of calls. Elsewhere every rank gets the same.
///
/// ```
/// # use rankbook_train::prelude::*;
/// assert!(rand_uniform(100)?.max_all()?.to_scalar::<f32>()? < 1.0);
/// # Result::<()>::Ok(())
/// ```
pub fn rand_uniform(shape: impl Into<Shape>) -> Result<Tensor> {
    draw_uniform("rand_uniform", shape.into(), &device())
}

/// Like `rand_uniform`, but the numbers are normal, with mean 0 and standard deviation 1.
///
/// ```
/// # use rankbook_train::prelude::*;
/// assert_eq!(rand_normal((2, 3))?.dims(), [2, 3]);
/// # Result::<()>::Ok(())
/// ```
pub fn rand_normal(shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let mut random = Random::next("rand_normal")?;
    Tensor::from_iter((0..shape.elem_count()).map(|_| random.normal()), &device())?.reshape(shape)
}

pub(crate) fn draw_uniform(operation: &str, shape: Shape, device: &Device) -> Result<Tensor> {
    let mut random = Random::next(operation)?;
    #[cfg(feature = "cuda")]
    if crate::core::gpu::is_open(device) {
        return crate::core::gpu::kernels::uniform(random.key(), shape, device);
    }
    Tensor::from_iter((0..shape.elem_count()).map(|_| random.uniform()), device)?.reshape(shape)
}

/// Returns the seed and the key for a draw by candle, if a trainer is running the code that makes it.
pub(crate) fn trainer_key_for_candle() -> Result<Option<(u64, Vec<u64>)>> {
    if !forward_context::has_random_key() {
        return Ok(None);
    }
    let (seed, mut key) = forward_context::next_random_key("Tensor::rand")?;
    // In training the key tells the ranks apart already, and `:inspect` may lend it to another rank.
    key.extend((!forward_context::is_training()).then(|| rank() as u64));
    Ok(Some((seed, key)))
}

/// Implements candle's hook for `Tensor::rand`, `Tensor::randn` and their `_like` forms.
pub(crate) fn draw_for_candle(seed: u64, key: &[u64], is_normal: bool, shape: &Shape, dtype: DType) -> Result<Tensor> {
    let mut generator = keyed_rng(seed, "candle", key);
    // Using no more digits than the type has keeps a uniform number from being rounded up to 1.
    let digits = match dtype {
        DType::F64 => f64::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
        _ => half::bf16::MANTISSA_DIGITS,
    };
    let numbers = (0..shape.elem_count()).map(|_| match is_normal {
        true => generator.sample(StandardNormal),
        false => (generator.next_u64() >> (64 - digits)) as f64 / (1_u64 << digits) as f64,
    });
    let flat = match dtype {
        DType::F64 => Tensor::from_iter(numbers, &Device::Cpu)?,
        _ => Tensor::from_iter(numbers.map(|number| number as f32), &Device::Cpu)?,
    };
    flat.to_dtype(dtype)?.reshape(shape)
}

/// Makes a generator. `purpose` and `position` say what its numbers are for, such as a parameter's name or an epoch.
pub(crate) fn keyed_rng(seed: u64, purpose: &str, position: &[u64]) -> ChaCha8Rng {
    let mut hasher = XxHash64::with_seed(seed);
    position.iter().for_each(|number| hasher.write(&number.to_le_bytes()));
    hasher.write(purpose.as_bytes());
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    key[8..16].copy_from_slice(&hasher.finish().to_le_bytes());
    ChaCha8Rng::from_seed(key)
}

/// Shuffles `0..length` by Fisher-Yates. It is written out because `rand` may change its shuffle between versions.
pub(crate) fn permutation(length: u32, random: &mut Random) -> Vec<u32> {
    let mut order: Vec<u32> = (0..length).collect();
    for last in (1..order.len()).rev() {
        order.swap(last, random.below(last + 1));
    }
    order
}
