//! Decides the order in which gradients are expected, and which of them share an all-reduce.

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{Device, Tensor};
use rankbook_collective::Reduce;

use crate::group::Group;
use crate::params::{Parameter, Params, has_prefix, in_brief};
use crate::{Result, refuse};

pub(crate) const DEFAULT_BUCKET_BYTES: usize = 25 << 20;

/// The trained parameters in the order in which the backward pass reaches them. It is a collective, so that all
/// ranks have one order even if their graphs differ.
///
/// It fails if no rank's `loss` depends on a parameter that is under none of the `optional` prefixes.
pub(crate) fn backward_order(
    loss: &Tensor,
    params: &Params,
    optional: &[String],
    world: &Group,
) -> Result<Vec<Parameter>> {
    let parameters = params.trained();
    if parameters.is_empty() {
        refuse!(
            "there is nothing to train\nhelp: build the model from params.builder(), and leave a parameter unfrozen"
        );
    }
    let visits: HashMap<_, _> = loss.sorted_nodes().into_iter().map(Tensor::id).zip(0_u32..).collect();
    let mine: Vec<u32> =
        parameters.iter().map(|parameter| visits.get(&parameter.node.id()).copied().unwrap_or(u32::MAX)).collect();
    let earliest = world.all_reduce(&Tensor::new(mine, &Device::Cpu)?, Reduce::Min)?.to_vec1::<u32>()?;
    let mut order: Vec<_> = earliest.into_iter().zip(parameters).collect();
    order.sort_by_key(|(visit, _)| *visit);

    let unreached = order.iter().filter(|(visit, _)| *visit == u32::MAX).map(|(_, parameter)| &parameter.name);
    let stranded = in_brief(unreached.filter(|name| !optional.iter().any(|prefix| has_prefix(name, prefix))));
    if !stranded.is_empty() {
        refuse!(
            "these parameters get no gradient, so they would never train: {stranded}\n\
             help: candle's fused layer_norm, rms_norm, softmax_last_dim and rope pass no gradient, and neither does \
             detach; call candle_nn::ops::layer_norm_slow(&x, &weight, &bias, eps), rms_norm_slow or softmax, or \
             candle_nn::rotary_emb::rope_slow\n\
             help: if it is meant, call params.freeze(name), or .optional(name) on the trainer's builder"
        );
    }
    Ok(order.into_iter().map(|(_, parameter)| parameter).collect())
}

/// Cuts f32 gradients of these lengths into runs. A run closes as soon as it holds `bytes`.
pub(super) fn cut_by_size(lengths: &[usize], bytes: usize) -> Vec<Range<usize>> {
    let (mut buckets, mut start, mut held) = (Vec::new(), 0, 0);
    for (index, length) in lengths.iter().enumerate() {
        held += length * size_of::<f32>();
        if held >= bytes || index + 1 == lengths.len() {
            buckets.push(start..index + 1);
            (start, held) = (index + 1, 0);
        }
    }
    buckets
}

#[cfg(test)]
mod tests {
    use super::cut_by_size;

    #[test]
    fn a_bucket_closes_as_soon_as_it_is_full() {
        assert_eq!(cut_by_size(&[10, 15, 1, 100, 24, 1, 3], 100), [0..2, 2..4, 4..6, 6..7]);
        assert_eq!(cut_by_size(&[25, 25], 100), [0..1, 1..2]);
    }
}
