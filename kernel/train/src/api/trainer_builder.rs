//! Collects a trainer's settings.

use std::cell::RefCell;

use candle_core::Tensor;
use candle_nn::VarBuilder;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::hooks::Hook;
use super::{SavedState, Trainer};
use crate::Result;
use crate::core::{DEFAULT_BUCKET_BYTES, has_prefix};
use crate::data::{Batch, Dataset, Loader};
use crate::debug::LossFactory;
use crate::model::{Params, Precision};
use crate::recovery::journal;
use crate::train::monitor::{Best, Monitors};
use crate::train::trainer::parameter_groups::{DEFAULT, ParameterGroup};
use crate::train::trainer::{ClosureState, CustomStep, LossFn, Settings, Step};
use crate::train::{AnyOptimizer, Checkpoints, Fusion, LossScale, Reducer, Schedule};

const DEFAULT_SNAPSHOT_BUDGET: usize = 1 << 30;

/// The settings of a [`Trainer`] that is yet to be built.
#[must_use]
pub struct TrainerBuilder {
    pub(crate) params: Params,
    pub(crate) settings: Settings,
    pub(crate) loader: Option<Loader>,
    pub(crate) loss: Option<LossFn>,
    pub(crate) loss_factory: Option<LossFactory>,
    pub(crate) custom_step: Option<CustomStep>,
    pub(crate) checkpoints: Option<Checkpoints>,
    pub(crate) closures: ClosureState,
    pub(crate) hooks: Vec<Hook>,
    pub(crate) snapshot_budget: usize,
    /// The data sets of `evaluate_every`.
    pub(crate) evaluated: Vec<Dataset>,
}

impl TrainerBuilder {
    pub(crate) fn new(params: &Params) -> Self {
        let settings = Settings {
            name: "run".to_owned(),
            hyperparameters: Vec::new(),
            groups: Vec::new(),
            schedule: None,
            loss_scale: if params.precision() == Precision::F16 { LossScale::dynamic() } else { LossScale::off() },
            accumulate: 1,
            clip_norm: None,
            optional: Vec::new(),
            fusion: Fusion::Size(DEFAULT_BUCKET_BYTES),
            reducer: Reducer::Mean,
            adasum_group: 1,
            shards_updates: false,
            has_custom_step: false,
            hook_intervals: Vec::new(),
            checkpoints: None,
            monitors: Monitors::default(),
            before_checkpoint: journal::send_entries,
        };
        Self {
            params: params.clone(),
            settings,
            loader: None,
            loss: None,
            loss_factory: None,
            custom_step: None,
            checkpoints: None,
            closures: ClosureState::default(),
            evaluated: Vec::new(),
            hooks: Vec::new(),
            snapshot_budget: DEFAULT_SNAPSHOT_BUDGET,
        }
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// Sets the run's name in the store.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.set(|settings| settings.name = name.into())
    }

    /// Records a setting of your own with the run, such as a width or a dropout rate. `rankbook runs`, `report` and
    /// `diff` show it.
    pub fn setting(self, name: impl Into<String>, value: impl std::fmt::Display) -> Self {
        let name = name.into();
        self.set(|settings| {
            settings.hyperparameters.retain(|(known, _)| *known != name);
            settings.hyperparameters.push((name, value.to_string()));
        })
    }

    /// Sets the loader from which the batches come.
    pub fn data(self, loader: Loader) -> Self {
        Self { loader: Some(loader), ..self }
    }

    /// Sets `Sgd`, `AdamW`, `Ftrl` or your own `Optimizer`, named `default`, for the parameters that no other takes.
    pub fn optimizer(self, optimizer: impl AnyOptimizer) -> Self {
        let default = ParameterGroup { name: DEFAULT.to_owned(), optimizer: Box::new(optimizer), takes: None };
        self.set(|settings| {
            settings.groups.retain(|group| group.takes.is_some());
            settings.groups.insert(0, default);
        })
    }

    /// Adds an optimizer for the parameters under `prefix`, which is also its name.
    pub fn optimizer_for(self, prefix: &str, optimizer: impl AnyOptimizer) -> Self {
        let owned = prefix.to_owned();
        self.optimizer_where(prefix, move |parameter| has_prefix(parameter, &owned), optimizer)
    }

    /// Adds an optimizer for the parameters whose names `takes` accepts. If two accept a name, the earlier one wins.
    pub fn optimizer_where(
        self,
        name: &str,
        takes: impl Fn(&str) -> bool + 'static,
        optimizer: impl AnyOptimizer,
    ) -> Self {
        let group =
            ParameterGroup { name: name.to_owned(), optimizer: Box::new(optimizer), takes: Some(Box::new(takes)) };
        self.set(|settings| settings.groups.push(group))
    }

    /// Sets a schedule, which multiplies every optimizer's learning rate.
    pub fn schedule(self, schedule: Schedule) -> Self {
        self.set(|settings| settings.schedule = Some(schedule))
    }

