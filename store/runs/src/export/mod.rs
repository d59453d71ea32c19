//! Exports a run to other programs' formats. Each export holds every step, and reads the run a window at a time.

mod csv;
mod tensorboard;
mod trace;

use std::io;
use std::ops::RangeInclusive;

pub use self::csv::csv;
pub use tensorboard::tensorboard;
pub use trace::trace;

use crate::{Run, Series, State};

/// About how many points are in memory at once.
const WINDOW_POINTS: usize = 1 << 20;

/// Writes the run as one sealed file, which any rankbook can replay or import.
pub fn sealed(run: &Run, path: &std::path::Path) -> crate::Result<()> {
    if run.state == State::Live {
        return Err(crate::Error::StillLive { id: run.header.id.clone() });
    }
    crate::archive::export(run, path)
}

/// A series that users know by name. A series of the whole run has no rank.
struct Column<'a> {
    name: String,
    rank: Option<usize>,
    series: &'a Series,
}

fn columns(run: &Run) -> Vec<Column<'_>> {
    let shown = run.names().filter_map(|name| Some((name, name.exported()?)));
    let columns = shown.flat_map(|(name, shown)| {
        let column =
            move |(rank, series)| Column { name: shown.clone(), rank: name.is_by_rank().then_some(rank), series };
        run.all(name).iter().enumerate().map(column)
    });
    columns.collect()
}

/// Splits the steps of these series into ranges whose points fit in memory.
pub(crate) fn windows<'a>(all: Vec<&'a Series>) -> impl Iterator<Item = RangeInclusive<u64>> + 'a {
    let width = (WINDOW_POINTS / all.len().max(1)).max(256) as u64;
    let from = move |step: u64| {
        let first = all.iter().filter_map(|series| series.first_in(step..=u64::MAX)).map(|(step, _)| step).min()?;
        Some(first..=first.saturating_add(width - 1))
    };
    std::iter::successors(from(0), move |last| from(last.end().checked_add(1)?))
}

/// Visits each point in order of step, with the index of its column.
fn for_each_point(columns: &[Column<'_>], mut visit: impl FnMut(usize, u64, f32) -> io::Result<()>) -> io::Result<()> {
    for steps in windows(columns.iter().map(|column| column.series).collect()) {
        let points = columns.iter().enumerate().flat_map(|(index, column)| {
            column.series.points(steps.clone()).into_iter().map(move |(step, value)| (index, step, value))
        });
        let mut points: Vec<_> = points.collect();
        points.sort_by_key(|(_, step, _)| *step);
        points.into_iter().try_for_each(|(index, step, value)| visit(index, step, value))?;
    }
    Ok(())
}
