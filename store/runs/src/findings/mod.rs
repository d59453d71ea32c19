//! What a run's overflows mean. A finding is a pure function of the events up to a step.

mod bad_batch;
mod routine_overflow;
mod scale_collapse;

use std::collections::BTreeSet;

use rankbook_events::Overflow;
use serde::Serialize;

use crate::Run;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warning,
    Note,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub level: Level,
    pub ranks: Vec<u32>,
    /// The first and the last.
    pub steps: [u64; 2],
    pub evidence: String,
    pub advice: &'static str,
}

/// The worst first, and then the earliest.
pub fn until(run: &Run, step: u64) -> Vec<Finding> {
    let mut findings = scale_collapse::find(run, step);
    findings.extend(routine_overflow::find(run, step, &findings));
    findings.extend(bad_batch::find(run, step));
    findings.sort_by_key(|finding| (finding.level, finding.steps));
    findings
}

fn ranks_of<'a>(overflows: impl IntoIterator<Item = &'a Overflow>) -> Vec<u32> {
    let ranks: BTreeSet<u32> = overflows.into_iter().flat_map(|overflow| overflow.ranks.iter().copied()).collect();
    ranks.into_iter().collect()
}
