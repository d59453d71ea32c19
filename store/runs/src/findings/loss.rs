//! Detects `bad-batch`, a loss that spikes and recovers, `diverged`, a loss that stays high, and `unstable`, a loss that
//! spikes after it had fallen to 0.

use std::collections::VecDeque;

use rankbook_events::{Event, RankSet, RunSetup, layers, spike};

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;
use crate::statistics::median;
use crate::text::{count, number};

/// Before this many steps, only a loss that is not finite counts as a spike.
const WARM_UP: usize = spike::WINDOW / 2;
/// A spike on every rank is a bad batch only if it is gone this many steps later. Otherwise the model is at fault.
const RECOVERY_STEPS: u64 = 3;
const DIVERGED_STEPS: usize = 10;
/// A `:set` within this many steps before a divergence is taken for its cause.
const SETTING_STEPS: u64 = 100;
const MAX_ROW_BYTES: usize = 24;
const MAX_RANKS_WITH_ROWS: usize = 8;
/// Jumps of the gradients lead up to a spike if there are at most this many steps between them.
const JUMP_GAP: u64 = 3;

pub(crate) const UNSTABLE_ADVICE: &str = "The model had fitted its training rows, and Adam is unstable once the gradients are \
    that small. Train for fewer steps, or raise the optimizer's eps to 1e-4.";

#[derive(Default)]
pub(super) struct LossDetector {
    /// In a hand-written step the loss may rise, so only a loss that is not finite is a fault.
    may_rise: bool,
    /// The least rise that is a spike: the larger of `spike::MIN_JUMP` and the magnitude of the first finite loss.
    pub(super) unit: Option<f32>,
    /// Each `:set`, with the step after which it came.
    settings: Vec<(u64, String)>,
    /// The finite losses of the last steps, the newest last.
    recent: VecDeque<Vec<f32>>,
    /// The lowest median loss of any 10 steps in a row.
    lowest: Option<f32>,
    /// Spikes on every rank at once, which become bad batches if the loss recovers.
    pending_spikes: VecDeque<Finding>,
    /// The newest bad batches, which a divergence may still replace.
    bad_batches: VecDeque<(FindingId, Finding)>,
    /// The first step and the length of the current streak of steps in which most ranks' losses are high.
    rise: Option<(u64, usize)>,
    /// The jumps that led up to that streak, and whether it began with a loss that was not finite.
    start_of_rise: (String, bool),
    diverged: Option<FindingId>,
    /// The finding for the spikes since the model had fitted its rows at this step.
    unstable: Option<(u64, FindingId)>,
    /// The last step in which gradients have jumped, and a description of the first of the jumps that led up to it.
    jumps: Option<(u64, String)>,
}

impl Detector for LossDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { may_rise: setup.by_hand, ..Self::default() }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        let mut finite = step.finite_losses();
        self.unit = self.unit.or_else(|| median(&mut finite).map(|first| first.abs().max(spike::MIN_JUMP)));
        self.note_jumps(step);
        self.look_for_divergence(step, log);
        if self.diverged.is_none() {
            self.look_for_bad_batch(step, &finite, log);
        }

        self.recent.push_back(finite);
        self.recent.drain(..self.recent.len().saturating_sub(spike::WINDOW));
        if self.lowest.is_none() || self.recent.len() >= DIVERGED_STEPS {
            let level =
                median(&mut self.recent.iter().rev().take(DIVERGED_STEPS).flatten().copied().collect::<Vec<_>>());
            self.lowest = self.lowest.into_iter().chain(level).reduce(f32::min);
        }
    }

    fn on_event(&mut self, _rank: u32, _last_step: u64, event: &Event, _log: &mut FindingLog) {
        if let Event::Set { after_step, text } = event {
            self.settings.push((*after_step, text.clone()));
        }
    }
}

impl LossDetector {
    fn note_jumps(&mut self, step: &MergedStep) {
        let earlier = self.jumps.take().filter(|(last, _)| last + JUMP_GAP >= step.step);
        let mut jumps = Vec::from_iter(&step.gradient_jumps);
        jumps.sort_by(|a, b| b.1.total_cmp(&a.1));
        let named =
            jumps.iter().take(layers::MAX_JUMPS).map(|(tensor, factor)| format!("{tensor} ({}×)", number(*factor)));
        let named = Vec::from_iter(named).join(", ");
        self.jumps = match earlier {
            _ if jumps.is_empty() => earlier,
            Some((_, first)) => Some((step.step, first)),
            None => Some((step.step, format!("; the gradients jumped first at step {}, in {named}", count(step.step)))),
        };
    }

