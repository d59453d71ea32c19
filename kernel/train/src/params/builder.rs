//! Gives a `VarBuilder` its tensors, making each parameter when it is first asked for.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::Init;
use candle_nn::var_builder::SimpleBackend;

use super::{Kind, Parameter, Params, init};
use crate::{Result, lock, refuse};

pub(super) struct Source(pub(super) Params);

impl SimpleBackend for Source {
    fn get(&self, shape: Shape, name: &str, hint: Init, dtype: DType, _device: &Device) -> Result<Tensor> {
        let shared = &self.0.0;
        let mut table = lock(&shared.table);
        if let Some((parameter, _)) = table.by_name.get(name) {
            if parameter.dims() != shape.dims() {
                refuse!(
                    "the parameter {name} has the shape {:?}, but a model asks for {:?}\n\
                     help: build another model from a new Params, or under a prefix such as \
                     params.builder().pp(\"second\")",
                    parameter.dims(),
                    shape.dims()
                );
            }
            return node_as(parameter, dtype);
        }
        if !dtype.is_float() {
            refuse!("the parameter {name} is asked for as {}, but parameters are floats", dtype.as_str());
        }
        let stored = shared.pretrained.as_ref().map(|weights| weights.take(name, shape.dims())).transpose()?.flatten();
        let master =
            stored.map_or_else(|| Tensor::new(init::values(shared.seed, name, &shape, hint), &Device::Cpu), Ok)?;
        let master = master.to_device(&shared.device)?;
        let parameter = Parameter::new(name, shape, master, dtype)?;
        let node = parameter.node.clone();
        table.by_name.insert(name.to_owned(), (parameter, Kind::by_name(name)));
        table.revision += 1;
        Ok(node)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        match self.stored_shape(name) {
            Some(shape) => self.get(shape.into(), name, candle_nn::init::ZERO, dtype, device),
            None => node_as(&self.0.find(name)?, dtype),
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        lock(&self.0.0.table).by_name.contains_key(name) || self.stored_shape(name).is_some()
    }
}

impl Source {
    fn stored_shape(&self, name: &str) -> Option<Vec<usize>> {
        self.0.0.pretrained.as_ref()?.shape_of(name)
    }
}

/// A converted copy would silently miss every later update, so there is one working copy and no other.
fn node_as(parameter: &Parameter, dtype: DType) -> Result<Tensor> {
    if parameter.node.dtype() != dtype {
        refuse!(
            "the parameter {} is in use as {}, but a model asks for {}\n\
             help: convert it in the forward pass, with to_dtype",
            parameter.name,
            parameter.node.dtype().as_str(),
            dtype.as_str()
        );
    }
    Ok(parameter.node.clone())
}
