//! Collects a trainer's settings, checks them, and starts its run.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::Tensor;
use rankbook_events::{RankSet, RunId, RunSetup, Shaping};

use super::agreement::check_replicas;
use super::{LATEST, Loss, Machinery, Recording, Run, Settings, Trainer, TrainerState};
use crate::checkpoint::{Checkpoints, Lineage, Saver};
use crate::context::Context;
use crate::data::{Batch, Loader};
use crate::gradients::DEFAULT_BUCKET_BYTES;
use crate::group::Group;
use crate::loss_scale::LossScale;
use crate::optimizer::Optimizer;
use crate::params::{Params, Precision};
use crate::recovery::is_replaying;
use crate::recovery::journal::{self, Call, Entered};
use crate::recovery::registry::{self, Birth};
use crate::{Result, refuse};

/// The settings of a [`Trainer`] that is yet to be built.
#[must_use]
pub struct TrainerBuilder {
    params: Params,
    name: String,
    loader: Option<Loader>,
    optimizer: Option<Box<dyn Optimizer>>,
    loss: Option<Loss>,
    loss_scale: LossScale,
    accumulate: u64,
    clip_norm: Option<f64>,
    optional: Vec<String>,
    checkpoints: Option<Checkpoints>,
    bucket_bytes: usize,
}

impl TrainerBuilder {
    pub(super) fn new(params: &Params) -> Self {
        Self {
            params: params.clone(),
            name: "run".to_owned(),
            loader: None,
            optimizer: None,
            loss: None,
            loss_scale: if params.precision() == Precision::F16 { LossScale::dynamic() } else { LossScale::off() },
            accumulate: 1,
            clip_norm: None,
            optional: Vec::new(),
            checkpoints: None,
            bucket_bytes: DEFAULT_BUCKET_BYTES,
        }
    }

    /// The run's name in the store.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Where the batches come from.
    pub fn data(self, loader: Loader) -> Self {
        Self { loader: Some(loader), ..self }
    }

    /// An `Sgd` or an `AdamW`.
    pub fn optimizer(self, optimizer: impl Optimizer) -> Self {
        Self { optimizer: Some(Box::new(optimizer)), ..self }
    }

    /// Gives the mean loss of one rank's rows. The objective is the mean of that over the ranks.
    pub fn loss(self, loss: impl FnMut(&Batch) -> Result<Tensor> + 'static) -> Self {
        Self { loss: Some(Box::new(loss)), ..self }
    }

    /// The default is dynamic in f16, and none otherwise.
    pub fn loss_scale(self, loss_scale: LossScale) -> Self {
        Self { loss_scale, ..self }
    }

    /// Makes a step of this many global batches. Only the last one communicates.
    pub fn accumulate(self, batches: u64) -> Self {
        Self { accumulate: batches, ..self }
    }

