//! Detects `memory-creep`: memory that grows steadily with the steps.
//!
//! Each rank's readings are kept as the minima of four blocks, at several scales of time. So a fast leak shows in
//! seconds and a slow one in days, a passing peak does not show, and the detector's own memory stays small.

use std::collections::{BTreeMap, VecDeque};

use rankbook_events::{Event, RankSet, RunSetup, series};

use super::{Detector, Finding, FindingId, FindingLog, Kind};
use crate::text::{bytes, count};

const BLOCKS: usize = 4;
/// A block of the first scale has this many readings, and a block of each later one has four of the scale before.
const READINGS_PER_BLOCK: usize = 3;
/// Memory grows in the first steps of any run, as caches and the optimizer's state fill.
const WARM_UP_STEPS: u64 = 20;
const MIN_STEPS: u64 = 50;
const MIN_GROWTH_MIB: f32 = 64.0;
const MIN_GROWTH_SHARE: f32 = 0.05;

/// A step, and the MiB in use after it.
type Reading = (u64, f32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Memory {
    Host,
    Gpu,
}

#[derive(Default)]
struct Scale {
    /// The least reading of the block that is being filled, and the number of its readings.
    filling: Option<(Reading, usize)>,
    blocks: VecDeque<Reading>,
}

#[derive(Default)]
struct History {
    scales: Vec<Scale>,
    first_step: Option<u64>,
    last_step: u64,
    free_mib: Option<f32>,
    /// The scale at which the memory has crept, and the first and the last of its blocks then.
    creep: Option<(usize, [Reading; 2])>,
}

#[derive(Default)]
pub(super) struct MemoryDetector {
    histories: BTreeMap<(Memory, u32), History>,
    hosts: BTreeMap<u32, String>,
    /// The debugger's snapshots grow up to a limit, so they are not counted.
    snapshots_mib: BTreeMap<u32, f32>,
    open: BTreeMap<Memory, (FindingId, u64)>,
}

impl Detector for MemoryDetector {
    fn new(_setup: &RunSetup) -> Self {
        Self::default()
    }

    fn on_event(&mut self, rank: u32, _last_step: u64, event: &Event, log: &mut FindingLog) {
        match event {
            Event::Placed(placement) => drop(self.hosts.insert(rank, placement.host.clone())),
            &Event::Gauge { step, ref name, value } => match name.as_str() {
                series::SNAPSHOTS_MIB => drop(self.snapshots_mib.insert(rank, value)),
                series::FREE_MEMORY_MIB => self.history(Memory::Host, rank).free_mib = Some(value),
                series::GPU_FREE_MEMORY_MIB => self.history(Memory::Gpu, rank).free_mib = Some(value),
                series::GPU_MEMORY_MIB => self.observe(Memory::Gpu, rank, (step, value), log),
                series::PRIVATE_MEMORY_MIB => {
                    self.observe(Memory::Host, rank, (step, value - self.snapshots_mib.get(&rank).unwrap_or(&0.0)), log)
                }
                _ => {}
            },
            _ => {}
        }
    }
}

impl MemoryDetector {
    fn history(&mut self, memory: Memory, rank: u32) -> &mut History {
        self.histories.entry((memory, rank)).or_default()
    }

    fn observe(&mut self, memory: Memory, rank: u32, reading: Reading, log: &mut FindingLog) {
        let history = self.history(memory, rank);
        let was_creeping = history.creep.is_some();
        history.add(reading);
        let (is_creeping, step) = (history.creep.is_some(), reading.0);
        match self.open.get(&memory).copied() {
            Some((id, _)) if is_creeping && was_creeping => log.extend(id, step),
            _ if is_creeping == was_creeping => {}
            open => match (self.describe(memory, step, log.has_kernel), open) {
                (Some(finding), Some((id, first))) => {
                    log.rewrite(id, step, Finding { steps: [first, step], ..finding })
                }
                (Some(finding), None) => {
                    let first = finding.steps[0];
                    self.open.insert(memory, (log.raise(step, finding), first));
                }
                // Memory that has stopped growing was a cache that filled.
                (None, _) => self.open.remove(&memory).into_iter().for_each(|(id, _)| log.withdraw(id, step)),
            },
        }
    }

    fn describe(&self, memory: Memory, step: u64, has_kernel: bool) -> Option<Finding> {
        let of_kind = self.histories.iter().filter(|((own, _), _)| *own == memory);
        let creeping = Vec::from_iter(of_kind.filter_map(|((_, rank), it)| Some((*rank, it, it.creep?.1))));
        let slope = |[from, to]: [Reading; 2]| (to.1 - from.1) / (to.0 - from.0) as f32;
        let (worst, history, [from, to]) = *creeping.iter().max_by(|a, b| slope(a.2).total_cmp(&slope(b.2)))?;
        // The ranks of a host share its memory, but each has its own GPU.
        let shares =
            |rank: u32| rank == worst || memory == Memory::Host && self.hosts.get(&rank) == self.hosts.get(&worst);
        let total: f32 = creeping.iter().filter(|(rank, ..)| shares(*rank)).map(|(.., ends)| slope(*ends)).sum();
        let runs_out = history.free_mib.map(|free| {
            format!("; at that pace the {} left runs out near step {}", size(free), count(step + (free / total) as u64))
        });
        let ranks = Vec::from_iter(creeping.iter().map(|(rank, ..)| *rank));
        let kind = if memory == Memory::Gpu { "GPU" } else { "host" };
        let keep =
            if has_kernel { "Keep numbers from to_scalar() instead" } else { "Keep numbers from .item() instead" };
        Some(Finding {
            kind: Kind::MemoryCreep,
            evidence: format!(
                "the {kind} memory of {} grows by {} a step, from {} to {} on rank {worst}{}",
                RankSet::from(&ranks[..]),
                size(slope([from, to])),
                size(from.1),
                size(to.1),
                runs_out.unwrap_or_default()
            ),
            ranks,
            steps: [from.0, step],
            advice: format!(
                "Look for a list or a cache that gains a tensor at each step, such as a history of losses. {keep}."
            ),
        })
    }
}

impl History {
    fn add(&mut self, mut reading: Reading) {
        let is_warm = reading.0 >= *self.first_step.get_or_insert(reading.0) + WARM_UP_STEPS;
        if std::mem::replace(&mut self.last_step, reading.0) == reading.0 || !is_warm {
            return;
        }
        for index in 0.. {
            self.scales.resize_with(self.scales.len().max(index + 1), Scale::default);
            let scale = &mut self.scales[index];
            let (least, readings) = scale.filling.take().unwrap_or((reading, 0));
            reading = if reading.1 < least.1 { reading } else { least };
            if readings + 1 < if index == 0 { READINGS_PER_BLOCK } else { BLOCKS } {
                scale.filling = Some((reading, readings + 1));
                return;
            }
            scale.blocks.push_back(reading);
            scale.blocks.drain(..scale.blocks.len().saturating_sub(BLOCKS));
            let Ok(blocks) = <[Reading; BLOCKS]>::try_from(Vec::from(scale.blocks.clone())) else { continue };
            let growth = blocks[BLOCKS - 1].1 - blocks[0].1;
            match self.creep {
                None if grows_steadily(blocks) => self.creep = Some((index, [blocks[0], blocks[BLOCKS - 1]])),
                Some((own, [from, to])) if own == index && growth < (to.1 - from.1) / 10.0 => *self = self.restarted(),
                _ => {}
            }
        }
    }

    /// The longer scales still hold the growth that has ended, so they are forgotten too.
    fn restarted(&self) -> Self {
        Self { scales: Vec::new(), creep: None, ..*self }
    }
}

fn grows_steadily(blocks: [Reading; BLOCKS]) -> bool {
    let (from, to) = (blocks[0], blocks[BLOCKS - 1]);
    let growth = to.1 - from.1;
    growth >= MIN_GROWTH_MIB.max(from.1 * MIN_GROWTH_SHARE)
        && to.0 - from.0 >= MIN_STEPS
        && blocks.windows(2).all(|pair| pair[1].1 - pair[0].1 >= growth / 6.0)
}

fn size(mib: f32) -> String {
    bytes((f64::from(mib) * f64::from(1 << 20)) as u64)
}
