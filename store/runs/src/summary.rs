//! What a list of runs shows of each. It is stored as JSON, and read without the run's series.

use std::fmt;

use chrono::{DateTime, Utc};
use rankbook_events::RunSetup;
use serde::{Deserialize, Serialize};

use crate::evaluations::Evaluation;
use crate::findings::{self, Kind};
use crate::{Run, text};

const TREND_COLUMNS: u64 = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub id: String,
    pub parent: Option<String>,
    pub started: DateTime<Utc>,
    #[serde(flatten)]
    pub setup: RunSetup,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Live,
    Finished,
    /// Its last step failed, or it lost a rank.
    Failed,
    /// Its kernel died.
    Crashed,
    /// Its job was signalled to end.
    Preempted,
    /// It ended with steps still to take, after an interrupt, a pause or a restart of its kernel.
    Interrupted,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How a run ended or, in the state `Live`, how far it has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub state: State,
    pub reason: Option<String>,
    pub steps: u64,
    /// The number of steps that the run inherited from its parent.
    pub inherited_steps: u64,
    /// The loss is kept as text, since JSON has no NaN.
    pub last_loss: Option<String>,
    /// The mean loss of equal parts of the run.
    pub trend: Vec<Option<f32>>,
    pub worst_finding: Option<Kind>,
    /// The least rise of the loss that the findings call a spike. A resumed run inherits it.
    pub loss_unit: Option<f32>,
    /// A file of version 1 has none here, and they are then read from its series.
    pub evaluations: Option<Vec<Evaluation>>,
}

impl Ending {
    pub fn evaluations(&self) -> impl Iterator<Item = &Evaluation> {
        self.evaluations.iter().flatten()
    }

    pub fn evaluation(&self, name: &str) -> Option<&Evaluation> {
        self.evaluations().find(|it| it.name == name)
    }

    /// The best value of an evaluation or, for `loss`, the last training loss.
    pub fn score(&self, metric: &str) -> Option<f32> {
        match metric {
            rankbook_events::series::LOSS => self.last_loss.as_ref()?.parse().ok(),
            _ => self.evaluation(metric)?.score(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) header: Header,
    pub(crate) ending: Ending,
    /// The offset of the snapshot, in a sealed file.
    pub(crate) snapshot_offset: u64,
}

impl Run {
    pub fn ending(&self) -> Ending {
        let loss = self.mean_losses();
        let first = self.inherited().0;
        let steps = self.steps();
        let edge = |part: u64| {
            first + (u128::from(steps.saturating_sub(first)) * u128::from(part) / u128::from(TREND_COLUMNS)) as u64
        };
        Ending {
            state: self.state,
            reason: self.reason.clone(),
            steps,
            inherited_steps: first,
            last_loss: loss.last_in(0..=steps).map(|(_, loss)| text::number(loss)),
            trend: (0..TREND_COLUMNS)
                .map(|part| loss.extent(edge(part).saturating_add(1)..=edge(part + 1)).mean())
                .collect(),
            worst_finding: findings::until(self, steps).first().map(|finding| finding.kind),
            loss_unit: self.contents.loss_unit,
            evaluations: Some(self.evaluations()),
        }
    }

    pub(crate) fn summary(&self) -> Summary {
        Summary { header: self.header.clone(), ending: self.ending(), snapshot_offset: 0 }
    }
}
