//! CSV and TSV.

use std::io::{BufRead, Cursor, Read};
use std::path::{Path, PathBuf};

use candle_core::{DType, Error};
use csv::StringRecord;

use super::file::DataFile;
use super::{Column, Records};
use crate::{Result, refuse};

/// Read as a last line. The csv crate lets a quote run to the end, and this then shows inside a field.
const END: &str = "\0";

/// A file of rows whose fields are parted by tabs, semicolons or commas, whichever its first row has.
///
/// Fields are known by the names in that row, in any case, or by their numbers from 0.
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
    /// Each column, and the fields that make it.
    picks: Vec<(Column, Vec<String>)>,
}

/// The rows of an open table, which are all as wide as the first.
struct Opened {
    names: Vec<String>,
    delimiter: u8,
    rows: Box<dyn Iterator<Item = Result<StringRecord>> + Send>,
}

impl Table {
    /// Its first row has the names.
    pub fn new(path: impl AsRef<Path>) -> Self {
        let path = std::path::absolute(&path).unwrap_or(path.as_ref().to_owned());
        Self { path, has_header: true, title_lines: 0, missing: None, picks: Vec::new() }
    }

    /// Its first row is data.
    pub fn without_header(self) -> Self {
        Self { has_header: false, ..self }
    }

    /// Passes over this many lines first.
    pub fn skip(self, lines: usize) -> Self {
        Self { title_lines: lines, ..self }
    }

    /// The value of a float that is empty, `?`, `NA` or `NaN`. Without it, those are errors.
    pub fn missing(self, value: f32) -> Self {
        Self { missing: Some(value), ..self }
    }

    /// Adds a column of f32, with a value from each of these fields.
    pub fn floats(mut self, column: &str, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        let fields: Vec<_> = fields.into_iter().map(|field| field.to_string()).collect();
        self.picks.push((Column::new(column, DType::F32, &[fields.len()]), fields));
        self
    }

    /// Adds a column of i64, with a value from each of these fields.
    pub fn integers(mut self, column: &str, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        let fields: Vec<_> = fields.into_iter().map(|field| field.to_string()).collect();
        self.picks.push((Column::new(column, DType::I64, &[fields.len()]), fields));
        self
    }

    /// Adds a column of u32, from a field of whole numbers.
    pub fn labels(mut self, column: &str, field: impl ToString) -> Self {
        self.picks.push((Column::new(column, DType::U32, &[]), vec![field.to_string()]));
        self
    }

    /// One field of every row, as it stands.
    pub fn text(&self, field: impl ToString) -> Result<Vec<String>> {
        let opened = self.open()?;
        let index = self.index_of(&field.to_string(), &opened.names)?;
        opened.rows.map(|row| Ok(row?[index].to_owned())).collect()
    }

    /// The columns that have been added.
    pub fn records(&self) -> Result<Records> {
        let table = self.clone();
        let records = Records::new(self.picks.iter().map(|(column, _)| column.clone()).collect(), move || {
            let (Opened { names, delimiter, rows }, table) = (table.open()?, table.clone());
            let fields =
                table.picks.iter().flat_map(|(column, fields)| fields.iter().map(|field| (column.dtype, field)));
            let fields =
                fields.map(|(dtype, field)| Ok((dtype, table.index_of(field, &names)?))).collect::<Result<Vec<_>>>()?;
            Ok(Box::new(rows.map(move |row| {
                let row = row?;
                let value = |&(dtype, index): &(DType, usize)| {
                    let why = |why| format!("field {} is {:?}, {why}", names[index], &row[index]);
                    table.parse(&row[index], dtype, delimiter).map_err(|cause| table.fault(row.position(), why(cause)))
                };
                Ok(fields.iter().map(value).collect::<Result<Vec<_>>>()?.concat())
            })))
        });
        records.open().map(|_| records)
    }

