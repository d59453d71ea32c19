//! Detects `same-data`: ranks that should each have their own rows, but train on the same ones.

use std::collections::{BTreeMap, BTreeSet};

use rankbook_events::layers::COMPARED_STEPS;
use rankbook_events::{RankSet, RunSetup};

use super::{Detector, Finding, FindingLog, Kind};
use crate::aggregator::MergedStep;

/// A hash that hardly changes from step to step may be equal on all ranks by chance, as the loss of a zero layer is.
const MIN_DISTINCT: usize = 4;

#[derive(Default)]
pub(super) struct SameDataDetector {
    steps: Vec<u64>,
    /// For each rank, its hashes of the rows and of the loss in those steps.
    hashes: BTreeMap<u32, [Vec<u64>; 2]>,
}

impl Detector for SameDataDetector {
    fn new(_setup: &RunSetup) -> Self {
        Self::default()
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        if step.input_hashes.is_empty() || self.steps.len() as u64 == COMPARED_STEPS {
            return;
        }
        self.steps.push(step.step);
        for (rank, new) in &step.input_hashes {
            self.hashes.entry(*rank).or_default().iter_mut().zip(new).for_each(|(known, new)| known.extend(new));
        }
        if (self.steps.len() as u64) < COMPARED_STEPS {
            return;
        }
        let found =
            ["the same rows", "the same loss, to the last bit,"].into_iter().enumerate().find_map(|(kind, what)| {
                let varies =
                    |all: &Vec<u64>| all.len() == self.steps.len() && BTreeSet::from_iter(all).len() >= MIN_DISTINCT;
                let by_rank = self.hashes.iter().map(|(rank, both)| (*rank as usize, &both[kind]));
                let groups = RankSet::group(by_rank.filter(|(_, all)| varies(all)));
                Some((groups.into_iter().map(|(ranks, _)| ranks).find(|ranks| ranks.len() > 1)?, what))
            });
        let Some((ranks, what)) = found else { return };
        let advice = match log.has_kernel {
            true => {
                "Take the rows from the trainer's Loader, which gives each rank its own, or make them depend on rank()."
            }
            false => "Give the DataLoader a DistributedSampler, or make the rows or their seed depend on the rank.",
        };
        let finding = Finding {
            kind: Kind::SameData,
            evidence: format!("{ranks} had {what} in each of {COMPARED_STEPS} steps, so they repeat each other's work"),
            ranks: ranks.iter().map(|rank| rank as u32).collect(),
            steps: [self.steps[0], step.step],
            advice: advice.to_owned(),
        };
        log.raise(step.step, finding);
    }
}
