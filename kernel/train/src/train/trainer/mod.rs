//! One trainer's state, and the step that changes it. Begin with `train_step.rs`.

mod agreement;
mod auc;
mod bucket_plan;
mod buffers;
pub(crate) mod closure_state;
pub(crate) mod evaluate;
mod evaluated_sets;
mod layer_health;
mod means;
pub(crate) mod moments;

mod outcome;
pub(crate) mod owners;
pub(crate) mod parameter_groups;
pub(crate) mod predict;
mod recording;
pub(crate) mod resume;
mod row_shares;
pub(crate) mod saved_tensor;
pub(crate) mod saving;
mod settings;
pub(crate) mod stale_graph;
mod state;
mod step;
mod step_events;
mod train_step;
mod undo;
mod update;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use agreement::{ControlFlags, check_replicas};
use candle_core::{DType, Tensor};
pub(crate) use closure_state::{Captures, ClosureState};
pub(crate) use evaluated_sets::EvaluatedSets;
pub use outcome::StepOutcome;
pub(crate) use parameter_groups::BackwardTarget;
use rankbook_events::{Event, RunId, series};
pub(crate) use recording::{Muted, Recording};
pub(crate) use resume::{LocalCheckpoint, ResumePolicy};
pub(crate) use saving::FALLBACK_FOLDER;
pub(crate) use settings::Settings;
pub(crate) use state::{Counters, Snapshot, SnapshotTensors, TrainerState};
pub use step::Step;
pub(crate) use step::{DryRun, StepProbe};
pub(crate) use train_step::StepOptions;

use crate::core::user_calls::PairwiseBroadcast;
use crate::core::{Context, Group};
use crate::data::{Batch, RankLoader};
use crate::model::{Parameter, Params};
use crate::{Result, refuse};

