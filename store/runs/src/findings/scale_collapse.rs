//! Detects `scale-collapse`: overflows that lowering the loss scale does not cure.

use std::collections::{BTreeSet, VecDeque};

use rankbook_events::{Origin, Overflow, RunSetup, Scaling};

use super::skipped_steps::SLOPE_ADVICE;
use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;
use crate::text::power_of_two;

/// A dynamic scale has collapsed if it is this far below its value at an update of the last `WINDOW` steps.
const COLLAPSE_FACTOR: f32 = 256.0;
const WINDOW: u64 = 50;
/// A fixed scale has collapsed if it skips this many steps in a row.
const FIXED_SKIPS: u64 = 10;

pub(super) struct ScaleCollapseDetector {
    scaling: Scaling,
    /// The steps of the window, with their scales and overflows.
    recent: VecDeque<(u64, f32, Option<Overflow>)>,
    /// The first of the steps that have been skipped in a row, with its scale.
    streak: Option<(Overflow, f32)>,
    collapse: Option<Collapse>,
}

struct Collapse {
    id: FindingId,
    first: (Overflow, f32),
    last: u64,
    ranks: BTreeSet<u32>,
}

impl Detector for ScaleCollapseDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { scaling: setup.scaling, recent: VecDeque::new(), streak: None, collapse: None }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        let Some(decision) = step.decision else { return };
        while self.recent.pop_front_if(|(earlier, ..)| *earlier + WINDOW < step.step).is_some() {}
        self.recent.push_back((step.step, decision.loss_scale, step.overflow.clone()));
        let Some(overflow) = &step.overflow else {
            self.streak = None;
            return;
        };
        let streak = self.streak.get_or_insert_with(|| (overflow.clone(), decision.loss_scale)).clone();
        let cut = step.scale_change.map(|change| change.to);
        let start = match (self.scaling, cut) {
            // A loss of nearly 0 has driven the scale up, and its fall back does no harm.
            (Scaling::Dynamic, Some(scale)) => {
                self.fall_to(scale).filter(|_| log.losses.recent_fit().is_none()).or((scale <= 1.0).then_some(streak))
            }
            // A dynamic scale at its floor is never cut, so it is judged like a fixed one.
            (Scaling::Fixed | Scaling::Dynamic, _) => (step.step + 1 == streak.0.step + FIXED_SKIPS).then_some(streak),
            (Scaling::Off, _) => None,
        };
        let reaches =
            |collapse: &Collapse| collapse.last + 1 >= start.as_ref().map_or(step.step, |(first, _)| first.step);
        let earlier = self.collapse.take().filter(reaches);
        let (first, mut ranks) = match (earlier, start) {
            (Some(collapse), _) if cut.is_none() => {
                log.extend(collapse.id, step.step);
                self.collapse = Some(Collapse { last: step.step, ..collapse });
                return;
            }
            (Some(collapse), _) => {
                log.withdraw(collapse.id, step.step);
                (collapse.first, collapse.ranks)
            }
            (None, Some(start)) => (start, BTreeSet::new()),
            (None, None) => return,
        };
        let overflows = self.recent.iter().filter_map(|(_, _, overflow)| overflow.as_ref());
        ranks.extend(overflows.filter(|it| it.step >= first.0.step).flat_map(|it| it.ranks.iter().copied()));
        let id = log.raise(step.step, describe(&first, cut, &ranks, step.step));
        self.collapse = Some(Collapse { id, first, last: step.step, ranks });
    }
}

impl ScaleCollapseDetector {
    /// Finds the first overflow after the last update whose scale was at least `COLLAPSE_FACTOR` times `scale`.
    fn fall_to(&self, scale: f32) -> Option<(Overflow, f32)> {
        let high = self
            .recent
            .iter()
            .rposition(|(_, then, overflow)| overflow.is_none() && *then >= scale * COLLAPSE_FACTOR)?;
        self.recent.iter().skip(high).find_map(|(_, then, overflow)| Some((overflow.clone()?, *then)))
    }
}

fn describe((first, from): &(Overflow, f32), to: Option<f32>, ranks: &BTreeSet<u32>, last: u64) -> Finding {
    let from = power_of_two(*from);
    let (what, advice) = match to {
        Some(to) => (
            format!("the scale fell from {from} to {}", power_of_two(to)),
            match to <= 1.0 {
                true => format!("No scale fits. {SLOPE_ADVICE}"),
                false => "The gradients grew suddenly. If the loss rose too, lower the learning rate.".to_owned(),
            },
        ),
        None => (
            format!("no update at the scale {from}"),
            "Lower the scale, or use LossScale::dynamic() with a lower min.".to_owned(),
        ),
    };
    Finding {
        kind: Kind::ScaleCollapse,
        ranks: ranks.iter().copied().collect(),
        steps: [first.step, last],
        evidence: format!("{what}; first in {}, {}", first.origin, first.tensors_in_brief()),
        advice: match first.origin {
            Origin::Forward => {
                format!("The loss itself is not finite, so no smaller scale will help. Run :inspect {}.", first.step)
            }
            _ => format!("{advice} :inspect {} names the cause.", first.step),
        },
    }
}
