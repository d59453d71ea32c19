//! Turns the ranks' events into a run's series, facts and findings.
//!
//! Ranks report at their own pace, so a step's events wait here until every living rank has come that far.

mod collectives;
mod merged_step;

use std::collections::BTreeMap;

use rankbook_events::{Event, KernelObservation, RunSetup, series};

use merged_step::CountedMean;
pub(crate) use merged_step::MergedStep;

use crate::findings::Detectors;
use crate::update::Fact;
use crate::{Name, Note, NoteKind, Update, layers};

const MAX_NOTE_BYTES: usize = 2000;
const MAX_CELL_BYTES: usize = 20_000;
/// Each rank limits its own names, but ranks may log different ones. Points of names beyond this count as missing.
const MAX_NAMES_OF_ALL_RANKS: usize = 4 * series::MAX_LOGGED_NAMES;

pub(crate) struct Aggregator {
    setup: RunSetup,
    /// The last step that each rank has reported, or `None` once the rank is lost.
    reported: Vec<Option<u64>>,
    reached: u64,
    pending: BTreeMap<u64, MergedStep>,
    last_ended_us: Option<u64>,
    logged_names: std::collections::HashSet<String>,
    detectors: Detectors,
    update: Update,
}

impl Aggregator {
    pub(crate) fn new(setup: &RunSetup) -> Self {
        Self {
            setup: setup.clone(),
            reported: vec![Some(0); setup.ranks as usize],
            reached: 0,
            pending: BTreeMap::new(),
            last_ended_us: None,
            logged_names: Default::default(),
            detectors: Detectors::new(setup),
            update: Update::default(),
        }
    }

    pub(crate) fn inherit_loss_unit(&mut self, unit: f32) {
        self.detectors.inherit_loss_unit(unit);
    }

    pub(crate) fn add_events(&mut self, rank: u32, events: Vec<Event>) -> Update {
        if rank < self.setup.ranks {
            events.into_iter().for_each(|event| self.add(rank, event));
        }
        let living = self.reported.iter().flatten().min().copied();
        let reached = living.or(self.pending.keys().next_back().copied()).unwrap_or(0);
        self.merge_until(reached);
        if reached > self.reached {
            self.reached = reached;
            self.update.facts.push(Fact::Reached(reached));
        }
        self.take_update()
    }

    /// Flushes the steps that only some ranks have reported. They are kept, but lie beyond the run's last step.
    pub(crate) fn finish(&mut self) -> Update {
        self.merge_until(u64::MAX);
        self.take_update()
    }

    fn take_update(&mut self) -> Update {
        self.update.facts.extend(self.detectors.take_changes());
        std::mem::take(&mut self.update)
    }

