//! Detects `rate-too-high`: updates that are a large part of the weights, followed by a loss that rises.

use rankbook_events::RunSetup;

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;
use crate::layers::Squares;
use crate::text::{count, number};

/// An update is large if it is this share of all the weights. The advised rate would make it `SAFE_RATIO`.
const LARGE_RATIO: f32 = 0.05;
const SAFE_RATIO: f32 = 0.01;
/// A rise of the loss is put down to a large update for this many steps after it.
const WINDOW: u64 = 60;
/// The median of fewer losses could be one bad batch.
const MIN_LOSSES: u64 = 6;

struct LargeUpdate {
    step: u64,
    ratio: f32,
    lr: f32,
    /// The tensor that the update has changed most, for its size.
    tensor: String,
}

#[derive(Default)]
pub(super) struct RateDetector {
    ranks: u32,
    /// In a hand-written step the loss may rise.
    may_rise: bool,
    steps_seen: u64,
    lowest_loss: Option<f32>,
    first_large: Option<LargeUpdate>,
    last_large: u64,
    open: Option<FindingId>,
}

impl Detector for RateDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { ranks: setup.ranks, may_rise: setup.by_hand, ..Self::default() }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        self.steps_seen += 1;
        if self.first_large.take_if(|_| self.last_large + WINDOW < step.step).is_some() {
            self.open = None;
        }
        let Some(first) = log.losses.first.filter(|_| !self.may_rise) else { return };
        if !step.layers.is_empty() {
            self.lowest_loss = self.lowest_loss.into_iter().chain(log.losses.level()).reduce(f32::min);
            // An update that is large because its gradient was says nothing about the rate.
            if self.first_large.is_some() || log.losses.sudden_jump_before(step.step).is_none() {
                self.note_update(step);
            }
        }
        let Some(update) = self.first_large.as_ref().filter(|_| self.steps_seen >= MIN_LOSSES) else { return };
        let lowest = self.lowest_loss.unwrap_or(first).min(first);
        let Some(level) = log.losses.level().filter(|level| *level > lowest + first.abs() / 2.0) else { return };
        log.raise_or_extend(&mut self.open, step.step, || Finding {
            kind: Kind::RateTooHigh,
            ranks: (0..self.ranks).collect(),
            steps: [update.step, step.step],
            evidence: format!(
                "at the rate {}, step {} changed the weights by {:.0}% of their size, most in {}; the loss then went from {} to {}",
                number(update.lr),
                count(update.step),
                update.ratio * 100.0,
                update.tensor,
                number(lowest),
                number(level)
            ),
            advice: format!(
                "Go back to before step {}, and lower the learning rate to about {:.0e}.",
                count(update.step),
                update.lr * SAFE_RATIO / update.ratio
            ),
        });
    }
}

impl RateDetector {
    fn note_update(&mut self, step: &MergedStep) {
        let all = Squares::of(step.layers.values()).update_ratio();
        let Some(ratio) = all.filter(|ratio| ratio.is_finite() && *ratio >= LARGE_RATIO) else { return };
        self.last_large = step.step;
        // A bias starts near 0, so any update is large beside it.
        let weights = step.layers.values().filter(|it| !it.tensor.ends_with("bias") || step.layers.len() == 1);
        let ratios = weights.filter_map(|sample| Some((sample, Squares::of([sample]).update_ratio()?)));
        if let Some((worst, _)) = ratios.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| self.first_large.is_none()) {
            self.first_large = Some(LargeUpdate { step: step.step, ratio, lr: worst.lr, tensor: worst.tensor.clone() });
        }
    }
}
