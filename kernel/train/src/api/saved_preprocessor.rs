//! Saves a preprocessor beside the weights of its model, and loads it again.

use std::path::Path;

use candle_core::Error;
use serde_json::{Value, json};

use crate::core::atomic_file::write_bytes;
use crate::data::Preprocessor;
use crate::model::params::Params;
use crate::{Result, refuse};

const FILE: &str = "preprocessor.json";
const VERSION: u64 = 1;

impl Preprocessor {
    /// Writes `preprocessor.json`, and the weights as `model.safetensors`, into one folder.
    #[track_caller]
    pub fn save(&self, params: &Params, folder: impl AsRef<Path>) -> Result<()> {
        params.save(folder.as_ref().join("model.safetensors"))?;
        let mut json = json!(self);
        json["version"] = VERSION.into();
        write_bytes(&folder.as_ref().join(FILE), format!("{json:#}\n").as_bytes())
    }

    /// Reads the preprocessor from a folder that [`save`](Self::save) has written. `params.load` reads the weights.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(FILE);
        let read = || {
            let json: Value = serde_json::from_slice(&std::fs::read(&path)?).map_err(Error::msg)?;
            match json["version"].as_u64() {
                Some(version) if version > VERSION => {
                    refuse!("it has version {version}, but this rankbook reads {VERSION}")
                }
                _ => serde_json::from_value(json).map_err(Error::msg),
            }
        };
        read().or_else(|error: Error| refuse!("cannot load {}: {error}", path.display()))
    }
}
