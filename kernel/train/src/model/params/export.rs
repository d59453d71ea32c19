//! Writes a model as a folder that transformers loads, or its LoRA adapters as one that PEFT loads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{DType, Device, Error, Tensor};
use serde_json::{Value, json};

use super::adapters::is_embedding;
use super::lora::{ADAPTERS, adapter_names, is_adapter};
use super::tensor_file::Shapes;
use super::{ParamKind, Params, hub, weights_file};
use crate::core::Group;
use crate::core::atomic_file::write_bytes;
use crate::{Result, refuse};

const MODEL: &str = "model.safetensors";
const ADAPTER_CONFIG: &str = "adapter_config.json";
/// These are copied from the source, if it has them.
const COMPANION_FILES: [&str; 6] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "preprocessor_config.json",
];

/// Writes the weights with any adapters merged into them. `config` replaces the source's `config.json`.
#[track_caller]
pub(crate) fn save_merged(params: &Params, folder: &Path, dtype: DType, config: Option<Value>) -> Result<()> {
    let type_name = match dtype {
        DType::F32 => "float32",
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => refuse!("save_pretrained: the type is {}, but it must be f32, f16 or bf16", dtype.as_str()),
    };
    check_folder(params, folder, &[ADAPTER_CONFIG, "model.safetensors.index.json"])?;
    let mut config = config.map_or_else(|| source_config(params), Ok)?;
    // transformers loads a model in the type that its config names, under the newer key or the older.
    (config["dtype"], config["torch_dtype"]) = (type_name.into(), type_name.into());
    let names = params.shapes().into_keys().filter(|name| !is_adapter(name));
    let names = names.map(|name| (params.stored_name(&name).unwrap_or(name.clone()), name)).collect();
    write_tensors(params, &folder.join(MODEL), &names, dtype, |world, name| merged(params, world, name))?;
    write_json(&folder.join("config.json"), &config)?;
    copy_companions(params, folder)
}

