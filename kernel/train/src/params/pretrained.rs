//! Weights that a model takes as it is built.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};

use super::{Params, Precision, hub, in_brief, mapped};
use crate::{Result, lock, refuse};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) struct Pretrained {
    source: String,
    files: Vec<MmapedSafetensors>,
    /// Each tensor's file and shape.
    stored: BTreeMap<String, (usize, Vec<usize>)>,
    /// What each name that was asked for found.
    asked: Mutex<BTreeMap<String, Option<String>>>,
}

impl Params {
    /// A set whose parameters start from stored weights. `source` is a folder, or a name on the Hugging Face hub.
    ///
    /// A parameter that the source lacks, such as a new head, gets its initial values from `seed`.
    pub fn from_pretrained(precision: Precision, seed: u64, source: &str) -> Result<Self> {
        Ok(Self::registered(precision, seed, Some(Pretrained::open(source)?)))
    }

    /// The parameters so far that the pretrained weights lack.
    pub fn missing(&self) -> Vec<String> {
        let asked = self.0.pretrained.as_ref().map(|weights| lock(&weights.asked).clone()).unwrap_or_default();
        asked.into_iter().filter(|(_, found)| found.is_none()).map(|(name, _)| name).collect()
    }

    /// The pretrained tensors that no model has asked for.
    pub fn unused(&self) -> Vec<String> {
        let Some(weights) = &self.0.pretrained else { return Vec::new() };
        let used: BTreeSet<String> = lock(&weights.asked).values().flatten().cloned().collect();
        weights.stored.keys().filter(|name| !used.contains(*name)).cloned().collect()
    }

    /// What a trainer says as it is built.
    pub(crate) fn describe_pretrained(&self) -> Option<String> {
        let (weights, missing) = (self.0.pretrained.as_ref()?, self.missing());
        let found = lock(&weights.asked).len() - missing.len();
        let lists = [("Missing, and so new", missing), ("Unused", self.unused())].into_iter();
        let lists =
            lists.filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("\n{what}: {}", in_brief(&names)));
        Some(format!("{found} tensors are from {}.{}", weights.source, lists.collect::<String>()))
    }
}

impl Pretrained {
    fn open(source: &str) -> Result<Self> {
        let paths = match hub::find(source, &[WHOLE, INDEX])? {
            Some(index) if index.ends_with(INDEX) => {
                let listed: Option<serde_json::Value> = serde_json::from_slice(&std::fs::read(&index)?).ok();
                let Some(files) = listed.as_ref().and_then(|it| it["weight_map"].as_object()) else {
                    refuse!("{} is not JSON with a weight_map", index.display())
                };
                let files: BTreeSet<_> = files.values().filter_map(|file| file.as_str()).collect();
                files.into_iter().map(|file| hub::pretrained_file(source, file)).collect::<Result<_>>()?
            }
            Some(whole) => vec![whole],
            None => refuse!(
                "{source} has neither {WHOLE} nor {INDEX}\nhelp: check its name; other formats must be converted first"
            ),
        };
        let files = paths.iter().map(|path| mapped::map(path)).collect::<Result<Vec<_>>>()?;
        let stored = files.iter().enumerate().flat_map(|(index, file)| {
            file.tensors().into_iter().map(move |(name, view)| (name, (index, view.shape().to_vec())))
        });
        Ok(Self { source: source.to_owned(), stored: stored.collect(), files, asked: Mutex::default() })
    }

    pub(super) fn shape_of(&self, name: &str) -> Option<Vec<usize>> {
        Some(self.stored[self.find(name)?].1.clone())
    }

    /// Flat f32 on the host.
    pub(super) fn take(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let found = self.find(name);
        let read = |found: &String| match &self.stored[found] {
            (_, stored) if stored != shape => refuse!(
                "{found} has the shape {stored:?} in {}, but the model asks for {shape:?}\n\
                 help: use that model's config, or give a new layer a new name",
                self.source
            ),
            (file, _) => self.files[*file].load(found, &Device::Cpu)?.to_dtype(DType::F32)?.flatten_all(),
        };
        let tensor = found.map(read).transpose()?;
        lock(&self.asked).insert(name.to_owned(), found.cloned());
        Ok(tensor)
    }

    /// A file that was saved with a head has the base model under one more name, as in `bert.embeddings`. An old one
    /// calls a norm's parameters `gamma` and `beta`.
    fn find(&self, name: &str) -> Option<&String> {
        let old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        [name, &old].into_iter().find_map(|name| {
            let is_under_one =
                |stored: &&String| name.contains('.') && stored.split_once('.').is_some_and(|it| it.1 == name);
            let mut prefixed = self.stored.keys().filter(is_under_one);
            let exact = self.stored.get_key_value(name).map(|(stored, _)| stored);
            exact.or_else(|| prefixed.next().filter(|_| prefixed.next().is_none()))
        })
    }
}
