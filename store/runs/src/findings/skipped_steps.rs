//! Detects `nan-gradient` and `no-updates`: steps that a run with no loss scale skips, though their losses are finite.

use rankbook_events::{Origin, Overflow, RankSet, RunSetup, Scaling};

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;

/// After this many skipped steps in a row, the run has stopped learning.
const STEPS_WITH_NO_UPDATE: u64 = 10;
pub(super) const SLOPE_ADVICE: &str = "Look for an operation that has no finite slope there, such as sqrt at 0.";

pub(super) struct SkippedStepDetector {
    has_scale: bool,
    /// The first of the steps that have been skipped in a row.
    streak: Option<(FindingId, Overflow)>,
}

impl Detector for SkippedStepDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { has_scale: setup.scaling != Scaling::Off, streak: None }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        let overflow = step.overflow.as_ref().filter(|_| !self.has_scale);
        match (overflow, &mut self.streak) {
            (None, _) => self.streak = None,
            // A loss that is not finite has findings of its own.
            (Some(overflow), None) if overflow.origin == Origin::Forward => {}
            (Some(first), _) if step.is_updated() => drop(log.raise(step.step, describe_update(first))),
            (Some(first), None) => {
                self.streak = Some((log.raise(step.step, describe(Kind::NanGradient, first, step.step)), first.clone()))
            }
            (Some(_), Some((id, first))) if step.step + 1 == first.step + STEPS_WITH_NO_UPDATE => {
                log.withdraw(*id, step.step);
                *id = log.raise(step.step, describe(Kind::NoUpdates, first, step.step));
            }
            (Some(_), Some((id, _))) => log.extend(*id, step.step),
        }
    }
}

fn describe(kind: Kind, first: &Overflow, last: u64) -> Finding {
    let ranks = RankSet::from(&first.ranks[..]);
    let tensors = first.tensors_in_brief();
    Finding {
        kind,
        ranks: first.ranks.clone(),
        steps: [first.step, last],
        evidence: format!("no update, since the gradient of {tensors} was not finite on {ranks}, though the loss was"),
        advice: format!("{SLOPE_ADVICE} :inspect {} names the cause.", first.step),
    }
}

fn describe_update(overflow: &Overflow) -> Finding {
    let (tensors, ranks) = (overflow.tensors_in_brief(), RankSet::from(&overflow.ranks[..]));
    Finding {
        evidence: format!(
            "the gradient of {tensors} was not finite on {ranks}, though the loss was, and the optimizer used it"
        ),
        ..describe(Kind::NanGradient, overflow, overflow.step)
    }
}
