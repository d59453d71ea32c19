//! A loss that is not finite on some ranks only, or on all ranks for a moment.

use rankbook_events::{Origin, Overflow, RankSet};

use super::{Finding, Level};
use crate::Run;
use crate::text::step_range;

/// If every rank's loss is bad, it must be sound again this many steps later. If not, the model is at fault.
const RECOVERY_STEPS: u64 = 3;

pub(super) fn find(run: &Run, until: u64) -> Vec<Finding> {
    let is_bad_batch = |overflow: &&Overflow| {
        let later = overflow.step.saturating_add(RECOVERY_STEPS);
        let recovered = || later <= until && run.mean_loss(later).is_some_and(f32::is_finite);
        overflow.origin == Origin::Forward && (overflow.ranks.len() < run.ranks() || recovered())
    };
    let hits: Vec<&Overflow> = run.overflows_in(1..=until).iter().filter(is_bad_batch).collect();
    hits.chunk_by(|a, b| b.step.wrapping_sub(a.step) == 1 && a.ranks == b.ranks)
        .map(|hits| describe(run, hits))
        .collect()
}

fn describe(run: &Run, hits: &[&Overflow]) -> Finding {
    let (first, steps) = (hits[0], [hits[0].step, hits[hits.len() - 1].step]);
    let value = first.ranks.first().and_then(|&rank| run.loss.get(rank as usize)?.at(first.step));
    let others: RankSet = (0..run.ranks()).filter(|&rank| !first.ranks.contains(&(rank as u32))).collect();
    let contrast = if others.is_empty() { ", and then recovered".to_owned() } else { format!("; {others} did not") };
    Finding {
        kind: "bad-batch",
        level: Level::Warning,
        ranks: first.ranks.clone(),
        steps,
        evidence: format!(
            "{} had {} loss at {}{contrast}",
            RankSet::from(&first.ranks[..]),
            if value.is_some_and(f32::is_infinite) { "an infinite" } else { "a nan" },
            step_range(steps)
        ),
        advice: "No loss scale can help. Check those rows for nan, inf or values beyond the precision's range.",
    }
}