/// Writes the adapters, and any other layers that differ from the source's.
#[track_caller]
pub(crate) fn save_adapter(params: &Params, folder: &Path) -> Result<()> {
    let (Some(lora), Some(source)) = (params.lora_settings(), params.given_source()) else {
        refuse!(
            "save_adapter needs Params::from_pretrained(..)?.lora(..)?\nhelp: save_pretrained writes any model whole"
        );
    };
    check_folder(params, folder, &[MODEL, "model.safetensors.index.json"])?;
    let stored_name = |name: &str| params.stored_name(name).unwrap_or(name.to_owned());
    let layer_of = |name: &str| name.rsplit_once('.').map_or(name, |(layer, _)| layer).to_owned();
    let mut names = BTreeMap::new();
    let mut targets = BTreeSet::new();
    let mut fan_in_fan_out = false;
    for weight in params.all() {
        let Some(adapter) = ADAPTERS.get(&weight.node) else { continue };
        let layer = layer_of(&stored_name(&weight.name));
        names.extend(adapter_names(&layer).into_iter().zip(adapter_names(&layer_of(&weight.name))));
        targets.insert(layer);
        fan_in_fan_out |= adapter.fan_in_fan_out;
    }
    let changed = params.with_kinds().into_iter().filter(|(it, _)| it.source.is_none() && !is_adapter(&it.name));
    let changed = changed.filter(|(it, kind)| *kind != ParamKind::Frozen || !is_as_stored(params, it));
    let whole_layers: BTreeSet<_> = changed.map(|(it, _)| layer_of(&stored_name(&it.name))).collect();
    let is_tied = source_config(params).is_ok_and(|config| config["tie_word_embeddings"] != false);

    if let Some(layer) = whole_layers.iter().find(|it| targets.contains(*it) || is_tied && is_embedding(it)) {
        refuse!(
            "save_adapter: {layer} has changed, and PEFT cannot replace a layer that has an adapter or is tied to the \
             head\nhelp: save_pretrained writes the model whole"
        );
    }
    let whole = params.shapes().into_keys().map(|name| (stored_name(&name), name));
    names.extend(whole.filter(|(stored, _)| whole_layers.contains(&layer_of(stored))));
    let names = names.into_iter().map(|(stored, own)| (format!("base_model.model.{stored}"), own)).collect();
    write_tensors(params, &folder.join("adapter_model.safetensors"), &names, DType::F32, |world, name| {
        params.find(name)?.full_tensor(world, world.rank() == 0)
    })?;

    let is_folder = Path::new(&source).is_dir();
    let (base, revision) = match source.split_once('@') {
        _ if is_folder => (std::path::absolute(&source)?.display().to_string(), None),
        Some((model, revision)) => (model.to_owned(), Some(revision)),
        None => (source.clone(), None),
    };
    let class = source_config(params).ok().and_then(|it| Some(it["architectures"][0].as_str()?.to_owned()));
    let is_causal = class.is_some_and(|class| class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel"));
    let config = json!({
        "peft_type": "LORA",
        "task_type": is_causal.then_some("CAUSAL_LM"),
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": targets,
        "modules_to_save": Some(whole_layers).filter(|layers| !layers.is_empty()),
        "fan_in_fan_out": fan_in_fan_out,
        "bias": "none",
        "inference_mode": true,
    });
    write_json(&folder.join(ADAPTER_CONFIG), &config)?;
    copy_companions(params, folder)
}

/// A slice counts as changed, since the ranks could disagree.
fn is_as_stored(params: &Params, parameter: &super::Parameter) -> bool {
    let compare = |stored: Tensor| super::is_equal(&stored, &parameter.shaped_master()?);
    let stored = params.stored_weight(&parameter.name).filter(|_| !parameter.is_distributed());
    stored.is_some_and(|it| it.read(&parameter.slicing, 0).and_then(compare).unwrap_or(false))
}

/// `names` maps each name in the file to its parameter's.
#[track_caller]
fn write_tensors(
    params: &Params,
    path: &Path,
    names: &BTreeMap<String, String>,
    dtype: DType,
    whole: impl Fn(&Group, &str) -> Result<Option<Tensor>>,
) -> Result<()> {
    let own = params.shapes();
    let shapes: Shapes = names.iter().map(|(stored, name)| (stored.clone(), own[name].clone())).collect();
    weights_file::write_whole(params, path, (&shapes, dtype), |world, stored| whole(world, &names[stored]))
}

fn merged(params: &Params, world: &Group, name: &str) -> Result<Option<Tensor>> {
    let parameter = params.find(name)?;
    let Some(weight) = parameter.full_tensor(world, world.rank() == 0)? else { return Ok(None) };
    let Some(adapter) = ADAPTERS.get(&parameter.node) else { return Ok(Some(weight)) };
    let names = adapter_names(name.trim_end_matches(".weight"));
    let [a, b] = names.map(|name| params.find(&name)?.shaped_master()?.to_device(&Device::Cpu));
    let delta = if adapter.fan_in_fan_out { a?.t()?.matmul(&b?.t()?)? } else { b?.matmul(&a?)? };
    (weight.to_device(&Device::Cpu)? + (delta * adapter.scale)?).map(Some)
}

/// `in_the_way` are the files that a loader would prefer to ours, or apply on top of them.
fn check_folder(params: &Params, folder: &Path, in_the_way: &[&str]) -> Result<()> {
    let is_source =
        |source: String| folder.canonicalize().is_ok_and(|it| Path::new(&source).canonicalize().ok() == Some(it));
    if params.all().is_empty() {
        refuse!("there are no parameters yet; build the model from params.builder() first");
    } else if params.given_source().is_some_and(is_source) {
        refuse!(
            "{} holds the pretrained model, which checkpoints still need\nhelp: name another folder",
            folder.display()
        );
    } else if let Some(file) = in_the_way.iter().find(|file| folder.join(file).exists()) {
        refuse!(
            "{} holds {file}, so transformers would load something else from it\nhelp: name another folder",
            folder.display()
        );
    }
    Ok(())
}

fn source_config(params: &Params) -> Result<Value> {
    let Some(source) = params.given_source() else {
        refuse!(
            "save_pretrained needs the config.json of Params::from_pretrained\nhelp: params.save writes only the weights"
        );
    };
    let path = hub::pretrained_file(&source, "config.json")?;
    let config = serde_json::from_slice(&std::fs::read(&path)?).ok().filter(Value::is_object);
    config.map_or_else(|| refuse!("{} is not a JSON object", path.display()), Ok)
}

fn copy_companions(params: &Params, folder: &Path) -> Result<()> {
    let Some(source) = params.given_source() else { return Ok(()) };
    for name in COMPANION_FILES {
        if let Some(path) = hub::find_optional(&source, name)? {
            write_bytes(&folder.join(name), &std::fs::read(path)?)?;
        }
    }
    Ok(())
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_bytes(path, (serde_json::to_string_pretty(value).map_err(Error::wrap)? + "\n").as_bytes())
}
