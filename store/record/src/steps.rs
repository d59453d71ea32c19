//! Joins the ranks' reports of a step into events. No rank knows the gradient's norm or an overflow's origin alone.

use std::collections::{HashSet, VecDeque};

use rankbook_events::layers::{COMPARED_STEPS, TensorSample};
use rankbook_events::{CallId, Collective, Decision, Event, GradientRange, Lane, Origin, Overflow, ScaleChange, Step};

use crate::messages::{Float, LayerReport, StepReport};

/// A rank that is this many steps behind another is no longer waited for.
const MAX_WAITING_STEPS: usize = 20_000;

pub(crate) struct Steps {
    /// The count of steps that the run has taken over from its parent. A rank counts from its own start.
    pub(crate) offset: u64,
    ranks: Vec<RankSteps>,
    /// Whether the optimizer has used a gradient that was not finite, in the last step.
    is_spoiled: bool,
}

#[derive(Default)]
struct RankSteps {
    waiting: VecDeque<StepReport>,
    last: u64,
    has_ended: bool,
}

impl Steps {
    pub(crate) fn new(ranks: u32) -> Self {
        Self { offset: 0, ranks: (0..ranks).map(|_| RankSteps::default()).collect(), is_spoiled: false }
    }

    pub(crate) fn add(&mut self, rank: u32, report: StepReport) {
        let own = &mut self.ranks[rank as usize];
        own.last = report.step;
        own.waiting.push_back(report);
    }

    pub(crate) fn last_of(&self, rank: u32) -> u64 {
        self.ranks[rank as usize].last + self.offset
    }

    /// No step waits for this rank from now on.
    pub(crate) fn release(&mut self, rank: u32) {
        self.ranks[rank as usize].has_ended = true;
    }

    pub(crate) fn is_drained(&self, rank: u32) -> bool {
        self.ranks[rank as usize].waiting.is_empty()
    }

    /// Returns each rank's events of the next step, once every rank has come that far.
    pub(crate) fn take_whole(&mut self) -> Option<Vec<(u32, Vec<Event>)>> {
        let is_awaited = self.ranks.iter().any(|own| own.waiting.is_empty() && !own.has_ended);
        if is_awaited && self.ranks.iter().all(|own| own.waiting.len() < MAX_WAITING_STEPS) {
            return None;
        }
        let number = self.ranks.iter().filter_map(|own| Some(own.waiting.front()?.step)).min()?;
        let reports: Vec<(u32, StepReport)> = (0..)
            .zip(&mut self.ranks)
            .filter_map(|(rank, own)| Some((rank, own.waiting.pop_front_if(|it| it.step == number)?)))
            .collect();
        let step = number + self.offset;
        let mut shared = self.events_of_all(step, &reports);
        let events = |(rank, report)| (rank, [std::mem::take(&mut shared), events_of_rank(step, report)].concat());
        Some(reports.into_iter().map(events).collect())
    }

    fn events_of_all(&mut self, step: u64, reports: &[(u32, StepReport)]) -> Vec<Event> {
        let first = &reports[0].1;
        let scale = first.scale.map_or(1.0, |scale| scale.used.0);
        let updated = !first.scale.is_some_and(|scale| scale.is_skipped);
        let mut events = vec![Event::Decision(Decision {
            step,
            updated,
            loss_scale: scale as f32,
            lr: first.lr.map_or(f32::NAN, |lr| lr.0 as f32),
            grad_norm: (gradient_norm(reports) / scale) as f32,
        })];
        let tensors = Some(layer_samples(reports, scale)).filter(|tensors| updated && !tensors.is_empty());
        events.extend(tensors.map(|tensors| Event::Layers { step, tensors }));
        let overflow = overflow(step, reports, !updated).filter(|_| !updated || first.scale.is_none());
        // Once the weights are NaN every step overflows, and only the first says anything about the cause.
        let was_spoiled = std::mem::replace(&mut self.is_spoiled, updated && overflow.is_some());
        events.extend(overflow.filter(|_| !was_spoiled).map(Event::Overflow));
        let change = first.scale.filter(|it| it.next.0 != scale);
        events.extend(
            change.map(|it| Event::ScaleChange(ScaleChange { step, from: scale as f32, to: it.next.0 as f32 })),
        );
        events
    }
}

fn gradient_norm(reports: &[(u32, StepReport)]) -> f64 {
    let all: Vec<_> = reports.iter().filter_map(|(_, report)| report.gradients.as_ref()).collect();
    let Some(first) = all.first() else { return f64::NAN };
    // Plain gradients that agree on all ranks are replicas. If they differ, each rank has its own part of the model.
    let are_replicas = all.iter().all(|it| (it.squares.0 - first.squares.0).abs() <= 1e-5 * first.squares.0);
    let plain = if are_replicas { first.squares.0 } else { all.iter().map(|it| it.squares.0).sum() };
    (plain + all.iter().map(|it| it.shard_squares.0).sum::<f64>()).sqrt()
}

