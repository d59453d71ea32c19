//! Gives an imported run the findings that its series allow, by turning them back into what the detectors watch.

use std::collections::BTreeMap;

use rankbook_events::layers::TensorSample;
use rankbook_events::{Event, Phases, Step, series};

use super::memory_creep::MemoryDetector;
use super::not_learning::NotLearningDetector;
use super::overfitting::OverfittingDetector;
use super::rate_too_high::RateDetector;
use super::slowdown::{SlowdownDetector, Timing};
use super::{Detector, FindingLog};
use crate::aggregator::MergedStep;
use crate::evaluations::{has_word, is_evaluation};
use crate::update::Fact;
use crate::{LayerFigure, Name, Run};

const ALL: std::ops::RangeInclusive<u64> = 0..=u64::MAX;

pub(crate) fn of_import(run: &Run) -> Vec<Fact> {
    let setup = &run.header.setup;
    let log = &mut FindingLog::new(setup);
    find_memory_creep(run, log);
    find_slowdown(run, log);
    let mut detectors: [Box<dyn Detector>; 3] = [
        Box::new(NotLearningDetector::new(setup)),
        Box::new(RateDetector::new(setup)),
        Box::new(OverfittingDetector::new(setup)),
    ];
    let mut evaluations = Vec::new();
    for (name, series) in run.evaluated_series() {
        evaluations.extend(series.points(ALL).into_iter().map(|(step, value)| (step, name.shown(), value)));
    }
    evaluations.sort_by_key(|(step, ..)| *step);
    let mut evaluations = evaluations.into_iter().peekable();
    let mut samples = layer_samples(run);
    let is_training_loss = run.loss_name().shown().is_some_and(|it| has_word(it, &["loss"]) && !is_evaluation(it));
    let losses = if is_training_loss { run.mean_losses().points(ALL) } else { Vec::new() };
    let mut steps =
        Vec::from_iter(losses.iter().map(|(step, _)| *step).chain(samples.keys().copied()).chain([run.steps()]));
    steps.sort_unstable();
    steps.dedup();
    let mut losses = losses.into_iter().peekable();
    for step in steps {
        while let Some((step, name, value)) = evaluations.next_if(|(own, ..)| *own <= step) {
            let event = Event::Logged { step, name: name.unwrap_or_default().to_owned(), value, weight: None };
            detectors.iter_mut().for_each(|detector| detector.on_event(0, 0, &event, log));
        }
        let mut merged = MergedStep::new(step, 1);
        merged.layers = samples.remove(&step).unwrap_or_default();
        merged.by_rank[0] = losses.next_if(|(own, _)| *own == step).map(|(step, loss)| Step {
            step,
            loss,
            weight: 1.0,
            tokens: 0,
            has_perplexity: false,
            ended_us: 0,
            duration_us: 0,
            phases: Phases::default(),
        });
        log.losses.add(&merged);
        detectors.iter_mut().for_each(|detector| detector.on_step(&merged, log));
    }
    log.take_changes()
}

/// Finds the shortest name that `weigh` accepts, with the number that it gives.
fn find(run: &Run, weigh: impl Fn(&str) -> Option<f32>) -> Option<(&Name, f32)> {
    let all = run.names().filter_map(|name| Some((name, weigh(name.shown()?)?)));
    all.min_by_key(|(name, _)| name.shown().map(str::len))
}

