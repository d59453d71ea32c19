//! Reads CSV and TSV files.

use std::path::{Path, PathBuf};

use candle_core::{DType, Error};
use rankbook_table::{Decimal, Options, Row, Rows, StringRecord, is_number};

use super::data_file::DataFile;
use super::{Column, Records};
use crate::{Result, refuse};

/// This many rows are searched for a number that shows the decimal mark.
const DECIMAL_ROWS: usize = 10_000;
const MISSING: [&str; 6] = ["", "?", "na", "n/a", "#n/a", "nan"];

/// A file of rows whose fields are separated by tabs, semicolons, commas or bars. Titles above the rows are skipped.
///
/// Fields are chosen by their names in the header, ignoring case, or by their numbers from 0.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let table = Table::new("reference/files/clicks.csv").floats("x", ["c", "d"]).labels("y", "label");
/// assert_eq!(table.records()?.read()?["y"].to_vec1::<u32>()?, [0, 1, 1, 0]);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    path: PathBuf,
    has_header: bool,
    title_lines: usize,
    missing: Option<f32>,
    decimal: Option<Decimal>,
    /// Each column, and the fields that make it.
    columns: Vec<(Column, Vec<String>)>,
}

/// An open table, all of whose rows are checked to be as wide as the first.
struct OpenTable {
    names: Vec<String>,
    delimiter: u8,
    /// The index of each requested field.
    indices: Vec<usize>,
    rows: Box<dyn Iterator<Item = Result<Row>> + Send>,
}

/// A whole table, in memory.
pub(crate) struct TableCells {
    pub(crate) names: Vec<String>,
    pub(crate) rows: Vec<Row>,
    /// The index of each requested field.
    pub(crate) indices: Vec<usize>,
    pub(crate) delimiter: u8,
    pub(crate) decimal: Decimal,
    table: Table,
}

impl TableCells {
    /// Parses the field at `index` of a row. It returns `None` if the value is missing.
    pub(crate) fn number(&self, row: &Row, index: usize) -> Result<Option<f64>> {
        let cell = &row.cells[index];
        if is_missing(cell) {
            return Ok(None);
        }
        match self.decimal.read(cell, self.delimiter != b';') {
            Ok(Some(number)) if number.is_finite() => Ok(Some(number)),
            Ok(_) => {
                Err(self.error(row, index, "which is no plain number\nhelp: a field of text needs .one_hot or .embed"))
            }
            Err(why) => {
                Err(self.error(row, index, &format!("and {why}\nhelp: say which with .decimal_comma(true) or (false)")))
            }
        }
    }

    pub(crate) fn error(&self, Row { cells, line }: &Row, index: usize, why: &str) -> Error {
        self.table.error(format!("line {line}: field {} is {:?}, {why}", self.names[index], &cells[index]))
    }
}

impl Table {
    /// Describes the file at `path`, whose first row has the names of the fields.
    pub fn new(path: impl AsRef<Path>) -> Self {
        let path = std::path::absolute(&path).unwrap_or(path.as_ref().to_owned());
        Self { path, has_header: true, title_lines: 0, missing: None, decimal: None, columns: Vec::new() }
    }

    /// Treats the first row as data.
    pub fn without_header(self) -> Self {
        Self { has_header: false, ..self }
    }

    /// Skips this many lines first.
    pub fn skip(self, lines: usize) -> Self {
        Self { title_lines: lines, ..self }
    }

    /// Sets the value of a float that is empty, `?`, `NA` or `NaN`. Without it, those are errors.
    pub fn missing(self, value: f32) -> Self {
        Self { missing: Some(value), ..self }
    }

    /// Says whether the decimal mark is a comma, so that `1.234` is 1234, for a file whose numbers do not show it.
    pub fn decimal_comma(self, has_decimal_comma: bool) -> Self {
        Self { decimal: Some(if has_decimal_comma { Decimal::Comma } else { Decimal::Point }), ..self }
    }

    /// Adds a column of f32, with a value from each of these fields.
    pub fn floats(mut self, column: &str, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        let fields: Vec<_> = fields.into_iter().map(|field| field.to_string()).collect();
        self.columns.push((Column::new(column, DType::F32, &[fields.len()]), fields));
        self
    }

    /// Adds a column of i64, with a value from each of these fields.
    pub fn integers(mut self, column: &str, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        let fields: Vec<_> = fields.into_iter().map(|field| field.to_string()).collect();
        self.columns.push((Column::new(column, DType::I64, &[fields.len()]), fields));
        self
    }

