//! One rank's part in recording a run.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use rankbook_events::{Event, Resumption, RunId, RunSetup};

use crate::context::{Context, Position};
use crate::lock;

pub(super) struct Recording {
    context: Arc<Context>,
    pub(super) setup: RunSetup,
    run: Cell<RunId>,
    /// `None` while nothing is recorded, as in a replay.
    began: Cell<Option<Instant>>,
    is_blank: Cell<bool>,
    has_no_steps: Cell<bool>,
    failing: Cell<bool>,
}

impl Recording {
    /// It records nothing until it begins.
    pub(super) fn of_newest_trainer(context: &Arc<Context>, run: RunId, setup: RunSetup) -> Self {
        *lock(&context.position) = Position { run: Some(run), step: None };
        *lock(&context.newest_trainer_steps) = Some(0);
        Self {
            context: context.clone(),
            setup,
            run: Cell::new(run),
            began: Cell::new(None),
            is_blank: Cell::new(false),
            has_no_steps: Cell::new(true),
            failing: Cell::new(false),
        }
    }

    /// Ends the run that is being recorded, if one is.
    pub(super) fn begin(&self, run: RunId) {
        self.end();
        if self.is_newest() {
            lock(&self.context.position).run = Some(run);
        }
        self.run.set(run);
        self.began.set(Some(Instant::now()));
        self.is_blank.set(true);
        self.has_no_steps.set(true);
        self.failing.set(false);
        self.context.recorder.begin(run, self.setup.clone());
    }

    pub(super) fn id(&self) -> RunId {
        self.run.get()
    }

    pub(super) fn has_begun(&self) -> bool {
        self.began.get().is_some()
    }

    /// Whether it has begun, and has neither steps nor a parent.
    pub(super) fn is_blank(&self) -> bool {
        self.is_blank.get()
    }

    pub(super) fn has_no_steps(&self) -> bool {
        self.has_no_steps.get()
    }

    pub(super) fn elapsed_us(&self) -> u64 {
        self.began.get().map_or(0, |began| began.elapsed().as_micros() as u64)
    }

    pub(super) fn note_resumption(&self, resumption: Resumption) {
        self.note_steps(resumption.steps);
        self.for_whole_run(Event::Resumed(resumption));
    }

    pub(super) fn for_this_rank(&self, event: Event) {
        if self.has_begun() {
            self.context.recorder.event(self.id(), event);
        }
    }

    /// For a fact that every rank knows.
    pub(super) fn for_whole_run(&self, event: Event) {
        if self.context.rank() == 0 {
            self.for_this_rank(event);
        }
    }

    /// Until the guard is dropped, collectives belong to this run and to `step`.
    pub(super) fn enter(&self, step: Option<u64>) -> Scope<'_> {
        let outer = std::mem::replace(&mut *lock(&self.context.position), Position { run: Some(self.id()), step });
        Scope { recording: self, outer, step, completed: false }
    }

    fn note_steps(&self, steps: u64) {
        self.is_blank.set(false);
        if self.is_newest() {
            *lock(&self.context.newest_trainer_steps) = Some(steps);
        }
    }

    fn is_newest(&self) -> bool {
        lock(&self.context.position).run == Some(self.id())
    }

    fn end(&self) {
        if self.began.take().is_some() {
            self.context.recorder.end(self.id());
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.end();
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
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        let Recording { context, run, failing, .. } = self.recording;
        *lock(&context.position) = self.outer;
        let Some(step) = self.step else { return };
        if self.completed {
            self.recording.note_steps(step);
            self.recording.has_no_steps.set(false);
        } else {
            context.spoiled_steps.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        }
        if failing.replace(!self.completed) == self.completed {
            context.recorder.failing(run.get(), !self.completed);
        }
    }
}
