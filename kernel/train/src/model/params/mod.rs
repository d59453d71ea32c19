//! A model's parameters: f32 master weights, and the working copies that the model computes with.
//!
//! `new`, `from_pretrained`, `save`, `load` and `checksum` are in `api::params`, since a replay must know of them.

pub(crate) mod adapters;
mod checksum;
pub(crate) mod export;
pub(crate) mod full_tensors;
pub(crate) mod hub;
pub(crate) mod lora;
mod parameter;
pub(crate) mod pretrained;
mod stored_weight;
pub(crate) mod tensor_file;
mod var_builder;
pub(crate) mod weights_file;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use candle_core::{DType, Device, Error, Tensor};
use candle_nn::VarBuilder;
pub use hub::pretrained_file;
pub use lora::Lora;
pub(crate) use parameter::{Backing, ParamKind, Parameter, Storage};
use parking_lot::Mutex;
pub(crate) use tensor_file::{Shapes, TensorFile};
pub(crate) use var_builder::{get_or_create, params_of};
pub(crate) use weights_file::{shapes_of, write_file};

use crate::core::{VersionTracker, WeightVersion, abbreviate_list, has_prefix, rank, world, world_size};
use crate::model::{ServerTable, Slicing};
use crate::{Result, refuse};

pub(crate) type Tensors = std::collections::HashMap<String, Tensor>;

/// The type that a model computes in. Master weights, gradient sums and optimizer state are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Full precision.
    F32,
    /// Half precision, which overflows above 65,504 and needs a loss scale.
    F16,
    /// Half precision with the range of f32, and fewer digits than f16.
    Bf16,
}

impl Precision {
    /// The type that the model computes in.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }
}

/// The named parameters of a model. Clones share them.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let params = Params::new(Precision::F16, 7);
/// let working = params.builder().get((2, 3), "w")?;
/// assert_eq!((working.dtype(), params.get("w")?.dtype()), (DType::F16, DType::F32));
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Params(Arc<ParamsInner>);

pub(crate) struct WeakParams(Weak<ParamsInner>);

impl WeakParams {
    pub(crate) fn upgrade(&self) -> Option<Params> {
        self.0.upgrade().map(Params)
    }
}

struct ParamsInner {
    precision: Precision,
    seed: u64,
    device: Device,
    map: Mutex<ParameterMap>,
    pretrained: Option<pretrained::Pretrained>,
    tracker: Arc<VersionTracker>,
    options: Mutex<Options>,
}

/// The choices that decide how each new parameter is kept.
#[derive(Clone, Default)]
struct Options {
    lora: Option<Lora>,
    shards_parameters: bool,
    /// The weights that their model has declared to be in × out.
    fan_in_fan_out: BTreeSet<String>,
}

#[derive(Default)]
struct ParameterMap {
    by_name: BTreeMap<String, (Parameter, ParamKind)>,
    /// Counts additions, loads and changes of kind. A trainer plans its buckets again after each.
    revision: u64,
}

impl ParameterMap {
    fn insert(&mut self, parameter: Parameter, kind: ParamKind) {
        parameter.is_frozen.store(kind == ParamKind::Frozen, Relaxed);
        self.by_name.insert(parameter.name.clone(), (parameter, kind));
    }
}

impl Params {
    pub(crate) fn unregistered(
        precision: Precision,
        seed: u64,
        device: Device,
        pretrained: Option<pretrained::Pretrained>,
    ) -> Self {
        let inner = ParamsInner {
            precision,
            seed,
            device,
            map: Mutex::default(),
            pretrained,
            tracker: Arc::default(),
            options: Mutex::default(),
        };
        Self(Arc::new(inner))
    }

    pub(crate) fn downgrade(&self) -> WeakParams {
        WeakParams(Arc::downgrade(&self.0))
    }

    pub(crate) fn tracker(&self) -> &Arc<VersionTracker> {
        &self.0.tracker
    }

    /// Makes the version tracker see every later read of this parameter's tensors.
    fn watch(&self, parameter: &Parameter) {
        self.tracker().watch(parameter.node.weak_storage());
        self.tracker().watch(parameter.master.weak_storage());
        parameter.server_table().into_iter().for_each(|table| self.tracker().watch(Arc::downgrade(table) as _));
    }

