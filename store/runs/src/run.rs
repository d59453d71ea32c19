//! A run in memory, and the queries that views and reports make of it.
//!
//! Invariant: what is not a series has a limit, so a run's memory does not grow with its length.

use std::collections::{BTreeMap, VecDeque};
use std::mem::discriminant;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rankbook_events::{CollectiveOp, FusionPlan, Inspection, Origin, Overflow, Placement, ScaleChange, series};
use serde::{Deserialize, Serialize};

use crate::findings::StoredFinding;
use crate::series::BlockReader;
use crate::update::{CallTotals, Fact};
use crate::{Extent, Header, Name, Note, NoteKind, OfRun, Result, Series, State, Update};

/// Overflows and scale changes beyond this many still appear in their series, but have no details.
const MAX_DETAILS: usize = 20_000;
/// Once all overflows together name this many ranks and tensors, each new one keeps only its first of each.
const MAX_OVERFLOW_ITEMS: usize = 200_000;
/// Only the newest notes of each kind are kept.
const MAX_NOTES: usize = 1000;
/// Only the newest plans of buckets are kept.
const MAX_PLANS: usize = 32;
pub(crate) const IMPORTED: &str = "import";

static EMPTY_SERIES: Series = Series::EMPTY;

#[derive(Clone, Debug)]
pub struct Run {
    pub header: Header,
    pub state: State,
    /// Why the run failed or crashed.
    pub reason: Option<String>,
    pub(crate) contents: Contents,
    /// The readers of this run's blocks and of its ancestors'.
    pub(crate) blocks: Vec<Arc<BlockReader>>,
    /// See [`Run::abandoned_steps`]. It is set when the run adopts its parent's steps.
    pub(crate) abandoned_steps: Option<(RangeInclusive<u64>, Series)>,
    /// The parent's last step that this run has taken over, and how the parent ended. It is set at the same time.
    pub(crate) adopted: Option<(u64, State, Option<String>)>,
}

/// All that is stored beside the blocks and the summary. It is stored by position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Contents {
    /// Each name has one series for each rank, or a single one for the whole run.
    pub(crate) series: BTreeMap<Name, Vec<Series>>,
    pub(crate) steps: u64,
    pub(crate) parent: Option<String>,
    inherited: (u64, u64),
    overflows: Vec<Overflow>,
    overflow_items: usize,
    scale_changes: Vec<ScaleChange>,
    placements: BTreeMap<u32, Placement>,
    notes: VecDeque<Note>,
    pub(crate) findings: Vec<StoredFinding>,
    pub(crate) calls: BTreeMap<CollectiveOp, CallTotals>,
    pub(crate) missing_events: u64,
    pub(crate) loss_unit: Option<f32>,
    plans: VecDeque<FusionPlan>,
}

impl Run {
    pub(crate) fn new(header: Header) -> Self {
        let contents = Contents::default();
        Self {
            header,
            state: State::Live,
            reason: None,
            contents,
            blocks: Vec::new(),
            abandoned_steps: None,
            adopted: None,
        }
    }

    pub(crate) fn from_snapshot(header: Header, mut contents: Contents, blocks: BlockReader) -> Self {
        let blocks = Arc::new(blocks);
        contents.series.values_mut().flatten().for_each(|series| series.set_reader(&blocks));
        let header = Header { parent: contents.parent.clone(), ..header };
        Self { contents, blocks: vec![blocks], ..Self::new(header) }
    }

    pub fn apply(&mut self, update: Update) {
        for (name, points) in update.points {
            let by_rank = self.series_mut(name);
            for (rank, step, value) in points {
                if let Some(series) = by_rank.get_mut(rank as usize) {
                    series.push(step, value);
                }
            }
        }
        for (op, more) in update.calls {
            let totals = self.contents.calls.entry(op).or_default();
            (totals.calls, totals.bytes) = (totals.calls + more.calls, totals.bytes.saturating_add(more.bytes));
            totals.durations_us.absorb(&more.durations_us);
        }
        update.facts.into_iter().for_each(|fact| self.contents.add(fact));
        self.header.parent.clone_from(&self.contents.parent);
    }

