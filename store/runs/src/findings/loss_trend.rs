//! What several detectors need to know about the course of the loss.

use std::collections::VecDeque;

use rankbook_events::spike;

use crate::aggregator::MergedStep;
use crate::statistics::median;

/// A gradient that grows this many times in one step, with no growth before, comes from the batch more than the rate.
const SUDDEN_FACTOR: f32 = 50.0;
/// Trouble is put down to such a jump for this many steps after it.
const SUDDEN_STEPS: u64 = 20;

#[derive(Default)]
pub(super) struct LossTrend {
    /// The first finite loss, averaged over the ranks.
    pub(super) first: Option<f32>,
    recent: VecDeque<f32>,
    /// How many losses in a row have been nearly 0, and the last step at which enough had, with its loss.
    tiny_losses: u64,
    fitted_at: Option<(u64, f32)>,
    pub(super) has_updated: bool,
    /// The last steps at which a gradient has jumped at all, and has jumped suddenly.
    last_jump: Option<u64>,
    sudden_jump: Option<u64>,
}

impl LossTrend {
    pub(super) fn add(&mut self, step: &MergedStep) {
        self.has_updated |= step.is_updated();
        if let Some(factor) = step.gradient_jumps.iter().map(|(_, factor)| *factor).reduce(f32::max) {
            let was_calm = self.last_jump.replace(step.step).is_none_or(|last| last + SUDDEN_STEPS < step.step);
            if was_calm && factor >= SUDDEN_FACTOR {
                self.sudden_jump = Some(step.step);
            }
        }
        let Some(loss) = step.mean_loss().map(|loss| loss as f32) else { return };
        self.first = self.first.or(loss.is_finite().then_some(loss));
        self.recent.push_back(if loss.is_finite() { loss } else { f32::INFINITY });
        self.recent.drain(..self.recent.len().saturating_sub(spike::FITTED_STEPS as usize));
        self.tiny_losses = if self.is_below(loss, spike::FITTED_SHARE) { self.tiny_losses + 1 } else { 0 };
        if self.tiny_losses >= spike::FITTED_STEPS {
            self.fitted_at = Some((step.step, loss));
        }
        self.fitted_at.take_if(|(at, _)| *at + spike::FITTED_WINDOW < step.step);
    }

    /// The step of a sudden jump of the gradients, if there was one at `step` or shortly before.
    pub(super) fn sudden_jump_before(&self, step: u64) -> Option<u64> {
        self.sudden_jump.filter(|jump| (*jump..=jump + SUDDEN_STEPS).contains(&step))
    }

    /// The median of the last few losses. One that is not finite counts as infinite.
    pub(super) fn level(&self) -> Option<f32> {
        median(&mut Vec::from(self.recent.clone()))
    }

    /// Whether the loss is now below this share of the first one.
    pub(super) fn has_fallen_to(&self, share: f32) -> bool {
        self.level().is_some_and(|level| self.is_below(level, share))
    }

    /// A recent step at which the model had fitted its rows, and the loss then.
    pub(super) fn recent_fit(&self) -> Option<(u64, f32)> {
        self.fitted_at
    }

    /// Whether the loss had left 0 before the newest step.
    pub(super) fn was_rising(&self) -> bool {
        self.recent.iter().rev().skip(1).any(|loss| !self.is_below(*loss, spike::RISING_SHARE))
    }

    fn is_below(&self, loss: f32, share: f32) -> bool {
        self.first.is_some_and(|first| loss.abs() < first.abs() * share)
    }
}
