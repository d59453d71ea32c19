//! Readers of data files.
//!
//! Invariant: a file that is short, damaged or of another format gives an error that names the file and the position.

mod cifar;
mod csv;
mod data_file;
mod features;
mod mindrecord;
mod npy_and_idx;
mod text;
mod tfrecord;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};
pub use csv::Table;
pub(crate) use csv::{TableCells, is_missing};

use super::Dataset;
use crate::core::host_memory;
use crate::{Result, refuse};

/// Each item is a row: the little-endian bytes of its columns, one after another.
pub(super) type Reader = Box<dyn Iterator<Item = Result<Vec<u8>>> + Send>;

/// Rows that are read on demand: all at once by `read`, or one after another by `Loader::stream`.
///
/// Several files are read in order of name, and any may be compressed with gzip.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let records = Records::tfrecord(["reference/files/clicks.tfrecord"], &[("ids", &[2])])?;
/// assert_eq!(records.read()?["ids"].dims(), [4, 2]);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Records {
    columns: Vec<Column>,
    open: Arc<dyn Fn() -> Result<Reader> + Send + Sync>,
}

#[derive(Clone, Debug, PartialEq)]
struct Column {
    name: String,
    dtype: DType,
    /// The shape of one row.
    shape: Vec<usize>,
    /// The names of a table's fields that make the column.
    fields: Vec<String>,
}

impl Column {
    fn new(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self { name: name.to_owned(), dtype, shape: shape.to_vec(), fields: Vec::new() }
    }

    fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size_in_bytes(), |bytes, size| bytes.saturating_mul(*size))
    }
}

impl Records {
    /// Reads a column from each npy or IDX file, with its rows along dimension 0.
    pub fn arrays<'a>(columns: impl IntoIterator<Item = (&'a str, impl AsRef<Path>)>) -> Result<Self> {
        npy_and_idx::open(columns)
    }

    /// Reads CIFAR-10's binary files, such as `data_batch_1.bin`: `x` is u8 `[3, 32, 32]`, and `y` is u32.
    pub fn cifar10(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        cifar::open(paths)
    }

    /// Joins the files' bytes and cuts them into rows of `context`. `x` is a row, and `y` is that row one byte later.
    pub fn text(paths: impl IntoIterator<Item = impl AsRef<Path>>, context: usize) -> Result<Self> {
        text::open(paths, context)
    }

    /// Reads the named features, each with the shape of one row, as f32, i64 or u8. A record may hold several rows.
    pub fn tfrecord(paths: impl IntoIterator<Item = impl AsRef<Path>>, features: &[(&str, &[usize])]) -> Result<Self> {
        tfrecord::open(paths, features)
    }

    /// Reads the named fields of MindRecord files, each with the shape of one row, as f32, i64 or u8. A record may hold
    /// several rows. The `.db` files are not needed, and are skipped.
    pub fn mindrecord(paths: impl IntoIterator<Item = impl AsRef<Path>>, fields: &[(&str, &[usize])]) -> Result<Self> {
        mindrecord::open(paths, fields)
    }

    /// Reads from your own source. `open` begins an epoch, and gives its rows in pieces that all have the same columns.
    pub fn from_pieces<Pieces: Iterator<Item = Result<Dataset>> + Send + 'static>(
        open: impl Fn() -> Result<Pieces> + Send + Sync + 'static,
    ) -> Result<Self> {
        let columns_of = |piece: &Dataset| -> Vec<Column> {
            piece.names().iter().map(|name| Column::new(name, piece[name].dtype(), &piece[name].dims()[1..])).collect()
        };
        let Some(first) = open()?.next() else { refuse!("Records: the source has no pieces") };
        let columns = columns_of(&first?);
        let expected = columns.clone();
        let split = move |piece: Result<Dataset>| {
            let piece = piece?;
            if columns_of(&piece) != expected {
                refuse!("Records: a piece is {piece:?}, but its columns must be those of the first");
            }
            let mut rows = vec![Vec::new(); piece.len()];
            for column in expected.iter().filter(|column| column.bytes() > 0) {
                host_memory::read(&piece[&column.name].to_device(&Device::Cpu)?, |bytes: &[u8]| {
                    rows.iter_mut().zip(bytes.chunks(column.bytes())).for_each(|(row, part)| row.extend(part));
                })?;
            }
            Ok(rows)
        };
        Ok(Self::new(columns, move || Ok(Box::new(open()?.map(split.clone()).flat_map(each_row)))))
    }

    /// Reads all the rows into memory.
    pub fn read(&self) -> Result<Dataset> {
        self.assemble(self.open()?)
    }

    fn new(columns: Vec<Column>, open: impl Fn() -> Result<Reader> + Send + Sync + 'static) -> Self {
        Self { columns, open: Arc::new(open) }
    }

    fn of_files(
        columns: Vec<Column>,
        paths: Vec<PathBuf>,
        open: impl Fn(&Path) -> Result<Reader> + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::new(columns, move || {
            let open = open.clone();
            let of_file = move |path: PathBuf| open(&path).unwrap_or_else(|error| Box::new([Err(error)].into_iter()));
            Ok(Box::new(paths.clone().into_iter().flat_map(of_file)))
        })
    }

    pub(super) fn open(&self) -> Result<Reader> {
        (self.open)()
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    pub(super) fn assemble(&self, rows: impl Iterator<Item = Result<Vec<u8>>>) -> Result<Dataset> {
        let mut by_column = vec![Vec::new(); self.columns.len()];
        let mut count = 0;
        for row in rows {
            let mut rest = &row?[..];
            for (column, bytes) in self.columns.iter().zip(&mut by_column) {
                bytes.extend_from_slice(rest.split_off(..column.bytes()).expect("a reader gives whole rows"));
            }
            count += 1;
        }
        let tensor = |(column, bytes): (&Column, Vec<u8>)| {
            let shape = [&[count], &column.shape[..]].concat();
            let tensor = Tensor::zeros(shape, column.dtype, &Device::Cpu)?;
            host_memory::write(&tensor, |part: &mut [u8]| part.copy_from_slice(&bytes))?;
            Ok((column.name.clone(), tensor))
        };
        let mut dataset = Dataset::new(self.columns.iter().zip(by_column).map(tensor).collect::<Result<Vec<_>>>()?)?;
        dataset.fields = Arc::new(self.columns.iter().map(|it| (it.name.clone(), it.fields.clone())).collect());
        Ok(dataset)
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.columns.iter().map(|it| format!("{}: {} {:?}", it.name, it.dtype.as_str(), it.shape));
        write!(f, "Records({})", columns.collect::<Vec<_>>().join(", "))
    }
}

fn each_row(rows: Result<Vec<Vec<u8>>>) -> Vec<Result<Vec<u8>>> {
    rows.map_or_else(|error| vec![Err(error)], |rows| rows.into_iter().map(Ok).collect())
}

fn reader(mut next: impl FnMut() -> Result<Option<Vec<u8>>> + Send + 'static) -> Reader {
    Box::new(std::iter::from_fn(move || next().transpose()))
}
