//! Norms of the last dimension.

use candle_core::{D, Module, Tensor};
use candle_nn::VarBuilder;
use candle_nn::init::{ONE, ZERO};

use super::wide;
use crate::graft::graft;
use crate::{Result, refuse};

pub(super) const EPS: f64 = 1e-5;

/// Its parameters are `weight` and `bias`, and its eps is 1e-5.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
}

impl LayerNorm {
    /// `width` is the input's last dimension.
    pub fn new(width: usize, builder: VarBuilder<'_>) -> Result<Self> {
        Ok(Self {
            weight: builder.get_with_hints(width, "weight", ONE)?,
            bias: builder.get_with_hints(width, "bias", ZERO)?,
        })
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scaled("LayerNorm", x, &self.weight, true)?.broadcast_add(&wide(&self.bias)?)?.to_dtype(self.weight.dtype())
    }
}

/// Its parameter is `weight`, and its eps is 1e-5.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Tensor,
}

impl RmsNorm {
    /// `width` is the input's last dimension.
    pub fn new(width: usize, builder: VarBuilder<'_>) -> Result<Self> {
        Ok(Self { weight: builder.get_with_hints(width, "weight", ONE)? })
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        scaled("RmsNorm", x, &self.weight, false)?.to_dtype(self.weight.dtype())
    }
}

fn scaled(layer: &str, x: &Tensor, weight: &Tensor, is_centred: bool) -> Result<Tensor> {
    if x.dims().last() != weight.dims().last() {
        refuse!("{layer}: the input has the shape {:?}, but its last dimension must be {}", x.dims(), weight.dims1()?);
    }
    let centred = move |x: Tensor| if is_centred { x.broadcast_sub(&x.mean_keepdim(D::Minus1)?) } else { Ok(x) };
    let offsets = centred(wide(&x.detach())?)?;
    let factor = (offsets.sqr()?.mean_keepdim(D::Minus1)? + EPS)?.sqrt()?.recip()?;
    let normed = graft([x], offsets.broadcast_mul(&factor)?, move |normed, gradient| {
        let along = normed.broadcast_mul(&(gradient * normed)?.mean_keepdim(D::Minus1)?)?;
        Ok([Some((centred(gradient.clone())? - along)?.broadcast_mul(&factor)?)])
    })?;
    normed.broadcast_mul(&wide(weight)?)
}
