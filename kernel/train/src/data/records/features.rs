//! Turns records of named features, as in TFRecord and MindRecord, into rows. One record may hold several rows.

use std::path::{Path, PathBuf};

use candle_core::DType;

use super::{Column, Records, reader};
use crate::{Result, refuse};

pub(super) struct Record {
    /// The values of each requested feature, as f32, i64 or u8.
    pub(super) values: Vec<(DType, Vec<u8>)>,
    /// The file and offset, for error messages.
    pub(super) location: String,
}

/// Reads the named features of a file's next record.
pub(super) type NextRecord = Box<dyn FnMut(&[String]) -> Result<Option<Record>> + Send>;

/// The first record decides the type of each column.
pub(super) fn from_features(
    format: &str,
    paths: Vec<PathBuf>,
    features: &[(&str, &[usize])],
    open: fn(&Path) -> Result<NextRecord>,
) -> Result<Records> {
    if features.is_empty() || features.iter().any(|(_, shape)| shape.contains(&0)) {
        refuse!("Records::{format}: the features are {features:?}, but there must be some, with sizes above 0");
    }
    let names: Vec<String> = features.iter().map(|(name, _)| (*name).to_owned()).collect();
    let Some(first) = open(&paths[0])?(&names)? else { refuse!("{}, at byte 0: it is empty", paths[0].display()) };
    let typed = features.iter().zip(first.values);
    let columns: Vec<_> = typed.map(|((name, shape), (dtype, _))| Column::new(name, dtype, shape)).collect();
    let wanted = columns.clone();
    Ok(Records::of_files(columns, paths, move |path| {
        let mut next = open(path)?;
        let names = names.clone();
        let wanted = wanted.clone();
        let mut rows = Vec::new();
        Ok(reader(move || {
            if rows.is_empty()
                && let Some(record) = next(&names)?
            {
                rows = rows_of(record, &wanted)?;
                rows.reverse();
            }
            Ok(rows.pop())
        }))
    }))
}

fn rows_of(Record { values, location }: Record, columns: &[Column]) -> Result<Vec<Vec<u8>>> {
    let mut rows = vec![Vec::new(); (values[0].1.len() / columns[0].bytes()).max(1)];
    for (column, (dtype, bytes)) in columns.iter().zip(values) {
        if dtype != column.dtype || bytes.len() != rows.len() * column.bytes() {
            let found = dtype.as_str();
            let count = bytes.len() / dtype.size_in_bytes();
            let Column { name, dtype, shape, .. } = column;
            let rows = rows.len();
            refuse!("{location}: {name:?} has {count} {found}, where {rows} × {} {shape:?} are due", dtype.as_str());
        }
        rows.iter_mut().zip(bytes.chunks(column.bytes())).for_each(|(row, part)| row.extend(part));
    }
    Ok(rows)
}
