//! Stopping, changing, inspecting and rewinding a run, always between two steps and on every rank alike.

pub(super) mod attend;
pub(super) mod breaks;
mod changes;
mod graph;
mod inspect;
mod rewind;
mod rows;
mod snapshots;
pub mod steering;
mod timeline;
mod travel;
mod trial;

pub(super) use attend::Flow;
pub(crate) use changes::Choices;
pub(super) use changes::Losses;
pub(super) use timeline::Timeline;
pub(super) use trial::Probe;

/// Why an order was not carried out.
enum Setback {
    /// Every rank has come to the same answer, so training can go on.
    Refused(String),
    Failed(candle_core::Error),
}

impl From<candle_core::Error> for Setback {
    fn from(error: candle_core::Error) -> Self {
        Self::Failed(error)
    }
}

type Attempt<T> = Result<T, Setback>;
