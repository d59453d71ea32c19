//! Finds the first value of a loss's graph that is not finite.

use candle_core::hooks::{has_values, inputs, share_storage};
use candle_core::{DType, Device, Tensor};
use rankbook_events::{FirstFault, Role};

use super::bad_operation;
use crate::Result;
use crate::core::forward_context;
use crate::core::graph::{creation_order, is_finite};
use crate::core::sharded_weights::SHARDS;
use crate::model::Parameter;

pub(super) fn describe(role: Role, name: Option<&str>, tensor: &Tensor) -> Result<FirstFault> {
    let values = values_on_host(&readable(tensor))?;
    let count = |is_wanted: fn(f32) -> bool| values.iter().filter(|value| is_wanted(**value)).count() as u64;
    Ok(FirstFault {
        role,
        name: name.map(String::from),
        dtype: tensor.dtype().as_str().to_owned(),
        shape: tensor.dims().iter().map(|&size| size as u64).collect(),
        nans: count(f32::is_nan),
        infinities: count(f32::is_infinite),
    })
}

pub(super) fn values_on_host(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.detach().to_dtype(DType::F32)?.flatten_all()?.to_device(&Device::Cpu)?.to_vec1()
}

/// Finds where `loss`, which must not be finite, first went wrong. Tensor ids give the order of the forward pass.
///
/// It also returns whether that value was computed from a constant that is not finite, such as a rounded batch.
pub(super) fn first_fault(loss: &Tensor, parameters: &[Parameter]) -> Result<(FirstFault, bool)> {
    let mut nodes = loss.sorted_nodes();
    // A checkpointed block has only its result in the graph. Its own graph takes that node's place.
    let failed_block = forward_context::take_failed_block();
    if let Some((node, block)) = &failed_block {
        nodes.retain(|it| it.id() != *node);
        nodes.extend(block.sorted_nodes());
    }
    // A part of the graph that another thread has built keeps only the values that its gradients need.
    nodes.retain(|node| has_values(node));
    nodes.sort_by_key(|node| creation_order(node.id()));
    // A mask leaves -inf behind on purpose, so that alone is no fault.
    let mut first = loss;
    let mut negative = Vec::new();
    for node in nodes {
        if is_finite(&readable(node))? {
            continue;
        } else if values_on_host(&readable(node))?.iter().any(|value| value.is_nan() || *value == f32::INFINITY) {
            first = node;
            break;
        }
        negative.push(node);
    }
    for earlier in negative.into_iter().rev() {
        if feeds_directly(earlier, first) {
            first = earlier;
        }
    }

    let name_of = |node: &Tensor| parameters.iter().find(|it| it.node.id() == node.id()).map(|it| it.name.as_str());
    let constants = inputs(first).into_iter().filter(|input| !input.track_op() && has_values(input));
    let has_bad_constant = constants.map(|it| is_finite(&readable(it))).collect::<Result<Vec<_>>>()?.contains(&false);
    // A frozen weight is not in the graph, and is found only as the input of a value.
    let is_bad_weight = |input: &Tensor| name_of(input).is_some() && !is_finite(&readable(input)).unwrap_or(true);
    let frozen = inputs(first).into_iter().filter(|input| !input.track_op());
    let frozen = Vec::from_iter(frozen.filter_map(|input| parameters.iter().find(|it| share_storage(&it.node, input))));
    let first = frozen.iter().map(|it| &it.node).find(|node| is_bad_weight(node)).unwrap_or(first);
    let nearest =
        || frozen.first().map(|it| it.name.as_str()).or_else(|| first.sorted_nodes().into_iter().find_map(name_of));
    let fault = match name_of(first) {
        Some(name) => describe(Role::Parameter, Some(name), first),
        // The list goes from a node back to its inputs, so its first parameter is the nearest.
        None => describe(bad_operation::of_value(first)?.map_or(Role::Value, Role::ValueOf), nearest(), first),
    };
    Ok((fault?, has_bad_constant))
}

/// Gives only this rank's rows of a sharded weight, since the other ranks are not there to gather it.
fn readable(node: &Tensor) -> Tensor {
    SHARDS.get(node).map_or(node.clone(), |shard| shard.local.clone())
}

fn feeds_directly(earlier: &Tensor, later: &Tensor) -> bool {
    inputs(later).iter().any(|input| input.id() == earlier.id())
}
