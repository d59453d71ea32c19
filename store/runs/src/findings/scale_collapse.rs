//! Overflows that no scale mends.

use rankbook_events::{Origin, Scaling};

use super::{Finding, Level, ranks_of};
use crate::Run;
use crate::text::{power_of_two, step_range};

/// A dynamic scale has collapsed if it is this far below its value at an update of the last `WINDOW` steps.
const FALL: f32 = 256.0;
const WINDOW: u64 = 50;
/// A fixed scale has if it skips this many steps in a row.
const FIXED_SKIPS: usize = 10;

pub(super) fn find(run: &Run, until: u64) -> Vec<Finding> {
    let mut spans: Vec<[u64; 2]> = Vec::new();
    for streak in run.overflows_in(1..=until).chunk_by(|a, b| b.step.wrapping_sub(a.step) == 1) {
        let (first, last) = (streak[0].step, streak[streak.len() - 1].step);
        let start = match run.header.setup.scaling {
            Scaling::Off => None,
            Scaling::Fixed => (streak.len() >= FIXED_SKIPS).then_some(first),
            Scaling::Dynamic => {
                run.scale_changes_in(first..=last).iter().find_map(|cut| fall_start(run, cut.step, cut.to, first))
            }
        };
        match (start, spans.last_mut()) {
            (Some(start), Some(span)) if start <= span[1].saturating_add(1) => span[1] = last,
            (Some(start), _) => spans.push([start, last]),
            (None, _) => {}
        }
    }
    spans.into_iter().filter_map(|steps| describe(run, steps)).collect()
}

/// The first step of the fall that ends in a cut to `scale` at `step`, if that is a collapse.
fn fall_start(run: &Run, step: u64, scale: f32, streak_start: u64) -> Option<u64> {
    let recent = step.saturating_sub(WINDOW).max(1)..=step.saturating_sub(1);
    let is_high_update = |earlier: &u64| {
        run.loss_scale.at(*earlier).is_some_and(|then| then >= scale * FALL)
            && run.overflows_in(*earlier..=*earlier).is_empty()
    };
    let was_high = run.loss_scale.extent(recent.clone()).max >= scale * FALL;
    let high_update = was_high.then(|| recent.rev().find(is_high_update)).flatten();
    high_update.map(|update| update + 1).or((scale <= 1.0).then_some(streak_start))
}

fn describe(run: &Run, steps: [u64; 2]) -> Option<Finding> {
    let overflows = run.overflows_in(steps[0]..=steps[1]);
    let (from, to) = (power_of_two(run.loss_scale.at(steps[0])?), power_of_two(run.scale_after(steps[1])?));
    let first = overflows.first()?;
    let (what, advice) = match run.header.setup.scaling {
        Scaling::Fixed => {
            (format!("no update at the fixed scale {from}"), "Lower the scale, or use LossScale::dynamic().")
        }
        _ => (format!("the scale fell from {from} to {to}"), "No scale fits. Lower the learning rate, or use bf16."),
    };
    Some(Finding {
        kind: "scale-collapse",
        level: Level::Error,
        ranks: ranks_of(overflows),
        steps,
        evidence: format!("{what} over {}; first in {}, {}", step_range(steps), first.origin, first.tensors_in_brief()),
        advice: match first.origin {
            Origin::Forward => "The loss itself is not finite, so no smaller scale will help. Check the forward pass.",
            _ => advice,
        },
    })
}
