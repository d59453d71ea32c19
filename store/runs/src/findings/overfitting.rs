//! Detects `overfitting`: a held-out loss that rises while the training loss falls.

use std::collections::BTreeMap;

use rankbook_events::{Event, RunSetup, series};

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;
use crate::evaluations::{has_word, is_evaluation, is_lower_better};
use crate::text::{count, number};

/// The held-out loss is above its best by this share, and the training loss is below what it was by as much.
const MARGIN: f32 = 0.1;
/// The rise is also this share of the first training loss, since a small loss varies by more than `MARGIN` by chance.
const MIN_RISE: f32 = 0.05;
/// That holds in this many evaluations in a row.
const EVALUATIONS: usize = 3;

struct Metric {
    /// The rank whose values are followed, which is the first to give one.
    rank: u32,
    /// The best value so far, with its step and the training loss then.
    best: (f32, u64, f32),
    last_step: u64,
    /// The number of evaluations since the best one, and how many of the last in a row were far above it.
    since_best: usize,
    far_above: usize,
    open: Option<FindingId>,
}

#[derive(Default)]
pub(super) struct OverfittingDetector {
    ranks: u32,
    /// The values that wait until the training loss of their step is known.
    waiting: Vec<(u64, u32, String, f32)>,
    /// A moving average of the training loss.
    training_loss: Option<f32>,
    metrics: BTreeMap<String, Metric>,
}

impl Detector for OverfittingDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { ranks: setup.ranks, ..Self::default() }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        if let Some(loss) = step.mean_loss().map(|loss| loss as f32).filter(|loss| loss.is_finite()) {
            self.training_loss = Some(self.training_loss.map_or(loss, |average| average + (loss - average) * 0.1));
        }
        self.take_until(step.step, log);
    }

    fn on_event(&mut self, rank: u32, last_step: u64, event: &Event, log: &mut FindingLog) {
        match event {
            Event::Evaluated { step, name, value } => {
                self.waiting.push((*step, rank, format!("{}{name}", series::EVALUATIONS), *value))
            }
            // A kernel's loss logs values of its training rows, whatever they are called.
            Event::Logged { step, name, value, .. } if !log.has_kernel && is_evaluation(name) => {
                self.waiting.push((*step, rank, name.clone(), *value))
            }
            Event::LossReplaced { .. } => self.metrics.clear(),
            _ => return,
        }
        self.take_until(last_step, log);
    }
}

impl OverfittingDetector {
    fn take_until(&mut self, last: u64, log: &mut FindingLog) {
        for (step, rank, name, value) in Vec::from_iter(self.waiting.extract_if(.., |(step, ..)| *step <= last)) {
            if let Some((training, is_lower)) =
                self.training_loss.zip(is_lower_better(&name)).filter(|_| value.is_finite())
            {
                self.observe(name, rank, (if is_lower { value } else { -value }, step, training), log);
            }
        }
    }

    /// A lower value is better here.
    fn observe(&mut self, name: String, rank: u32, now: (f32, u64, f32), log: &mut FindingLog) {
        // A model whose accuracy still improves is getting better, though it grows too sure of its mistakes.
        let improves =
            |(other, it): (&String, &Metric)| is_lower_better(other) == Some(false) && it.since_best < EVALUATIONS;
        let is_improving = self.metrics.iter().any(improves);
        let new = Metric { rank, best: now, last_step: now.1, since_best: 0, far_above: 0, open: None };
        let metric = self.metrics.entry(name.clone()).or_insert(new);
        let ((value, step, training), (best, best_step, training_then)) = (now, metric.best);
        if metric.rank != rank || std::mem::replace(&mut metric.last_step, step) == step {
            return;
        } else if value < best {
            (metric.best, metric.since_best, metric.far_above) = (now, 0, 0);
            metric.open.take().into_iter().for_each(|id| log.withdraw(id, step));
            return;
        }
        metric.since_best += 1;
        let least_rise = (MARGIN * best.abs()).max(MIN_RISE * log.losses.first.unwrap_or(0.0).abs());
        let has_parted = value > best + least_rise && training < training_then - MARGIN * training_then.abs();
        metric.far_above = if has_parted { metric.far_above + 1 } else { 0 };
        if metric.far_above < EVALUATIONS || is_improving || !has_word(&name, &["loss"]) {
            return;
        }
        let stop = match log.has_kernel {
            true => format!("Add .stop_early(Best::lowest({name:?}), 2), and .keep_best to save that model."),
            false => "Stop there, or keep that checkpoint.".to_owned(),
        };
        let [best, value, training_then, training] = [best, value, training_then, training].map(number);
        log.raise_or_extend(&mut metric.open, step, || Finding {
            kind: Kind::Overfitting,
            ranks: (0..self.ranks).collect(),
            steps: [best_step, step],
            evidence: format!(
                "{name} rose from {best} to {value}, while the training loss fell from {training_then} to {training}"
            ),
            advice: format!("The held-out loss was best at step {}. {stop}", count(best_step)),
        });
    }
}
