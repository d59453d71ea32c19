//! A data set of named tensors in memory.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hasher;
use std::ops::Index;
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Tensor};
use twox_hash::XxHash64;

use crate::core::random::{self, Random};
use crate::core::{host_memory, indices};
use crate::{Result, refuse};

/// Named columns with one row for each index of dimension 0. Clones share the data.
///
/// `dataset["x"]` is a whole column.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let (train, test) = Dataset::new([("x", rand_normal((10, 4))?), ("y", rand_normal(10)?)])?.split_at(8);
/// assert_eq!((train["x"].dims(), test.len()), (&[8, 4][..], 2));
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Dataset {
    columns: Arc<[(String, Tensor)]>,
    rows: usize,
    pub(crate) name: Option<String>,
    /// With a source, the only column holds each row's index in it.
    source: Option<Arc<dyn RowSource>>,
    /// All the rows of the source as one batch, once a column has been asked for.
    all_collated: Arc<OnceLock<Dataset>>,
    /// The number of tokens, if these rows have been collated from a source.
    pub(crate) tokens: usize,
    /// For each column that was read from a table, the names of its fields.
    pub(crate) fields: Arc<BTreeMap<String, Vec<String>>>,
}

/// Rows that become tensors only when a batch is made of them, as token rows of uneven length do.
pub trait RowSource: Send + Sync {
    fn column_names(&self) -> Vec<String>;

    /// Makes one batch of these rows, like a `collate_fn` in PyTorch.
    fn collate(&self, rows: &[u32]) -> Result<Dataset>;

    /// Returns the number of tokens in a row.
    fn tokens(&self, row: u32) -> usize;

    /// Returns a hash of a row's contents.
    fn hash(&self, row: u32) -> u64;

    /// Returns a row as people read it, on one line.
    fn describe(&self, row: u32) -> String;
}

impl Dataset {
    /// Makes a data set. The columns must have distinct names and equal numbers of rows.
    pub fn new<Name: Into<String>>(columns: impl IntoIterator<Item = (Name, Tensor)>) -> Result<Self> {
        let mut checked: Vec<(String, Tensor)> = Vec::new();
        for (name, column) in columns {
            let name = name.into();
            let Some(&rows) = column.dims().first() else {
                refuse!("Dataset: the column {name:?} is a scalar, but it needs a dimension 0 for its rows");
            };
            if checked.iter().any(|(earlier, _)| *earlier == name) {
                refuse!("Dataset: two columns are named {name:?}, but names must differ");
            }
            if let Some((first, other)) = checked.first().filter(|(_, other)| other.dims()[0] != rows) {
                refuse!(
                    "Dataset: the column {name:?} has {rows} rows and {first:?} has {}, but all must have the \
                     same number",
                    other.dims()[0]
                );
            }
            checked.push((name, column.detach().contiguous()?));
        }
        let Some((_, first)) = checked.first() else {
            refuse!("Dataset: there are no columns, but it needs one or more")
        };
        let rows = first.dims()[0];
        Ok(Self {
            rows,
            columns: checked.into(),
            name: None,
            source: None,
            all_collated: Arc::default(),
            tokens: 0,
            fields: Arc::default(),
        })
    }

    pub(crate) fn from_source(source: Arc<dyn RowSource>, rows: u32) -> Result<Self> {
        Ok(Self { source: Some(source), ..Self::new([("row", Tensor::arange(0, rows, &Device::Cpu)?)])? })
    }

    /// Returns the same rows with tensors for columns.
    pub(crate) fn collated(&self) -> Result<Self> {
        let Some(source) = &self.source else { return Ok(self.clone()) };
        let rows = self.rows_in_source()?;
        Ok(Self { tokens: rows.iter().map(|row| source.tokens(*row)).sum(), ..source.collate(&rows)? })
    }

    pub(crate) fn is_text(&self) -> bool {
        self.source.is_some()
    }

    /// Returns a row's text, if it has one.
    pub(crate) fn describe_row(&self, row: u32) -> Option<String> {
        Some(self.source.as_ref()?.describe(self.columns[0].1.get(row as usize).ok()?.to_scalar().ok()?))
    }

    fn rows_in_source(&self) -> Result<Vec<u32>> {
        self.columns[0].1.to_vec1()
    }

    fn with_columns(&self, columns: Arc<[(String, Tensor)]>, rows: usize) -> Self {
        Self { columns, rows, name: None, all_collated: Arc::default(), ..self.clone() }
    }

    /// Makes `evaluate` record its results for these rows as `eval/NAME/loss` and so on.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// Returns the first `rows` rows, and the rest. If there are fewer, the rest is empty.
    pub fn split_at(&self, rows: usize) -> (Dataset, Dataset) {
        let rows = rows.min(self.rows);
        (self.slice(0, rows), self.slice(rows, self.rows - rows))
    }

