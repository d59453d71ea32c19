//! The conditions at which `:break` stops training. They apply to whichever trainer takes a step.

use rankbook_events::{Break, RankSet, series};

use super::{DebugControls, Debugger};
use crate::Result;
use crate::train::trainer::StepOutcome;

#[derive(Default)]
pub(super) struct Breaks {
    all: Vec<Break>,
    /// The index of the first break that this rank's values have triggered in this step, and the value.
    triggered: Option<(usize, f64)>,
    /// The series that breaks wait for, but that have had no value yet.
    unseen: Vec<String>,
}

impl DebugControls {
    pub(crate) fn set_breaks(&self, all: Vec<Break>) {
        let series =
            all.iter().filter_map(|it| if let Break::When { series, .. } = it { Some(series.clone()) } else { None });
        let unseen =
            series.filter(|name| !name.starts_with(series::EVALUATIONS) && !series::BUILT_IN.contains(&name.as_str()));
        self.breaks.replace(Breaks { unseen: unseen.collect(), all, triggered: None });
    }

    /// Clears the triggered break, unless an evaluation since the last step triggered it.
    pub(super) fn begin_step(&self) {
        let Breaks { all, triggered, .. } = &mut *self.breaks.borrow_mut();
        let is_evaluated =
            |index: usize| matches!(&all[index], Break::When { series, .. } if series.starts_with(series::EVALUATIONS));
        triggered.take_if(|(index, _)| !is_evaluated(*index));
    }

    /// Tests a series' new value against the breaks. A NaN counts as above every limit.
    pub(crate) fn observe(&self, name: &str, value: f64) {
        let is_triggered = |it: &Break| match it {
            Break::When { series, is_above: true, limit } => series == name && (value > *limit || value.is_nan()),
            Break::When { series, is_above: false, limit } => series == name && value < *limit,
            _ => false,
        };
        let breaks = &mut *self.breaks.borrow_mut();
        breaks.unseen.retain(|unseen| unseen != name);
        breaks.triggered = breaks.triggered.or(breaks.all.iter().position(is_triggered).map(|index| (index, value)));
    }
}

/// Returns the message of a break that stops training after this step. It is the same on every rank.
#[track_caller]
pub(super) fn triggered_break(debugger: &Debugger, outcome: &StepOutcome) -> Result<Option<String>> {
    let mut breaks = debugger.controls.breaks.borrow_mut();
    let all = breaks.all.clone();
    let triggered = breaks.triggered.take();
    let unseen = std::mem::take(&mut breaks.unseen);
    drop(breaks);
    let step = outcome.step;
    for name in unseen {
        let warning = format!("warning: a :break waits for the series {name:?}, but step {step} logged none");
        debugger.trainer.context.notice(warning);
    }
    let next = format!("`:inspect {step}` looks for the cause.");
    if let Some(overflow) = outcome.overflow.as_ref().filter(|_| all.contains(&Break::Overflow)) {
        let ranks = RankSet::from(&overflow.ranks[..]);
        let origin = overflow.origin;
        return Ok(Some(format!(
            "Stopped after step {step}, which overflowed in {origin} on {ranks} and changed no weight. {next}"
        )));
    } else if all.contains(&Break::Step(step)) {
        return Ok(Some(format!("Stopped after step {step}.")));
    } else if all.iter().all(|it| matches!(it, Break::Overflow | Break::Step(_))) {
        return Ok(None);
    }

    let spike = all.iter().position(|it| *it == Break::Spike).filter(|_| debugger.timeline.borrow().is_spike(step));
    let triggered = spike.map(|index| (index, outcome.loss)).or(triggered);
    let world = debugger.trainer.world(":break");
    if !world.any(triggered.is_some())? {
        return Ok(None);
    }
    let by_rank = world.gather_objects(&triggered)?;
    let describe = |&(index, value): &(usize, f64)| {
        let ranks: RankSet = (0..by_rank.len()).filter(|&rank| by_rank[rank].is_some_and(|it| it.0 == index)).collect();
        format!("Stopped after step {step}, at `:break {}`: it was {} on {ranks}. {next}", all[index], value as f32)
    };
    Ok(by_rank.iter().flatten().next().map(describe))
}
