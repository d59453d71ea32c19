//! The in-place kernels of a training step, on flat tensors. On a GPU they call `rankbook-cuda`.
//!
//! Invariant: a kernel writes its findings into a tensor and returns nothing, so that a step reads from the device only
//! once.

use candle_core::{DType, Tensor};
use rankbook_cpu::{Source, Target, elementwise, vectorised};

use super::{AdamStep, ParamTensors, SgdStep};
use crate::Result;
use crate::core::fused::{self, LockedTensor};
use crate::core::host_memory::{read, write};

/// Adds `gradient × factor` to the f32 `total`, or overwrites it if `first`. If that overflows, it sets the f64
/// flag to 1.
pub(crate) fn accumulate(
    gradient: &Tensor,
    factor: f32,
    total: &Tensor,
    first: bool,
    overflow_flag: &Tensor,
) -> Result<()> {
    #[cfg(feature = "cuda")]
    if total.device().is_cuda() {
        return crate::core::gpu::kernels::accumulate(gradient, factor, total, first, overflow_flag);
    }
    let gradient = gradient.detach().contiguous()?;
    let gradient = if fused::applies_to(&[&gradient]) { gradient } else { gradient.to_dtype(DType::F32)? };
    let locked = LockedTensor::of(&gradient)?;
    let finite = write(total, |total| elementwise::accumulate(locked.source(), factor, total, first))?;
    write(overflow_flag, |overflow_flag: &mut [f64]| overflow_flag[0] = overflow_flag[0].max(f64::from(!finite)))
}

/// Multiplies `gradient` by `factor`, and sets `squares` to the sum of the results' squares.
///
/// The sum is taken in f64, where squares of f32 cannot overflow, so it is finite exactly if every element is.
pub(crate) fn unscale(gradient: &Tensor, factor: f64, squares: &Tensor) -> Result<()> {
    #[cfg(feature = "cuda")]
    if gradient.device().is_cuda() {
        return crate::core::gpu::kernels::unscale(gradient, factor, squares);
    }
    let sum = write(gradient, |gradient: &mut [f32]| {
        vectorised(
            #[inline(always)]
            || {
                let mut sums = [0.0; 32];
                let (blocks, rest) = gradient.as_chunks_mut::<32>();
                for block in blocks {
                    unscale_block(block, factor, &mut sums);
                }
                unscale_block(rest, factor, &mut sums);
                sums.iter().sum()
            },
        )
    })?;
    write(squares, |squares: &mut [f64]| squares[0] = sum)
}

#[inline(always)]
fn unscale_block(values: &mut [f32], factor: f64, sums: &mut [f64]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *value = (f64::from(*value) * factor) as f32;
        *sum += f64::from(*value) * f64::from(*value);
    }
}

/// Writes two f64 into `squares`: the sum of the squares of `old`, and that of `new - old`. It may overwrite `old`.
pub(crate) fn measure_update(old: &Tensor, new: &Tensor, squares: &Tensor) -> Result<()> {
    if old.device().is_cuda() {
        let [of_weights, of_update] = [squares.narrow(0, 0, 1)?, squares.narrow(0, 1, 1)?];
        unscale(old, 1.0, &of_weights)?;
        // The overflow flag is of no use here, so it goes where the next kernel overwrites it.
        accumulate(new, -1.0, old, false, &of_update)?;
        return unscale(old, 1.0, &of_update);
    }
    let sums = read(old, |old: &[f32]| {
        read(new, |new: &[f32]| {
            vectorised(
                #[inline(always)]
                || {
                    let (mut weights, mut updates) = ([0.0; 16], [0.0; 16]);
                    let ((old_blocks, old_rest), (new_blocks, new_rest)) =
                        (old.as_chunks::<16>(), new.as_chunks::<16>());
                    for (old, new) in old_blocks.iter().zip(new_blocks) {
                        add_update_squares(old, new, &mut weights, &mut updates);
                    }
                    add_update_squares(old_rest, new_rest, &mut weights, &mut updates);
                    [weights.iter().sum(), updates.iter().sum()]
                },
            )
        })
    })??;
    write(squares, |squares: &mut [f64]| squares.copy_from_slice(&sums))
}

