//! The one small collective at which all ranks decide a step's fate, and the search for who caused an overflow.

use candle_core::Tensor;
use rankbook_collective::Reduce;
use rankbook_events::{Origin, Overflow, RankSet};

use crate::gradients::Buckets;
use crate::group::Group;
use crate::params::Params;
use crate::{Result, refuse};

pub(super) struct Agreement {
    pub(super) overflow: Option<Overflow>,
    pub(super) stop: bool,
    pub(super) mean_loss: f64,
    pub(super) grad_norm: f64,
    /// The `own` values, read from the device along with the rest.
    pub(super) own: Vec<f64>,
}

/// `own` is f64: this rank's loss, and then whatever else the step wants to read.
pub(super) fn agree(world: &Group, step: u64, buckets: &Buckets, own: &Tensor, wants_stop: bool) -> Result<Agreement> {
    let loss = own.narrow(0, 0, 1)?;
    let squares = buckets.squares.sum_keepdim(0)?;
    let stop = Tensor::new(&[f64::from(wants_stop)], own.device())?;
    // Sums of f32 values cannot overflow in f64, so each sum is finite exactly if all of its terms are.
    let sums =
        world.all_reduce(&Tensor::cat(&[&loss, &buckets.faults.sum_keepdim(0)?, &squares, &stop], 0)?, Reduce::Sum)?;
    let mut values = Tensor::cat(&[&sums, &squares, own], 0)?.to_vec1::<f64>()?;
    let own = values.split_off(5);
    let [losses, faults, all_squares, stops, squares] = values[..] else { unreachable!("five values were kept") };

    let origin = if !losses.is_finite() {
        Some(Origin::Forward)
    } else if faults > 0.0 {
        Some(Origin::Backward)
    } else {
        (!all_squares.is_finite()).then_some(Origin::Reduce)
    };
    Ok(Agreement {
        overflow: origin.map(|origin| attribute(world, step, buckets, &loss, origin)).transpose()?,
        stop: stops > 0.0,
        mean_loss: losses / world.size() as f64,
        grad_norm: squares.sqrt(),
        own,
    })
}

/// Fails if the ranks' weights differ. Training would go on with no sign of it, and they would never meet again.
pub(super) fn check_replicas(world: &Group, params: &Params) -> Result<()> {
    let checksums = world.gather_bytes(&params.checksum()?.to_le_bytes())?;
    let sides: Vec<_> =
        RankSet::group(checksums.iter().enumerate()).iter().map(|(ranks, _)| ranks.to_string()).collect();
    if sides.len() > 1 {
        refuse!(
            "the weights differ between {}, so the replicas would part\n\
             help: give every rank the same seed and model, and call params.load on all ranks or on none",
            sides.join(" and ")
        );
    }
    Ok(())
}

fn attribute(world: &Group, step: u64, buckets: &Buckets, loss: &Tensor, origin: Origin) -> Result<Overflow> {
    let tests = if origin == Origin::Reduce { &buckets.squares } else { &buckets.faults };
    let table = world.all_gather(&Tensor::cat(&[loss, tests], 0)?.unsqueeze(0)?)?.to_vec2::<f64>()?;
    let failed = |test: f64| if origin == Origin::Reduce { !test.is_finite() } else { test > 0.0 };
    let guilty = |row: &[f64]| match origin {
        Origin::Forward => !row[0].is_finite(),
        Origin::Backward | Origin::Reduce => row[1..].iter().any(|&test| failed(test)),
    };
    let ranks: Vec<usize> = (0..table.len()).filter(|&rank| guilty(&table[rank])).collect();
    let slots =
        buckets.slots.iter().zip(1..).filter(|(_, column)| ranks.iter().any(|&rank| failed(table[rank][*column])));
    Ok(Overflow {
        step,
        tensors: slots.map(|(slot, _)| slot.parameter.name.clone()).collect(),
        ranks: ranks.into_iter().map(|rank| rank as u32).collect(),
        origin,
    })
}
