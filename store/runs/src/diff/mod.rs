//! Compares two runs: what was done differently, and where their results part.

mod cells;
mod output;

use rankbook_events::{Phase, layers, series};

use crate::settings::{self, Difference};
use crate::{LayerFigure, Name, OfRank, OfRun, Run, Series, export, report};
use cells::ChangedCell;

pub struct Diff<'a> {
    runs: [&'a Run; 2],
    tolerance: f32,
    settings: Vec<Difference>,
    versions: Vec<Difference>,
    /// For each run, the cells that the other did not run.
    cells: [Vec<ChangedCell>; 2],
    /// The number of steps that both runs have a loss for, as far as they were compared.
    pub compared_steps: u64,
    pub parting: Option<Parting>,
    first_layer: Option<LayerDifference>,
}

/// The first step at which the losses differ by more than the tolerance.
pub struct Parting {
    pub step: u64,
    /// The means over the ranks.
    losses: [f32; 2],
    /// The ranks whose own losses differ. It is empty if the runs have different numbers of ranks.
    ranks: Vec<u32>,
}

struct LayerDifference {
    step: u64,
    tensor: String,
    figure: LayerFigure,
    values: [f32; 2],
}

impl<'a> Diff<'a> {
    pub fn new(runs: [&'a Run; 2], tolerance: f32) -> Self {
        let (compared_steps, first) = first_difference(runs.map(Run::mean_losses), tolerance);
        let parting = first.map(|(step, losses)| {
            let own = |rank| runs.map(|run| run.series(&run.loss_name(), rank).at(step));
            let ranks = (0..runs[0].ranks()).filter(|_| runs[0].ranks() == runs[1].ranks());
            let ranks = ranks.filter(|rank| matches!(own(*rank), [Some(a), Some(b)] if differ(a, b, tolerance)));
            Parting { step, losses, ranks: ranks.map(|rank| rank as u32).collect() }
        });
        Self {
            runs,
            tolerance,
            settings: settings::differences(&runs.map(settings_of)),
            versions: settings::differences(&runs.map(|run| run.header.setup.versions.clone())),
            cells: cells::changed(runs),
            compared_steps,
            first_layer: parting.as_ref().and_then(|parting| first_layer(runs, parting.step, tolerance)),
            parting,
        }
    }

    /// The mean milliseconds of a step, and of each of its phases.
    fn times(&self) -> Vec<(&'static str, [Option<f32>; 2])> {
        let mean = |name: Name| self.runs.map(|run| run.pooled(&name, 0..=u64::MAX).mean());
        let step = mean(Name::OfRun(OfRun::StepUs)).map(|time| time.map(|time| time / 1e3));
        let phases = ["data", "forward", "backward", "update", "blocked"]
            .into_iter()
            .zip(Phase::WORK.into_iter().chain([Phase::Blocked]));
        [("step", step)]
            .into_iter()
            .chain(phases.map(|(name, it)| (name, mean(Name::OfRank(OfRank::Phase(it))))))
            .collect()
    }

    fn peak_memory(&self) -> [(&'static str, [Option<f32>; 2]); 2] {
        [("host", series::MEMORY_MIB), ("gpu", series::GPU_MEMORY_MIB)]
            .map(|(name, gauge)| (name, self.runs.map(|run| run.peak_mib(gauge))))
    }

    /// The last loss, and the last value of each evaluation.
    fn metrics(&self) -> Vec<(String, [Option<f32>; 2])> {
        let evaluations = self.runs.map(Run::evaluations);
        let last = |name: &str| evaluations.each_ref().map(|all| all.iter().find(|it| it.name == name)?.last);
        let names = crate::evaluations::metric_names(evaluations.iter().flatten());
        let loss = self.runs.map(|run| run.mean_losses().last_in(0..=run.steps()).map(|(_, loss)| loss));
        names.into_iter().map(|name| (name.to_owned(), last(name))).chain([(series::LOSS.to_owned(), loss)]).collect()
    }
}

/// A run's settings, with the changes that were made as it ran.
pub(crate) fn settings_of(run: &Run) -> Vec<(String, String)> {
    let mut all = settings::flattened(&run.header.setup);
    let mut changes = std::collections::BTreeMap::<u64, Vec<String>>::new();
    run.notes().for_each(|note| changes.entry(note.step).or_default().extend(report::change(note)));
    let changes = changes.into_iter().filter(|(_, made)| !made.is_empty());
    all.extend(changes.map(|(step, made)| (format!("after step {step}"), made.join("; "))));
    all
}

/// Two values that are both NaN agree.
fn differ(a: f32, b: f32, tolerance: f32) -> bool {
    !(a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= tolerance)
}

/// Returns the number of steps that were compared, and the first one that differs with its two values.
fn first_difference([a, b]: [&Series; 2], tolerance: f32) -> (u64, Option<(u64, [f32; 2])>) {
    let mut compared = 0;
    for steps in export::windows(vec![a, b]) {
        let mut theirs = b.points(steps.clone()).into_iter().peekable();
        for (step, ours) in a.points(steps) {
            while theirs.next_if(|(other, _)| *other < step).is_some() {}
            let Some((_, theirs)) = theirs.next_if(|(other, _)| *other == step) else { continue };
            compared += 1;
            if differ(ours, theirs, tolerance) {
                return (compared, Some((step, [ours, theirs])));
            }
        }
    }
    (compared, None)
}

/// Finds the earliest sample near `step` in which a tensor differs, and the tensor that differs most there.
fn first_layer(runs: [&Run; 2], step: u64, tolerance: f32) -> Option<LayerDifference> {
    let steps = step.saturating_sub(2 * layers::INTERVAL)..=step.saturating_add(2 * layers::INTERVAL);
    let share = |[a, b]: [f32; 2]| if (a - b).is_finite() { (a - b).abs() / a.abs().max(b.abs()) } else { 1.0 };
    let differences =
        crate::layers::tensors(runs[0]).into_iter().flat_map(|tensor| LayerFigure::ALL.map(|figure| (tensor, figure)));
    let differences = differences.filter_map(|(tensor, figure)| {
        let [a, b] = runs.map(|run| run.series(&Name::Tensor(figure, tensor.to_owned()), 0));
        let mut pairs =
            a.points(steps.clone()).into_iter().filter_map(|(step, ours)| Some((step, [ours, b.at(step)?])));
        let (step, values) = pairs.find(|(_, [a, b])| differ(*a, *b, 0.0) && share([*a, *b]) > tolerance.min(0.01))?;
        Some(LayerDifference { step, tensor: tensor.to_owned(), figure, values })
    });
    differences.min_by(|a, b| a.step.cmp(&b.step).then(share(b.values).total_cmp(&share(a.values))))
}