    /// Returns the builder for a model. It gives the same tensor for the same name, and updates change that in place.
    pub fn builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(
            Box::new(var_builder::ParamsBackend(self.clone())),
            self.precision().dtype(),
            self.0.device.clone(),
        )
    }

    /// Stops training the parameter called `prefix`, or those whose names begin with `prefix` and a dot.
    ///
    /// A frozen batch norm keeps its running statistics too.
    pub fn freeze(&self, prefix: &str) -> Result<()> {
        if !self.all().iter().any(|parameter| has_prefix(&parameter.name, prefix)) {
            refuse!("freeze: no parameter is named {prefix:?} or lies under it; {}", self.describe_names());
        }
        self.freeze_where(|name| has_prefix(name, prefix))
    }

    /// Adds LoRA adapters to the chosen layers, and freezes the rest of the model apart from any new head.
    ///
    /// Call it before the model is built, so that no frozen weight is ever held in f32.
    pub fn lora(self, lora: Lora) -> Result<Self> {
        lora.check()?;
        if self.lora_settings().is_some() {
            refuse!("lora: these Params have adapters already\nhelp: make new Params for other settings");
        }
        self.0.options.lock().lora = Some(lora.clone());
        if self.all().is_empty() {
            return Ok(self);
        }
        adapters::check_names(&self).inspect_err(|_| self.0.options.lock().lora = None)?;
        let missing = self.missing();
        self.freeze_where(|name| adapters::is_frozen_by(&lora, name, missing.iter().any(|it| it == name)))?;
        self.all().iter().try_for_each(|weight| adapters::attach(&self, weight)).map(|()| self)
    }

    /// Cuts each matrix among the ranks, with its gradient and its optimizer state, and gathers it only while it is
    /// used. Every rank must then run the same layers in the same order. Call it before the model is built.
    pub fn shard_parameters(self) -> Result<Self> {
        if !self.all().is_empty() {
            refuse!(
                "shard_parameters must come before the model is built, so that no rank holds all of it\n\
                 help: call it on new Params, as in Params::new(..).shard_parameters()?"
            );
        }
        self.0.options.lock().shards_parameters = true;
        Ok(self)
    }

    pub(crate) fn shards_parameters(&self) -> bool {
        self.0.options.lock().shards_parameters
    }

    pub(crate) fn lora_settings(&self) -> Option<Lora> {
        self.0.options.lock().lora.clone()
    }

    pub(crate) fn declare_fan_in_fan_out(&self, name: String) {
        self.0.options.lock().fan_in_fan_out.insert(name);
    }

    /// A weight that is still as it was loaded gives up its master, since its file has the same values.
    pub(crate) fn freeze_where(&self, is_chosen: impl Fn(&str) -> bool) -> Result<()> {
        let is_as_loaded = self.tracker().version() == WeightVersion::default();
        for parameter in self.all().into_iter().filter(|parameter| is_chosen(&parameter.name)) {
            let source = self.stored_weight(&parameter.name).filter(|_| is_as_loaded && !parameter.is_table());
            let parameter = source.map_or(Ok(parameter.clone()), |source| parameter.without_master(source))?;
            self.0.map.lock().insert(parameter, ParamKind::Frozen);
        }
        self.0.map.lock().revision += 1;
        Ok(())
    }

    /// Returns a copy of a parameter's f32 master weights.
    ///
    /// If the parameter is sliced or on the servers, every rank must call this, and gets all of it in host memory.
    #[track_caller]
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let parameter = self.find(name)?;
        let whole = parameter.full_tensor(&world().with_purpose("params.get"), true)?.expect("it is wanted");
        match parameter.source {
            _ if parameter.slicing.is_sliced() || parameter.is_distributed() => Ok(whole),
            Some(_) => whole.to_device(&self.0.device),
            None => whole.copy(),
        }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Returns each master that this rank holds, in its slice's shape. They are views, which later updates change.
    pub(crate) fn masters(&self) -> Result<Tensors> {
        let with_master = self.local_params().filter(|parameter| parameter.source.is_none());
        with_master.map(|parameter| Ok((parameter.name.clone(), parameter.shaped_master()?))).collect()
    }

    /// Sets this rank's slice of each parameter in `masters`.
    pub(crate) fn set_masters(&self, masters: &Tensors) -> Result<()> {
        self.0.map.lock().revision += 1;
        self.tracker().note_trained();
        let mut given = self.with_kinds().into_iter().filter(|(parameter, _)| masters.contains_key(&parameter.name));
        given.try_for_each(|(it, kind)| self.put(it.clone(), kind, masters.get(&it.name)))
    }

    /// Makes `parameter` the one of its name, with these values, or with `None` those of its source.
    pub(crate) fn put(&self, parameter: Parameter, kind: ParamKind, values: Option<&Tensor>) -> Result<()> {
        let Some(source) = &parameter.source else {
            values.map_or(Ok(()), |values| parameter.set(values))?;
            self.watch(&parameter);
            self.0.map.lock().insert(parameter, kind);
            return Ok(());
        };
        // The ranks could disagree on whether their own slices are the stored ones.
        let may_stay_stored = kind == ParamKind::Frozen && !parameter.slicing.is_sliced();
        let parameter = match values {
            Some(values) if !(may_stay_stored && is_equal(values, &parameter.shaped_master()?)?) => {
                parameter.with_master(values)?
            }
            _ if self.find(&parameter.name)?.source.is_some() => parameter,
            _ => parameter.set_working(&source.read(&parameter.slicing, rank())?).map(|()| parameter.clone())?,
        };
        self.watch(&parameter);
        self.0.map.lock().insert(parameter, kind);
        Ok(())
    }

    /// Sets the values of an unsliced parameter, and creates it if it is absent.
    pub(crate) fn set_or_insert(&self, name: &str, master: &Tensor, working: &str, kind: ParamKind) -> Result<()> {
        self.0.map.lock().revision += 1;
        match self.find(name) {
            Ok(parameter) if parameter.dims() != master.dims() => {
                refuse!("{name} had the shape {:?}, but now has {:?}", master.dims(), parameter.dims())
            }
            Ok(parameter) => self.put(parameter, kind, Some(master)),
            Err(_) => {
                let layout = (Slicing::whole(master.dims(), world_size()), Storage::Dense);
                let working = (working.parse().map_err(Error::wrap)?, &self.0.device);
                self.put(Parameter::dense(name, layout, master, None, working)?, kind, None)
            }
        }
    }

    /// Freezes these parameters again after a recovery, whose replay may have missed a `freeze`.
    pub(crate) fn refreeze(&self, names: &[String]) {
        let frozen = self.all().into_iter().filter(|parameter| names.contains(&parameter.name));
        frozen.for_each(|parameter| self.0.map.lock().insert(parameter, ParamKind::Frozen));
    }

    /// Returns parameters with the same masters, for a model that computes in f32.
    pub(crate) fn with_f32_compute(&self) -> Result<Self> {
        let twin = Self::unregistered(Precision::F32, self.seed(), self.0.device.clone(), None);
        for (it, kind) in self.with_kinds() {
            let parameter = match it.backing {
                Backing::Dense => {
                    let layout = ((*it.slicing).clone(), it.storage);
                    Parameter::dense(
                        &it.name,
                        layout,
                        &it.shaped_master()?,
                        it.source.clone(),
                        (DType::F32, &self.0.device),
                    )?
                }
                _ => it,
            };
            twin.0.map.lock().insert(parameter, kind);
        }
        *twin.0.options.lock() = self.0.options.lock().clone();
        twin.all().iter().try_for_each(|weight| adapters::attach(&twin, weight))?;
        Ok(twin)
    }

    /// Returns every parameter with its kind, in order of name.
    pub(crate) fn with_kinds(&self) -> Vec<(Parameter, ParamKind)> {
        self.0.map.lock().by_name.values().cloned().collect()
    }

    pub(crate) fn precision(&self) -> Precision {
        self.0.precision
    }

    pub(crate) fn seed(&self) -> u64 {
        self.0.seed
    }

    pub(crate) fn revision(&self) -> u64 {
        self.0.map.lock().revision
    }

    /// Returns every parameter, in order of name.
    pub(crate) fn all(&self) -> Vec<Parameter> {
        self.0.map.lock().by_name.values().map(|(parameter, _)| parameter.clone()).collect()
    }

    /// Returns the parameters of one kind, in order of name.
    pub(crate) fn of_kind(&self, wanted: ParamKind) -> Vec<Parameter> {
        let map = self.0.map.lock();
        map.by_name.values().filter(|(_, kind)| *kind == wanted).map(|(parameter, _)| parameter.clone()).collect()
    }

    /// Returns every parameter that is not on the servers.
    pub(crate) fn local_params(&self) -> impl Iterator<Item = Parameter> + use<> {
        self.all().into_iter().filter(|parameter| parameter.server_table().is_none())
    }

    pub(crate) fn server_tables(&self) -> Vec<Arc<ServerTable>> {
        self.0.map.lock().by_name.values().filter_map(|(parameter, _)| parameter.server_table().cloned()).collect()
    }

    /// Returns the names of the parameters that no rank holds whole.
    pub(crate) fn distributed_names(&self) -> Vec<String> {
        self.all().into_iter().filter(Parameter::is_distributed).map(|parameter| parameter.name).collect()
    }

    /// Returns the shapes of the whole parameters, not of this rank's slices.
    pub(crate) fn shapes(&self) -> Shapes {
        self.all().into_iter().map(|parameter| (parameter.name, parameter.slicing.shape.clone())).collect()
    }

    pub(crate) fn elements(&self) -> usize {
        self.shapes().values().map(|shape| shape.iter().product::<usize>()).sum()
    }

    pub(crate) fn find(&self, name: &str) -> Result<Parameter> {
        let found = self.0.map.lock().by_name.get(name).map(|(parameter, _)| parameter.clone());
        found.map_or_else(|| refuse!("no parameter is named {name:?}; {}", self.describe_names()), Ok)
    }

    fn describe_names(&self) -> String {
        match self.all().as_slice() {
            [] => "there are none until a model is built from params.builder()".to_owned(),
            all => format!("there are {}", abbreviate_list(all.iter().map(|parameter| &parameter.name))),
        }
    }
}

fn is_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    Ok(a.flatten_all()?.to_vec1::<f32>()? == b.flatten_all()?.to_vec1::<f32>()?)
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Params({:?}, {} tensors, {} elements)", self.precision(), self.all().len(), self.elements())
    }
}
