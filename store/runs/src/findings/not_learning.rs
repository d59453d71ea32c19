//! Detects `not-learning`: weights that an optimizer has, and that do not move.

use std::collections::BTreeMap;

use rankbook_events::layers::TensorSample;
use rankbook_events::{Event, RunSetup};

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;
use crate::layers::{Squares, grouped, layer_of};
use crate::text::number;

/// An update of this share of the weights is at the limit of what f32 can add.
const TINY_RATIO: f32 = 1e-7;
/// If every layer's is below this share, 10,000 steps change the model by under 1%.
const TINY_RATIO_OF_ALL: f32 = 1e-6;
/// A loss or a gradient that has fallen to this share has converged, and the weights have no reason to move.
const CONVERGED_SHARE: f32 = 0.01;
const MAX_NAMED: usize = 3;

/// The samples in a row in which a condition has held.
#[derive(Clone, Copy)]
pub(super) struct Streak {
    pub(super) first: u64,
    last: u64,
    samples: usize,
}

impl Streak {
    pub(super) fn extended(earlier: Option<Self>, step: u64) -> Self {
        let Self { first, samples, .. } = earlier.unwrap_or(Self { first: step, last: step, samples: 0 });
        Self { first, last: step, samples: samples + 1 }
    }

    pub(super) fn has_lasted(self) -> bool {
        self.samples >= 5 && self.last - self.first >= 30
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    ZeroRate,
    ZeroGradient,
    TinyUpdate,
}

/// The greatest rate and gradient norm that a layer has had, and its rate at the last sample.
#[derive(Default)]
struct History {
    peak_lr: f32,
    peak_gradient: f32,
    last_lr: Option<f32>,
}

#[derive(Default)]
pub(super) struct NotLearningDetector {
    ranks: u32,
    histories: BTreeMap<String, History>,
    streaks: BTreeMap<(Cause, String), Streak>,
    open: BTreeMap<Cause, Option<FindingId>>,
}

impl Detector for NotLearningDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { ranks: setup.ranks, ..Self::default() }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        if step.layers.is_empty() {
            return;
        }
        let earlier = std::mem::take(&mut self.streaks);
        for key in self.find_stuck(step, log) {
            let streak = Streak::extended(earlier.get(&key).copied(), step.step);
            self.streaks.insert(key, streak);
        }
        for cause in [Cause::ZeroRate, Cause::ZeroGradient, Cause::TinyUpdate] {
            let lasting = self.streaks.iter().filter(|((own, _), streak)| *own == cause && streak.has_lasted());
            let open = self.open.entry(cause).or_default();
            match lasting.clone().map(|(_, streak)| streak.first).min() {
                None => *open = None,
                Some(first) => {
                    let mut stuck = Vec::from_iter(lasting.map(|((_, name), _)| &step.layers[name]));
                    stuck.sort_by_key(|sample| sample.depth);
                    let (evidence, advice) = describe(cause, &stuck, step.layers.len(), log.has_kernel);
                    let (ranks, steps) = ((0..self.ranks).collect(), [first, step.step]);
                    log.raise_or_extend(open, step.step, || Finding {
                        kind: Kind::NotLearning,
                        ranks,
                        steps,
                        evidence,
                        advice,
                    });
                }
            }
        }
    }

    fn on_event(&mut self, _rank: u32, _last_step: u64, event: &Event, _log: &mut FindingLog) {
        // A rate that the user has lowered is not a schedule's decay.
        if matches!(event, Event::Set { .. }) {
            self.histories.values_mut().for_each(|history| history.peak_lr = 0.0);
        }
    }
}

