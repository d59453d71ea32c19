//! Validates a trainer's settings, and describes them for the run's record.

use rankbook_events::{RunSetup, check_run_name};

use super::parameter_groups::ParameterGroup;
use crate::core::{Context, abbreviate_list};
use crate::data::RankLoader;
use crate::model::params::adapters;
use crate::model::{ParamKind, Params};
use crate::train::monitor::Monitors;
use crate::train::{BuiltInOptimizer, CheckpointWriter, Fusion, LossScale, Reducer, Schedule};
use crate::{Result, refuse};

pub(crate) struct Settings {
    pub(crate) name: String,
    pub(crate) hyperparameters: Vec<(String, String)>,
    /// The default group comes first.
    pub(crate) groups: Vec<ParameterGroup>,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) loss_scale: LossScale,
    pub(crate) accumulate: u64,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) optional: Vec<String>,
    pub(crate) fusion: Fusion,
    pub(crate) reducer: Reducer,
    pub(crate) adasum_group: usize,
    pub(crate) shards_updates: bool,
    pub(crate) has_custom_step: bool,
    pub(crate) hook_intervals: Vec<u64>,
    pub(crate) checkpoints: Option<CheckpointWriter>,
    pub(crate) monitors: Monitors,
    /// A higher layer's callback, which runs before each checkpoint is written.
    pub(crate) before_checkpoint: fn(),
}

impl Settings {
    pub(crate) fn check(&self, params: &Params, ranks: usize) -> Result<()> {
        check_run_name(&self.name).map_err(candle_core::Error::Msg)?;
        if self.groups.is_empty() {
            refuse!("the trainer has no optimizer; add .optimizer(AdamW::new(1e-3))");
        } else if self.accumulate == 0 {
            refuse!("accumulate is 0, but it must be at least 1");
        } else if self.accumulate > 1 && self.has_custom_step {
            refuse!("accumulate is {}, but a hand-written step must call step.accumulate itself", self.accumulate);
        } else if let Some(norm) = self.clip_norm.filter(|norm| norm.is_nan() || *norm <= 0.0) {
            refuse!("clip_norm is {norm}, but it must be above 0");
        } else if self.adasum_group == 0 || !ranks.is_multiple_of(self.adasum_group) {
            refuse!("adasum_group is {}, but it must divide the number of ranks, {ranks}", self.adasum_group);
        } else if self.adasum_group > 1 && !self.reducer.is_adasum() {
            refuse!(
                "adasum_group is {}, but the reducer is {:?}; add .reducer(Reducer::AdaSumGrad)",
                self.adasum_group,
                self.reducer
            );
        } else if self.shards_updates && self.reducer == Reducer::AdaSumDelta {
            refuse!("shard_updates cannot go with AdaSumDelta, in which every rank runs the whole optimizer");
        } else if self.hook_intervals.contains(&0) {
            refuse!("every or evaluate_every is given 0 steps, but it must be at least 1");
        }
        if params.shards_parameters() {
            self.check_for_sharded_parameters()?;
        }
        adapters::check_names(params)?;
        self.schedule.iter().try_for_each(|schedule| schedule.check())?;
        self.fusion.plan(&[])?;
        let names: Vec<String> = params.all().into_iter().map(|parameter| parameter.name).collect();
        for (index, group) in self.groups.iter().enumerate() {
            group.optimizer.check()?;
            let is_idle =
                !names.is_empty() && !names.iter().any(|name| self.group_of(name).is_ok_and(|it| it == index));
            if self.groups[..index].iter().any(|earlier| earlier.name == group.name) {
                refuse!("two optimizers are named {:?}, but names must differ", group.name);
            } else if is_idle && group.takes.is_some() {
                refuse!("the optimizer {:?} takes no parameter; there are {}", group.name, abbreviate_list(&names));
            }
        }
        Ok(())
    }

    fn check_for_sharded_parameters(&self) -> Result<()> {
        if self.shards_updates {
            refuse!("shard_parameters shards the updates too; leave out .shard_updates()");
        } else if self.reducer.is_adasum() {
            refuse!("shard_parameters cannot go with {:?}, which needs each rank's whole gradient", self.reducer);
        } else if let Some(group) = self.groups.iter().find(|group| BuiltInOptimizer::of(&*group.optimizer).is_none()) {
            refuse!(
                "shard_parameters cannot go with {:?}, which is promised whole parameters\nhelp: use AdamW or Sgd, or .shard_updates() in its place",
                group.optimizer
            );
        }
        Ok(())
    }

