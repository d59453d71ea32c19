//! Master weights in safetensors files.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, safetensors};

use super::{Params, in_brief};
use crate::{Result, lock, refuse};

impl Params {
    /// Writes the f32 masters as safetensors. An older file is replaced only by a whole new one.
    ///
    /// It is not a collective: each rank that calls it writes the file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let masters = self.all().into_iter().map(|parameter| Ok((parameter.name.clone(), parameter.whole_master()?)));
        let masters = masters.collect::<Result<HashMap<_, _>>>()?;
        let mut partial = path.as_os_str().to_owned();
        partial.push(format!(".{}-{}.partial", std::process::id(), crate::context::rank()));
        let written = safetensors::save(&masters, &partial).and_then(|()| {
            std::fs::File::open(&partial)?.sync_all()?;
            Ok(std::fs::rename(&partial, path)?)
        });
        if let Err(error) = written {
            let _ = std::fs::remove_file(&partial);
            refuse!("cannot save the parameters to {}: {error}", path.display());
        }
        Ok(())
    }

    /// Sets every parameter from a safetensors file that has exactly these names and shapes, in any float type.
    /// On an error nothing has changed.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let checked = self.read_matching(path);
        let tensors = checked
            .or_else(|error| refuse!("cannot load {}: {error}\nThe parameters are unchanged.", path.display()))?;
        lock(&self.0.table).revision += 1;
        self.all().iter().try_for_each(|parameter| parameter.set(&tensors[&parameter.name].to_device(&self.0.device)?))
    }

    fn read_matching(&self, path: &Path) -> Result<HashMap<String, candle_core::Tensor>> {
        let bytes = std::fs::read(path)?;
        let mut tensors = safetensors::load_buffer(&bytes, &Device::Cpu)
            .or_else(|error| refuse!("it is not a whole safetensors file ({error})"))?;
        let parameters = self.all();
        if parameters.is_empty() {
            refuse!("there are no parameters yet; build the model from params.builder() first");
        }
        let names = || parameters.iter().map(|parameter| &parameter.name);
        let missing = in_brief(names().filter(|name| !tensors.contains_key(*name)));
        let mut extra: Vec<_> = tensors.keys().filter(|key| names().all(|name| name != *key)).collect();
        extra.sort();
        match (missing.as_str(), in_brief(extra).as_str()) {
            ("", "") => {}
            (missing, "") => refuse!("the file lacks {missing}"),
            ("", extra) => refuse!("the model lacks {extra}"),
            (missing, extra) => refuse!("the file lacks {missing}, and the model lacks {extra}"),
        }
        for parameter in &parameters {
            let (name, tensor) = (&parameter.name, &tensors[&parameter.name]);
            if tensor.dims() != parameter.dims() {
                refuse!(
                    "{name} has the shape {:?} in the file, but {:?} in the model",
                    tensor.dims(),
                    parameter.dims()
                );
            }
            if !tensor.dtype().is_float() {
                refuse!("{name} is {} in the file, but parameters are floats", tensor.dtype().as_str());
            }
            let master = tensor.to_dtype(DType::F32)?;
            tensors.insert(name.clone(), master);
        }
        Ok(tensors)
    }
}
