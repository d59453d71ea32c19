//! Takes rows from what one rank holds of a table. Each distinct id is fetched once.

use std::ops::Range;

use candle_core::{DType, Tensor};

use crate::context::rank;
use crate::graft::graft;
use crate::nn::wide;
use crate::params::{Home, Parameter};
use crate::tables::{RowGradient, distinct, select};
use crate::{Result, gradients, refuse};

/// On a GPU this is a wait, but there a bad id would end the process and the model with it.
pub(crate) fn checked_ids(layer: &str, ids: &Tensor, vocabulary: usize) -> Result<Vec<u32>> {
    if !ids.dtype().is_int() {
        refuse!("{layer}: the ids are {}, but they must be whole numbers", ids.dtype().as_str());
    }
    let ids = ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
    if let Some((place, id)) = ids.iter().enumerate().find(|(_, id)| !(0..vocabulary as i64).contains(id)) {
        refuse!("{layer}: the id at position {place} is {id}, but it must be from 0 and below {vocabulary}");
    }
    Ok(ids.into_iter().map(|id| id as u32).collect())
}

/// `weight` has the rows `held` of a table, and any other id gives zeros.
pub(crate) fn dense_rows(weight: &Tensor, ids: &[u32], held: Range<usize>) -> Result<Tensor> {
    let rows = weight.dim(0)?;
    let fetch = |own: &[u32]| select(&weight.detach().contiguous()?, own);
    look_up(weight, ids, held, weight.dtype(), fetch, move |gradient| gradient.dense(rows))
}

pub(super) fn rows_of(parameter: &Parameter, ids: &[u32], dtype: DType) -> Result<Tensor> {
    let (held, node) = (parameter.slicing.block(rank()).swap_remove(0), parameter.node.id());
    let fetch = |own: &[u32]| match &parameter.home {
        Home::Served(table) => table.fetch(own),
        _ => select(&parameter.shaped_master()?, own),
    };
    match parameter.home {
        Home::Dense => dense_rows(&parameter.node, ids, held),
        _ => look_up(&parameter.node, ids, held, dtype, fetch, move |gradient| gradients::on_rows(node, gradient)),
    }
}

/// `fetch` and `backward` count rows from the start of `held`. `backward` gives the gradient of `node`.
fn look_up(
    node: &Tensor,
    ids: &[u32],
    held: Range<usize>,
    dtype: DType,
    fetch: impl FnOnce(&[u32]) -> Result<Tensor>,
    backward: impl Fn(RowGradient) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let own = ids.iter().map(|&id| held.contains(&(id as usize)).then(|| id - held.start as u32));
    let (wanted, places) = distinct(own);
    // The row of zeros comes first, since a GPU cannot convert an empty tensor.
    let found = fetch(&wanted)?.pad_with_zeros(0, 0, 1)?.to_device(node.device())?.to_dtype(dtype)?;
    let rows = select(&found, &places)?;
    graft([node], rows, move |_, gradient| {
        Ok([Some(backward(RowGradient::summed(wanted.clone(), &places, &wide(gradient)?)?)?)])
    })
}
