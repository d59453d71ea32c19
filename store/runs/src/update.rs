//! An increment to a run. The writer appends updates to its log, and sends them to viewers.
//!
//! Invariant: these are stored by position, so variants and fields change only with the format's version.

use std::collections::BTreeMap;

use rankbook_events::{CollectiveOp, FusionPlan, Inspection, Overflow, Placement, Resumption, ScaleChange};
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::findings::StoredFinding;
use crate::statistics::Histogram;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Update {
    pub(crate) points: BTreeMap<Name, Vec<Point>>,
    pub(crate) facts: Vec<Fact>,
    pub(crate) calls: BTreeMap<CollectiveOp, CallTotals>,
}

/// A rank, a step and a value. The rank is 0 in a series of the whole run.
pub(crate) type Point = (u32, u64, f32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Fact {
    /// Every rank that lives has reported this step.
    Reached(u64),
    Overflow(Overflow),
    ScaleChange(ScaleChange),
    Resumed(Resumption),
    Placed(u32, Placement),
    Missing(u64),
    Note(Note),
    /// A new finding, or a new version of the finding at this index.
    StoredFinding(usize, StoredFinding),
    LossUnit(f32),
    Planned(FusionPlan),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    /// The number of steps that had been taken when the note was made.
    pub step: u64,
    pub kind: NoteKind,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NoteKind {
    /// The cell of this number takes the steps that follow.
    Cell(u64),
    /// A line that the ranks printed.
    Output,
    LossReplaced,
    /// What an import did to its source.
    Import,
    /// A `:set` command, whose text is the note's.
    Set,
    /// `:skip` has left out the next step.
    SkippedByUser,
    Paused,
    Inspected(Box<Inspection>),
    /// The cell of this number ran before the steps that follow, and took none of them.
    EarlierCell(u64),
    /// The rows that a rank had in the note's step, which is a bad batch.
    Rows {
        rank: u32,
        rows: Vec<u32>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CallTotals {
    pub(crate) calls: u64,
    pub(crate) bytes: u64,
    /// This counts each rank's time in each call.
    pub(crate) durations_us: Histogram,
}

impl Update {
    pub(crate) fn add(&mut self, name: Name, points: impl IntoIterator<Item = Point>) {
        let mut points = points.into_iter().peekable();
        if points.peek().is_some() {
            self.points.entry(name).or_default().extend(points);
        }
    }

    /// Whether this update gives the run a parent.
    pub fn resumes(&self) -> bool {
        self.facts.iter().any(|fact| matches!(fact, Fact::Resumed(_)))
    }

    pub(crate) fn point_count(&self) -> usize {
        self.points.values().map(Vec::len).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.points.is_empty() && self.facts.is_empty() && self.calls.is_empty()
    }
}