    /// Returns the rows in a random order, which depends only on the seed. With `split_at` it makes a random split.
    ///
    /// ```
    /// # use rankbook_train::prelude::*;
    /// let rows = Dataset::new([("id", Tensor::arange(0_u32, 100, &Device::Cpu)?)])?;
    /// let mut ids = rows.shuffled(7)?["id"].to_vec1::<u32>()?;
    /// assert!(!ids.is_sorted());
    /// ids.sort();
    /// assert_eq!(ids, Vec::from_iter(0..100));
    /// # Result::<()>::Ok(())
    /// ```
    pub fn shuffled(&self, seed: u64) -> Result<Self> {
        self.select(&random::permutation(self.rows as u32, &mut Random::keyed(seed, "split", &[])))
    }

    pub(crate) fn columns(&self) -> &[(String, Tensor)] {
        &self.columns
    }

    /// A hash of the columns' names, shapes and values.
    pub(crate) fn fingerprint(&self) -> Result<u64> {
        let mut hasher = XxHash64::with_seed(0);
        if let Some(source) = &self.source {
            self.rows_in_source()?.into_iter().for_each(|row| hasher.write(&source.hash(row).to_le_bytes()));
            return Ok(hasher.finish());
        }
        for (name, column) in self.columns.iter() {
            hasher.write(format!("{name} {:?}\n", column.dims()).as_bytes());
            if column.elem_count() > 0 {
                host_memory::read(&column.to_device(&Device::Cpu)?, |bytes| hasher.write(bytes))?;
            }
        }
        Ok(hasher.finish())
    }

    pub(super) fn names(&self) -> Vec<String> {
        match &self.source {
            Some(source) => source.column_names(),
            None => self.columns.iter().map(|(name, _)| name.clone()).collect(),
        }
    }

    pub(super) fn with(&self, name: &str, column: Tensor) -> Self {
        let replaced =
            |(known, old): &(String, Tensor)| (known.clone(), if known == name { &column } else { old }.clone());
        self.with_columns(self.columns.iter().map(replaced).collect(), self.rows)
    }

    pub(crate) fn slice(&self, start: usize, rows: usize) -> Self {
        self.map(rows, |column| column.narrow(0, start, rows)).expect("the rows lie in every column")
    }

    pub(crate) fn select(&self, rows: &[u32]) -> Result<Self> {
        self.map(rows.len(), |column| column.index_select(&indices::trusted_tensor(rows, column.device())?, 0))
    }

    pub(crate) fn for_model(&self, dtype: DType, device: &Device) -> Result<Self> {
        let tensors = for_model(self.columns.iter().map(|(_, column)| column), dtype, device)?;
        Ok(self.with_columns(self.names().into_iter().zip(tensors).collect(), self.rows))
    }

    fn map(&self, rows: usize, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let columns = self.columns.iter().map(|(name, column)| Ok((name.clone(), change(column)?)));
        Ok(self.with_columns(columns.collect::<Result<_>>()?, rows))
    }
}

/// Moves columns to the device without changing any value. Half precision of another type than the model's `dtype` is
/// widened to f32, and i16 and i32 are widened to i64, since candle has no GPU kernels for them.
pub(crate) fn for_model<'a>(
    columns: impl Iterator<Item = &'a Tensor>,
    dtype: DType,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let widen = |column: &Tensor| match column.dtype() {
        DType::I16 | DType::I32 => column.to_dtype(DType::I64),
        DType::F32 | DType::F64 => Ok(column.clone()),
        stored if stored.is_float() && stored != dtype => column.to_dtype(DType::F32),
        _ => Ok(column.clone()),
    };
    to_device(&columns.map(widen).collect::<Result<Vec<_>>>()?, device)
}

fn to_device(columns: &[Tensor], device: &Device) -> Result<Vec<Tensor>> {
    #[cfg(feature = "cuda")]
    if device.is_cuda() {
        return crate::core::gpu::upload(columns, device);
    }
    columns.iter().map(|column| column.to_device(device)).collect()
}

impl Index<&str> for Dataset {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        if self.source.is_some() {
            return &self.all_collated.get_or_init(|| self.collated().unwrap_or_else(|error| panic!("{error}")))[name];
        }
        match self.columns.iter().find(|(known, _)| known == name) {
            Some((_, column)) => column,
            None => panic!("no column is named {name:?}; the columns are {:?}", self.names()),
        }
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dataset({} rows", self.rows)?;
        if let Some(source) = &self.source {
            let lengths =
                Vec::from_iter(self.rows_in_source().unwrap_or_default().into_iter().map(|row| source.tokens(row)));
            let (tokens, longest) = (lengths.iter().sum::<usize>(), lengths.iter().max().unwrap_or(&0));
            return write!(f, " of text, {tokens} tokens, at most {longest} in a row)");
        }
        for (name, column) in self.columns.iter() {
            write!(f, ", {name}: {} {:?}", column.dtype().as_str(), &column.dims()[1..])?;
        }
        write!(f, ")")
    }
}