    pub(crate) fn describe(&self, context: &Context, params: &Params, loader: Option<&RankLoader>) -> RunSetup {
        let or_no = |text: Option<String>| text.unwrap_or("no".to_owned());
        let optimizers = self.groups.iter().map(|group| match group.takes {
            Some(_) => format!("{}: {:?}", group.name, group.optimizer),
            None => format!("{:?}", group.optimizer),
        });
        let averaged = (self.adasum_group > 1).then(|| format!(" of means of {}", self.adasum_group));
        let hooks: Vec<_> = self.hook_intervals.iter().map(|steps| format!("every {steps}")).collect();
        let sharded = params.shards_parameters().then_some("parameters").or(self.shards_updates.then_some("updates"));
        let mut shown = vec![
            ("seed", params.seed().to_string()),
            ("parameters", params.elements().to_string()),
            ("optimizer", optimizers.collect::<Vec<_>>().join("; ")),
            ("schedule", or_no(self.schedule.map(|schedule| format!("{schedule:?}")))),
            ("loss_scale", self.loss_scale.to_string()),
            ("accumulate", if self.has_custom_step { "by hand".to_owned() } else { self.accumulate.to_string() }),
            ("clip_norm", or_no(self.clip_norm.map(|norm| norm.to_string()))),
            ("reducer", format!("{:?}{}", self.reducer, averaged.unwrap_or_default())),
            ("fusion", format!("{:?}", self.fusion)),
            ("sharded", or_no(sharded.map(str::to_owned))),
            ("hooks", or_no((!hooks.is_empty()).then(|| hooks.join(", ")))),
            ("checkpoints", or_no(self.checkpoints.as_ref().map(CheckpointWriter::to_string))),
        ];
        shown.extend(params.lora_settings().map(|lora| ("lora", lora.describe())));
        shown.extend(params.pretrained_source().map(|source| ("pretrained", source)));
        shown.extend(loader.into_iter().flat_map(RankLoader::settings));
        RunSetup {
            name: self.name.clone(),
            ranks: context.world_size() as u32,
            backend: context.communicator.backend().to_owned(),
            precision: params.precision().dtype().as_str().to_owned(),
            scaling: self.loss_scale.scaling,
            by_hand: self.has_custom_step,
            pytorch: None,
            hyperparameters: self.hyperparameters.clone(),
            versions: vec![("rankbook".to_owned(), env!("CARGO_PKG_VERSION").to_owned())],
            settings: shown.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }

    pub(crate) fn check_tables(&self, params: &Params, loader: Option<&RankLoader>, ranks: usize) -> Result<()> {
        let cached: Vec<_> = params.server_tables().into_iter().filter(|table| table.is_cached()).collect();
        if let Some(table) = cached.first().filter(|_| ranks > 1 && loader.is_some_and(|it| !it.is_full())) {
            refuse!(
                "{} has a cache, which on more than one rank needs a full batch; add .full_batch() to the loader",
                table.name
            );
        } else if let [Some(sparse), Some(dense)] = [true, false].map(|is| cached.iter().find(|it| it.is_sparse == is))
        {
            refuse!(
                "{} is sparse and {} is dense, but all cached embeddings of a trainer must agree",
                sparse.name,
                dense.name
            );
        }
        for table in params.of_kind(ParamKind::Trained).iter().filter_map(|parameter| parameter.server_table()) {
            let name = &table.name;
            let optimizer = &self.groups[self.group_of(name)?].optimizer;
            if BuiltInOptimizer::of(&**optimizer).is_none() {
                refuse!(
                    "{name} is on the servers, which cannot run {optimizer:?}; give it Sgd, AdamW or Ftrl with .optimizer_for"
                );
            } else if self.reducer == Reducer::AdaSumDelta {
                refuse!(
                    "{name} is on the servers, so it cannot go with AdaSumDelta, in which every rank runs the optimizer"
                );
            } else if table.is_cached() && self.has_custom_step && (!table.is_sparse || self.reducer.is_adasum()) {
                refuse!("{name} has a cache, so in a hand-written step it must be sparse, and the reducer Mean or Sum");
            }
        }
        Ok(())
    }
}