    /// Adds a column of u32, from a field of whole numbers.
    pub fn labels(mut self, column: &str, field: impl ToString) -> Self {
        self.columns.push((Column::new(column, DType::U32, &[]), vec![field.to_string()]));
        self
    }

    /// Returns one field of every row, as unparsed text.
    pub fn text(&self, field: impl ToString) -> Result<Vec<String>> {
        let OpenTable { indices, rows, .. } = self.open(&[field.to_string()])?;
        rows.map(|row| Ok(row?.cells[indices[0]].to_owned())).collect()
    }

    /// Returns the records of the columns that have been added.
    pub fn records(&self) -> Result<Records> {
        let typed = self.columns.iter().flat_map(|(column, fields)| fields.iter().map(|it| (column.dtype, it.clone())));
        let (dtypes, fields): (Vec<DType>, Vec<String>) = typed.unzip();
        let table = self.clone();
        let decimal = self.decimal_of(self.open(&fields)?);
        let columns = self.columns.iter().map(|(column, fields)| Column { fields: fields.clone(), ..column.clone() });
        Ok(Records::new(columns.collect(), move || {
            let OpenTable { names, delimiter, indices, rows } = table.open(&fields)?;
            let (table, dtypes) = (table.clone(), dtypes.clone());
            Ok(Box::new(rows.map(move |row| {
                let Row { cells, line } = row?;
                let mut bytes = Vec::new();
                for (&dtype, &index) in dtypes.iter().zip(&indices) {
                    // Spreadsheets that write decimal commas separate their fields with semicolons.
                    let value = table.parse(&cells[index], dtype, |cell| decimal.read(cell, delimiter != b';'));
                    bytes
                        .extend(value.map_err(|why| table.error(format!("line {line}: field {}{why}", names[index])))?);
                }
                Ok(bytes)
            })))
        }))
    }

