//! The history of a run, with which a rank can repeat any step and tell whether it went as before.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use rankbook_events::{Origin, spike};

use super::snapshots::Snapshots;
use super::user_changes::{AppliedChange, Change, PastChange};
use crate::train::trainer::{Counters, StepOutcome};

/// Each remembered step takes 12 bytes.
const REMEMBERED_STEPS: usize = 1_000_000;
/// A spike is judged against this many steps before it, and needs at least half as many.
const WINDOW: u64 = spike::WINDOW as u64;

#[derive(Default)]
pub(crate) struct Timeline {
    pub(crate) snapshots: Snapshots,
    /// The steps that `:skip` leaves out, past and future.
    pub(crate) skips: BTreeSet<u64>,
    /// The user's changes, in the order in which they were applied.
    pub(super) applied: Vec<AppliedChange>,
    /// The changes from before a recovery, which can be neither undone nor applied again.
    pub(super) inherited: Vec<PastChange>,
    /// The changes that `:rewind --redo` has yet to apply, each with the step after which it is due.
    pub(super) pending: VecDeque<(u64, Change)>,
    /// The counters before the current step.
    pub(super) before_step: Option<Counters>,
    /// The counters before the last step, if it overflowed and so changed no tensor.
    pub(super) before_overflow: Option<Counters>,
    /// The parameters' revision when the last step began.
    pub(super) revision: Option<u64>,
    summaries: VecDeque<StepSummary>,
    last_step: u64,
    /// The magnitude of the first finite loss.
    first_loss: Option<f32>,
}

/// The figures of a step that show whether a repetition went differently.
#[derive(Clone, Copy)]
pub(super) struct StepSummary {
    pub(super) loss: f32,
    pub(super) grad_norm: f32,
    pub(super) overflow: Option<Origin>,
}

impl StepSummary {
    pub(super) fn of(outcome: &StepOutcome) -> Self {
        let overflow = outcome.overflow.as_ref().map(|overflow| overflow.origin);
        Self { loss: outcome.loss as f32, grad_norm: outcome.grad_norm as f32, overflow }
    }
}

pub(super) fn is_same(a: f32, b: f32) -> bool {
    a == b || a.is_nan() && b.is_nan()
}

impl Timeline {
    pub(super) fn with_skips(skips: BTreeSet<u64>) -> Self {
        Self { skips, ..Self::default() }
    }

    pub(super) fn add_step(&mut self, outcome: &StepOutcome, took: Duration) {
        let summary = StepSummary::of(outcome);
        self.snapshots.count_step(took, outcome.control_flags.snapshot);
        self.before_overflow = self.before_step.take().filter(|_| outcome.overflow.is_some());
        if std::mem::replace(&mut self.last_step, outcome.step) + 1 != outcome.step {
            self.summaries.clear();
        } else if self.summaries.len() == REMEMBERED_STEPS {
            self.summaries.pop_front();
        }
        self.summaries.push_back(summary);
        self.first_loss = self.first_loss.or(summary.loss.is_finite().then(|| summary.loss.abs()));
    }

    pub(super) fn summary(&self, step: u64) -> Option<StepSummary> {
        self.summaries.iter().nth_back(self.last_step.checked_sub(step)?.try_into().ok()?).copied()
    }

    /// Forgets all that came after this step, and returns the changes that were applied since.
    pub(super) fn cut_after(&mut self, step: u64) -> Vec<AppliedChange> {
        self.summaries.truncate(self.summaries.len().saturating_sub(self.last_step.saturating_sub(step) as usize));
        (self.last_step, self.before_overflow) = (self.last_step.min(step), None);
        let undone = self.applied.split_off(self.applied.partition_point(|applied| applied.counters.steps < step));
        // A snapshot of that very step was taken after those changes, so it goes too.
        self.snapshots.retain(|at| at < step);
        self.snapshots.is_due = true;
        undone
    }

    /// Returns the loss above which this rank's is a spike at this step, by the rule of the `bad-batch` finding.
    pub(super) fn spike_limit(&self, step: u64) -> Option<f32> {
        let earlier = (step.saturating_sub(WINDOW)..step).filter_map(|step| Some(self.summary(step)?.loss));
        let mut losses: Vec<f32> = earlier.filter(|loss| loss.is_finite()).collect();
        let middle = median(&mut losses).filter(|_| losses.len() as u64 >= WINDOW / 2)?;
        losses.iter_mut().for_each(|loss| *loss = (*loss - middle).abs());
        Some(middle + self.first_loss?.max(spike::MIN_JUMP).max(spike::DEVIATIONS * median(&mut losses)?))
    }

    /// Returns whether this rank's loss had fallen to nearly 0 shortly before `step`, and was rising again.
    pub(super) fn is_rising_after_a_fit(&self, step: u64) -> bool {
        let earlier = (step.saturating_sub(spike::FITTED_WINDOW)..step).filter_map(|step| self.summary(step));
        let shares = Vec::from_iter(earlier.filter_map(|summary| Some(summary.loss.abs() / self.first_loss?)));
        let mut stretches = shares.windows(spike::FITTED_STEPS as usize);
        stretches.next_back().is_some_and(|last| last.iter().any(|share| *share > spike::RISING_SHARE))
            && stretches.any(|stretch| stretch.iter().all(|share| *share < spike::FITTED_SHARE))
    }

    pub(super) fn is_spike(&self, step: u64) -> bool {
        let is_high = |loss: f32| !loss.is_finite() || self.spike_limit(step).is_some_and(|limit| loss > limit);
        !self.skips.contains(&step) && self.summary(step).is_some_and(|summary| is_high(summary.loss))
    }
}

/// Of an even number of values, this returns the lower middle one.
pub(super) fn median(values: &mut [f32]) -> Option<f32> {
    values.sort_by(f32::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}