    fn open(&self) -> Result<Opened> {
        let (mut bytes, mut lines) = (DataFile::open(&self.path)?.bytes, Vec::new());
        for _ in 0..self.title_lines {
            bytes.skip_until(b'\n')?;
        }
        while lines.trim_ascii().is_empty() && bytes.read_until(b'\n', &mut lines)? > 0 {}
        let unquoted: Vec<u8> = lines.split(|byte| *byte == b'"').step_by(2).flatten().copied().collect();
        let is_tsv = self.path.file_name().is_some_and(|name| name.to_string_lossy().contains(".tsv"));
        let delimiter = [b'\t', b';'].into_iter().find(|it| is_tsv || unquoted.contains(it)).unwrap_or(b',');
        let mut builder = csv::ReaderBuilder::new();
        // Sentences in TSV have quotes that mean nothing.
        builder.delimiter(delimiter).quoting(delimiter != b'\t').has_headers(false).flexible(true).trim(csv::Trim::All);
        let ending = ["\n", END].concat().into_bytes();
        let rows = builder.from_reader(Cursor::new(lines).chain(bytes).chain(Cursor::new(ending))).into_records();
        let table = self.clone();
        let mut rows = rows.filter_map(move |row| table.check(row).transpose());
        let Some(first) = rows.next().transpose()? else { refuse!("{} is empty", self.path.display()) };

        let name = |(index, name): (usize, &str)| if self.has_header { name.to_owned() } else { index.to_string() };
        let (names, width, table) = (first.iter().enumerate().map(name).collect(), first.len(), self.clone());
        let rows = (!self.has_header).then_some(Ok(first)).into_iter().chain(rows).map(move |row| match row? {
            row if row.len() == width => Ok(row),
            row => {
                Err(table.fault(row.position(), format!("it has {} fields, but the first row has {width}", row.len())))
            }
        });
        Ok(Opened { names, delimiter, rows: Box::new(rows) })
    }

    /// `None` for a row that holds nothing.
    fn check(&self, row: csv::Result<StringRecord>) -> Result<Option<StringRecord>> {
        let row = row.map_err(|error| match error.kind() {
            csv::ErrorKind::Utf8 { .. } => self.fault(error.position(), "it is not text in UTF-8; save it as that"),
            _ => self.fault(error.position(), &error),
        })?;
        match row.iter().next_back() {
            Some(END) if row.len() == 1 => Ok(None),
            Some(last) if last.ends_with(END) => Err(self.fault(row.position(), "a quote is never closed")),
            _ if row.iter().all(str::is_empty) && (self.missing.is_none() || row.len() == 1) => Ok(None),
            _ => Ok(Some(row)),
        }
    }

    fn index_of(&self, field: &str, names: &[String]) -> Result<usize> {
        let is_exact = names.iter().any(|name| name == field);
        let is_named = |index: usize| names[index] == field || !is_exact && names[index].eq_ignore_ascii_case(field);
        let mut found = (0..names.len()).filter(|&index| is_named(index) || field.parse() == Ok(index));
        match found.next() {
            Some(first) if let Some(second) = found.next() => refuse!(
                "{}: field {field:?} could be number {first} or {second}\nhelp: if its first row is data, add .without_header()",
                self.path.display()
            ),
            Some(index) => Ok(index),
            None => refuse!(
                "{} has no field {field:?}; it has {}\nhelp: .without_header() and .skip(lines) say where its rows begin",
                self.path.display(),
                crate::params::in_brief(names)
            ),
        }
    }

    fn parse(&self, cell: &str, dtype: DType, delimiter: u8) -> Result<Vec<u8>, &'static str> {
        if dtype == DType::I64 {
            let number = cell.strip_suffix(".0").unwrap_or(cell).parse().or(Err("which is no whole number"))?;
            return Ok(i64::to_le_bytes(number).into());
        } else if dtype == DType::U32 {
            let label =
                cell.strip_suffix(".0").unwrap_or(cell).parse().or(Err("but a label is a whole number from 0"))?;
            return Ok(u32::to_le_bytes(label).into());
        } else if ["", "?", "na", "n/a", "nan"].iter().any(|absent| cell.eq_ignore_ascii_case(absent)) {
            return self
                .missing
                .map(|value| value.to_le_bytes().into())
                .ok_or("which is no number; .missing(value) would stand in for it");
        }
        // A spreadsheet that parts its fields with semicolons writes decimal commas.
        let number = if delimiter == b';' { cell.replace(',', ".").parse() } else { cell.parse() };
        number.map(|value| f32::to_le_bytes(value).into()).or(Err("which is no plain number"))
    }

    fn fault(&self, position: Option<&csv::Position>, what: impl std::fmt::Display) -> Error {
        let line = position.map(|position| format!(", line {}", position.line() + self.title_lines as u64));
        Error::Msg(format!("{}{}: {what}", self.path.display(), line.unwrap_or_default()))
    }
}
