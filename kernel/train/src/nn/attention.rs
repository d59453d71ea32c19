use candle_core::{D, DType, Tensor};

use super::{softmax, wide};
use crate::context::device;
use crate::{Result, fused, refuse};

/// Scaled dot-product attention. Each input is `[.., positions, width]`.
///
/// `mask` must broadcast to `[.., queries, keys]`, and is 0 where a query may not look.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let x = rand_normal((2, 5, 8))?;
/// assert_eq!(attention(&x, &x, &x, Some(&causal_mask(5)?))?.dims(), [2, 5, 8]);
/// # Result::<()>::Ok(())
/// ```
pub fn attention(queries: &Tensor, keys: &Tensor, values: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
    let (q, k, v, rank) = (queries.dims(), keys.dims(), values.dims(), queries.rank());
    let fits = rank >= 2 && k.len() == rank && v.len() == rank && k[..rank - 1] == v[..rank - 1];
    if !fits || q[..rank - 2] != k[..rank - 2] || q[rank - 1] != k[rank - 1] {
        refuse!(
            "attention: the shapes are {q:?}, {k:?} and {v:?}, but they must be [.., queries, width], \
             [.., keys, width] and [.., keys, any]"
        );
    } else if fused::applies_to(&[queries, keys, values]) && mask.is_none_or(|mask| mask.device().is_cpu()) {
        return fused::attention::apart(queries, keys, values, mask);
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

/// Self-attention from one projection, `[.., positions, 3 × width]`, which holds the queries, then the keys, and then
/// the values of all heads. It gives `[.., positions, width]`.
///
/// `mask` must broadcast to `[.., heads, positions, positions]`.
///
/// ```
/// # use rankbook_train::prelude::*;
/// assert_eq!(multi_head_attention(&rand_normal((2, 5, 3 * 8))?, 4, None)?.dims(), [2, 5, 8]);
/// # Result::<()>::Ok(())
/// ```
pub fn multi_head_attention(projected: &Tensor, heads: usize, mask: Option<&Tensor>) -> Result<Tensor> {
    let &[ref outer @ .., positions, all] = projected.dims() else {
        refuse!("multi_head_attention: the shape is {:?}, but it must be [.., positions, 3 × width]", projected.dims());
    };
    if heads == 0 || all == 0 || !all.is_multiple_of(heads.saturating_mul(3)) {
        refuse!("multi_head_attention: the last dimension is {all}, but it must be a multiple of 3 × {heads} heads");
    } else if fused::applies_to(&[projected]) && mask.is_none_or(|mask| mask.device().is_cpu()) {
        return fused::attention::packed(projected, heads, mask);
    }
    let (parts, at) = (projected.reshape([outer, &[positions, 3, heads, all / 3 / heads]].concat())?, outer.len());
    let part = |index| parts.narrow(at + 1, index, 1)?.squeeze(at + 1)?.transpose(at, at + 1)?.contiguous();
    attention(&part(0)?, &part(1)?, &part(2)?, mask)?
        .transpose(at, at + 1)?
        .reshape([outer, &[positions, all / 3]].concat())
}

/// The mask with which each position sees itself and those before it.
///
/// ```
/// # use rankbook_train::prelude::*;
/// assert_eq!(causal_mask(2)?.to_vec2::<u8>()?, [[1, 0], [1, 1]]);
/// # Result::<()>::Ok(())
/// ```
pub fn causal_mask(positions: usize) -> Result<Tensor> {
    let mut mask = vec![0_u8; positions * positions];
    (0..positions).for_each(|row| mask[row * positions..][..=row].fill(1));
    Tensor::from_vec(mask, (positions, positions), &device())
}
