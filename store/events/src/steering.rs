//! What a cell command or a dashboard asks of training, and what it is told.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Inspection, RunId};

/// Every rank carries it out between the same two steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// The run that a dashboard means. A cell means the newest trainer.
    pub run: Option<RunId>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Pause,
    Resume,
    Step,
    /// Ends a stretch of background training, so that the ranks can do something else.
    Yield,
    Inspect(u64),
    /// With `redo`, the later changes are made again as their steps come.
    Rewind {
        step: u64,
        redo: bool,
    },
    SetLr {
        lr: f64,
        optimizer: Option<String>,
    },
    SetLossScale(f64),
    /// `None` forgets the skips that are yet to come.
    Skip(Option<u64>),
    /// These take the place of all earlier ones.
    Breaks(Vec<Break>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Break {
    Overflow,
    Spike,
    Step(u64),
    When { series: String, is_above: bool, limit: f64 },
}

impl fmt::Display for Break {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overflow => write!(f, "overflow"),
            Self::Spike => write!(f, "spike"),
            Self::Step(step) => write!(f, "step {step}"),
            Self::When { series, is_above, limit } => {
                write!(f, "when {series} {} {limit}", if *is_above { '>' } else { '<' })
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Said(String),
    Inspected(Box<Inspection>),
    /// A rewind has begun this run.
    Branched {
        run: RunId,
        text: String,
    },
    /// Nothing has changed.
    Refused(String),
}