impl NotLearningDetector {
    fn find_stuck(&mut self, step: &MergedStep, log: &FindingLog) -> Vec<(Cause, String)> {
        let layers = grouped(&step.layers, layer_of);
        let is_below = |tensors: &[&TensorSample], limit: f32| {
            let ratios =
                Vec::from_iter(tensors.iter().filter(|it| !is_bias(it)).map(|it| Squares::of([*it]).update_ratio()));
            !ratios.is_empty() && ratios.iter().all(|ratio| ratio.is_some_and(|ratio| ratio < limit))
        };
        let is_all_tiny = is_below(&Vec::from_iter(step.layers.values()), TINY_RATIO_OF_ALL);
        let has_converged = log.losses.has_fallen_to(CONVERGED_SHARE);
        let is_explained = log.covers(Kind::VanishingGradient, step.step);
        let mut stuck = Vec::new();
        for (layer, tensors) in layers {
            let (lr, gradient) = (tensors[0].lr, Squares::of(tensors.iter().copied()).gradient_norm());
            let history = self.histories.entry(layer.to_owned()).or_default();
            (history.peak_lr, history.peak_gradient) = (history.peak_lr.max(lr), history.peak_gradient.max(gradient));
            // A warm-up and the end of a schedule make small updates on purpose.
            let is_rate_steady =
                history.last_lr.replace(lr).is_none_or(|last| lr <= last) && lr >= history.peak_lr / 2.0;
            let should_move = is_rate_steady && !is_explained && gradient >= history.peak_gradient * CONVERGED_SHARE;
            // The gain of a normalisation layer may move little while its bias moves much.
            let is_still = is_all_tiny || is_below(&tensors, TINY_RATIO) && !tensors.iter().any(|it| has_moved(it));
            for sample in tensors {
                let cause = match sample.lr {
                    0.0 => Cause::ZeroRate,
                    // A rate that is too high kills ReLUs, and its own finding has the cure.
                    _ if has_converged || log.covers(Kind::RateTooHigh, 0) => continue,
                    // A bias that comes before a normalisation layer has no effect, and so no gradient.
                    _ if sample.gradient_squares == 0.0 && (gradient == 0.0 || !is_bias(sample)) => Cause::ZeroGradient,
                    _ if is_still && should_move => Cause::TinyUpdate,
                    _ => continue,
                };
                stuck.push((cause, sample.tensor.clone()));
            }
        }
        stuck
    }
}

fn is_bias(sample: &TensorSample) -> bool {
    sample.tensor.ends_with("bias")
}

fn has_moved(sample: &TensorSample) -> bool {
    Squares::of([sample]).update_ratio().is_some_and(|ratio| ratio >= TINY_RATIO)
}

/// Returns the evidence and the advice. `stuck` goes from the model's input to its output, and it has `all` tensors.
fn describe(cause: Cause, stuck: &[&TensorSample], all: usize, has_kernel: bool) -> (String, String) {
    // A gradient is cut off after the last tensor that it fails to reach, so the deepest are named.
    let named = stuck[stuck.len().saturating_sub(MAX_NAMED)..].iter().rev().map(|sample| sample.tensor.as_str());
    let named = Vec::from_iter(named).join(", ");
    let names = match stuck.len().saturating_sub(MAX_NAMED) {
        0 => named,
        _ if stuck.len() == all => format!("all {all} tensors ({named}, …)"),
        more => format!("{named} and {more} more"),
    };
    let freeze = if has_kernel { "params.freeze" } else { "requires_grad_(False)" };
    match cause {
        Cause::ZeroRate => (
            format!("the learning rate of {names} is 0"),
            format!(
                "Set a rate above 0, and check that the schedule has not ended. If they should not train, use {freeze}."
            ),
        ),
        Cause::ZeroGradient => (
            format!("the gradient of {names} is exactly 0"),
            format!(
                "Look next to {} for what cuts it off: a detach, a ReLU whose inputs are all negative, a rounding, or \
                 weights that all start at 0. If they should not train, use {freeze}.",
                stuck[stuck.len() - 1].tensor
            ),
        ),
        Cause::TinyUpdate => {
            let ratio = Squares::of(stuck.iter().copied()).update_ratio().unwrap_or(0.0);
            let rounding =
                if has_kernel { "" } else { " Weights in bf16 round a small update away, so keep them in f32." };
            (
                format!(
                    "an update changes {names} by {} of their size, at the rate {}",
                    number(ratio),
                    number(stuck[0].lr)
                ),
                format!("Raise their learning rate. An update of about 1e-3 of the weights is usual.{rounding}"),
            )
        }
    }
}
