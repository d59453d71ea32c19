//! Measures each parameter's weights, gradient and update for the run's record. It changes no result.
//!
//! The replicas of a parameter hold the same values, so they take turns, and each rank measures only its share.

use std::collections::BTreeMap;

use candle_core::{DType, Tensor};
use rankbook_events::layers::{JUMP_FACTOR, MAX_JUMPS, TensorSample};

use crate::Result;
use crate::core::{Context, kernels};
use crate::train::gradients::{Buckets, GradientSlot};

/// The weight of each step in a gradient norm's moving average.
const AVERAGING_RATE: f32 = 0.1;

/// Returns whether `rank` measures the slot at `index`. `owner` is the rank that alone updates it, if there is one.
pub(super) fn is_measured_by(rank: usize, slot: &GradientSlot, index: usize, owner: Option<usize>) -> bool {
    let replicas = &slot.reduction.replicas;
    owner.unwrap_or(replicas[index % replicas.len()]) == rank
}

/// Updates the moving `averages` of the slots' gradient norms, and returns the greatest jumps in this rank's share.
pub(super) fn find_jumps(
    rank: usize,
    buckets: &Buckets,
    squares: &[f64],
    averages: &mut Vec<f32>,
) -> Vec<(String, f32)> {
    averages.resize(buckets.slots.len(), 0.0);
    let mut jumps = Vec::new();
    for (index, (squares, average)) in squares.iter().zip(averages).enumerate() {
        let norm = squares.sqrt() as f32;
        if *average > 0.0 && norm > JUMP_FACTOR * *average && is_measured_by(rank, &buckets.slots[index], index, None) {
            jumps.push((index, norm / *average));
        }
        *average = if *average > 0.0 { *average + (norm - *average) * AVERAGING_RATE } else { norm };
    }
    jumps.sort_by(|a, b| b.1.total_cmp(&a.1));
    let named = |(index, factor): (usize, f32)| (buckets.slots[index].parameter.name.clone(), factor);
    jumps.into_iter().take(MAX_JUMPS).map(named).collect()
}

/// One step's sample. If a hand-written step updates a parameter several times, the last update stands.
#[derive(Default)]
pub(super) struct LayerSample(BTreeMap<String, (TensorSample, Option<Tensor>)>);

impl LayerSample {
    /// Adds a parameter that has been updated. `old` is a copy of its earlier master, which this uses up.
    pub(super) fn add(&mut self, sample: TensorSample, old: Option<Tensor>, new: &Tensor) -> Result<()> {
        let measure = |old: Tensor| {
            let squares = Tensor::zeros(2, DType::F64, new.device())?;
            kernels::measure_update(&old, new, &squares).map(|()| squares)
        };
        self.0.insert(sample.tensor.clone(), (sample, old.map(measure).transpose()?));
        Ok(())
    }

    /// On a GPU this waits for the updates.
    pub(super) fn read(self, context: &Context) -> Result<Vec<TensorSample>> {
        let measured = Vec::from_iter(self.0.values().filter_map(|(_, squares)| squares.as_ref()));
        let values = if measured.is_empty() { Vec::new() } else { context.read_from_device(&measured)? };
        let mut pairs = values.as_chunks::<2>().0.iter().copied();
        let filled = |(sample, squares): (TensorSample, Option<Tensor>)| TensorSample {
            weight_and_update_squares: squares.and_then(|_| pairs.next()),
            ..sample
        };
        Ok(self.0.into_values().map(filled).collect())
    }
}
