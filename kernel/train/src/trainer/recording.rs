//! One rank's part in recording a run.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use rankbook_events::{Event, RunSetup};

use crate::context::{Context, Position};
use crate::lock;

pub(super) struct Recording {
    context: Arc<Context>,
    run: u64,
    pub(super) began: Instant,
    failing: Cell<bool>,
}

impl Recording {
    pub(super) fn begin(context: &Arc<Context>, run: u64, setup: RunSetup) -> Self {
        context.recorder.begin(run, setup);
        *lock(&context.position) = Position { run: Some(run), step: None };
        *lock(&context.newest_trainer_steps) = Some(0);
        Self { context: context.clone(), run, began: Instant::now(), failing: Cell::new(false) }
    }

    pub(super) fn for_this_rank(&self, event: Event) {
        self.context.recorder.event(self.run, event);
    }

    /// For a fact that every rank knows.
    pub(super) fn for_whole_run(&self, event: Event) {
        if self.context.rank() == 0 {
            self.for_this_rank(event);
        }
    }

    /// Until the guard is dropped, collectives belong to this run and to `step`.
    pub(super) fn enter(&self, step: Option<u64>) -> Scope<'_> {
        let outer = std::mem::replace(&mut *lock(&self.context.position), Position { run: Some(self.run), step });
        Scope { recording: self, outer, step, completed: false }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.context.recorder.end(self.run);
    }
}

/// A step whose scope ends before it is completed has failed, by an error or by a panic.
pub(super) struct Scope<'a> {
    recording: &'a Recording,
    outer: Position,
    step: Option<u64>,
    completed: bool,
}

impl Scope<'_> {
    pub(super) fn complete(mut self) {
        self.completed = true;
        if self.outer.run == Some(self.recording.run) {
            *lock(&self.recording.context.newest_trainer_steps) = self.step;
        }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        let Recording { context, run, failing, .. } = self.recording;
        *lock(&context.position) = self.outer;
        if self.step.is_some() && failing.replace(!self.completed) == self.completed {
            context.recorder.failing(*run, !self.completed);
        }
    }
}
