use candle_core::{DType, Module, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::{Result, refuse};

/// Linear layers with ReLU between them. Its parameters are `layers.0.weight` (out × in), `layers.0.bias` and so on.
#[derive(Clone, Debug)]
pub struct Mlp {
    layers: Vec<Linear>,
}

impl Mlp {
    /// `sizes` runs from the input's width to the output's. Initial values are uniform within ±1/√in, as in PyTorch.
    pub fn new(sizes: &[usize], builder: VarBuilder<'_>) -> Result<Self> {
        if sizes.len() < 2 || sizes.contains(&0) {
            refuse!("Mlp: the sizes are {sizes:?}, but there must be two or more, each above 0");
        }
        let layer = |(index, pair): (usize, &[usize])| Linear::new(pair[0], pair[1], builder.pp("layers").pp(index));
        Ok(Self { layers: sizes.windows(2).enumerate().map(layer).collect::<Result<_>>()? })
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (first, rest) = (&self.layers[0], &self.layers[1..]);
        let (width, dtype) = (first.weight.dims()[1], first.weight.dtype());
        let Some((_, rows)) = x.dims().split_last().filter(|(last, _)| **last == width) else {
            refuse!("Mlp: the input has the shape {:?}, but its last dimension must be {width}", x.dims());
        };
        let x = x.to_dtype(dtype)?.reshape((rows.iter().product::<usize>(), width))?;
        let y = rest.iter().try_fold(first.forward(&x)?, |hidden, layer| layer.forward(&relu(&hidden)?))?;
        y.reshape([rows, &y.dims()[1..]].concat())
    }
}

#[derive(Clone, Debug)]
struct Linear {
    weight: Tensor,
    bias: Tensor,
}

impl Linear {
    fn new(inputs: usize, outputs: usize, builder: VarBuilder<'_>) -> Result<Self> {
        let bound = 1.0 / (inputs as f64).sqrt();
        let init = Init::Uniform { lo: -bound, up: bound };
        Ok(Self {
            weight: builder.get_with_hints((outputs, inputs), "weight", init)?,
            bias: builder.get_with_hints(outputs, "bias", init)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // The bias's gradient is a sum over the rows, which candle would take in f16 if the addition were.
        let product = x.matmul(&self.weight.t()?)?.to_dtype(DType::F32)?;
        product.broadcast_add(&self.bias.to_dtype(DType::F32)?)?.to_dtype(x.dtype())
    }
}

/// candle's own turns NaN into 0, which hides a bad input from the loss, and it has a slope of 1 at 0.
fn relu(x: &Tensor) -> Result<Tensor> {
    x.le(0.0)?.where_cond(&x.zeros_like()?, x)
}
