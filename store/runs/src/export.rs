//! A run in other programs' formats.

use std::io::{self, Write};

use rankbook_events::series;

use crate::{Run, Series, text};

/// Every point, in order of step, with the columns `step,rank,series,value`. A whole run's series has no rank.
pub fn csv(run: &Run, out: impl Write) -> io::Result<()> {
    let mut columns: Vec<(String, String, &Series)> = Vec::new();
    let logged = run.logged.iter().chain(&run.gauges).map(|(name, by_rank)| (name.as_str(), by_rank));
    for (name, by_rank) in [(series::LOSS, &run.loss), (series::STEP_MS, &run.step_ms)].into_iter().chain(logged) {
        columns.extend(
            by_rank.iter().enumerate().map(|(rank, series)| (rank.to_string(), as_spreadsheet_text(name), series)),
        );
    }
    for (name, series) in
        [(series::LOSS_SCALE, &run.loss_scale), (series::LR, &run.lr), (series::GRAD_NORM, &run.grad_norm)]
    {
        columns.push((String::new(), name.to_owned(), series));
    }

    let mut out = csv::Writer::from_writer(out);
    let mut write = |record: [&str; 4]| {
        out.write_record(record).map_err(|error| match error.into_kind() {
            // Keeps its kind, so that a closed pipe can be told from a full disk.
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })
    };
    write(["step", "rank", "series", "value"])?;
    let mut cursors: Vec<_> = columns.iter().map(|(_, _, series)| series.points().peekable()).collect();
    while let Some(step) = cursors.iter_mut().filter_map(|cursor| Some(cursor.peek()?.0)).min() {
        for ((rank, name, _), cursor) in columns.iter().zip(&mut cursors) {
            if let Some((_, value)) = cursor.next_if(|(next, _)| *next == step) {
                write([&step.to_string(), rank, name, &text::exact(value)])?;
            }
        }
    }
    out.flush()
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn as_spreadsheet_text(name: &str) -> String {
    let name = text::inert(name);
    if name.starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name }
}