    /// Reads every row. Only the fields at the positions `numbers` of `fields` decide the decimal mark.
    pub(crate) fn cells(&self, fields: &[String], numbers: &[usize]) -> Result<TableCells> {
        if self.missing.is_some() {
            refuse!("a Preprocessor fills in missing numbers itself\nhelp: take .missing(..) off the table");
        }
        let sample = self.open(fields)?;
        let decimal =
            self.decimal_of(OpenTable { indices: numbers.iter().map(|at| sample.indices[*at]).collect(), ..sample });
        let OpenTable { names, delimiter, indices, rows } = self.open(fields)?;
        Ok(TableCells { names, rows: rows.collect::<Result<_>>()?, indices, delimiter, decimal, table: self.clone() })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    fn open(&self, fields: &[String]) -> Result<OpenTable> {
        let is_tsv = self.path.file_name().is_some_and(|name| name.to_string_lossy().to_lowercase().contains(".tsv"));
        let delimiter = is_tsv.then_some(b'\t');
        let options = Options { skipped_lines: self.title_lines, delimiter, has_plain_tsv: true, ..Options::default() };
        let by_name: Vec<_> = fields.iter().filter(|field| field.parse::<usize>().is_err()).collect();
        let is_header = |row: &StringRecord| {
            let has = |field: &&String| row.iter().any(|name| is_same_name(name, field));
            self.has_header && !by_name.is_empty() && by_name.iter().all(has)
        };
        let rows = Rows::open(DataFile::open(&self.path)?.bytes, options, is_header).map_err(|why| self.error(why))?;
        let delimiter = rows.delimiter;
        let table = self.clone();
        let keeps_empty_rows = self.missing.is_some();
        let is_empty = |row: &Row| row.cells.iter().all(str::is_empty);
        let rows = rows.map(move |row| row.map_err(|why| table.error(why)));
        let mut rows = rows.filter(move |row| keeps_empty_rows || !row.as_ref().is_ok_and(is_empty));
        let Some(first) = rows.next().transpose()? else { refuse!("{} is empty", self.path.display()) };

        let name = |(index, name): (usize, &str)| if self.has_header { name.to_owned() } else { index.to_string() };
        let names: Vec<String> = first.cells.iter().enumerate().map(name).collect();
        let indices = fields.iter().map(|field| self.index_of(field, &names)).collect::<Result<Vec<_>>>()?;
        let is_by_number = fields.iter().zip(&indices).all(|(field, index)| field.parse() == Ok(*index));
        if self.has_header && is_by_number && names.iter().any(|name| is_number(name)) {
            refuse!(
                "{}, line {}: the first row holds numbers, so it may be data and no header\n\
                 help: if it is data, add .without_header(); if it is a header, add .without_header().skip({})",
                self.path.display(),
                first.line,
                first.line
            );
        }
        let width = names.len();
        let table = self.clone();
        let rows = (!self.has_header).then_some(Ok(first)).into_iter().chain(rows).map(move |row| match row? {
            row if row.cells.len() == width => Ok(row),
            Row { cells, line } => {
                Err(table.error(format!("line {line}: it has {} fields, but the first row has {width}", cells.len())))
            }
        });
        Ok(OpenTable { names, delimiter, indices, rows: Box::new(rows) })
    }

    /// Detects the decimal mark from the requested fields. With semicolons any field counts, as no comma is a list.
    fn decimal_of(&self, OpenTable { delimiter, indices, rows, .. }: OpenTable) -> Decimal {
        let mut by_others = None;
        let shown = rows.take(DECIMAL_ROWS).map_while(Result::ok).find_map(|Row { cells, .. }| {
            by_others = by_others.or_else(|| Decimal::detect(&cells)).filter(|_| delimiter == b';');
            Decimal::detect(indices.iter().map(|&index| &cells[index]))
        });
        self.decimal.or(shown).or(by_others).unwrap_or(Decimal::Unknown)
    }

    fn index_of(&self, field: &str, names: &[String]) -> Result<usize> {
        let number = field.parse::<usize>().ok();
        let is_exact = names.iter().any(|name| name == field);
        let is_named = |name: &String| name == field || !is_exact && number.is_none() && is_same_name(name, field);
        let mut found = (0..names.len()).filter(|&index| is_named(&names[index]) || number == Some(index));
        match found.next() {
            Some(first) if let Some(second) = found.next() => refuse!(
                "{}: field {field:?} could be number {first} or {second}\nhelp: if its first row is data, add .without_header()",
                self.path.display()
            ),
            Some(index) => Ok(index),
            None => refuse!(
                "{} has no field {field:?}; it has {}\nhelp: .without_header() and .skip(lines) say where its rows begin",
                self.path.display(),
                crate::core::names::abbreviate_list(names)
            ),
        }
    }

    /// Parses a cell into the bytes of `dtype`. The error's text is meant to follow the field's name.
    fn parse(
        &self,
        cell: &str,
        dtype: DType,
        read: impl Fn(&str) -> Result<Option<f64>, String>,
    ) -> Result<Vec<u8>, String> {
        let bad = |why: &str| format!(" is {cell:?}, {why}");
        if dtype == DType::F32 && is_missing(cell) {
            let value = self.missing.ok_or_else(|| bad("which is no number; .missing(value) would stand in for it"))?;
            return Ok(value.to_le_bytes().into());
        }
        let number =
            read(cell).map_err(|why| format!(": {why}\nhelp: say which with .decimal_comma(true) or (false)"))?;
        // An id may have more digits than f64 holds.
        let exact = cell.strip_suffix(".0").unwrap_or(cell).parse::<i64>().ok();
        let whole = || exact.or(number.filter(|it| it.fract() == 0.0 && it.abs() < 2_f64.powi(53)).map(|it| it as i64));
        Ok(match (dtype, number) {
            (DType::I64, _) => whole().ok_or_else(|| bad("which is no whole number"))?.to_le_bytes().into(),
            (DType::U32, _) => {
                let label = whole().and_then(|label| u32::try_from(label).ok());
                label.ok_or_else(|| bad("but a label is a whole number from 0"))?.to_le_bytes().into()
            }
            (_, Some(number)) if number.is_finite() == (number as f32).is_finite() => {
                (number as f32).to_le_bytes().into()
            }
            (_, Some(_)) => return Err(bad("which is too large for f32")),
            (_, None) => return Err(bad("which is no plain number")),
        })
    }

    fn error(&self, what: String) -> Error {
        Error::Msg(format!("{}{} {what}", self.path.display(), if what.starts_with("line ") { "," } else { ":" }))
    }
}

fn is_same_name(a: &str, b: &str) -> bool {
    a.chars().flat_map(char::to_lowercase).eq(b.chars().flat_map(char::to_lowercase))
}

pub(crate) fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|absent| cell.eq_ignore_ascii_case(absent))
}