    /// Sets the function that returns the mean loss of one rank's rows. The objective is its mean over the ranks,
    /// each weighted by its count of labels.
    pub fn loss(self, loss: impl FnMut(&Batch) -> Result<Tensor> + 'static) -> Self {
        Self { loss: Some(Box::new(loss)), loss_factory: None, ..self }
    }

    /// Replaces `loss` with a function that builds the model and returns its loss, so that `:inspect` can retry in f32.
    pub fn loss_with<L>(self, mut build: impl FnMut(VarBuilder<'static>) -> Result<L> + 'static) -> Self
    where
        L: FnMut(&Batch) -> Result<Tensor> + 'static,
    {
        Self { loss_factory: Some(Box::new(move |builder| Ok(Box::new(build(builder)?)))), ..self }
    }

    /// Sets the host memory that each rank may fill with snapshots for `:inspect` and `:rewind`. The default is 1 GiB.
    /// Snapshots of over a quarter of it go to disk. With 0 none are taken.
    pub fn snapshot_budget(self, bytes: usize) -> Self {
        Self { snapshot_budget: bytes, ..self }
    }

    /// Replaces the standard step with your own, which returns the loss to record. `loss` then serves only `evaluate`.
    pub fn step_with(self, step: impl FnMut(&mut Step<'_>) -> Result<Tensor> + 'static) -> Self {
        Self { custom_step: Some(Box::new(step)), ..self.set(|settings| settings.has_custom_step = true) }
    }

    /// Sets the loss scale. The default is dynamic in f16, and none otherwise.
    pub fn loss_scale(self, loss_scale: LossScale) -> Self {
        self.set(|settings| settings.loss_scale = loss_scale)
    }

    /// Accumulates the gradients of this many global batches in each step. Only the last one communicates.
    pub fn accumulate(self, batches: u64) -> Self {
        self.set(|settings| settings.accumulate = batches)
    }

    /// Scales the gradient down if its L2 norm, over all parameters, is above this.
    pub fn clip_norm(self, norm: f64) -> Self {
        self.set(|settings| settings.clip_norm = Some(norm))
    }

    /// Lets the loss leave out the parameter of this name, or those under this prefix. A step in which no rank
    /// uses one does not update it.
    pub fn optional(self, prefix: &str) -> Self {
        self.set(|settings| settings.optional.push(prefix.to_owned()))
    }

    /// Sets which gradients share an all-reduce. The default is buckets of 25 MiB.
    pub fn fusion(self, fusion: Fusion) -> Self {
        self.set(|settings| settings.fusion = fusion)
    }

    /// Sets how the ranks' gradients are combined. The default is `Reducer::Mean`.
    pub fn reducer(self, reducer: Reducer) -> Self {
        self.set(|settings| settings.reducer = reducer)
    }

    /// Makes AdaSum first average this many neighbouring ranks.
    pub fn adasum_group(self, ranks: usize) -> Self {
        self.set(|settings| settings.adasum_group = ranks)
    }

    /// Gives each parameter one owner, which alone keeps its optimizer state and updates it. The result is the same.
    pub fn shard_updates(self) -> Self {
        self.set(|settings| settings.shards_updates = true)
    }

    /// Calls `hook` on every rank, after each step whose number is a multiple of `steps`.
    pub fn every(mut self, steps: u64, hook: impl FnMut(&Trainer) -> Result<()> + 'static) -> Self {
        self.hooks.push(Hook { every: steps, call: RefCell::new(Box::new(hook)), is_users: true });
        self.set(|settings| settings.hook_intervals.push(steps))
    }

    /// Evaluates `dataset` every `steps` steps. The results are recorded as `eval/loss` and so on.
    pub fn evaluate_every(mut self, steps: u64, dataset: Dataset) -> Self {
        self.evaluated.push(dataset.clone());
        self = self.every(steps, move |trainer| trainer.evaluate(&dataset).map(drop));
        self.hooks.last_mut().into_iter().for_each(|hook| hook.is_users = false);
        self
    }

    /// Keeps the checkpoint of the best evaluation so far, in the subfolder `best` of the checkpoints' folder.
    pub fn keep_best(self, metric: Best) -> Self {
        self.set(|settings| settings.monitors.keep_best = Some(metric))
    }

    /// Ends `run` and `:train` once `patience` evaluations in a row have not improved on the best.
    pub fn stop_early(self, metric: Best, patience: usize) -> Self {
        self.set(|settings| settings.monitors.stop_early = Some((metric, patience)))
    }

    /// Makes checkpoints and `:recover` keep this value, under this name.
    pub fn state<T>(mut self, name: &str, state: &SavedState<T>) -> Self
    where
        T: Clone + PartialEq + Serialize + DeserializeOwned + 'static,
    {
        state.is_registered.set(true);
        self.closures.saved.insert(name.to_owned(), Box::new(state.clone()));
        self
    }

    /// Saves all that [`Trainer::resume`] needs, every so many steps.
    pub fn checkpoints(self, checkpoints: Checkpoints) -> Self {
        Self { checkpoints: Some(checkpoints), ..self }
    }
}
