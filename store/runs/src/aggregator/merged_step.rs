//! One step, as all ranks saw it.

use std::collections::{BTreeMap, BTreeSet};

use rankbook_events::layers::TensorSample;
use rankbook_events::{Collective, Decision, GradientRange, Overflow, Phase, RunSetup, ScaleChange, Step, series};

use crate::run::ORIGINS;
use crate::statistics::median;
use crate::update::Fact;
use crate::{Name, OfRank, OfRun, Update, layers};

/// A pause between two steps counts for at most this much in a replay.
const LONGEST_PAUSE_US: u64 = 1_000_000;
/// A run with more ranks than this also records the lowest, median and highest loss, which a chart draws as a band.
const FEW_RANKS: usize = 4;

#[derive(Default)]
pub(crate) struct MergedStep {
    pub(crate) step: u64,
    /// Each rank's report, or `None` if the rank is lost or its events are missing.
    pub(crate) by_rank: Vec<Option<Step>>,
    pub(crate) decision: Option<Decision>,
    pub(crate) overflow: Option<Overflow>,
    pub(crate) scale_change: Option<ScaleChange>,
    pub(crate) gradients: BTreeMap<u32, Vec<GradientRange>>,
    pub(crate) rows: BTreeMap<u32, Vec<u32>>,
    pub(crate) layers: BTreeMap<String, TensorSample>,
    pub(crate) gradient_jumps: Vec<(String, f32)>,
    /// Each rank's hashes of its rows and of its loss.
    pub(crate) input_hashes: BTreeMap<u32, [Option<u64>; 2]>,
    pub(super) without_loss: BTreeSet<u32>,
    pub(super) calls: Vec<(u32, Collective)>,
    /// Each rank's time in collectives, and the part of that time which it spent waiting.
    pub(super) waits_ms: Vec<(f32, f32)>,
    pub(super) counted_means: BTreeMap<String, Vec<CountedMean>>,
}

/// A value that one rank has logged, and that is a mean over counted labels.
pub(super) struct CountedMean {
    pub(super) rank: u32,
    pub(super) value: f32,
    pub(super) weight: f32,
}

/// Returns the weighted mean of pairs of a value and its weight, or `None` if nothing has any weight.
fn weighted_mean(pairs: impl Iterator<Item = (f32, f32)>) -> Option<f64> {
    let weighted =
        pairs.filter(|(_, weight)| *weight > 0.0).map(|(value, weight)| (f64::from(value), f64::from(weight)));
    let (sum, total) =
        weighted.fold((0.0, 0.0), |(sum, total), (value, weight)| (sum + value * weight, total + weight));
    (total > 0.0).then(|| sum / total)
}

impl MergedStep {
    pub(crate) fn new(step: u64, ranks: usize) -> Self {
        Self { step, by_rank: vec![None; ranks], ..Self::default() }
    }

    pub(crate) fn ranks(&self) -> impl Iterator<Item = (u32, &Step)> + Clone {
        (0..).zip(&self.by_rank).filter_map(|(rank, own)| Some((rank, own.as_ref()?)))
    }

    pub(crate) fn ranks_with_loss(&self) -> impl Iterator<Item = (u32, &Step)> + Clone {
        self.ranks().filter(|(rank, _)| !self.without_loss.contains(rank))
    }

    /// Whether the optimizer went ahead. PyTorch does so even after an overflow, unless it has a `GradScaler`.
    pub(crate) fn is_updated(&self) -> bool {
        self.decision.is_some_and(|decision| decision.updated)
    }

    pub(crate) fn finite_losses(&self) -> Vec<f32> {
        self.ranks_with_loss().map(|(_, own)| own.loss).filter(|loss| loss.is_finite()).collect()
    }

    /// On a GPU the host only queues work, so a rank's work is taken to be its step time minus its waits.
    pub(crate) fn work_on_gpu_ms(&self, rank: u32, own: &Step) -> f32 {
        (own.duration_us as f32 / 1e3 - self.waits_ms[rank as usize].1).max(0.0)
    }

    /// Returns each name, rank and value. Where the counts differ, every rank gets the mean over the whole step, so that
    /// the plain mean of the ranks' values is always that.
    pub(super) fn take_pooled_means(&mut self) -> Vec<(String, u32, f32)> {
        let mut points = Vec::new();
        for (name, means) in std::mem::take(&mut self.counted_means) {
            let Some(pooled) = weighted_mean(means.iter().map(|it| (it.value, it.weight))) else { continue };
            let are_alike = means.iter().all(|it| it.weight == means[0].weight);
            points.extend(
                means.iter().map(|it| (name.clone(), it.rank, if are_alike { it.value } else { pooled as f32 })),
            );
        }
        points
    }

    pub(crate) fn mean_loss(&self) -> Option<f64> {
        weighted_mean(self.ranks().map(|(_, own)| (own.loss, own.weight)))
    }

