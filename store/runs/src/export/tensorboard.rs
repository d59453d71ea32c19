use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::{Column, columns, for_each_point};
use crate::tfevents::{self, Event, Summary, Value};
use crate::{OfRun, Run, replace_file};

/// Writes the whole run's series into `folder`, and each rank's into `rank-N` under it, which TensorBoard draws as
/// the lines of one chart.
pub fn tensorboard(run: &Run, folder: &Path) -> io::Result<()> {
    let mut all = columns(run);
    all.sort_by_key(|column| column.rank);
    for own in all.chunk_by(|a, b| a.rank == b.rank) {
        let folder = own[0].rank.map_or(folder.to_owned(), |rank| folder.join(format!("rank-{rank}")));
        std::fs::create_dir_all(&folder)?;
        let name = format!("events.out.tfevents.{}.rankbook-{}", run.header.started.timestamp(), run.header.id);
        replace_file(&folder.join(name), |file| write_file(run, own, file))?;
    }
    Ok(())
}

/// Writes one event file. Its times are those of a replay, in which pauses are cut short.
fn write_file(run: &Run, columns: &[Column<'_>], file: &File) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    let mut wall_time = run.header.started.timestamp() as f64;
    let mut timed_until = 0;
    let file_version = Some("brain.Event:2".to_owned());
    tfevents::write(&mut out, &Event { wall_time, file_version, ..Event::default() })?;
    for_each_point(columns, |index, step, value| {
        wall_time += run.of_run(OfRun::PaceUs).extent(std::mem::replace(&mut timed_until, step) + 1..=step).sum / 1e6;
        let values = vec![Value { tag: columns[index].name.clone(), simple_value: Some(value), ..Value::default() }];
        let summary = Some(Summary { values });
        tfevents::write(&mut out, &Event { wall_time, step: step as i64, summary, ..Event::default() })
    })?;
    out.flush()
}