    /// Shrinks the gradient where its L2 norm, over all parameters, is above this.
    pub fn clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(norm), ..self }
    }

    /// Lets the loss leave out the parameter of this name, or those under this prefix. Their gradient is then zero.
    pub fn optional(mut self, prefix: &str) -> Self {
        self.optional.push(prefix.to_owned());
        self
    }

    /// Saves all that [`Trainer::resume`] needs, every so many steps.
    pub fn checkpoints(self, checkpoints: Checkpoints) -> Self {
        Self { checkpoints: Some(checkpoints), ..self }
    }

    /// Starts a run. Every rank must call it, with the same settings and the same weights.
    #[track_caller]
    pub fn build(self) -> Result<Trainer> {
        let context = Context::current();
        let Self { params, name, loss_scale, accumulate, clip_norm, optional, bucket_bytes, .. } = self;
        let Some(loader) = self.loader else {
            refuse!("the trainer has no data; add .data(Loader::new(dataset).global_batch(64))");
        };
        let Some(optimizer) = self.optimizer else {
            refuse!("the trainer has no optimizer; add .optimizer(AdamW::new(1e-3))")
        };
        let Some(loss) = self.loss else { refuse!("the trainer has no loss; add .loss(move |batch| ...)") };
        if accumulate == 0 {
            refuse!("accumulate is 0, but it must be at least 1");
        }
        if let Some(norm) = clip_norm.filter(|norm| norm.is_nan() || *norm <= 0.0) {
            refuse!("clip_norm is {norm}, but it must be above 0");
        }
        optimizer.check()?;
        let (scale, feed) = (loss_scale.start()?, loader.feed(context.rank(), context.world_size())?);
        let steps_per_epoch = feed.batches_per_epoch().div_ceil(accumulate);
        let saver = self.checkpoints.map(|checkpoints| checkpoints.saver(steps_per_epoch)).transpose()?;

        let mut shown = vec![
            ("seed", params.seed().to_string()),
            ("parameters", params.elements().to_string()),
            ("optimizer", format!("{optimizer:?}")),
            ("loss_scale", loss_scale.to_string()),
            ("accumulate", accumulate.to_string()),
            ("clip_norm", clip_norm.map_or("no".to_owned(), |norm| norm.to_string())),
        ];
        shown.extend(feed.settings());
        shown.push(("checkpoints", saver.as_ref().map_or("no".to_owned(), Saver::to_string)));
        let setup = RunSetup {
            name: name.clone(),
            ranks: context.world_size() as u32,
            backend: context.communicator.backend().to_owned(),
            precision: params.precision().dtype().as_str().to_owned(),
            scaling: loss_scale.scaling,
            settings: shown.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        };
        let (id, births) = match journal::enter(Call::Build) {
            Entered::Replayed(outcome) => outcome?,
            Entered::Live(call) => call.leave(agree_on_run(&context, &setup, &params, saver.as_ref()))?,
        };
        registry::note_trained(&params, births);

        let (lr, lineage) = (optimizer.initial_lr(), Lineage::new(id.to_string()));
        let run = Rc::new(Run {
            first_id: id,
            recording: Recording::of_newest_trainer(&context, id, setup),
            context,
            params,
            settings: Settings { name, optimizer, loss_scale, accumulate, clip_norm, optional, saver, bucket_bytes },
            state: RefCell::new(TrainerState { steps: 0, updates: 0, lr, scale, moments: BTreeMap::new(), lineage }),
            machinery: RefCell::new(Machinery { loss, feed, plan: None, usual_loss: f64::INFINITY }),
            resumed_from: RefCell::new(None),
        });
        if !is_replaying() {
            run.recording.begin(id);
        }
        registry::add_run(&run);
        LATEST.replace(Some(Trainer(run.clone())));
        journal::note_shaping(Shaping::Built(id));
        Ok(Trainer(run))
    }

    #[cfg(test)]
    pub(crate) fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }
}

/// Checks that the replicas start alike and will be updated alike. It gives the run's id, and where each rank made the
/// parameters.
#[track_caller]
fn agree_on_run(
    context: &Arc<Context>,
    setup: &RunSetup,
    params: &Params,
    saver: Option<&Saver>,
) -> Result<(RunId, Vec<Option<Birth>>)> {
    let world = Group::world_of(context).on_behalf_of("TrainerBuilder::build");
    let mut facts = setup.settings.clone();
    // Ranks may hold different rows and order them differently, and `load` can make any seeds agree.
    facts.retain(|(name, _)| !["seed", "rows", "shuffle"].contains(&name.as_str()));
    facts.push(("precision".to_owned(), setup.precision.clone()));
    let all = world.gather(&(facts.clone(), RunId::random(), registry::birth_of(params)))?;
    for (index, (name, _)) in facts.iter().enumerate() {
        let sides = RankSet::group(all.iter().map(|(facts, ..)| &facts[index].1).enumerate());
        if sides.len() > 1 {
            let sides: String = sides.iter().map(|(ranks, value)| format!("  {ranks}: {value}\n")).collect();
            refuse!(
                "the ranks disagree on {name}, so their replicas would part\n{sides}help: give every rank the \
                 same model and settings"
            );
        }
    }
    check_replicas(&world, params)?;
    if let Some(saver) = saver.filter(|_| !is_replaying()) {
        saver.check_folder(&world)?;
    }
    Ok((all[0].1, all.into_iter().map(|(.., birth)| birth).collect()))
}