    fn series_mut(&mut self, name: Name) -> &mut [Series] {
        let count = if name.is_by_rank() { self.ranks() } else { 1 };
        self.contents.series.entry(name).or_insert_with(|| vec![Series::default(); count])
    }

    /// Prepends the steps that this run inherited from `parent`, so that a chain of runs draws as one.
    pub fn adopt_steps_of(&mut self, parent: Self) {
        self.abandoned_steps = (parent.steps() > self.inherited().0)
            .then(|| (self.first_step()..=parent.steps(), parent.mean_losses().clone()));
        let until = self.inherited().0;
        self.adopted = Some((until, parent.state, parent.reason.clone()));
        for (name, theirs) in parent.contents.series {
            self.series_mut(name).iter_mut().zip(theirs).for_each(|(ours, theirs)| ours.continue_from(theirs, until));
        }
        let own = &mut self.contents;
        own.overflows.splice(..0, parent.contents.overflows.into_iter().filter(|overflow| overflow.step <= until));
        own.scale_changes.splice(..0, parent.contents.scale_changes.into_iter().filter(|change| change.step <= until));
        let is_inherited = |note: &Note| match note.kind {
            NoteKind::Set | NoteKind::SkippedByUser | NoteKind::LossReplaced => note.step < until,
            NoteKind::Rows { .. } => note.step <= until,
            _ => matches!(note.kind, NoteKind::Inspected(_)),
        };
        parent.contents.notes.into_iter().filter(is_inherited).rev().for_each(|note| own.notes.push_front(note));
        own.inherited = parent.contents.inherited;
        self.blocks.extend(parent.blocks);
    }

    /// Forgets all that a user has typed in a cell or printed, so that the run can be shared.
    pub fn forget_cells(&mut self) {
        self.contents
            .notes
            .retain(|note| !matches!(note.kind, NoteKind::Cell(_) | NoteKind::EarlierCell(_) | NoteKind::Output));
        self.contents.findings.iter_mut().for_each(StoredFinding::forget_output);
    }

    /// Says which run this one went on from, after which step, and how that run ended.
    pub fn origin(&self) -> Option<String> {
        let parent = self.header.parent.as_ref()?;
        let step = self.adopted.as_ref().map_or(self.inherited().0, |(step, ..)| *step);
        let ending =
            self.adopted.as_ref().and_then(|(_, state, reason)| Some(format!(" ({state}: {})", reason.as_ref()?)));
        let own = match self.steps().saturating_sub(step) {
            0 => "none".to_owned(),
            steps => crate::text::count(steps),
        };
        let (step, ending) = (crate::text::count(step), ending.unwrap_or_default());
        Some(format!("The first {step} steps are those of the run {parent}{ending}. This run has added {own}."))
    }

    /// Says which steps the run still lacks after it has adopted those of all its ancestors in the store.
    pub fn missing_history(&self) -> Option<String> {
        let steps = Some(self.inherited().0).filter(|steps| *steps > 0)?;
        Some(format!("the steps up to {} are of an earlier run, which is not in the store", crate::text::count(steps)))
    }

    pub(crate) fn point_count(&self) -> u64 {
        self.contents.series.values().flatten().map(|series| series.extent(0..=u64::MAX).count()).sum()
    }

    /// Fails if any query so far has met a damaged block.
    pub fn check(&self) -> Result<()> {
        self.blocks.iter().try_for_each(|blocks| blocks.check())
    }

    pub fn ranks(&self) -> usize {
        self.header.setup.ranks as usize
    }

    /// An imported run has only another program's series, which need not have every step.
    pub fn is_imported(&self) -> bool {
        self.header.setup.backend == IMPORTED
    }

    /// The last step that every living rank has reported.
    pub fn steps(&self) -> u64 {
        self.contents.steps
    }

    /// The counts of steps and of updates that the run took over from its parent.
    pub fn inherited(&self) -> (u64, u64) {
        self.contents.inherited
    }