    fn first_jumps(&self) -> String {
        self.jumps.as_ref().map(|(_, first)| first.clone()).unwrap_or_default()
    }

    /// Raises `unstable` in place of a bad batch if the model had fitted its rows, and says whether it has.
    fn blames_the_optimizer(&mut self, step: u64, spike: f32, ranks: &[u32], log: &mut FindingLog) -> bool {
        let fit = log.losses.recent_fit().filter(|_| spike.is_finite() && log.losses.was_rising());
        let Some((fitted_at, lowest)) = fit else { return false };
        let mut open = self.unstable.filter(|(known, _)| *known == fitted_at).map(|(_, id)| id);
        let (lowest, spike, at) = (number(lowest), number(spike), count(fitted_at));
        log.raise_or_extend(&mut open, step, || Finding {
            kind: Kind::Unstable,
            ranks: ranks.to_vec(),
            steps: [step; 2],
            evidence: format!(
                "the loss had fallen to {lowest} by step {at}, and then rose to {spike}{}",
                self.first_jumps()
            ),
            advice: UNSTABLE_ADVICE.to_owned(),
        });
        self.unstable = open.map(|id| (fitted_at, id));
        true
    }

    fn look_for_divergence(&mut self, step: &MergedStep, log: &mut FindingLog) {
        let limit = self
            .lowest
            .zip(self.unit)
            .filter(|_| !self.may_rise)
            .map_or(f32::MAX, |(lowest, unit)| lowest + unit / 2.0);
        let high = step.ranks_with_loss().filter(|(_, own)| !own.loss.is_finite() || own.loss > limit);
        if high.clone().count() * 2 <= step.ranks_with_loss().count() {
            (self.rise, self.diverged) = (None, None);
            return;
        }
        if self.rise.is_none() {
            self.start_of_rise = (self.first_jumps(), high.clone().any(|(_, own)| !own.loss.is_finite()));
        }
        let (first, count) = self.rise.get_or_insert((step.step, 0));
        *count += 1;
        if let Some(id) = self.diverged {
            log.extend(id, step.step);
        } else if *count == DIVERGED_STEPS {
            let mut losses: Vec<f32> =
                high.clone().map(|(_, own)| if own.loss.is_nan() { f32::NAN } else { own.loss }).collect();
            let now = median(&mut losses).map_or_else(String::new, number);
            let from = self.lowest.map(|lowest| format!("from {} ", number(lowest))).unwrap_or_default();
            let decided = step.decision.map(|it| format!("; lr {}, grad_norm {}", number(it.lr), number(it.grad_norm)));
            let setting = self.settings.iter().rfind(|(after, _)| after < first);
            // A step's loss comes from the update of the step before it, so the rewind must undo that one too.
            let recent_setting = setting.map(|(after, _)| *after).filter(|after| after + SETTING_STEPS >= *first);
            let good_step = recent_setting.unwrap_or(u64::MAX).min(first.saturating_sub(2));
            let setting = setting.map(|(after, text)| format!("; {text} after step {after}")).unwrap_or_default();
            let (jumps, began_not_finite) = &self.start_of_rise;
            let advice = if !log.losses.has_updated {
                format!("No update has been made, so the learning rate is not the cause. Run :inspect {first}.")
            } else if let Some(jump) = log
                .losses
                .sudden_jump_before(*first)
                .filter(|_| recent_setting.is_none() && !log.covers(Kind::RateTooHigh, 0))
            {
                format!(
                    "It began with a sudden jump of the gradients. Run :inspect {jump}, which tells whether a row is at fault."
                )
            } else if *began_not_finite && recent_setting.is_none() && !log.covers(Kind::RateTooHigh, 0) {
                format!("The loss had not risen before. Run :inspect {first}, which names the cause.")
            } else {
                format!("Run :rewind {good_step}, and lower the learning rate or clip the norm.")
            };
            let finding = Finding {
                kind: Kind::Diverged,
                ranks: high.map(|(rank, _)| rank).collect(),
                steps: [*first, step.step],
                evidence: format!("the loss went {from}to {now}{}{setting}{jumps}", decided.unwrap_or_default()),
                advice,
            };
            let replaced = self.bad_batches.drain(..).filter(|(_, bad)| bad.steps[1] >= *first);
            replaced.for_each(|(id, _)| log.withdraw(id, step.step));
            self.pending_spikes.clear();
            self.diverged = Some(log.raise(step.step, finding));
        }
    }

