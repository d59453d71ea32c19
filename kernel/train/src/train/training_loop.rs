//! Takes steps one after another, and lets observers act around each.

use crate::refuse;
use crate::train::checkpoint::Occasion;
use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rankbook_events::{Progress, Scaling};

use super::trainer::{StepOptions, StepOutcome, TrainerCore, saving};
use crate::Result;

const CHECKSUM_INTERVAL: u64 = 100;

/// Acts between steps. Every rank must have the same observers, since they may make collective calls.
///
/// A loop calls its observers in order for `before_step` and `after_step`, and in reverse for `between_steps`.
pub(crate) trait StepObserver {
    fn before_step(&self, _options: &mut StepOptions) -> Result<()> {
        Ok(())
    }

    /// Runs before the progress bar shows the step.
    fn after_step(&self, _trainer: &TrainerCore, _outcome: &StepOutcome, _took: Duration) -> Result<()> {
        Ok(())
    }

    /// Runs after the progress bar shows the step. It may take long, and may change the trainer.
    #[track_caller]
    fn between_steps(&self, trainer: &TrainerCore, outcome: &StepOutcome) -> Result<Flow>;
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flow {
    Continue,
    /// Training goes on after a pause, perhaps from another step.
    Resumed,
    Halted,
}

pub(crate) struct TrainingLoop {
    trainer: Rc<TrainerCore>,
    observers: Vec<Rc<dyn StepObserver>>,
    stopped_early_after: Cell<Option<u64>>,
}

impl TrainingLoop {
    pub(crate) fn new(trainer: &Rc<TrainerCore>, observers: Vec<Rc<dyn StepObserver>>) -> Self {
        Self { trainer: trainer.clone(), observers, stopped_early_after: Cell::new(None) }
    }

    #[track_caller]
    pub(crate) fn step(&self) -> Result<StepOutcome> {
        let outcome = self.observed_step()?;
        self.between_steps(&outcome)?;
        saving::finish_checkpoint(&self.trainer, false).map(|()| outcome)
    }

    /// Takes steps up to step `until`, unless an observer halts it. The progress bar begins at step `from`.
    #[track_caller]
    pub(crate) fn run_until(&self, from: u64, until: u64) -> Result<()> {
        let trainer = &*self.trainer;
        let show = |progress| (trainer.context.rank() == 0).then(|| trainer.context.recorder.progress(progress));
        let mut timed_since = (trainer.steps(), Instant::now());

        let mut last = None;
        while trainer.steps() < until {
            if self.stops_early()? {
                last.map(|last| show(Progress { has_stopped_early: true, ..last }));
                break;
            }
            let outcome = self.observed_step()?;
            let has_scale = trainer.settings.loss_scale.scaling != Scaling::Off;
            let progress = Progress {
                run: trainer.recording.id(),
                from: from.min(timed_since.0),
                step: outcome.step,
                until,
                updates: trainer.counts().1,
                loss: outcome.mean_loss as f32,
                loss_scale: has_scale.then_some(outcome.next_loss_scale as f32),
                steps_per_second: (outcome.step - timed_since.0) as f64 / timed_since.1.elapsed().as_secs_f64(),
                has_stopped_early: false,
            };
            show(*last.insert(progress));
            match self.between_steps(&outcome)? {
                Flow::Continue if trainer.steps() == outcome.step => {}
                Flow::Continue | Flow::Resumed => timed_since = (trainer.steps(), Instant::now()),
                Flow::Halted => break,
            }
        }
        saving::finish_checkpoint(trainer, false)
    }

    /// Says so if `stop_early` ends training. The second time is an error, or a cell's own loop would never end.
    fn stops_early(&self) -> Result<bool> {
        let trainer = &*self.trainer;
        let Some(why) = trainer.settings.monitors.reason_to_stop(&trainer.state.borrow().monitored) else {
            return Ok(false);
        };
        let step = trainer.steps();
        if self.stopped_early_after.replace(Some(step)) == Some(step) {
            refuse!(
                "training has stopped early after step {step}, since {why}\nhelp: to train on, build a new trainer on the same params"
            );
        } else if trainer.context.rank() == 0 {
            trainer.context.recorder.halted(format!("Stopped early after step {step}, since {why}."), false);
        }
        Ok(true)
    }

    #[track_caller]
    fn observed_step(&self) -> Result<StepOutcome> {
        let trainer = &*self.trainer;
        drop(trainer.runner("step")?);
        trainer.check_in_sync()?;
        trainer.closures.borrow().check_not_reset()?;
        let mut options = StepOptions::default();
        self.observers.iter().try_for_each(|observer| observer.before_step(&mut options))?;
        let began = Instant::now();
        let outcome = trainer.step(options)?;
        let took = began.elapsed();
        trainer.closures.borrow_mut().note_first_call();
        if outcome.step.is_multiple_of(CHECKSUM_INTERVAL) {
            trainer.record_checksums();
        }
        self.observers.iter().try_for_each(|observer| observer.after_step(trainer, &outcome, took))?;
        Ok(outcome)
    }

    #[track_caller]
    fn between_steps(&self, outcome: &StepOutcome) -> Result<Flow> {
        let mut flow = Flow::Continue;
        for observer in self.observers.iter().rev() {
            flow = flow.max(observer.between_steps(&self.trainer, outcome)?);
        }
        Ok(flow)
    }
}

/// Writes checkpoints when they are due. A hook's changes to a `SavedState` belong to the step before the hook, so a
/// trainer that has such state or follows a metric is saved after its hooks, and any other before them.
pub(crate) struct Checkpointer;

impl Checkpointer {
    fn save_if_due(trainer: &TrainerCore, step: u64, is_after_hooks: bool) -> Result<()> {
        let is_due = trainer.settings.checkpoints.as_ref().is_some_and(|writer| writer.is_due(step));
        let has_saved_state = !trainer.closures.borrow().saved.is_empty() || !trainer.settings.monitors.is_empty();
        if is_due && has_saved_state == is_after_hooks {
            saving::begin_checkpoint(trainer, Occasion::Training)
        } else {
            Ok(())
        }
    }
}

impl StepObserver for Checkpointer {
    fn after_step(&self, trainer: &TrainerCore, outcome: &StepOutcome, _took: Duration) -> Result<()> {
        saving::finish_checkpoint_if_written(trainer)?;
        Self::save_if_due(trainer, outcome.step, false)
    }

    fn between_steps(&self, trainer: &TrainerCore, outcome: &StepOutcome) -> Result<Flow> {
        Self::save_if_due(trainer, outcome.step, true)?;
        let flags = outcome.control_flags;
        if flags.stop || flags.has_commands || flags.pause {
            saving::finish_checkpoint(trainer, false)?;
        }
        Ok(Flow::Continue)
    }
}
