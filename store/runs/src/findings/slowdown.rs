//! Detects `slowdown`: steps that have become much slower on every rank. One slow rank is a straggler instead.

use rankbook_events::{Event, Phase, RunSetup, Step};

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::aggregator::MergedStep;
use crate::statistics::median;
use crate::text::{duration, step_range};

/// Steps are judged by the medians of blocks of this many, and this many blocks in a row must be slow.
const BLOCK_STEPS: usize = 30;
const SLOW_BLOCKS: usize = 3;
const MIN_MS: f32 = 5.0;
/// A CPU's speed varies much with what else its host runs, and a GPU's does not.
const CPU_FACTOR: f32 = 2.0;
const GPU_FACTOR: f32 = 1.3;

/// The times of a step or of a block of steps, in milliseconds, on its fastest rank.
#[derive(Clone, Copy, Default)]
pub(super) struct Timing {
    pub(super) steps: [u64; 2],
    pub(super) work: f32,
    pub(super) phases: [f32; 4],
    pub(super) tokens: f32,
}

#[derive(Default)]
pub(super) struct SlowdownDetector {
    ranks: u32,
    is_gpu: bool,
    block: Vec<Timing>,
    fastest: Option<Timing>,
    /// The first step of the slow blocks in a row, and their number.
    streak: Option<(u64, usize)>,
    open: Option<FindingId>,
}

impl Detector for SlowdownDetector {
    fn new(setup: &RunSetup) -> Self {
        Self { ranks: setup.ranks, is_gpu: setup.backend == "nccl", ..Self::default() }
    }

    fn on_step(&mut self, step: &MergedStep, log: &mut FindingLog) {
        let timing = |(rank, own): (u32, &Step)| {
            let phases = Phase::WORK.map(|phase| own.phases.net.unwrap_or(own.phases.wall)[phase as usize]);
            let work = if self.is_gpu { step.work_on_gpu_ms(rank, own) } else { phases.iter().sum() };
            Timing { steps: [step.step; 2], work, phases, tokens: own.tokens as f32 }
        };
        if let Some(fastest) = step.ranks().map(timing).min_by(|a, b| a.work.total_cmp(&b.work)) {
            self.add(fastest, log);
        }
    }

    fn on_event(&mut self, _rank: u32, _last_step: u64, event: &Event, _log: &mut FindingLog) {
        if matches!(event, Event::LossReplaced { .. }) {
            *self = Self { ranks: self.ranks, is_gpu: self.is_gpu, ..Self::default() };
        }
    }
}

impl SlowdownDetector {
    pub(super) fn add(&mut self, timing: Timing, log: &mut FindingLog) {
        self.block.push(timing);
        if self.block.len() < BLOCK_STEPS {
            return;
        }
        let block = std::mem::take(&mut self.block);
        let middle = |of: &dyn Fn(&Timing) -> f32| median(&mut Vec::from_iter(block.iter().map(of))).unwrap_or(0.0);
        let now = Timing {
            steps: [block[0].steps[0], timing.steps[1]],
            work: middle(&|it| it.work),
            phases: [0, 1, 2, 3].map(|phase| middle(&|it| it.phases[phase])),
            tokens: middle(&|it| it.tokens),
        };
        let before = *self.fastest.insert(self.fastest.filter(|it| it.work <= now.work).unwrap_or(now));
        // Longer rows take longer, and attention does so by their square.
        let expected = before.work * (now.tokens / before.tokens).max(1.0).powi(2);
        if now.work < (expected * if self.is_gpu { GPU_FACTOR } else { CPU_FACTOR }).max(expected + MIN_MS) {
            (self.streak, self.open) = (None, None);
            return;
        }
        let (first, blocks) = *self.streak.insert(self.streak.map_or((now.steps[0], 1), |(first, it)| (first, it + 1)));
        if blocks >= SLOW_BLOCKS {
            log.raise_or_extend(&mut self.open, now.steps[1], || describe(self.ranks, first, before, now));
        }
    }
}

fn describe(ranks: u32, first: u64, before: Timing, now: Timing) -> Finding {
    let growth = Phase::WORK.map(|phase| (now.phases[phase as usize] - before.phases[phase as usize], phase));
    let worst = growth.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
    let phase = worst.filter(|(ms, _)| *ms > (now.work - before.work) * 0.6).map(|(_, phase)| phase);
    let advice = match phase {
        Some(Phase::Data) => "Look at what the loader now reads, and at the disk or the network that it comes from.",
        Some(_) => "Look in that part of the step for work that grows, such as a list that is gone through each time.",
        None => "Look for rows that have grown, for another job on these hosts, and for a device that is too hot.",
    };
    Finding {
        kind: Kind::Slowdown,
        ranks: (0..ranks).collect(),
        steps: [first, now.steps[1]],
        evidence: format!(
            "a step takes {}, against {} in {}{}",
            duration(now.work * 1e3),
            duration(before.work * 1e3),
            step_range(before.steps),
            phase.map(|phase| format!("; the excess is in {phase}")).unwrap_or_default()
        ),
        advice: advice.to_owned(),
    }
}
