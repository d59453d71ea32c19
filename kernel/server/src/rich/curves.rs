//! What a plot needs of a run, in memory that does not grow with the run's length.

use rankbook_events::{Event, RunSetup, Scaling};
use rankbook_runs::Extent;

const MAX_COLUMNS: usize = 256;

pub(crate) struct Curves {
    pub(super) ranks: usize,
    pub(super) is_scaled: bool,
    /// The steps that came before the run's own.
    pub(super) inherited: u64,
    pub(super) last_step: u64,
    /// The steps in a column. It doubles when the columns run out.
    width: u64,
    pub(super) columns: Vec<Column>,
    pub(super) skipped: u64,
}

#[derive(Clone)]
pub(super) struct Column {
    /// By rank: the sum of its finite losses, and their number.
    losses: Vec<(f64, u32)>,
    /// Of every loss of every rank, so that a spike of one step stays in sight.
    pub(super) loss: Extent,
    pub(super) scale: Extent,
    pub(super) overflowed: bool,
}

impl Curves {
    pub(crate) fn new(setup: &RunSetup) -> Self {
        let (ranks, is_scaled) = (setup.ranks as usize, setup.scaling != Scaling::Off);
        Self { ranks, is_scaled, inherited: 0, last_step: 0, width: 1, columns: Vec::new(), skipped: 0 }
    }

    pub(crate) fn add(&mut self, rank: usize, event: &Event) {
        match event {
            Event::Step(step) => {
                let column = self.column(step.step);
                column.loss = column.loss.join(Extent::of(step.loss));
                if let Some((sum, count)) = column.losses.get_mut(rank).filter(|_| step.loss.is_finite()) {
                    (*sum, *count) = (*sum + f64::from(step.loss), *count + 1);
                }
            }
            Event::Decision(decision) => {
                self.skipped += u64::from(!decision.updated);
                let column = self.column(decision.step);
                column.scale = column.scale.join(Extent::of(decision.loss_scale));
                column.overflowed |= !decision.updated;
            }
            _ => {}
        }
    }

    /// The middle of a column.
    pub(super) fn step_at(&self, column: usize) -> f64 {
        let first = self.inherited + 1 + column as u64 * self.width;
        (first as f64 + (first + self.width - 1).min(self.last_step) as f64) / 2.0
    }

    fn column(&mut self, step: u64) -> &mut Column {
        if self.columns.is_empty() {
            self.inherited = step.saturating_sub(1);
        }
        self.last_step = self.last_step.max(step);
        let offset = step.saturating_sub(self.inherited + 1);
        while offset / self.width >= MAX_COLUMNS as u64 {
            self.width *= 2;
            self.columns =
                self.columns.chunks(2).filter_map(|pair| pair.iter().cloned().reduce(Column::join)).collect();
        }
        let index = (offset / self.width) as usize;
        if index >= self.columns.len() {
            let losses = vec![(0.0, 0); self.ranks];
            self.columns
                .resize(index + 1, Column { losses, loss: Extent::EMPTY, scale: Extent::EMPTY, overflowed: false });
        }
        &mut self.columns[index]
    }
}

impl Column {
    pub(super) fn mean_loss(&self, ranks: std::ops::Range<usize>) -> Option<f64> {
        let (sum, count) = self.losses[ranks].iter().fold((0.0, 0), |all, own| (all.0 + own.0, all.1 + own.1));
        (count > 0).then(|| sum / f64::from(count))
    }

    fn join(self, other: Self) -> Self {
        Self {
            losses: self.losses.iter().zip(&other.losses).map(|(a, b)| (a.0 + b.0, a.1 + b.1)).collect(),
            loss: self.loss.join(other.loss),
            scale: self.scale.join(other.scale),
            overflowed: self.overflowed || other.overflowed,
        }
    }
}

#[cfg(test)]
mod tests {
    use rankbook_events::Origin;
    use rankbook_runs::fixture::Fixture;

    use super::*;

    #[test]
    fn a_long_run_keeps_a_spike_and_an_overflow_of_one_step() {
        let fixture = Fixture::healthy(2, 14_000).loss_at(9_001, 1, 50.0).overflow([300], Origin::Forward, &[0]);
        let mut curves = Curves::new(&fixture.setup);
        fixture.updates().for_each(|(rank, events)| events.iter().for_each(|event| curves.add(rank, event)));

        // 14,000 steps need columns of 64.
        assert_eq!((curves.columns.len(), curves.skipped), (219, 1));
        assert_eq!(curves.columns[9_000 / 64].loss.max, 50.0);
        assert_eq!(curves.columns.iter().position(|column| column.overflowed), Some(299 / 64));
        assert!(curves.columns.iter().all(|column| column.mean_loss(0..1).is_some_and(f64::is_finite)));
    }
}