pub(crate) type LossFn = Box<dyn FnMut(&Batch) -> Result<Tensor>>;
pub(crate) type CustomStep = Box<dyn FnMut(&mut Step<'_>) -> Result<Tensor>>;

/// A trainer without its observers. Higher layers drive it through `step`, `dry_run`, `snapshot` and `restore`.
pub(crate) struct TrainerCore {
    /// The id of the first run, which identifies the trainer even after a resume has begun another run.
    pub(crate) first_id: RunId,
    pub(crate) context: Arc<Context>,
    pub(crate) params: Params,
    pub(crate) settings: Settings,
    pub(crate) state: RefCell<TrainerState>,
    /// This is borrowed while the loss runs. It is apart from `state`, so that a loss may still read the state.
    pub(crate) runner: RefCell<StepRunner>,
    pub(crate) recording: Recording,
    pub(crate) resumed_from: RefCell<Option<PathBuf>>,
    /// Whether this rank missed some of the last step's weights from their owners. Other ranks may have them all.
    pub(crate) is_out_of_sync: Cell<bool>,
    pub(crate) closures: RefCell<ClosureState>,
    pub(crate) evaluated_sets: RefCell<EvaluatedSets>,
    /// A hash of the training data. Only rank 0 of a trainer with checkpoints has it.
    pub(crate) data_hash: Option<u64>,
}

pub(crate) struct StepRunner {
    pub(crate) loss: Option<LossFn>,
    pub(crate) custom_step: Option<CustomStep>,
    pub(crate) cache: StepCache,
}

/// Caches that steps reuse. Dropping them never changes a result.
#[derive(Default)]
pub(crate) struct StepCache {
    pub(crate) rank_loader: Option<RankLoader>,
    pub(crate) plans: BTreeMap<BackwardTarget, bucket_plan::Plan>,
    /// The timings of the current step's backward passes.
    pass_timings: Vec<(BackwardTarget, Vec<f64>)>,
    last_finite_loss: f64,
    /// The number of steps that have been recorded, and the learning rate at the last sample of the layers.
    recorded_steps: u64,
    sampled_lr: Option<f64>,
    /// The moving average of each slot's gradient norm.
    usual_gradient_norms: BTreeMap<BackwardTarget, Vec<f32>>,
    reported_broadcasts: Vec<PairwiseBroadcast>,
    logged_names: BTreeSet<String>,
}

impl StepCache {
    pub(crate) fn new(rank_loader: Option<RankLoader>) -> Self {
        Self { rank_loader, last_finite_loss: f64::INFINITY, ..Self::default() }
    }

    fn note_logged_name(&mut self, name: &str) -> Result<()> {
        if self.logged_names.contains(name) {
            return Ok(());
        } else if self.logged_names.len() == series::MAX_LOGGED_NAMES {
            refuse!(
                "batch.log: {name:?} would be one more name than the {} that a run may log\n\
                 help: a name is for a series, so it must not hold the step",
                series::MAX_LOGGED_NAMES
            );
        }
        self.logged_names.insert(name.to_owned());
        Ok(())
    }
}

impl TrainerCore {
    pub(crate) fn name(&self) -> &str {
        &self.settings.name
    }

    pub(crate) fn steps(&self) -> u64 {
        self.state.borrow().steps
    }

    /// Returns the numbers of steps and of updates so far.
    pub(crate) fn counts(&self) -> (u64, u64) {
        (self.steps(), self.state.borrow().updates)
    }

    pub(crate) fn set_counts(&self, counts: (u64, u64)) {
        let state = &mut *self.state.borrow_mut();
        (state.steps, state.updates) = counts;
    }

    /// Returns the group of all ranks. `purpose` names its calls in errors.
    pub(crate) fn world(&self, purpose: &'static str) -> Group {
        Group::world_of(&self.context).with_purpose(purpose)
    }

    pub(crate) fn runner(&self, method: &str) -> Result<RefMut<'_, StepRunner>> {
        self.runner
            .try_borrow_mut()
            .or_else(|_| refuse!("trainer.{method} cannot be called from inside that trainer's loss"))
    }

    /// Starts recording under a new run id. Every rank must call it.
    pub(crate) fn begin_new_run(&self, world: &Group) -> Result<()> {
        self.recording.begin(world.on_rank_zero(|| Ok(RunId::random()))?);
        Ok(())
    }

    /// Returns the folders that may hold this trainer's checkpoints: its own, and the one that it resumed from.
    pub(crate) fn checkpoint_dirs(&self) -> Vec<PathBuf> {
        let own = self.settings.checkpoints.as_ref().map(|writer| writer.dir.clone());
        own.into_iter().chain(self.resumed_from.borrow().clone()).collect()
    }

    pub(crate) fn check_in_sync(&self) -> Result<()> {
        if self.is_out_of_sync.get() {
            refuse!(
                "the last step's weights have not all come from their owners\n\
                 help: call trainer.broadcast_from_owners()? on every rank, or :recover if one is lost"
            );
        }
        Ok(())
    }

    /// Records a hash of each parameter. The store compares the ranks, so this needs no collective and never fails.
    ///
    /// Tables are left out, since a step's time must not grow with their size.
    pub(crate) fn record_checksums(&self) {
        if let Some(Ok(hashes)) = (self.context.world_size() > 1).then(|| self.params.hashes(Parameter::is_replicated))
        {
            self.recording.for_this_rank(Event::Checksums { step: self.steps(), hashes });
        }
    }

    /// Makes the parameter servers hold this trainer's optimizer state. It must precede each step, save and load.
    #[track_caller]
    fn claim_tables(&self) -> Result<()> {
        for table in self.params.server_tables() {
            table.claim(&self.world("trainer.step"), self.first_id, self.settings.moment_count_of(&table.name))?;
        }
        Ok(())
    }
}

pub(crate) fn as_scalar(loss: &Tensor) -> Result<Tensor> {
    if loss.elem_count() != 1 || !loss.dtype().is_float() {
        refuse!(
            "the loss is {} {:?}, but it must be one float; take its mean_all()",
            loss.dtype().as_str(),
            loss.dims()
        );
    }
    loss.to_dtype(DType::F32)?.reshape(())
}
