//! The findings so far, each with the steps at which it holds.

use std::collections::{BTreeMap, BTreeSet};

use rankbook_events::RunSetup;
use serde::{Deserialize, Serialize};

use super::loss_trend::LossTrend;
use super::{Finding, Kind, pytorch_advice};
use crate::run::IMPORTED;
use crate::update::Fact;
use crate::{Note, NoteKind};

/// Later findings of a kind are dropped once it has this many.
const MAX_FINDINGS_PER_KIND: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoredFinding {
    finding: Finding,
    /// The step at which there was enough evidence to raise the finding.
    from: u64,
    /// The step at which the finding was withdrawn or replaced.
    until: Option<u64>,
}

impl StoredFinding {
    pub(crate) fn forget_output(&mut self) {
        let evidence = &mut self.finding.evidence;
        evidence.truncate(evidence.find(super::stalls::LAST_OUTPUT).unwrap_or(evidence.len()));
    }

    pub(super) fn as_of(&self, step: u64) -> Option<Finding> {
        let [first, last] = self.finding.steps;
        let holds = self.from <= step && self.until.is_none_or(|until| step < until);
        holds.then(|| Finding { steps: [first, last.min(step).max(first)], ..self.finding.clone() })
    }
}

#[derive(Clone, Copy)]
pub(super) struct FindingId(Option<usize>);

#[derive(Default)]
pub(super) struct FindingLog {
    all: Vec<StoredFinding>,
    counts: BTreeMap<Kind, usize>,
    changed: BTreeSet<usize>,
    is_pytorch: bool,
    /// Whether a kernel trains the run, so that advice may name its commands and its trainer's methods.
    pub(super) has_kernel: bool,
    pub(super) losses: LossTrend,
    notes: Vec<Note>,
}

impl FindingLog {
    pub(super) fn new(setup: &RunSetup) -> Self {
        let has_kernel = setup.pytorch.is_none() && setup.backend != IMPORTED;
        Self { is_pytorch: setup.pytorch.is_some(), has_kernel, ..Self::default() }
    }

    /// Adds a finding that a replay shows from the step `at` on.
    pub(super) fn raise(&mut self, at: u64, finding: Finding) -> FindingId {
        let count = self.counts.entry(finding.kind).or_default();
        if *count == MAX_FINDINGS_PER_KIND {
            return FindingId(None);
        }
        *count += 1;
        self.changed.insert(self.all.len());
        self.all.push(self.stored(at, finding));
        FindingId(Some(self.all.len() - 1))
    }

    /// Extends the `open` finding to `step` or, if there is none, raises one and keeps it there.
    pub(super) fn raise_or_extend(&mut self, open: &mut Option<FindingId>, step: u64, new: impl FnOnce() -> Finding) {
        match open {
            Some(id) => self.extend(*id, step),
            None => *open = Some(self.raise(step, new())),
        }
    }

    /// Returns whether a finding of this kind covers `step`.
    pub(super) fn covers(&self, kind: Kind, step: u64) -> bool {
        self.all.iter().any(|it| it.finding.kind == kind && it.until.is_none() && it.finding.steps[1] >= step)
    }

    pub(super) fn keep_rows(&mut self, step: u64, rank: u32, rows: &[u32]) {
        self.notes.push(Note { step, kind: NoteKind::Rows { rank, rows: rows.to_vec() }, text: String::new() });
    }

    /// Makes `last` the finding's last step.
    pub(super) fn extend(&mut self, id: FindingId, last: u64) {
        self.change(id, |stored| stored.finding.steps[1] = last);
    }

    pub(super) fn withdraw(&mut self, id: FindingId, at: u64) {
        self.change(id, |stored| stored.until = Some(at));
    }

    /// Replaces the finding, as if it had been raised in this form in the first place.
    pub(super) fn rewrite(&mut self, id: FindingId, at: u64, finding: Finding) {
        let new = self.stored(at, finding);
        self.change(id, |stored| *stored = new);
    }

    pub(super) fn take_changes(&mut self) -> Vec<Fact> {
        let changed = std::mem::take(&mut self.changed);
        let findings = changed.into_iter().map(|index| Fact::StoredFinding(index, self.all[index].clone()));
        findings.chain(self.notes.drain(..).map(Fact::Note)).collect()
    }

    fn stored(&self, from: u64, mut finding: Finding) -> StoredFinding {
        if self.is_pytorch
            && let Some(advice) = pytorch_advice::for_finding(&finding)
        {
            finding.advice = advice;
        }
        StoredFinding { finding, from, until: None }
    }

    fn change(&mut self, FindingId(index): FindingId, edit: impl FnOnce(&mut StoredFinding)) {
        if let Some(index) = index {
            edit(&mut self.all[index]);
            self.changed.insert(index);
        }
    }
}
