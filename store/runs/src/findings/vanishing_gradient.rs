//! Detects `vanishing-gradient`: gradients that shrink from each layer to the one before, until the first get none.

use rankbook_events::RunSetup;

use super::not_learning::Streak;
use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;
use crate::layers::{Squares, grouped, layer_of};
use crate::statistics::median;
use crate::text::number;

/// The layers are split by depth into this many parts, each of which must have larger gradients than the one before.
const PARTS: usize = 4;
/// Every gradient of the first part is this many times smaller than the median of the last.
const FACTOR: f32 = 1000.0;

pub(super) struct VanishingDetector {
    ranks: u32,
    /// The models of a hand-written step have no common order of depth.
    is_one_model: bool,
    streak: Option<Streak>,
    open: Option<FindingId>,
}

impl Detector for VanishingDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { ranks: setup.ranks, is_one_model: !setup.by_hand, streak: None, open: None }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        if step.layers.is_empty() || !self.is_one_model {
            return;
        }
        let mut layers = Vec::from_iter(grouped(&step.layers, layer_of));
        layers.sort_by_key(|(_, tensors)| tensors.iter().map(|it| it.depth).min());
        let norms = Vec::from_iter(layers.iter().map(|(_, all)| Squares::of(all.iter().copied()).gradient_norm()));
        // A model that has halved its loss is learning, whatever its gradients.
        if !vanishes(&norms) || log.losses.has_fallen_to(0.5) {
            (self.streak, self.open) = (None, None);
            return;
        }
        let streak = *self.streak.insert(Streak::extended(self.streak, step.step));
        if streak.has_lasted() {
            let at_depth = |depth: usize| format!("{} in {}", number(norms[depth]), layers[depth].0);
            let [last, middle, first] = [norms.len() - 1, norms.len() / 2, 0].map(at_depth);
            log.raise_or_extend(&mut self.open, step.step, || Finding {
                kind: Kind::VanishingGradient,
                ranks: (0..self.ranks).collect(),
                steps: [streak.first, step.step],
                evidence: format!("the gradient's norm falls from {last} to {middle}, and to {first}"),
                advice: "Add residual connections or normalisation layers, or use ReLU in place of sigmoid or tanh."
                    .to_owned(),
            });
        }
    }
}

/// `norms` go from the first layer to the last. A gradient of exactly 0 has been cut off, which is another fault.
fn vanishes(norms: &[f32]) -> bool {
    if norms.len() < PARTS || norms.contains(&0.0) {
        return false;
    }
    let part = |index: usize| norms[index * norms.len() / PARTS..(index + 1) * norms.len() / PARTS].to_vec();
    let medians = Vec::from_iter((0..PARTS).filter_map(|index| median(&mut part(index))));
    medians.is_sorted_by(|a, b| 2.0 * a < *b) && part(0).iter().all(|norm| norm * FACTOR < medians[PARTS - 1])
}
