//! A run's events, arranged for questions.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rankbook_events::{Event, Overflow, Placement, ScaleChange};

use crate::{Header, Series, State, Timing, Update};

#[derive(Clone, Debug)]
pub struct Run {
    pub header: Header,
    pub state: State,
    /// Why it failed or crashed.
    pub reason: Option<String>,
    /// The steps and the updates that it took over from its parent.
    pub inherited: (u64, u64),
    /// By rank.
    pub loss: Vec<Series>,
    /// By rank.
    pub step_ms: Vec<Series>,
    /// By name and then by rank.
    pub logged: BTreeMap<String, Vec<Series>>,
    /// By name and then by rank. Only some steps have one.
    pub gauges: BTreeMap<String, Vec<Series>>,
    /// By rank.
    pub placements: Vec<Option<Placement>>,
    pub loss_scale: Series,
    pub lr: Series,
    pub grad_norm: Series,
    /// One for each skipped step, in order.
    pub overflows: Vec<Overflow>,
    pub scale_changes: Vec<ScaleChange>,
    /// The steps after which `set_loss` was called.
    pub loss_replacements: Vec<u64>,
    pub timing: Timing,
    pub missing_events: u64,
}

impl Run {
    pub fn new(header: Header) -> Self {
        let by_rank = vec![Series::default(); header.setup.ranks as usize];
        Self {
            placements: vec![None; by_rank.len()],
            gauges: BTreeMap::new(),
            header,
            state: State::Live,
            reason: None,
            inherited: (0, 0),
            loss: by_rank.clone(),
            step_ms: by_rank,
            logged: BTreeMap::new(),
            loss_scale: Series::default(),
            lr: Series::default(),
            grad_norm: Series::default(),
            overflows: Vec::new(),
            scale_changes: Vec::new(),
            loss_replacements: Vec::new(),
            timing: Timing::default(),
            missing_events: 0,
        }
    }

    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Events { rank, events } => events.into_iter().for_each(|event| self.add(rank, event)),
            Update::CaughtUp(ending) => (self.state, self.reason) = (ending.state, ending.reason),
        }
    }

    pub fn ranks(&self) -> usize {
        self.loss.len()
    }

    /// The last step that every rank has reported. Of a later one some figures are unknown, such as whether it updated.
    pub fn steps(&self) -> u64 {
        self.loss.iter().map(Series::last_step).min().unwrap_or(0).max(self.inherited.0)
    }

    /// The first step that is its own.
    pub fn first_step(&self) -> u64 {
        self.inherited.0.saturating_add(1)
    }

    /// A step whose decision was not recorded does not count.
    pub fn updates_until(&self, step: u64) -> u64 {
        let own = self.lr.values(1..=step).len().saturating_sub(self.overflows_in(1..=step).len());
        self.inherited.1.saturating_add(own as u64)
    }

    pub fn overflows_in(&self, steps: RangeInclusive<u64>) -> &[Overflow] {
        within(&self.overflows, steps, |overflow| overflow.step)
    }

    pub fn scale_changes_in(&self, steps: RangeInclusive<u64>) -> &[ScaleChange] {
        within(&self.scale_changes, steps, |change| change.step)
    }

    /// The scale that the step after this one uses.
    pub fn scale_after(&self, step: u64) -> Option<f32> {
        let changed = self.scale_changes_in(step..=step).first().map(|change| change.to);
        changed.or_else(|| self.loss_scale.values(1..=step).last().copied())
    }

    /// The mean over the ranks that have reported this step.
    pub fn mean_loss(&self, step: u64) -> Option<f32> {
        let losses: Vec<f64> = self.loss.iter().filter_map(|series| series.at(step)).map(f64::from).collect();
        (!losses.is_empty()).then(|| (losses.iter().sum::<f64>() / losses.len() as f64) as f32)
    }

    fn add(&mut self, rank: usize, event: Event) {
        let ranks = self.ranks();
        match event {
            Event::Step(step) => {
                self.loss[rank].push(step.step, step.loss);
                self.step_ms[rank].push(step.step, step.duration_us as f32 / 1e3);
                self.timing.add_step(&step, ranks);
            }
            Event::Decision(decision) => {
                self.loss_scale.push(decision.step, decision.loss_scale);
                self.lr.push(decision.step, decision.lr);
                self.grad_norm.push(decision.step, decision.grad_norm);
            }
            Event::Logged { step, name, value } => {
                self.logged.entry(name).or_insert_with(|| vec![Series::default(); ranks])[rank].push(step, value);
            }
            Event::Gauge { step, name, value } => {
                self.gauges.entry(name).or_insert_with(|| vec![Series::default(); ranks])[rank].push(step, value);
            }
            Event::Resumed(resumed) => {
                (self.header.parent, self.inherited) = (Some(resumed.parent), (resumed.steps, resumed.updates));
            }
            Event::Placed(placement) => self.placements[rank] = Some(placement),
            Event::Collective(call) => self.timing.add_call(&call),
            Event::Overflow(overflow) => self.overflows.push(overflow),
            Event::ScaleChange(change) => self.scale_changes.push(change),
            Event::LossReplaced { after_step } => self.loss_replacements.push(after_step),
            Event::Missing { events } => self.missing_events = self.missing_events.saturating_add(events),
        }
    }
}

fn within<T>(sorted: &[T], steps: RangeInclusive<u64>, step: impl Fn(&T) -> u64) -> &[T] {
    let rest = &sorted[sorted.partition_point(|item| step(item) < *steps.start())..];
    &rest[..rest.partition_point(|item| step(item) <= *steps.end())]
}
