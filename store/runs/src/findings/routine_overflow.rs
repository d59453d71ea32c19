//! The overflows by which a dynamic scale finds its level.

use rankbook_events::{Origin, Overflow, Scaling};

use super::{Finding, Level, ranks_of};
use crate::Run;
use crate::text::{count, power_of_two};

pub(super) fn find(run: &Run, until: u64, collapses: &[Finding]) -> Option<Finding> {
    let overflows = run.overflows_in(1..=until);
    let skipped_at_the_end =
        overflows.iter().rev().zip((1..=until).rev()).take_while(|(overflow, step)| overflow.step == *step).count();
    let is_routine = |overflow: &&Overflow| {
        let collapsing =
            collapses.iter().any(|collapse| (collapse.steps[0]..=collapse.steps[1]).contains(&overflow.step));
        run.header.setup.scaling == Scaling::Dynamic && overflow.origin != Origin::Forward && !collapsing
    };
    let routine: Vec<&Overflow> = overflows[..overflows.len() - skipped_at_the_end].iter().filter(is_routine).collect();
    let scales = run.loss_scale.extent(1..=until);
    Some(Finding {
        kind: "routine-overflow",
        level: Level::Note,
        steps: [routine.first()?.step, routine.last()?.step],
        evidence: format!(
            "{} of {} steps skipped; scale {} to {}",
            count(routine.len() as u64),
            count(until),
            power_of_two(scales.min),
            power_of_two(scales.max)
        ),
        ranks: ranks_of(routine),
        advice: "None needed: the scale is finding its level.",
    })
}