    /// The first step that the run took itself.
    pub fn first_step(&self) -> u64 {
        self.inherited().0.saturating_add(1)
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.contents.series.keys()
    }

    /// Returns one series for each rank, one for the whole run, or none if the name is unknown.
    pub fn all(&self, name: &Name) -> &[Series] {
        self.contents.series.get(name).map_or(&[], Vec::as_slice)
    }

    /// Returns a rank's series, which is empty if the name is unknown. A series of the whole run is every rank's.
    pub fn series(&self, name: &Name, rank: usize) -> &Series {
        self.all(name).get(if name.is_by_rank() { rank } else { 0 }).unwrap_or(&EMPTY_SERIES)
    }

    pub fn of_run(&self, figure: OfRun) -> &Series {
        self.series(&Name::OfRun(figure), 0)
    }

    pub fn whole(&self, name: &str) -> &Series {
        self.series(&Name::Whole(name.to_owned()), 0)
    }

    /// The name of the loss. In an import that has no `loss`, it is the series whose name is most like that.
    pub fn loss_name(&self) -> Name {
        let likeness = |name: &&Name| {
            let name = name.shown().unwrap_or_default().to_lowercase();
            let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
            (name != series::LOSS, !has(&["loss"]) || has(&["scale"]), has(&["val", "test", "epoch"]), name.len())
        };
        let shown = self.names().take_while(|_| self.is_imported()).filter(|name| name.shown().is_some());
        shown.min_by_key(likeness).cloned().unwrap_or(Name::ByRank(series::LOSS.to_owned()))
    }

    /// The loss at each step, averaged over the ranks.
    pub fn mean_losses(&self) -> &Series {
        self.of_run(OfRun::MeanLoss)
    }

    /// Joins the values that all ranks have in these steps. For the loss, they are the ranks' mean at each step.
    pub fn pooled(&self, name: &Name, steps: RangeInclusive<u64>) -> Extent {
        if *name == self.loss_name() {
            return self.mean_losses().extent(steps);
        }
        self.all(name).iter().map(|series| series.extent(steps.clone())).fold(Extent::EMPTY, Extent::join)
    }

    /// Finds the series that users know by this name. `loss` also finds an import's, whatever that is called.
    pub fn find_series(&self, shown: &str) -> Option<Name> {
        let found = self.names().find(|name| name.shown() == Some(shown)).cloned();
        found.or_else(|| (shown == series::LOSS).then(|| self.loss_name()))
    }

    /// The most that a gauge of memory has shown on any rank.
    pub(crate) fn peak_mib(&self, gauge: &str) -> Option<f32> {
        Some(self.pooled(&Name::ByRank(gauge.to_owned()), 0..=u64::MAX)).filter(Extent::has_finite).map(|all| all.max)
    }

    /// Counts the optimizer's updates up to `step`. A step whose decision was not recorded does not count.
    pub fn updates_until(&self, step: u64) -> u64 {
        let decided = self.whole(series::LR).extent(self.first_step()..=step).count();
        self.inherited().1.saturating_add(decided.saturating_sub(self.skipped_in(self.first_step()..=step)))
    }

    pub fn skipped_in(&self, steps: RangeInclusive<u64>) -> u64 {
        self.of_run(OfRun::Skipped).extent(steps).count()
    }

    /// The earliest part of a step, from forward to reduce, in which any of these steps overflowed.
    pub fn worst_origin_in(&self, steps: RangeInclusive<u64>) -> Option<Origin> {
        let skipped = Some(self.of_run(OfRun::Skipped).extent(steps)).filter(|skipped| skipped.has_finite())?;
        ORIGINS.get(skipped.max as usize).copied()
    }

    pub fn overflows_in(&self, steps: RangeInclusive<u64>) -> &[Overflow] {
        within(&self.contents.overflows, steps, |overflow| overflow.step)
    }

    pub fn scale_changes_in(&self, steps: RangeInclusive<u64>) -> &[ScaleChange] {
        within(&self.contents.scale_changes, steps, |change| change.step)
    }

