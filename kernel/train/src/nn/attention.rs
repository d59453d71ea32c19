use candle_core::{D, DType, Tensor};

use super::{softmax, wide};
use crate::context::device;
use crate::{Result, refuse};

/// Scaled dot-product attention. Each input is `[.., positions, width]`.
///
/// `mask` must broadcast to `[.., queries, keys]`, and is 0 where a query may not look.
pub fn attention(queries: &Tensor, keys: &Tensor, values: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
    let (q, k, v, rank) = (queries.dims(), keys.dims(), values.dims(), queries.rank());
    let fits = rank >= 2 && k.len() == rank && v.len() == rank && k[..rank - 1] == v[..rank - 1];
    if !fits || q[..rank - 2] != k[..rank - 2] || q[rank - 1] != k[rank - 1] {
        refuse!(
            "attention: the shapes are {q:?}, {k:?} and {v:?}, but they must be [.., queries, width], \
             [.., keys, width] and [.., keys, any]"
        );
    }
    // In f16 the products can overflow even where their softmax is harmless.
    let scaled = (wide(queries)? / (queries.dim(D::Minus1)? as f64).sqrt())?;
    let mut scores = scaled.matmul(&wide(keys)?.contiguous()?.t()?)?;
    if let Some(mask) = mask {
        let penalty = (mask.eq(0_u8)?.to_dtype(DType::F32)? * f64::from(f32::MIN / 2.0))?;
        scores = (&scores + penalty.broadcast_as(scores.shape())?)?;
    }
    softmax(&scores)?.matmul(&wide(values)?.contiguous()?)?.to_dtype(values.dtype())
}

/// The mask with which each position sees itself and those before it.
pub fn causal_mask(positions: usize) -> Result<Tensor> {
    Tensor::tril2(positions, DType::U8, &device())
}