    /// Returns the series that only a run on text has.
    pub(super) fn text_figures(&self, pace_us: u64) -> impl Iterator<Item = (&'static str, f32)> + use<> {
        let tokens: f64 = self.ranks().map(|(_, own)| f64::from(own.tokens)).sum();
        let rate = (tokens > 0.0).then(|| (series::TOKENS_PER_SECOND, (tokens * 1e6 / pace_us.max(1) as f64) as f32));
        let loss = self.mean_loss().filter(|_| tokens > 0.0 && self.ranks().all(|(_, own)| own.has_perplexity));
        rate.into_iter().chain(loss.map(|loss| (series::PERPLEXITY, loss.exp() as f32)))
    }

    /// Writes the step's series and facts, and returns the microseconds that it takes in a replay.
    pub(super) fn write(&self, setup: &RunSetup, last_ended_us: &mut Option<u64>, update: &mut Update) -> u64 {
        self.write_by_rank(setup, update);
        let mut losses = self.finite_losses();
        let step = self.step;
        let mut add = |name: Name, value: Option<f32>| update.add(name, value.map(|value| (0, step, value)));
        add(
            Name::OfRun(OfRun::MeanLoss),
            self.ranks_with_loss().next().map(|_| self.mean_loss().unwrap_or(0.0) as f32),
        );
        if self.by_rank.len() > FEW_RANKS {
            add(Name::OfRun(OfRun::LowestLoss), losses.iter().copied().reduce(f32::min));
            add(Name::OfRun(OfRun::HighestLoss), losses.iter().copied().reduce(f32::max));
            add(Name::OfRun(OfRun::MedianLoss), median(&mut losses));
        }

        let slowest = self.ranks().map(|(_, own)| own.duration_us).max().unwrap_or(0);
        let ended = self.ranks().map(|(_, own)| own.ended_us).max().unwrap_or(0);
        let since_last = last_ended_us.replace(ended).map_or(slowest, |last| ended.saturating_sub(last));
        add(Name::OfRun(OfRun::StepUs), Some(slowest as f32));
        let pace_us = since_last.min(slowest.saturating_add(LONGEST_PAUSE_US));
        add(Name::OfRun(OfRun::PaceUs), Some(pace_us as f32));
        add(Name::Whole(series::LOSS_SCALE.to_owned()), self.decision.map(|decision| decision.loss_scale));
        add(Name::Whole(series::LR.to_owned()), self.decision.map(|decision| decision.lr));
        add(Name::Whole(series::GRAD_NORM.to_owned()), self.decision.map(|decision| decision.grad_norm));
        let origin = ORIGINS.iter().position(|origin| self.overflow.as_ref().is_some_and(|it| it.origin == *origin));
        add(Name::OfRun(OfRun::Skipped), origin.filter(|_| !self.is_updated()).map(|index| index as f32));

        let mut worst = BTreeMap::<&str, (f32, f32)>::new();
        for range in self.gradients.values().flatten() {
            let (max, underflow) = worst.entry(&range.tensor).or_default();
            (*max, *underflow) = (max.max(range.max), underflow.max(range.underflow));
        }
        for (tensor, (max, underflow)) in worst {
            add(Name::GradientMax(tensor.to_owned()), Some(max));
            add(Name::Underflow(tensor.to_owned()), (setup.precision == "f16").then_some(underflow));
        }
        layers::write(step, &self.layers, update);
        update.facts.extend(self.overflow.clone().map(Fact::Overflow));
        update.facts.extend(self.scale_change.map(Fact::ScaleChange));
        pace_us
    }

    fn write_by_rank(&self, setup: &RunSetup, update: &mut Update) {
        let mut by_rank = |name: Name, value: &dyn Fn(u32, &Step) -> Option<f32>| {
            update.add(name, self.ranks().filter_map(|(rank, own)| Some((rank, self.step, value(rank, own)?))));
        };
        let wall = |own: &Step, phase: Phase| own.phases.wall[phase as usize];
        by_rank(Name::ByRank(series::LOSS.to_owned()), &|rank, own| {
            (!self.without_loss.contains(&rank)).then_some(own.loss)
        });
        by_rank(Name::ByRank(series::STEP_MS.to_owned()), &|_, own| Some(own.duration_us as f32 / 1e3));
        for phase in Phase::WORK.into_iter().chain([Phase::Blocked]) {
            by_rank(Name::OfRank(OfRank::Phase(phase)), &|_, own| Some(wall(own, phase)));
        }
        by_rank(Name::OfRank(OfRank::Work), &|rank, own| match setup.backend.as_str() {
            "nccl" => Some(self.work_on_gpu_ms(rank, own)),
            _ => Some(Phase::WORK.into_iter().map(|phase| wall(own, phase)).sum()),
        });
        by_rank(Name::OfRank(OfRank::Wait), &|rank, _| Some(self.waits_ms[rank as usize].1));
        by_rank(Name::OfRank(OfRank::Overlap), &|rank, own| {
            Some(self.waits_ms[rank as usize].0 - wall(own, Phase::Blocked)).filter(|overlap| *overlap > 0.0)
        });
    }
}