#[inline(always)]
fn add_update_squares(old: &[f32], new: &[f32], weights: &mut [f64], updates: &mut [f64]) {
    for (((old, new), weights), updates) in old.iter().zip(new).zip(weights).zip(updates) {
        *weights += f64::from(*old) * f64::from(*old);
        *updates += f64::from(new - old) * f64::from(new - old);
    }
}

/// Writes three f64 into `range`: the largest magnitude in the flat f32 `gradient`, the number of nonzero elements, and
/// how many of those are below `least`. An element that is not finite may be missed.
pub(crate) fn measure_range(gradient: &Tensor, least: f32, range: &Tensor) -> Result<()> {
    #[cfg(feature = "cuda")]
    if gradient.device().is_cuda() {
        return crate::core::gpu::kernels::measure_range(gradient, least, range);
    }
    let found = read(gradient, |gradient: &[f32]| {
        vectorised(
            #[inline(always)]
            || {
                let (mut max, mut present, mut small) = (0, 0_u32, 0_u32);
                for value in gradient {
                    // Magnitudes compare as their bits do, and a loop over integers is vectorised.
                    let size = value.abs().to_bits();
                    max = size.max(max);
                    present = present.wrapping_add((size != 0).into());
                    small = small.wrapping_add((size.wrapping_sub(1) < least.to_bits().wrapping_sub(1)).into());
                }
                [f32::from_bits(max).into(), present.into(), small.into()]
            },
        )
    })?;
    write(range, |range: &mut [f64]| range.copy_from_slice(&found))
}

pub(crate) fn sgd(weights: &ParamTensors<'_>, velocity: Option<&Tensor>, step: SgdStep) -> Result<()> {
    #[cfg(feature = "cuda")]
    if weights.master.device().is_cuda() {
        return crate::core::gpu::kernels::sgd(weights, velocity, step);
    }
    let slope = |weight: f32, gradient: f32| gradient * weights.clip + step.weight_decay * weight;
    update(weights, |master, gradient| {
        let pairs = master.iter_mut().zip(gradient);
        let Some(velocity) = velocity else {
            pairs.for_each(|(weight, &gradient)| *weight -= step.lr * slope(*weight, gradient));
            return Ok(());
        };
        write(velocity, |velocity: &mut [f32]| {
            for ((weight, &gradient), velocity) in pairs.zip(velocity) {
                *velocity = step.momentum * *velocity + slope(*weight, gradient);
                *weight -= step.lr * *velocity;
            }
        })
    })
}

pub(crate) fn adamw(weights: &ParamTensors<'_>, mean: &Tensor, variance: &Tensor, step: AdamStep) -> Result<()> {
    #[cfg(feature = "cuda")]
    if weights.master.device().is_cuda() {
        return crate::core::gpu::kernels::adamw(weights, mean, variance, step);
    }
    let clip = weights.clip;
    update(weights, |master, gradient| {
        write(mean, |mean: &mut [f32]| {
            write(variance, |variance: &mut [f32]| {
                vectorised(
                    #[inline(always)]
                    move || {
                        for (((weight, &gradient), mean), variance) in
                            master.iter_mut().zip(gradient).zip(mean).zip(variance)
                        {
                            let gradient = gradient * clip;
                            *mean += (gradient - *mean) * step.mean_rate;
                            *variance = *variance * step.beta2 + gradient * gradient * step.variance_rate;
                            *weight = *weight * step.decay_factor
                                - step.step_size * (*mean / (variance.sqrt() / step.correction + step.eps));
                        }
                    },
                )
            })
        })?
    })
}

fn update(weights: &ParamTensors<'_>, apply: impl FnOnce(&mut [f32], &[f32]) -> Result<()>) -> Result<()> {
    write(weights.master, |master| read(weights.gradient, |gradient| apply(master, gradient)))???;
    copy_to_working(weights.master, weights.working)
}

/// Rounds the f32 master weights into the working copy.
pub(crate) fn copy_to_working(master: &Tensor, working: &Tensor) -> Result<()> {
    match working.dtype() {
        _ if master.id() == working.id() => Ok(()),
        DType::F16 if master.device().is_cpu() => read(master, |master| {
            write(working, |working| elementwise::convert(Source::F32(master), Target::F16(working)))
        })?,
        DType::BF16 if master.device().is_cpu() => read(master, |master| {
            write(working, |working| elementwise::convert(Source::F32(master), Target::Bf16(working)))
        })?,
        other => working.slice_set(&master.to_dtype(other)?, 0, 0),
    }
}
