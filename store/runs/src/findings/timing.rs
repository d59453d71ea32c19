//! `straggler` and `input-bound`. Both go by net time, so that ranks which share a core are not blamed.

use rankbook_events::{Phase, RunSetup, Step};

use super::ledger::{Handle, Ledger};
use super::{Finding, Kind};
use crate::digest::WholeStep;
use crate::statistics::median;
use crate::text::duration;

const WARM_UP_STEPS: u64 = 5;
const LEAST_MS: f32 = 5.0;
/// How far over the others a straggler is: on a CPU, on a GPU, and where there is no net time.
const EXCESS: (f32, f32, f32) = (0.5, 0.2, 2.0);
const DATA_SHARE: f32 = 0.3;

pub(super) struct Detector {
    is_gpu: bool,
    steps_seen: u64,
    /// By rank.
    slow: Vec<Steadiness>,
    starved: Steadiness,
}

/// Whether something has held in 18 of the last 20 steps.
#[derive(Clone, Default)]
struct Steadiness {
    /// Bit k is for the step k before the last.
    hits: u32,
    open: Option<Handle>,
}

impl Steadiness {
    fn take(&mut self, is_hit: bool, step: u64, ledger: &mut Ledger, describe: impl FnOnce([u64; 2]) -> Finding) {
        self.hits = (self.hits << 1 | u32::from(is_hit)) & ((1 << 20) - 1);
        match self.open {
            _ if self.hits.count_ones() < 18 => self.open = None,
            Some(open) if is_hit => ledger.extend(open, step),
            None if is_hit => {
                self.open = Some(ledger.raise(step, describe([step.saturating_sub(self.hits.ilog2().into()), step])));
            }
            _ => {}
        }
    }
}

impl Detector {
    pub(super) fn new(setup: &RunSetup) -> Self {
        let slow = vec![Steadiness::default(); setup.ranks as usize];
        Self { is_gpu: setup.backend == "nccl", steps_seen: 0, slow, starved: Steadiness::default() }
    }

    pub(super) fn take(&mut self, step: &WholeStep, ledger: &mut Ledger) {
        self.steps_seen += 1;
        if self.steps_seen > WARM_UP_STEPS {
            self.look_for_stragglers(step, ledger);
            self.look_for_starvation(step, ledger);
        }
    }

    fn look_for_stragglers(&mut self, step: &WholeStep, ledger: &mut Ledger) {
        let work = |(rank, own): (u32, &Step)| match self.is_gpu {
            true => step.work_on_gpu_ms(rank, own),
            false => Phase::WORK.into_iter().map(|phase| net(own, phase)).sum(),
        };
        let mut sorted: Vec<f32> = step.ranks().map(work).collect();
        sorted.sort_by(f32::total_cmp);
        // Only a rank in the slower half can be a straggler, and without any such rank the rest have this median.
        let Some(others) = sorted.split_last_mut().and_then(|(_, rest)| median(rest)) else { return };
        for (rank, own) in step.ranks() {
            let excess = if self.is_gpu { EXCESS.1 } else { own.phases.net.map_or(EXCESS.2, |_| EXCESS.0) };
            let own_work = work((rank, own));
            let is_slow = own_work >= others + LEAST_MS.max(others * excess);
            self.slow[rank as usize].take(is_slow, step.step, ledger, |steps| {
                let usual = |phase| {
                    let rest = step.ranks().filter(|(other, _)| *other != rank);
                    median(&mut rest.map(|(_, other)| net(other, phase)).collect::<Vec<_>>()).unwrap_or(0.0)
                };
                let beyond = Phase::WORK.map(|phase| (net(own, phase) - usual(phase), phase));
                let worst = beyond.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
                let phase = worst.filter(|(ms, _)| *ms > (own_work - others) / 4.0);
                let place = phase.map_or("on the device".to_owned(), |(_, phase)| format!("in {phase}"));
                Finding {
                    kind: Kind::Straggler,
                    ranks: vec![rank],
                    steps,
                    evidence: format!("rank {rank}: {} against {}; the excess is {place}", ms(own_work), ms(others)),
                    advice: format!("Check what is slow {place}, on that rank's host and device."),
                }
            });
        }
    }

    fn look_for_starvation(&mut self, step: &WholeStep, ledger: &mut Ledger) {
        let whole = |own: &Step| own.duration_us as f32 / 1e3;
        let starved = step.ranks().filter(|(_, own)| net(own, Phase::Data) >= LEAST_MS.max(whole(own) * DATA_SHARE));
        self.starved.take(starved.clone().count() * 2 > step.by_rank.len(), step.step, ledger, |steps| {
            let middle = |of: &dyn Fn(&Step) -> f32| {
                ms(median(&mut starved.clone().map(|(_, own)| of(own)).collect::<Vec<_>>()).unwrap_or(0.0))
            };
            Finding {
                kind: Kind::InputBound,
                ranks: starved.clone().map(|(rank, _)| rank).collect(),
                steps,
                evidence: format!("data takes {} of a {} step", middle(&|own| net(own, Phase::Data)), middle(&whole)),
                advice: "Prepare the data ahead of the step: keep it on the device, in the working precision."
                    .to_owned(),
            }
        });
    }
}

fn net(own: &Step, phase: Phase) -> f32 {
    own.phases.net.unwrap_or(own.phases.wall)[phase as usize]
}

fn ms(milliseconds: f32) -> String {
    duration(milliseconds * 1e3)
}
