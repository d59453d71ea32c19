//! Where one rank's step went.

use rankbook_events::Phase;

use crate::{Name, OfRank, Run};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Data,
    Forward,
    Backward,
    /// The backward pass, while a reduction runs.
    Overlap,
    Wait,
    Reduce,
    Update,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Overlap => "backward and reduce",
            Self::Wait => "wait",
            Self::Reduce => "reduce",
            Self::Update => "update",
        }
    }
}

impl Run {
    /// Milliseconds. Each part is a total, put in the usual order: a step of several batches goes round several times.
    pub fn parts_of_step(&self, rank: usize, step: u64) -> [(Part, f32); 7] {
        let of = |figure| self.series(&Name::OfRank(figure), rank).at(step).unwrap_or(0.0);
        let [data, forward, backward, update] = Phase::WORK.map(|phase| of(OfRank::Phase(phase)));
        let blocked = of(OfRank::Phase(Phase::Blocked));
        let (overlap, wait) = (of(OfRank::Overlap).min(backward), of(OfRank::Wait).min(blocked));
        [
            (Part::Data, data),
            (Part::Forward, forward),
            (Part::Backward, backward - overlap),
            (Part::Overlap, overlap),
            (Part::Wait, wait),
            (Part::Reduce, blocked - wait),
            (Part::Update, update),
        ]
    }
}