    fn add(&mut self, rank: u32, event: Event) {
        self.detectors.on_event(rank, self.reached, &event);
        match event {
            Event::Step(own) => {
                self.mark_reported(rank, own.step);
                self.step(own.step).by_rank[rank as usize] = Some(own);
            }
            Event::NoLoss { step } => drop(self.step(step).without_loss.insert(rank)),
            Event::Decision(decision) => self.step(decision.step).decision = Some(decision),
            Event::Overflow(overflow) => drop(self.step(overflow.step).overflow.insert(overflow)),
            Event::ScaleChange(change) => self.step(change.step).scale_change = Some(change),
            Event::Gradients { step, ranges } => drop(self.step(step).gradients.insert(rank, ranges)),
            Event::Rows { step, rows } => drop(self.step(step).rows.insert(rank, rows)),
            Event::Layers { step, tensors } => {
                tensors.into_iter().for_each(|share| layers::add_share(&mut self.step(step).layers, share))
            }
            Event::GradientJumps { step, jumps } => self.step(step).gradient_jumps.extend(jumps),
            Event::Inputs { step, rows_hash, loss_hash } => {
                self.step(step).input_hashes.insert(rank, [rows_hash, loss_hash]);
            }
            Event::Collective(call) => {
                collectives::count(&call, &mut self.update);
                if let Some(step) = call.step {
                    self.step(step).calls.push((rank, call));
                }
            }
            Event::Logged { step, name, value, weight: Some(weight) } => {
                self.step(step).counted_means.entry(name).or_default().push(CountedMean { rank, value, weight });
            }
            Event::Logged { step, name, value, weight: None } | Event::Gauge { step, name, value } => {
                self.add_named(Name::ByRank, name, (rank, step, value));
            }
            Event::Evaluated { step, name, value } => {
                self.add_named(Name::Whole, format!("{}{name}", series::EVALUATIONS), (0, step, value));
            }

            Event::LossReplaced { after_step } => self.note(after_step, NoteKind::LossReplaced, ""),
            Event::Set { after_step, text } => self.note(after_step, NoteKind::Set, &text),
            Event::SkippedByUser { step } => {
                self.mark_reported(rank, step);
                if rank == 0 {
                    self.note(step - 1, NoteKind::SkippedByUser, "");
                }
            }
            Event::Paused { after_step } => self.note(after_step, NoteKind::Paused, ""),
            Event::Inspected(inspection) => self.note(self.reached, NoteKind::Inspected(inspection), ""),
            Event::Missing { events } => self.update.facts.push(Fact::Missing(events)),
            Event::Planned(plan) => self.update.facts.push(Fact::Planned(plan)),
            Event::Placed(placement) => self.update.facts.push(Fact::Placed(rank, placement)),
            Event::Resumed(resumed) => {
                self.reached = resumed.steps;
                self.update.facts.push(Fact::Resumed(resumed));
            }
            Event::KernelObservation(KernelObservation::Cell { number, text }) => {
                self.note(self.reached, NoteKind::Cell(number), &text)
            }
            Event::KernelObservation(KernelObservation::EarlierCell { number, text }) => {
                self.note(self.reached, NoteKind::EarlierCell(number), &text)
            }
            Event::KernelObservation(KernelObservation::Output(text)) => {
                let lines: Vec<_> = text.lines().rev().take(100).collect();
                lines.into_iter().rev().for_each(|line| self.note(self.reached, NoteKind::Output, line));
            }
            Event::KernelObservation(KernelObservation::Lost { .. }) => self.reported[rank as usize] = None,
            // Only the detectors use these.
            Event::KernelObservation(_)
            | Event::Checksums { .. }
            | Event::Checkpoint { .. }
            | Event::Broadcast { .. } => {}
        }
    }

    fn mark_reported(&mut self, rank: u32, step: u64) {
        self.reported[rank as usize] = self.reported[rank as usize].map(|last| last.max(step));
    }

    fn add_named(&mut self, kind: fn(String) -> Name, name: String, point: crate::update::Point) {
        let is_built_in = [series::GAUGES, series::EVALUATIONS].iter().any(|start| name.starts_with(start));
        if !is_built_in && !self.logged_names.contains(&name) {
            if self.logged_names.len() == MAX_NAMES_OF_ALL_RANKS {
                return self.update.facts.push(Fact::Missing(1));
            }
            self.logged_names.insert(name.clone());
        }
        self.update.add(kind(name), [point]);
    }

    fn note(&mut self, step: u64, kind: NoteKind, text: &str) {
        let is_cell = matches!(kind, NoteKind::Cell(_) | NoteKind::EarlierCell(_));
        let text = text[..text.floor_char_boundary(if is_cell { MAX_CELL_BYTES } else { MAX_NOTE_BYTES })].to_owned();
        self.update.facts.push(Fact::Note(Note { step, kind, text }));
    }

    fn step(&mut self, step: u64) -> &mut MergedStep {
        self.pending.entry(step).or_insert_with(|| MergedStep::new(step, self.setup.ranks as usize))
    }

    fn merge_until(&mut self, last: u64) {
        while let Some(first) = self.pending.first_entry().filter(|first| *first.key() <= last) {
            let mut merged = first.remove();
            // A step that failed has left only some collective calls, so it is dropped.
            if merged.by_rank.iter().any(Option::is_some) {
                merged.waits_ms = collectives::split(&mut merged, &mut self.update);
                for (name, rank, value) in merged.take_pooled_means() {
                    self.add_named(Name::ByRank, name, (rank, merged.step, value));
                }
                let pace_us = merged.write(&self.setup, &mut self.last_ended_us, &mut self.update);
                for (name, value) in merged.text_figures(pace_us).filter(|(name, _)| !self.logged_names.contains(*name))
                {
                    self.update.add(Name::Whole(name.to_owned()), [(0, merged.step, value)]);
                }
                self.detectors.on_step(&merged);
            }
        }
    }
}
