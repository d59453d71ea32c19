//! Replicas whose weights differ.

use std::collections::{BTreeMap, VecDeque};

use rankbook_events::{RankSet, RunSetup};

use super::ledger::{Handle, Ledger};
use super::{Finding, Kind};
use crate::text::count;

/// Of one rank, the checksums that wait for the other ranks'.
const MAX_WAITING: usize = 256;

type Hashes = Vec<(String, u64)>;

pub(super) struct Detector {
    /// By step and then by rank. A step can be checked several times, as by calls of `run` that fail.
    waiting: BTreeMap<u64, BTreeMap<u32, VecDeque<Hashes>>>,
    ranks: usize,
    last_equal: Option<u64>,
    open: Option<Handle>,
}

impl Detector {
    pub(super) fn new(setup: &RunSetup) -> Self {
        Self { waiting: BTreeMap::new(), ranks: setup.ranks as usize, last_equal: None, open: None }
    }

    pub(super) fn take(&mut self, rank: u32, step: u64, hashes: Hashes, ledger: &mut Ledger) {
        let by_rank = self.waiting.entry(step).or_default();
        by_rank.entry(rank).or_default().push_back(hashes);
        if by_rank.len() == self.ranks {
            let all: Vec<Hashes> = by_rank.values_mut().filter_map(VecDeque::pop_front).collect();
            by_rank.retain(|_, queue| !queue.is_empty());
            self.waiting.retain(|&later, by_rank| later >= step && !by_rank.is_empty());
            self.compare(step, all, ledger);
        } else if self.waiting.len() > MAX_WAITING {
            self.waiting.pop_first();
        }
    }

    fn compare(&mut self, step: u64, all: Vec<Hashes>, ledger: &mut Ledger) {
        let mut sides = RankSet::group(all.into_iter().enumerate());
        // The most ranks, and of equals the first, are taken to be right.
        sides.sort_by_key(|(ranks, _)| std::cmp::Reverse(ranks.len()));
        let ([(usual_ranks, usual), rest @ ..], None) = (&sides[..], self.open.filter(|_| sides.len() > 1)) else {
            return self.open.into_iter().for_each(|open| ledger.extend(open, step));
        };
        let Some((_, example)) = rest.first() else {
            (self.last_equal, self.open) = (Some(step), None);
            return;
        };
        let ranks: RankSet = rest.iter().flat_map(|(ranks, _)| ranks.iter()).collect();
        let mut tensors = example.iter().chain(usual).filter(|it| !usual.contains(it) || !example.contains(it));
        let tensor = tensors.next().map(|(name, _)| format!(", first in {name}")).unwrap_or_default();
        let before = self.last_equal.map(|equal| format!("equal at step {}; ", count(equal))).unwrap_or_default();
        let finding = Finding {
            kind: Kind::ReplicaDrift,
            ranks: ranks.iter().map(|rank| rank as u32).collect(),
            steps: [step; 2],
            evidence: format!("{before}the weights of {ranks} differ from those of {usual_ranks}{tensor}"),
            advice: format!(
                "Look for an :on cell or an `if rank()` that changed them, and {}.",
                self.last_equal
                    .map_or("load the same on every rank".to_owned(), |equal| format!("run :rewind {equal}"))
            ),
        };
        self.open = Some(ledger.raise(step, finding));
    }
}