/// Returns each rank's share of each parameter. Parts with the same name and the same norms are taken for replicas.
fn layer_samples(reports: &[(u32, StepReport)], scale: f64) -> Vec<TensorSample> {
    let mut seen = HashSet::new();
    let is_new = |it: &&LayerReport| {
        let weights = it.weight_and_update_norms.map(|[weights, _]| weights.0.to_bits());
        it.replicas.is_some() || seen.insert((it.tensor.clone(), weights))
    };
    let share = |it: &LayerReport| {
        let squares = |norm: f64| norm * norm / f64::from(it.replicas.unwrap_or(1));
        TensorSample {
            tensor: it.tensor.clone(),
            depth: it.depth,
            lr: it.lr.0 as f32,
            gradient_squares: squares(it.gradient_norm.0 / scale),
            weight_and_update_squares: it.weight_and_update_norms.map(|norms| norms.map(|norm| squares(norm.0))),
        }
    };
    reports.iter().flat_map(|(_, report)| &report.layers).filter(is_new).map(share).collect()
}

fn overflow(step: u64, reports: &[(u32, StepReport)], is_skipped: bool) -> Option<Overflow> {
    fn not_finite(report: &StepReport) -> &[String] {
        report.gradients.as_ref().map_or(&[], |gradients| &gradients.not_finite)
    }
    let tensors = reports.iter().map(|(_, report)| not_finite(report)).max_by_key(|names| names.len())?.to_vec();
    if tensors.is_empty() && !is_skipped {
        return None;
    }
    type Test = fn(&StepReport) -> bool;
    let tests: [(Origin, Test); 3] = [
        (Origin::Forward, |it| it.loss.is_some_and(|loss| !loss.0.is_finite())),
        (Origin::Backward, |it| !it.sum_before_reduction.map_or(not_finite(it).is_empty(), |sum| sum.0.is_finite())),
        (Origin::Reduce, |_| true),
    ];
    tests.into_iter().find_map(|(origin, fails)| {
        let ranks: Vec<u32> = reports.iter().filter(|(_, report)| fails(report)).map(|(rank, _)| *rank).collect();
        (!ranks.is_empty()).then(|| Overflow { step, ranks, tensors: tensors.clone(), origin })
    })
}

fn events_of_rank(step: u64, report: StepReport) -> Vec<Event> {
    let mut events = Vec::new();
    for call in report.calls {
        events.push(Event::Collective(Collective {
            step: call.is_in_step.then_some(step),
            op: call.op,
            id: CallId { group: call.group, lane: Lane::Model, sequence: call.sequence },
            tag: 0,
            leader: call.is_leader,
            bytes: call.bytes,
            duration_ns: call.duration_ns,
        }));
    }
    if !report.checksums.is_empty() {
        let hashes = report.checksums.into_iter().map(|(name, sum)| (name, sum as u64)).collect();
        events.push(Event::Checksums { step: step - 1, hashes });
    }
    if let Some(gradients) = report.gradients.filter(|it| !it.ranges.is_empty()) {
        let range = |(tensor, Float(max), underflow)| GradientRange { tensor, max: max as f32, underflow };
        events.push(Event::Gradients { step, ranges: gradients.ranges.into_iter().map(range).collect() });
    }
    if !report.gradient_jumps.is_empty() {
        events.push(Event::GradientJumps { step, jumps: report.gradient_jumps });
    }
    // Ranks that share a model's work may have one loss on purpose, but then their own gradients differ.
    if let Some((loss, sum)) = report.loss.zip(report.sum_before_reduction).filter(|_| report.step <= COMPARED_STEPS) {
        events.push(Event::Inputs {
            step,
            rows_hash: None,
            loss_hash: Some(loss.0.to_bits() ^ sum.0.to_bits().swap_bytes()),
        });
    }
    events.extend(report.loss.is_none().then_some(Event::NoLoss { step }));
    events.push(Event::Step(Step {
        step,
        loss: report.loss.map_or(0.0, |loss| loss.0 as f32),
        weight: report.loss.map_or(0.0, |_| 1.0),
        tokens: 0,
        has_perplexity: false,
        ended_us: report.ended_us,
        duration_us: report.duration_us,
        phases: report.phases,
    }));
    events
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::Gradients;

    fn report(squares: f64, shard_squares: f64, is_finite_before_reduction: bool) -> StepReport {
        let not_finite = Vec::from_iter(squares.is_nan().then(|| "weight".to_owned()));
        let gradients =
            Gradients { squares: Float(squares), shard_squares: Float(shard_squares), not_finite, ranges: Vec::new() };
        StepReport {
            step: 1,
            gradients: Some(gradients),
            sum_before_reduction: Some(Float(if is_finite_before_reduction { 1.0 } else { f64::NAN })),
            ..Default::default()
        }
    }

    #[test]
    fn a_norm_counts_replicas_once_and_shards_each() {
        assert_eq!(gradient_norm(&[(0, report(9.0, 7.0, true)), (1, report(9.0, 9.0, true))]), 5.0);
        assert_eq!(gradient_norm(&[(0, report(9.0, 0.0, true)), (1, report(16.0, 0.0, true))]), 5.0);
    }

    #[test]
    fn an_overflow_names_the_ranks_that_had_it_before_the_reduction() {
        let found = |second_is_finite| {
            let reports = [(0, report(f64::NAN, 0.0, true)), (1, report(f64::NAN, 0.0, second_is_finite))];
            overflow(1, &reports, false).map(|it| (it.origin, it.ranks))
        };
        assert_eq!(found(false), Some((Origin::Backward, vec![1])));
        assert_eq!(found(true), Some((Origin::Reduce, vec![0, 1])));
    }
}
