//! Findings: the problems that a run's figures show, each with its evidence and advice.
//!
//! A finding is a pure function of the events up to a step. The detectors see each step once, as it is recorded, and
//! each finding is stored with the steps at which it holds. So asking for them costs nothing by the run's length.

mod broadcast;
mod failures;
mod imported;
mod log;
mod loss;
mod loss_trend;
mod memory_creep;
mod not_learning;
mod overfitting;
mod pytorch_advice;
mod rate_too_high;
mod replica_drift;
mod routine_overflow;
mod same_data;
mod scale_collapse;
mod skipped_steps;
mod slowdown;
mod stalls;
mod timing;
mod underflow;
mod vanishing_gradient;

use std::collections::BTreeSet;
use std::fmt;

use rankbook_events::{Event, RunSetup};
use serde::{Deserialize, Serialize};

pub(crate) use imported::of_import;
pub(crate) use log::StoredFinding;
use log::{FindingId, FindingLog};
pub(crate) use loss::UNSTABLE_ADVICE;

use crate::Run;
use crate::aggregator::MergedStep;
use crate::text::{escape_controls, step_range};
use crate::update::Fact;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warning,
    Note,
}

/// Declares [`Kind`], the level of each kind, and the list of detectors.
macro_rules! findings {
    ($($kind:ident: $level:ident $(=> $detector:ty)?,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Kind { $($kind,)* }

        impl Kind {
            pub fn level(self) -> Level {
                match self { $(Self::$kind => Level::$level,)* }
            }
        }

        fn registered_detectors(setup: &RunSetup) -> Vec<Box<dyn Detector>> {
            vec![$($(Box::new(<$detector>::new(setup)),)?)*]
        }
    };
}

// A kind is stored by position, so add a new one at the end. A detector that raises two kinds is named only once.
findings! {
    RoutineOverflow: Note, // `until` computes this one on demand.
    ScaleCollapse: Error => scale_collapse::ScaleCollapseDetector,
    BadBatch: Warning, // `Detectors::loss` raises this one and the next.
    Diverged: Error,
    Underflow: Warning => underflow::UnderflowDetector,
    Straggler: Warning => timing::TimingDetector,
    InputBound: Warning,
    ReplicaDrift: Error => replica_drift::DriftDetector,
    RankLost: Error => stalls::StallDetector,
    Hang: Error,
    NanGradient: Warning => skipped_steps::SkippedStepDetector,
    NoUpdates: Error,
    StepFailed: Error => failures::FailureDetector,
    CheckpointFailed: Error,
    // The next detector leaves out the layers that this one has explained.
    VanishingGradient: Warning => vanishing_gradient::VanishingDetector,
    NotLearning: Warning => not_learning::NotLearningDetector,
    RateTooHigh: Warning => rate_too_high::RateDetector,
    Overfitting: Warning => overfitting::OverfittingDetector,
    MemoryCreep: Warning => memory_creep::MemoryDetector,
    Slowdown: Warning => slowdown::SlowdownDetector,
    SameData: Warning => same_data::SameDataDetector,
    Broadcast: Warning => broadcast::BroadcastDetector,
    Unstable: Warning, // `Detectors::loss` raises this one.
}

/// Watches one run as it is recorded, and raises findings in the log.
trait Detector: Send + Sync {
    fn new(setup: &RunSetup) -> Self
    where
        Self: Sized;

    /// Sees each step once, in order, after every living rank has reported it.
    fn on_step(&mut self, _step: &MergedStep, _log: &mut FindingLog) {}

    /// Sees each event of each rank as it arrives. `last_step` is the last step that every living rank has reported.
    fn on_event(&mut self, _rank: u32, _last_step: u64, _event: &Event, _log: &mut FindingLog) {}
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub ranks: Vec<u32>,
    /// The first and the last step that the finding covers.
    pub steps: [u64; 2],
    /// The evidence is fixed when the finding is raised, so that a replay gives nothing away.
    pub evidence: String,
    pub advice: String,
}

/// Returns the findings that hold at `step`, the worst first and then the earliest.
pub fn until(run: &Run, step: u64) -> Vec<Finding> {
    let mut findings: Vec<Finding> = run.contents.findings.iter().filter_map(|stored| stored.as_of(step)).collect();
    findings.extend(routine_overflow::find(run, step, &findings));
    findings.sort_by_key(|finding| (finding.kind.level(), finding.steps));
    findings
}

/// Tells which of a run's warnings and errors are new since it last looked.
#[derive(Default)]
pub struct NewFindings {
    places: BTreeSet<usize>,
    /// A finding that is withdrawn and raised again from the same step is not new.
    starts: BTreeSet<(Kind, u64, Vec<u32>)>,
}

impl NewFindings {
    pub fn take(&mut self, run: &Run) -> Vec<Finding> {
        let unseen = run.contents.findings.iter().enumerate().filter(|(place, _)| !self.places.contains(place));
        let mut new = Vec::from_iter(unseen.filter_map(|(place, stored)| Some((place, stored.as_of(run.steps())?))));
        new.retain(|(place, finding)| {
            self.places.insert(*place);
            let ranks = if finding.kind == Kind::ScaleCollapse { Vec::new() } else { finding.ranks.clone() };
            self.starts.insert((finding.kind, finding.steps[0], ranks)) || finding.kind == Kind::NotLearning
        });
        new.into_iter().map(|(_, finding)| finding).collect()
    }
}

impl Kind {
    /// Says what has happened, for a reader who does not know the name.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::RoutineOverflow => "The loss scale has skipped a few steps, as it normally does.",
            Self::ScaleCollapse => "Gradients kept overflowing, and a lower loss scale did not help.",
            Self::BadBatch => "The loss of one batch was far off, or not a number.",
            Self::Diverged => "The loss went up, and stayed there.",
            Self::Underflow => "Gradients are too small for f16, and are being lost.",
            Self::Straggler => "One rank is slower than the others, which wait for it.",
            Self::InputBound => "The ranks spend much of each step waiting for data.",
            Self::ReplicaDrift => "The ranks' copies of the model are no longer the same.",
            Self::RankLost => "The process of a rank has died.",
            Self::Hang => "Ranks are waiting for one that does not come.",
            Self::NanGradient => "A gradient was not a number, though the loss was.",
            Self::NoUpdates => "Every step is being skipped, so the model does not change.",
            Self::StepFailed => "An error has stopped training.",
            Self::CheckpointFailed => "The model could not be saved.",
            Self::VanishingGradient => "Almost no gradient reaches the first layers.",
            Self::NotLearning => "Weights that should train do not move.",
            Self::RateTooHigh => "The learning rate is too high.",
            Self::Overfitting => "The model is getting worse on rows that it does not train on.",
            Self::MemoryCreep => "Memory use keeps growing.",
            Self::Slowdown => "Steps have become slower on every rank.",
            Self::SameData => "Several ranks train on the same rows.",
            Self::Broadcast => "The loss compares tensors of the wrong shapes.",
            Self::Unstable => "The loss jumped after it had fallen to almost 0.",
        }
    }

    /// Whether the finding is about the loss or the updates of its own steps, and not about the run as a whole.
    pub(crate) fn spoils_steps(self) -> bool {
        use Kind::*;
        matches!(
            self,
            ScaleCollapse | BadBatch | Diverged | NanGradient | NoUpdates | RateTooHigh | Unstable | StepFailed
        )
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

impl Finding {
    /// Returns the `:inspect` or `:rewind` command in the advice, with its step.
    pub fn advised_command(&self) -> Option<&str> {
        let command =
            [":inspect ", ":rewind "].into_iter().find_map(|name| Some((self.advice.find(name)?, name.len())));
        let (start, length) = command?;
        let digits = self.advice[start + length..].bytes().take_while(u8::is_ascii_digit).count();
        Some(&self.advice[start..start + length + digits])
    }
}

/// Formats the finding as a cell and a report show it.
impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = self.kind.level();
        let steps = step_range(self.steps);
        write!(
            f,
            "{level}: {}, {steps}: {}\n  {}",
            self.kind,
            escape_controls(&self.evidence),
            escape_controls(&self.advice)
        )
    }
}