/// An export of rankbook's has each parameter. Another source has at most the rate and the norm of the whole model.
fn layer_samples(run: &Run) -> BTreeMap<u64, BTreeMap<String, TensorSample>> {
    const MAX_SAMPLES: usize = 100_000;
    let of =
        |is_wanted: fn(&str) -> bool| find(run, |name| is_wanted(name).then_some(1.0)).map(|(it, _)| run.series(it, 0));
    let lr = of(|name| has_word(name, &["lr"]) || has_word(name, &["learning"]) && has_word(name, &["rate"]));
    let norm = of(|name| has_word(name, &["grad", "gradient"]) && has_word(name, &["norm"]));
    let mut samples = BTreeMap::<u64, BTreeMap<_, _>>::new();
    let mut add = |step: u64, depth: usize, tensor: &str, gradient: f32, weight_and_update_squares| {
        let lr = lr.and_then(|lr| lr.last_in(0..=step)).map_or(f32::NAN, |(_, lr)| lr);
        let (tensor, gradient_squares) = (tensor.to_owned(), f64::from(gradient).powi(2));
        let sample = TensorSample { tensor, depth: depth as u32, lr, gradient_squares, weight_and_update_squares };
        samples.entry(step).or_default().insert(sample.tensor.clone(), sample);
    };
    let tensors = crate::layers::tensors(run);
    for (depth, tensor) in tensors.iter().enumerate() {
        let [ratios, gradients, weights] =
            LayerFigure::ALL.map(|it| run.series(&Name::Tensor(it, tensor.to_string()), 0));
        for (step, gradient) in gradients.points(ALL) {
            let norms = weights.at(step).map(|weights| [weights, weights * ratios.at(step).unwrap_or(0.0)]);
            add(step, depth, tensor, gradient, norms.map(|norms| norms.map(|it| f64::from(it).powi(2))));
        }
    }
    let steps = lr.or(norm).filter(|_| tensors.is_empty()).map_or(Vec::new(), |series| series.points(ALL));
    for (step, _) in steps.iter().step_by(steps.len() / MAX_SAMPLES + 1) {
        add(*step, 0, "the model", norm.and_then(|norm| norm.at(*step)).unwrap_or(f32::NAN), None);
    }
    samples
}

/// A series of memory counts only if its name gives its unit.
fn find_memory_creep(run: &Run, log: &mut FindingLog) {
    let mut detector = MemoryDetector::new(&run.header.setup);
    for (is_gpu, gauge) in [(false, series::PRIVATE_MEMORY_MIB), (true, series::GPU_MEMORY_MIB)] {
        let mib_per_unit = |name: &str| {
            let is_used = has_word(name, &["memory", "mem", "rss"]) && !has_word(name, &["free", "available", "total"]);
            let units = [(["mib", "mb"], 1.0), (["gib", "gb"], 1024.0)];
            let unit = units.into_iter().find(|(words, _)| has_word(name, words)).map(|(_, unit)| unit);
            // In an export of rankbook's, only the private memory could show a leak.
            unit.filter(|_| is_used && has_word(name, &["gpu", "cuda"]) == is_gpu && name != series::MEMORY_MIB)
        };
        let Some((name, unit)) = find(run, mib_per_unit) else { continue };
        let snapshots = Name::ByRank(series::SNAPSHOTS_MIB.to_owned());
        for (rank, series) in run.all(name).iter().enumerate() {
            for (step, value) in series.points(ALL) {
                let kept = run.series(&snapshots, rank).last_in(0..=step).filter(|_| !is_gpu).map_or(0.0, |it| it.1);
                let event = Event::Gauge { step, name: gauge.to_owned(), value: value * unit - kept };
                detector.on_event(rank as u32, step, &event, log);
            }
        }
    }
}

fn find_slowdown(run: &Run, log: &mut FindingLog) {
    let ms_per_unit = |name: &str| match has_word(name, &["step", "iter", "iteration", "batch"]) && !is_evaluation(name)
    {
        true if has_word(name, &["ms"]) => Some(1.0),
        true if has_word(name, &["time", "s", "sec", "seconds"]) && !has_word(name, &["per"]) => Some(1e3),
        _ => None,
    };
    // TensorFlow's `global_step/sec` is a rate.
    let Some((name, unit)) =
        find(run, |name| ms_per_unit(name).filter(|_| !name.ends_with("/sec") && !name.ends_with("/s")))
    else {
        return;
    };
    let mut detector = SlowdownDetector::new(&run.header.setup);
    for (step, time) in run.series(name, 0).points(ALL).into_iter().filter(|(_, time)| time.is_finite()) {
        detector.add(Timing { steps: [step; 2], work: time * unit, ..Timing::default() }, log);
    }
}