    fn look_for_bad_batch(&mut self, step: &MergedStep, finite: &[f32], log: &mut FindingLog) {
        let limit = self.spike_limit(finite);
        let (spiking, normal): (Vec<_>, Vec<_>) =
            step.ranks_with_loss().partition(|(_, own)| !own.loss.is_finite() || own.loss > limit);
        if let Some(earlier) =
            self.pending_spikes.pop_front_if(|earlier| earlier.steps[0] + RECOVERY_STEPS <= step.step)
            && spiking.is_empty()
        {
            self.raise_bad_batch(step.step, earlier, log);
        }
        let Some((first_rank, example)) = spiking.first() else { return };
        let usual = median(&mut normal.iter().map(|(_, own)| own.loss).collect::<Vec<_>>());
        // If the other ranks are only just under the limit, the whole model has moved, and no rank's rows stand out.
        if usual.is_some_and(|usual| example.loss - usual < self.unit.unwrap_or(spike::MIN_JUMP) / 2.0)
            && example.loss.is_finite()
        {
            return;
        }
        let ranks: Vec<u32> = spiking.iter().map(|(rank, _)| *rank).collect();
        if self.blames_the_optimizer(step.step, example.loss, &ranks, log) {
            return;
        }
        step.rows
            .iter()
            .filter(|(rank, _)| ranks.contains(rank))
            .take(MAX_RANKS_WITH_ROWS)
            .for_each(|(rank, rows)| log.keep_rows(step.step, *rank, rows));
        let contrast = match usual {
            Some(usual) => {
                let others: RankSet = normal.iter().map(|(rank, _)| *rank as usize).collect();
                format!(", against {} on {others}", number(usual))
            }
            None => ", and then recovered".to_owned(),
        };
        let rows = step.rows.get(first_rank).map(|rows| describe_rows(*first_rank, rows)).unwrap_or_default();
        let finding = Finding {
            kind: Kind::BadBatch,
            evidence: format!(
                "{} had a loss of {}{contrast}{rows}{}",
                RankSet::from(&ranks[..]),
                number(example.loss),
                self.first_jumps()
            ),
            ranks,
            steps: [step.step; 2],
            advice: format!(
                "Run :inspect {}, which tells whether the rows, the precision or the model is at fault.",
                step.step
            ),
        };
        if normal.is_empty() {
            self.pending_spikes.push_back(finding)
        } else {
            self.raise_bad_batch(step.step, finding, log)
        }
    }

    fn raise_bad_batch(&mut self, at: u64, finding: Finding, log: &mut FindingLog) {
        match self.bad_batches.back_mut() {
            Some((id, last)) if last.ranks == finding.ranks && last.steps[1] + 1 == finding.steps[0] => {
                last.steps[1] += 1;
                log.extend(*id, last.steps[1]);
            }
            _ => self.bad_batches.push_back((log.raise(at, finding.clone()), finding)),
        }
        self.bad_batches.drain(..self.bad_batches.len().saturating_sub(DIVERGED_STEPS));
    }

    /// The loss above which a rank has a spike, by the rule in [`spike`].
    fn spike_limit(&self, losses: &[f32]) -> f32 {
        let earlier = self.recent.iter().flatten().copied();
        let unit = self.unit.unwrap_or(spike::MIN_JUMP);
        // Usually no loss is even one unit above the lowest, and that case needs no sorting.
        let least = earlier.clone().fold(f32::INFINITY, f32::min);
        if self.may_rise || self.recent.len() < WARM_UP || losses.iter().all(|loss| *loss <= least + unit) {
            return f32::MAX;
        }
        let mut earlier: Vec<f32> = earlier.collect();
        let Some(middle) = median(&mut earlier) else { return f32::MAX };
        earlier.iter_mut().for_each(|loss| *loss = (*loss - middle).abs());
        middle + unit.max(spike::DEVIATIONS * median(&mut earlier).unwrap_or(0.0))
    }
}

fn describe_rows(rank: u32, rows: &[u32]) -> String {
    let numbers = RankSet::from(rows).numbers();
    match numbers.get(..MAX_ROW_BYTES).and_then(|start| start.rsplit_once(", ")) {
        Some((listed, _)) => format!("; rank {rank} had {} rows, among them {listed}", rows.len()),
        None => format!("; rank {rank} had rows {numbers}"),
    }
}
