//! The debugger. It stops, changes, inspects and rewinds a run, always between two steps and on every rank alike.

mod bad_feature;
mod bad_gradient;
mod bad_operation;
mod bad_rows;
mod bad_value;
mod breaks;
mod commands;
mod dry_run;
mod inspect;
mod rewind;
mod seek;
mod snapshots;
mod timeline;
mod user_changes;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use breaks::Breaks;
use candle_nn::VarBuilder;
use rankbook_events::series;
use timeline::Timeline;
pub(crate) use user_changes::DebuggerState;
use user_changes::LossVersions;

use crate::train::trainer::{ControlFlags, LossFn, StepOptions, StepOutcome, TrainerCore};
use crate::train::training_loop::{Flow, StepObserver};
use crate::{Result, refuse};

pub(crate) type LossFactory = Box<dyn FnMut(VarBuilder<'static>) -> Result<LossFn>>;

/// The user's requests, which apply to whichever trainer takes the next step.
#[derive(Default)]
pub(crate) struct DebugControls {
    breaks: RefCell<Breaks>,
    /// The step after which a break has stopped the running task's training.
    pub(crate) halted_after: Cell<Option<u64>>,
    /// This outlasts a cell, so that single-stepping past a cell's end still pauses the next cell's training.
    pub(crate) pause_after_step: Cell<bool>,
}

pub(crate) struct Debugger {
    trainer: Rc<TrainerCore>,
    pub(crate) controls: Rc<DebugControls>,
    timeline: RefCell<Timeline>,
    losses: RefCell<LossVersions>,
    snapshot_budget: usize,
}

impl Debugger {
    pub(crate) fn new(
        trainer: &Rc<TrainerCore>,
        controls: Rc<DebugControls>,
        loss_factory: Option<LossFactory>,
        snapshot_budget: usize,
    ) -> Self {
        let losses = LossVersions::new(loss_factory).into();
        Self { trainer: trainer.clone(), controls, timeline: RefCell::default(), losses, snapshot_budget }
    }

    /// Forgets everything but the skips. It follows a resume, after which the earlier steps are another run's.
    pub(crate) fn clear_history(&self) {
        self.timeline.replace_with(|old| Timeline::with_skips(std::mem::take(&mut old.skips)));
    }
}

impl StepObserver for Debugger {
    fn before_step(&self, options: &mut StepOptions) -> Result<()> {
        // A cell's own loop would otherwise train on as if nothing had happened.
        if let Some(step) = self.controls.halted_after.get() {
            refuse!(
                "training stopped at a :break after step {step}\nhelp: the next cell can go on; `:break off` ends all breaks"
            );
        }
        self.controls.begin_step();
        self.notice_new_weights()?;
        self.apply_pending_changes()?;
        snapshots::snapshot_if_due(self)?;
        let mut timeline = self.timeline.borrow_mut();
        timeline.before_step = Some(self.trainer.counters());
        options.is_skipped = timeline.skips.contains(&(self.trainer.steps() + 1));
        let snapshot = timeline.snapshots.is_worth_another();
        options.requests = ControlFlags { pause: self.controls.pause_after_step.get(), snapshot, ..options.requests };
        Ok(())
    }

    fn after_step(&self, _trainer: &TrainerCore, outcome: &StepOutcome, took: Duration) -> Result<()> {
        let controls = &self.controls;
        controls.pause_after_step.set(false);
        self.timeline.borrow_mut().add_step(outcome, took);
        outcome.logged.iter().for_each(|(name, value)| controls.observe(name, *value));
        if !self.timeline.borrow().skips.contains(&outcome.step) {
            controls.observe(series::LOSS, outcome.loss);
            controls.observe(series::LOSS_SCALE, outcome.loss_scale);
            controls.observe(series::LR, outcome.lr);
            controls.observe(series::STEP_MS, took.as_secs_f64() * 1e3);
        }
        if !outcome.skipped {
            controls.observe(series::GRAD_NORM, outcome.grad_norm);
        }
        Ok(())
    }

    fn between_steps(&self, _trainer: &TrainerCore, outcome: &StepOutcome) -> Result<Flow> {
        self.handle_commands(outcome)
    }
}

/// The reason why a command was not carried out.
enum CommandError {
    /// Every rank has refused alike, so training can go on.
    Refused(String),
    Failed(candle_core::Error),
}

impl From<candle_core::Error> for CommandError {
    fn from(error: candle_core::Error) -> Self {
        Self::Failed(error)
    }
}

type CommandResult<T> = Result<T, CommandError>;
