//! Runs the user's hooks between two steps.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::path::Path;
use std::rc::Weak;

use super::Trainer;
use crate::core::{Context, ForwardScope};
use crate::recovery::{Run, Session};
use crate::train::trainer::saving;
use crate::train::trainer::{StepOutcome, TrainerCore};
use crate::train::training_loop::{Flow, StepObserver};
use crate::{Result, refuse};

pub(crate) struct Hook {
    pub(crate) every: u64,
    pub(crate) call: RefCell<Call>,
    /// A user's hook may look at the step's checkpoint, so that must be complete first.
    pub(crate) is_users: bool,
}

type Call = Box<dyn FnMut(&Trainer) -> Result<()>>;

pub(crate) struct Hooks {
    pub(crate) hooks: Vec<Hook>,
    /// A hook is given its trainer. The reference is weak because the trainer owns the hooks.
    pub(crate) run: Weak<Run>,
}

impl StepObserver for Hooks {
    fn between_steps(&self, trainer: &TrainerCore, outcome: &StepOutcome) -> Result<Flow> {
        let step = outcome.step;
        for (index, hook) in (0..).zip(&self.hooks).filter(|(_, hook)| step.is_multiple_of(hook.every)) {
            let Ok(mut call) = hook.call.try_borrow_mut() else {
                refuse!("a hook cannot take steps of its own trainer")
            };
            if hook.is_users && trainer.settings.checkpoints.as_ref().is_some_and(|it| it.pending_step() == Some(step))
            {
                saving::finish_checkpoint(trainer, false)?;
            }
            let _alike_on_every_rank = ForwardScope::enter(false, trainer.params.seed(), vec![step, index]);
            let mut running = RunningHook::begin(trainer, step);
            call(&Trainer(self.run.upgrade().expect("a trainer that takes a step is alive")))?;
            running.has_succeeded = true;
        }
        if !trainer.closures.borrow().saved.is_empty() {
            // This fails the step in the way that a hook does.
            let mut running = RunningHook::begin(trainer, step);
            trainer.closures.borrow_mut().check_replicated(&trainer.world("comparing each SavedState"), step)?;
            running.has_succeeded = true;
        }
        let evaluated = &trainer.evaluated_sets.borrow().series;
        if !evaluated.is_empty() && self.hooks.iter().all(|hook| step.is_multiple_of(hook.every)) {
            trainer.settings.monitors.check_seen(&trainer.state.borrow().monitored, evaluated)?;
        }
        Ok(Flow::Continue)
    }
}

/// Marks a hook as running. If the hook ends with an error or a panic, its step is reported as failing.
struct RunningHook<'a> {
    trainer: &'a TrainerCore,
    step: u64,
    has_succeeded: bool,
}

impl<'a> RunningHook<'a> {
    fn begin(trainer: &'a TrainerCore, step: u64) -> Self {
        let session = Session::current();
        session.file_backup_step.set(trainer.closures.borrow().may_have_lost_state().then_some(step));
        session.is_in_hook.set(true);
        Self { trainer, step, has_succeeded: false }
    }
}

impl Drop for RunningHook<'_> {
    fn drop(&mut self) {
        let session = Session::current();
        session.file_backup_step.set(None);
        session.is_in_hook.set(false);
        if !self.has_succeeded && !self.trainer.context.wants_stop() {
            self.trainer.recording.note_failing(Some(self.step));
        }
    }
}

/// Turns off backups, since a hook that sets a `SavedState` has lost no state. It returns whether a hook is running.
pub(crate) fn note_state_saved() -> bool {
    let session = Session::current();
    session.file_backup_step.set(None);
    session.is_in_hook.get()
}

/// Keeps a file under a second name before a hook that may have lost its state first replaces it.
pub(crate) fn back_up_older_file(path: &Path) -> Result<()> {
    let absolute = std::path::absolute(path)?;
    let session = Session::current();
    let is_first_save = session.saved_files.borrow_mut().insert(absolute);
    let Some(step) = session.file_backup_step.get().filter(|_| is_first_save) else { return Ok(()) };
    let older =
        path.with_extension(format!("before-step-{step}")).with_added_extension(path.extension().unwrap_or_default());
    // Another rank may have made the backup already.
    match std::fs::hard_link(path, &older) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => return Ok(()),
        Err(_) => drop(std::fs::copy(path, &older)?),
        Ok(()) => {}
    }
    Context::current().recorder.notice(format!(
        "A hook is replacing {}, which is from before the recovery or the resume. In case that model was better, it is \
         kept as {}.\nhelp: no such copy is made if the hook sets a SavedState first, or after trainer.allow_state_reset()",
        path.display(),
        older.display()
    ));
    Ok(())
}
