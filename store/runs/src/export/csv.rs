use std::io::{self, Write};

use super::{columns, for_each_point};
use crate::{Run, text};

/// Writes every point in order of step, as `step,rank,series,value`. A series of the whole run has no rank.
pub fn csv(run: &Run, out: impl Write) -> io::Result<()> {
    let columns = columns(run);
    let mut out = csv::Writer::from_writer(out);
    let mut write = |record: [&str; 4]| {
        out.write_record(record).map_err(|error| match error.into_kind() {
            // The I/O error keeps its kind, so that a closed pipe can be told from a full disk.
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })
    };
    write(["step", "rank", "series", "value"])?;
    let rank = |rank: Option<usize>| rank.map(|rank| rank.to_string()).unwrap_or_default();
    let labels: Vec<_> = columns.iter().map(|column| (rank(column.rank), as_spreadsheet_text(&column.name))).collect();
    for_each_point(&columns, |index, step, value| {
        write([&step.to_string(), &labels[index].0, &labels[index].1, &text::exact(value)])
    })?;
    out.flush()
}

fn as_spreadsheet_text(name: &str) -> String {
    rankbook_table::as_spreadsheet_text(&text::escape_controls(name))
}
