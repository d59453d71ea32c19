//! Detects `broadcast`: a loss that combines every prediction with every target, because their shapes differ.

use rankbook_events::{Event, RunSetup};

use super::{Detector, Finding, FindingLog, Kind};

pub(super) struct BroadcastDetector {
    ranks: u32,
}

impl Detector for BroadcastDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { ranks: setup.ranks }
    }

    fn on_event(&mut self, _rank: u32, _last_step: u64, event: &Event, log: &mut FindingLog) {
        let Event::Broadcast { step, rows, operation } = event else { return };
        let line = operation.line.as_ref().map(|line| format!(" in {line}")).unwrap_or_default();
        let finding = Finding {
            kind: Kind::Broadcast,
            ranks: (0..self.ranks).collect(),
            steps: [*step; 2],
            evidence: format!(
                "{}{line} combines the shapes [{rows}, 1] and [{rows}] into [{rows}, {rows}], so each row's prediction \
                 meets every other row's target",
                operation.name
            ),
            advice: format!(
                "Call .squeeze(1) on the [{rows}, 1] tensor. If you mean every pair, call .unsqueeze(0) on the other."
            ),
        };
        log.raise(*step, finding);
    }
}