pub(crate) struct Detectors {
    log: FindingLog,
    /// This detector is held by name because its unit is stored with the run, and inherited by a resumed one.
    loss: loss::LossDetector,
    is_unit_stored: bool,
    others: Vec<Box<dyn Detector>>,
}

impl Detectors {
    pub(crate) fn new(setup: &RunSetup) -> Self {
        let loss = loss::LossDetector::new(setup);
        Self { log: FindingLog::new(setup), loss, is_unit_stored: false, others: registered_detectors(setup) }
    }

    pub(crate) fn inherit_loss_unit(&mut self, unit: f32) {
        self.loss.unit = Some(unit);
    }

    pub(crate) fn on_step(&mut self, step: &MergedStep) {
        self.log.losses.add(step);
        self.loss.on_step(step, &mut self.log);
        self.others.iter_mut().for_each(|detector| detector.on_step(step, &mut self.log));
    }

    pub(crate) fn on_event(&mut self, rank: u32, last_step: u64, event: &Event) {
        self.loss.on_event(rank, last_step, event, &mut self.log);
        self.others.iter_mut().for_each(|detector| detector.on_event(rank, last_step, event, &mut self.log));
    }

    pub(crate) fn take_changes(&mut self) -> Vec<Fact> {
        let unit = self.loss.unit.filter(|_| !std::mem::replace(&mut self.is_unit_stored, true));
        self.log.take_changes().into_iter().chain(unit.map(Fact::LossUnit)).collect()
    }
}
