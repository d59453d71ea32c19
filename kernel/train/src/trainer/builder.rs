//! Collects a trainer's settings, checks them, and starts its run.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use candle_core::{Device, Tensor};
use rankbook_collective::Reduce;
use rankbook_events::{RankSet, RunSetup};

use super::agreement::check_replicas;
use super::{LATEST, Loss, Machinery, Recording, Run, Settings, Trainer, TrainerState};
use crate::context::Context;
use crate::data::{Batch, Loader};
use crate::gradients::DEFAULT_BUCKET_BYTES;
use crate::group::Group;
use crate::loss_scale::LossScale;
use crate::optimizer::Optimizer;
use crate::params::{Params, Precision};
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
        let state = TrainerState {
            steps: 0,
            updates: 0,
            lr: optimizer.initial_lr(),
            scale: loss_scale.start()?,
            moments: BTreeMap::new(),
        };
        let feed = loader.feed(context.rank(), context.world_size())?;

        let mut shown = vec![
            ("seed", params.seed().to_string()),
            ("parameters", params.elements().to_string()),
            ("optimizer", format!("{optimizer:?}")),
            ("loss_scale", loss_scale.to_string()),
            ("accumulate", accumulate.to_string()),
            ("clip_norm", clip_norm.map_or("no".to_owned(), |norm| norm.to_string())),
        ];
        shown.extend(feed.settings());
        let setup = RunSetup {
            name: name.clone(),
            ranks: context.world_size() as u32,
            backend: context.communicator.backend().to_owned(),
            precision: params.precision().dtype().as_str().to_owned(),
            scaling: loss_scale.scaling,
            settings: shown.into_iter().map(|(name, value)| (name.to_owned(), value)).collect(),
        };
        let number = agree_on_run(&context, &setup, &params)?;

        let trainer = Trainer(Rc::new(Run {
            recording: Recording::begin(&context, number, setup),
            context,
            params,
            settings: Settings { name, optimizer, loss_scale, accumulate, clip_norm, optional, bucket_bytes },
            state: RefCell::new(state),
            machinery: RefCell::new(Machinery { loss, feed, plan: None }),
        }));
        LATEST.replace(Some(trainer.clone()));
        Ok(trainer)
    }

    #[cfg(test)]
    pub(crate) fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }
}

/// Checks that the replicas start alike and will be updated alike, and gives the run one number on all ranks.
#[track_caller]
fn agree_on_run(context: &Arc<Context>, setup: &RunSetup, params: &Params) -> Result<u64> {
    let world = Group::world_of(context).on_behalf_of("TrainerBuilder::build");
    let mut facts = setup.settings.clone();
    // Ranks may hold different rows and order them differently, and `load` can make any seeds agree.
    facts.retain(|(name, _)| !["seed", "rows", "shuffle"].contains(&name.as_str()));
    facts.push(("precision".to_owned(), setup.precision.clone()));
    let mine = facts.iter().map(|(_, value)| value.as_str()).collect::<Vec<_>>().join("\n");
    let all: Vec<_> =
        world.gather_bytes(mine.as_bytes())?.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect();
    for (index, (name, _)) in facts.iter().enumerate() {
        let sides = RankSet::group(all.iter().map(|facts| facts.lines().nth(index).unwrap_or_default()).enumerate());
        if sides.len() > 1 {
            let sides: String = sides.iter().map(|(ranks, value)| format!("  {ranks}: {value}\n")).collect();
            refuse!(
                "the ranks disagree on {name}, so their replicas would part\n{sides}help: give every rank the \
                 same model and settings"
            );
        }
    }
    check_replicas(&world, params)?;
    let next = Tensor::new(&[context.highest_run.load(SeqCst) as i64 + 1], &Device::Cpu)?;
    let number = world.all_reduce(&next, Reduce::Max)?.to_vec1::<i64>()?[0] as u64;
    context.highest_run.store(number, SeqCst);
    Ok(number)
}
