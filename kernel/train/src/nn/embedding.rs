use candle_core::{DType, Module, Tensor};
use candle_nn::{Init, VarBuilder};

use super::wide;
use crate::graft::graft;
use crate::{Result, refuse};

/// Maps ids of any shape to rows of its `weight`.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Tensor,
}

impl Embedding {
    /// Initial values are normal, with a deviation of 0.01.
    pub fn new(vocabulary: usize, width: usize, builder: VarBuilder<'_>) -> Result<Self> {
        if vocabulary == 0 || width == 0 {
            refuse!("Embedding: the sizes are {vocabulary} and {width}, but each must be above 0");
        }
        Ok(Self {
            weight: builder.get_with_hints((vocabulary, width), "weight", Init::Randn { mean: 0.0, stdev: 0.01 })?,
        })
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (vocabulary, width) = self.weight.dims2()?;
        if !ids.dtype().is_int() {
            refuse!("Embedding: the ids are {}, but they must be whole numbers", ids.dtype().as_str());
        }
        // candle takes a type's greatest value, such as the byte 255, to mean a row of zeros.
        let flat = ids.flatten_all()?.to_dtype(DType::I64)?;
        // On a GPU this is a wait, but there a bad id would end the process and the model with it.
        let on_the_host = flat.to_vec1::<i64>()?;
        if let Some((place, id)) = on_the_host.iter().enumerate().find(|(_, id)| !(0..vocabulary as i64).contains(id)) {
            refuse!("Embedding: the id at position {place} is {id}, but it must be from 0 and below {vocabulary}");
        }
        let rows = graft([&self.weight], self.weight.detach().index_select(&flat, 0)?, move |_, gradient| {
            let zeros = Tensor::zeros((vocabulary, width), DType::F32, gradient.device())?;
            Ok([Some(zeros.index_add(&flat, &wide(gradient)?.contiguous()?, 0)?)])
        })?;
        rows.reshape([ids.dims(), &[width]].concat())
    }
}
