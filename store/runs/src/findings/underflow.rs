//! Detects `underflow`: gradients that are too small for f16.

use std::collections::BTreeMap;

use rankbook_events::RunSetup;

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;

const MIN_UNDERFLOW_SHARE: f32 = 0.5;
const MIN_SAMPLES: usize = 3;
const F16_MAX: f32 = 65_504.0;

pub(super) struct UnderflowDetector {
    is_f16: bool,
    /// The first step and length of each tensor's streak of underflows. The key `None` means that all gradients are 0.
    streaks: BTreeMap<Option<String>, (u64, usize)>,
    open: Option<FindingId>,
}

impl Detector for UnderflowDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { is_f16: setup.precision == "f16", streaks: BTreeMap::new(), open: None }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        if !self.is_f16 || step.gradients.len() < step.by_rank.len() || step.overflow.is_some() {
            return;
        }
        let mut least = BTreeMap::<Option<&str>, f32>::new();
        let mut greatest = 0.0_f32;
        for range in step.gradients.values().flatten() {
            let share = least.entry(Some(&range.tensor)).or_insert(1.0);
            (*share, greatest) = (share.min(range.underflow), greatest.max(range.max));
        }
        least.retain(|_, share| *share >= MIN_UNDERFLOW_SHARE);
        if greatest == 0.0 && step.ranks().all(|(_, own)| own.loss != 0.0) {
            least.insert(None, 1.0);
        }
        // The gradients of a model that has fitted its rows are meant to be nearly 0.
        if log.losses.recent_fit().is_some() {
            least.clear();
        }
        let extend_streak = |tensor: &Option<&str>| {
            let tensor = tensor.map(String::from);
            let (first, count) = self.streaks.get(&tensor).copied().unwrap_or((step.step, 0));
            (tensor, (first, count + 1))
        };
        self.streaks = least.keys().map(extend_streak).collect();

        let lasting = self.streaks.iter().filter(|(_, (_, count))| *count >= MIN_SAMPLES);
        let worst = lasting.clone().map(|(tensor, (first, _))| (least[&tensor.as_deref()], tensor, *first));
        self.open = worst.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(share, tensor, first)| {
            let evidence =
                tensor.as_ref().map_or("every gradient is zero, though the loss is not".to_owned(), |tensor| {
                    let more = lasting.count() - 1;
                    let more = if more > 0 { format!(" +{more}") } else { String::new() };
                    let spare = (F16_MAX / greatest).log2().floor();
                    format!("{tensor}{more}: {:.0}% under 2^-14; {spare} bits spare", share * 100.0)
                });
            let finding = Finding {
                kind: Kind::Underflow,
                ranks: step.gradients.keys().copied().collect(),
                steps: [first, step.step],
                evidence,
                advice: "Raise the scale, make it dynamic, or use bf16.".to_owned(),
            };
            self.open.inspect(|open| log.extend(*open, step.step)).unwrap_or_else(|| log.raise(step.step, finding))
        });
    }
}