    /// The scale that the step after this one uses.
    pub fn scale_after(&self, step: u64) -> Option<f32> {
        let changed = self.scale_changes_in(step..=step).first().map(|change| change.to);
        changed.or_else(|| self.whole(series::LOSS_SCALE).last_in(0..=step).map(|(_, scale)| scale))
    }

    /// The plan of buckets that each optimizer uses at this step.
    pub fn plans_at(&self, step: u64) -> Vec<&FusionPlan> {
        let made = self.contents.plans.iter().filter(|plan| plan.step <= step);
        made.map(|plan| (&plan.optimizer, plan)).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub fn placement(&self, rank: usize) -> Option<&Placement> {
        self.contents.placements.get(&(rank as u32))
    }

    pub fn notes(&self) -> impl DoubleEndedIterator<Item = &Note> {
        self.contents.notes.iter()
    }

    /// The run's inspections, the newest first.
    pub fn inspections(&self) -> impl Iterator<Item = &Inspection> {
        self.notes().rev().filter_map(|note| if let NoteKind::Inspected(it) = &note.kind { Some(&**it) } else { None })
    }

    pub fn is_paused(&self) -> bool {
        let last = self.notes().rfind(|note| note.kind == NoteKind::Paused);
        self.state == State::Live && last.is_some_and(|note| note.step >= self.steps())
    }

    /// The steps that the parent took after this run branched off, and the parent's mean loss.
    pub fn abandoned_steps(&self) -> Option<&(RangeInclusive<u64>, Series)> {
        self.abandoned_steps.as_ref()
    }

    pub fn missing_events(&self) -> u64 {
        self.contents.missing_events
    }
}

/// The origins of overflows, indexed by their value in [`OfRun::Skipped`].
pub(crate) const ORIGINS: [Origin; 3] = [Origin::Reduce, Origin::Backward, Origin::Forward];

impl Contents {
    fn add(&mut self, fact: Fact) {
        match fact {
            Fact::Reached(step) => self.steps = self.steps.max(step),
            Fact::Overflow(mut overflow) if self.overflows.len() < MAX_DETAILS => {
                self.overflow_items += overflow.ranks.len() + overflow.tensors.len();
                if self.overflow_items > MAX_OVERFLOW_ITEMS {
                    overflow.ranks = overflow.ranks.iter().copied().take(1).collect();
                    overflow.tensors = overflow.tensors.iter().take(1).cloned().collect();
                }
                self.overflows.push(overflow);
            }
            Fact::ScaleChange(change) if self.scale_changes.len() < MAX_DETAILS => self.scale_changes.push(change),
            Fact::Overflow(_) | Fact::ScaleChange(_) => {}
            Fact::Resumed(resumed) => {
                (self.parent, self.inherited) = (Some(resumed.parent), (resumed.steps, resumed.updates));
                self.steps = self.steps.max(resumed.steps);
            }
            Fact::Placed(rank, placement) => drop(self.placements.insert(rank, placement)),
            Fact::Missing(events) => self.missing_events = self.missing_events.saturating_add(events),
            Fact::Note(note) => {
                let kind = discriminant(&note.kind);
                let mut alike = (0..self.notes.len()).filter(|&index| discriminant(&self.notes[index].kind) == kind);
                if let Some(oldest) = alike.next().filter(|_| alike.count() + 1 >= MAX_NOTES) {
                    self.notes.remove(oldest);
                }
                self.notes.push_back(note);
            }
            Fact::StoredFinding(index, stored) if index < self.findings.len() => self.findings[index] = stored,
            Fact::StoredFinding(_, stored) => self.findings.push(stored),
            Fact::LossUnit(unit) => self.loss_unit = Some(unit),
            Fact::Planned(plan) => {
                self.plans.push_back(plan);
                self.plans.drain(..self.plans.len().saturating_sub(MAX_PLANS));
            }
        }
    }
}

fn within<T>(sorted: &[T], steps: RangeInclusive<u64>, step: impl Fn(&T) -> u64) -> &[T] {
    let rest = &sorted[sorted.partition_point(|item| step(item) < *steps.start())..];
    &rest[..rest.partition_point(|item| step(item) <= *steps.end())]
}
