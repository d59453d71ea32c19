//! Gathers a source's points in any order, and makes a run of them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rankbook_events::{RunId, RunSetup, series};

use super::ImportResult;
use crate::format::MAX_RANKS;
use crate::run::IMPORTED;
use crate::text::{count, escape_controls, step_range};
use crate::update::Fact;
use crate::{Extent, Header, Name, Note, NoteKind, OfRun, Run, State, Update, findings};

const MAX_POINTS: u64 = 20_000_000;
const MAX_NAMES: usize = 2000;
/// The limit on the number of names times the number of ranks.
const MAX_SERIES: usize = 200_000;
const MAX_STEP: u64 = 1 << 53;

#[derive(Default)]
pub(super) struct ImportedPoints {
    /// Each point's step, wall time and value, by name and rank.
    series: BTreeMap<String, BTreeMap<Option<u32>, Vec<TimedPoint>>>,
    /// How many of those names are figures of parameters, which the limit on names leaves out.
    tensor_names: usize,
    ranks: u32,
    count: u64,
    pub(super) remarks: Vec<String>,
}

type TimedPoint = (u64, f64, f32);

impl ImportedPoints {
    /// Of two points at one step, the one with the later `time` wins. In a tie, the one added later wins.
    pub(super) fn add(&mut self, name: &str, rank: Option<u32>, step: u64, time: f64, value: f32) -> ImportResult {
        if !self.series.contains_key(name) {
            series::check_name(name)?;
            self.tensor_names += usize::from(rank.is_none() && Name::of_exported_tensor(name).is_some());
            self.series.insert(name.to_owned(), BTreeMap::new());
        }
        self.count += 1;
        self.ranks = self.ranks.max(rank.unwrap_or(0).saturating_add(1));
        let names = (self.series.len() - self.tensor_names) as u64;
        let limits = [
            (self.count, MAX_POINTS, "points"),
            (names, MAX_NAMES as u64, "names of series"),
            (self.ranks.into(), MAX_RANKS.into(), "ranks"),
            (
                names * u64::from(self.ranks) + self.tensor_names as u64,
                MAX_SERIES as u64,
                "series of all ranks together",
            ),
            (step, MAX_STEP, "steps"),
        ];
        if let Some((_, limit, what)) = limits.iter().find(|(found, limit, _)| found > limit) {
            return Err(format!("it has more than {} {what}, which is the limit", count(*limit)));
        }
        if let Some(by_rank) = self.series.get_mut(name) {
            by_rank.entry(rank).or_default().push((step, time, value));
        }
        Ok(())
    }

    /// Drops a series' points from this step on, and gives their number.
    pub(super) fn drop_from(&mut self, name: &str, rank: Option<u32>, step: u64) -> usize {
        let Some(points) = self.series.get_mut(name).and_then(|by_rank| by_rank.get_mut(&rank)) else { return 0 };
        points.extract_if(.., |(own, ..)| *own >= step).count()
    }

    pub(super) fn into_run(mut self, name: String, source: &Path) -> ImportResult<(Run, Vec<String>)> {
        if self.count == 0 {
            self.remarks.insert(0, "it holds no scalars".to_owned());
            return Err(self.remarks.join("; "));
        }
        let setup = RunSetup {
            name,
            ranks: self.ranks,
            backend: IMPORTED.to_owned(),
            precision: String::new(),

            settings: vec![("source".to_owned(), source.display().to_string())],
            ..RunSetup::default()
        };
        let header = Header { id: RunId::random().to_string(), parent: None, started: chrono::Utc::now(), setup };
        let mut run = Run { state: State::Finished, ..Run::new(header) };
        let mut repeats = Repeats::default();
        for (name, by_rank) in self.series {
            for (rank, mut points) in by_rank {
                points.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
                let pairs = points.windows(2).filter(|pair| pair[0].0 == pair[1].0);
                pairs.for_each(|pair| repeats.add(&name, pair[0].0));
                let mut update = Update::default();
                update.facts.extend(points.last().map(|(step, ..)| Fact::Reached(*step)));
                let kind = match rank {
                    Some(_) => Name::ByRank(name.clone()),
                    None => Name::of_exported_tensor(&name).unwrap_or(Name::Whole(name.clone())),
                };
                let points = points.into_iter().map(|(step, _, value)| (rank.unwrap_or(0), step, value));
                update.add(kind, points);
                run.apply(update);
            }
        }
        self.remarks.extend(repeats.describe());

        let mut update = Update::default();
        let mut by_step = BTreeMap::<u64, Extent>::new();
        for (step, loss) in run.all(&run.loss_name()).iter().flat_map(|series| series.points(0..=u64::MAX)) {
            by_step.entry(step).and_modify(|all| *all = all.join(Extent::of(loss))).or_insert(Extent::of(loss));
        }
        let mean = |losses: Extent| losses.mean().filter(|_| losses.not_finite == 0).unwrap_or(f32::NAN);
        update.add(Name::OfRun(OfRun::MeanLoss), by_step.into_iter().map(|(step, losses)| (0, step, mean(losses))));
        let notes =
            self.remarks.iter().map(|text| Fact::Note(Note { step: 0, kind: NoteKind::Import, text: text.clone() }));
        update.facts.extend(notes);
        run.apply(update);
        run.apply(Update { facts: findings::of_import(&run), ..Update::default() });
        Ok((run, self.remarks))
    }
}

#[derive(Default)]
struct Repeats {
    count: u64,
    names: BTreeSet<String>,
    steps: Option<[u64; 2]>,
}

impl Repeats {
    fn add(&mut self, name: &str, step: u64) {
        let [first, last] = self.steps.unwrap_or([step; 2]);
        (self.count, self.steps) = (self.count + 1, Some([first.min(step), last.max(step)]));
        self.names.insert(escape_controls(name));
    }

    fn describe(&self) -> Option<String> {
        let steps = step_range(self.steps?);
        let more = if self.names.len() > 3 { " and others" } else { "" };
        let names = self.names.iter().take(3).cloned().collect::<Vec<_>>().join(", ");
        let count = count(self.count);
        Some(format!("{count} values repeat a step, within {steps} of {names}{more}; the later value stands"))
    }
}
