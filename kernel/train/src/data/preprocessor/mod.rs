//! Turns the fields of a table into a model's inputs and targets, with statistics that were fitted on one file.

mod predictions;
mod statistics;

use std::sync::Arc;

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::records::{TableCells, is_missing};
use super::{Dataset, Table};
use crate::core::abbreviate_list;

use crate::{Result, refuse};
use statistics::{Canonical, Normalizer, Vocabulary, as_category, as_id};

/// The most values that a one-hot field or the classes may have.
const MAX_VALUES: usize = 1000;
/// In a table of at least this many rows, a field with no known value is taken for a mistake.
const ROWS_WITH_A_KNOWN_VALUE: usize = 20;

/// The vocabularies and normalisers of a table's fields, like scikit-learn's `ColumnTransformer`.
///
/// It is fitted on the training file, and then transforms that file and any other in the same way. The data sets have the
/// columns `"x"` (f32 features), `"ids"` (u32, for one `Embedding`) and `"y"`, as far as fields were chosen for them.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let table = Table::new("reference/files/clicks.csv");
/// let preprocessor = Preprocessor::builder().standardize(["c", "d"]).classes("label").fit(&table)?;
/// assert_eq!(preprocessor.transform(&table)?["x"].dims(), [4, preprocessor.features()]);
/// # Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preprocessor {
    /// The number of fields in the file that it was fitted on.
    width: usize,
    /// The target, if there is one, is the last.
    fields: Vec<Field>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Field {
    /// The name or the number by which it was chosen.
    name: String,
    encoding: Encoding,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Standardize(Normalizer),
    OneHot(Vocabulary),
    Embed(Vocabulary),
    Classes(Vocabulary),
    Target(Normalizer),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Use {
    Standardize,
    OneHot,
    Embed,
    Classes,
    Target,
}

/// Chooses the fields of a [`Preprocessor`], by their names in the header or by their numbers from 0.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PreprocessorBuilder {
    inputs: Vec<(String, Use)>,
    target: Option<(String, Use)>,
}

impl PreprocessorBuilder {
    /// Adds each of these numbers to `"x"`, less its mean and divided by its standard deviation.
    ///
    /// A missing value becomes the mean. A field that had any in the training file gets a second feature that marks them.
    pub fn standardize(self, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        self.with(fields, Use::Standardize)
    }

    /// Adds a feature to `"x"` for each value of these fields. A value that the training file lacks sets none of them.
    pub fn one_hot(self, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        self.with(fields, Use::OneHot)
    }

    /// Adds each of these fields to `"ids"`. Each has its own range of ids, the last of which is for unknown values.
    pub fn embed(self, fields: impl IntoIterator<Item = impl ToString>) -> Self {
        self.with(fields, Use::Embed)
    }

    /// Makes `"y"` the number of each row's class, in u32. The classes are this field's values, in sorted order.
    pub fn classes(self, field: impl ToString) -> Self {
        Self { target: Some((field.to_string(), Use::Classes)), ..self }
    }

    /// Makes `"y"` this number, standardised and in the shape `[rows, 1]`, for a regression.
    pub fn target(self, field: impl ToString) -> Self {
        Self { target: Some((field.to_string(), Use::Target)), ..self }
    }

    /// Reads the table, and learns each field's mean and standard deviation or its vocabulary.
    pub fn fit(self, table: &Table) -> Result<Preprocessor> {
        if self.inputs.is_empty() {
            refuse!("Preprocessor: no input is chosen\nhelp: add .standardize, .one_hot or .embed");
        }
        let has_target = self.target.is_some();
        let (names, uses): (Vec<_>, Vec<_>) = self.inputs.into_iter().chain(self.target).unzip();
        let numbers = Vec::from_iter((0..uses.len()).filter(|at| matches!(uses[*at], Use::Standardize | Use::Target)));
        let cells = read(table, &names, &numbers)?;
        if let Some((target, inputs)) = cells.indices.split_last().filter(|_| has_target)
            && inputs.contains(target)
        {
            refuse!(
                "Preprocessor: the field {} is both an input and the target\nhelp: leave it out of the inputs",
                cells.names[*target]
            );
        }
        let fit = |((name, used), &index): ((String, Use), &usize)| {
            let encoding = match used {
                Use::Standardize => Encoding::Standardize(Normalizer::fit(&cells, index)?),
                Use::Target => Encoding::Target(Normalizer::fit(&cells, index)?),
                Use::OneHot => Encoding::OneHot(Vocabulary::fit(&cells, index, as_category)),
                Use::Embed => Encoding::Embed(Vocabulary::fit(&cells, index, as_id)),
                Use::Classes => Encoding::Classes(Vocabulary::fit(&cells, index, as_category)),
            };
            if let Encoding::OneHot(Vocabulary(values)) | Encoding::Classes(Vocabulary(values)) = &encoding
                && values.len() > MAX_VALUES
            {
                let cure = if used == Use::OneHot {
                    "use .standardize for a number, and .embed for an id"
                } else {
                    "use .target for a number"
                };
                refuse!(
                    "{}: the field {} has {} different values, but the limit is {MAX_VALUES}\nhelp: {cure}",
                    table.path().display(),
                    cells.names[index],
                    values.len()
                );
            }
            Ok(Field { name, encoding })
        };
        let fields = names.into_iter().zip(uses).zip(&cells.indices).map(fit).collect::<Result<_>>()?;
        Ok(Preprocessor { width: cells.names.len(), fields })
    }

    fn with(mut self, fields: impl IntoIterator<Item = impl ToString>, used: Use) -> Self {
        self.inputs.extend(fields.into_iter().map(|field| (field.to_string(), used)));
        self
    }
}

impl Preprocessor {
    /// Begins a preprocessor with no fields.
    pub fn builder() -> PreprocessorBuilder {
        PreprocessorBuilder::default()
    }

    /// Returns the number of features in `"x"`, which is the width of the model's first layer.
    pub fn features(&self) -> usize {
        let width = |field: &Field| match &field.encoding {
            Encoding::Standardize(normalizer) => 1 + usize::from(normalizer.has_missing),
            Encoding::OneHot(vocabulary) => vocabulary.0.len(),
            _ => 0,
        };
        self.fields.iter().map(width).sum()
    }

    /// Returns the number of rows that the `Embedding` of `"ids"` needs.
    pub fn vocabulary_size(&self) -> usize {
        self.fields
            .iter()
            .map(|field| if let Encoding::Embed(vocabulary) = &field.encoding { vocabulary.0.len() + 1 } else { 0 })
            .sum()
    }

    /// Returns the names of the classes, in the order of their numbers.
    pub fn class_names(&self) -> &[String] {
        if let Some(Encoding::Classes(Vocabulary(names))) = self.target() { names } else { &[] }
    }

    /// Reads a table as a data set. It has no `"y"` if the table lacks the target's field, or that is empty in every row.
    pub fn transform(&self, table: &Table) -> Result<Dataset> {
        let cells = self.read(table)?;
        let rows = cells.rows.len();
        let (mut x, mut names, mut ids, mut y) = (Vec::<f32>::new(), Vec::new(), Vec::<u32>::new(), None);
        let mut first_id = 0;
        for (Field { encoding, .. }, &index) in self.fields.iter().zip(&cells.indices) {
            let name = &cells.names[index];
            let numbers = || cells.rows.iter().map(|row| cells.number(row, index)).collect::<Result<Vec<_>>>();
            let no_target = |row: usize| {
                cells.error(
                    &cells.rows[row],
                    index,
                    "but the other rows have a target\nhelp: fill it in, or delete the row",
                )
            };
            match encoding {
                Encoding::Standardize(normalizer) => {
                    let numbers = numbers()?;
                    x.extend(numbers.iter().map(|number| number.map_or(0.0, |number| normalizer.apply(number))));
                    names.push(name.clone());
                    if normalizer.has_missing {
                        x.extend(numbers.iter().map(|number| f32::from(number.is_none())));
                        names.push(format!("{name} is missing"));
                    }
                }
                Encoding::OneHot(vocabulary) => {
                    let positions = known_positions(vocabulary, &cells, index, as_category)?;
                    for (position, value) in vocabulary.0.iter().enumerate() {
                        x.extend(positions.iter().map(|own| f32::from(*own == Some(position))));
                        names.push(format!("{name} is {value}"));
                    }
                }
                Encoding::Embed(vocabulary) => {
                    let unknown = vocabulary.0.len();
                    ids.extend(
                        known_positions(vocabulary, &cells, index, as_id)?
                            .iter()
                            .map(|own| (first_id + own.unwrap_or(unknown)) as u32),
                    );
                    first_id += unknown + 1;
                }
                _ if cells.rows.iter().all(|row| is_missing(&row.cells[index])) => {}
                Encoding::Classes(vocabulary) => {
                    let label = |(row, position): (usize, Option<usize>)| match position {
                        _ if is_missing(&cells.rows[row].cells[index]) => Err(no_target(row)),
                        Some(position) => Ok(position as u32),
                        None => Err(cells.error(
                            &cells.rows[row],
                            index,
                            &format!("but the training file's classes are {}", abbreviate_list(&vocabulary.0)),
                        )),
                    };
                    let labels: Vec<u32> = vocabulary
                        .look_up(&cells, index, as_category)
                        .into_iter()
                        .enumerate()
                        .map(label)
                        .collect::<Result<_>>()?;
                    y = Some(Tensor::new(labels, &Device::Cpu)?);
                }
                Encoding::Target(normalizer) => {
                    let value = |(row, number): (usize, Option<f64>)| {
                        number.map(|it| normalizer.apply(it)).ok_or_else(|| no_target(row))
                    };
                    let values: Vec<f32> = numbers()?.into_iter().enumerate().map(value).collect::<Result<_>>()?;
                    y = Some(Tensor::from_vec(values, (rows, 1), &Device::Cpu)?);
                }
            }
        }
        // The values were gathered a field at a time.
        let x = (!x.is_empty()).then(|| Tensor::from_vec(x, ((), rows), &Device::Cpu)?.t()).transpose()?;
        let ids = (!ids.is_empty()).then(|| Tensor::from_vec(ids, ((), rows), &Device::Cpu)?.t()).transpose()?;
        let columns = [("x", x), ("ids", ids), ("y", y)].into_iter().filter_map(|(name, column)| Some((name, column?)));
        let mut dataset = Dataset::new(columns)?;
        dataset.fields = Arc::new([("x".to_owned(), names)].into());
        Ok(dataset)
    }

    fn target(&self) -> Option<&Encoding> {
        self.fields
            .last()
            .map(|field| &field.encoding)
            .filter(|it| matches!(it, Encoding::Classes(_) | Encoding::Target(_)))
    }

    /// Reads a table that has the inputs, and perhaps the target.
    fn read(&self, table: &Table) -> Result<TableCells> {
        let names = Vec::from_iter(self.fields.iter().map(|field| field.name.clone()));
        let inputs = names.len() - usize::from(self.target().is_some());
        let is_number =
            |at: &usize| matches!(self.fields[*at].encoding, Encoding::Standardize(_) | Encoding::Target(_));
        let first = |count: usize| read(table, &names[..count], &Vec::from_iter((0..count).filter(is_number)));
        let cells = first(names.len()).or_else(|error| first(inputs).map_err(|_| error))?;
        let lacks_last = cells.indices.len() < names.len() && names[inputs] == (self.width - 1).to_string();
        if names.iter().any(|name| name.parse::<usize>().is_ok())
            && cells.names.len() + usize::from(lacks_last) != self.width
        {
            refuse!(
                "{} has {} fields, but the training file had {}, so their numbers may mean other fields\nhelp: give both files the same fields, or choose them by name",
                table.path().display(),
                cells.names.len(),
                self.width
            );
        }
        Ok(cells)
    }
}

fn read(table: &Table, names: &[String], numbers: &[usize]) -> Result<TableCells> {
    let cells = table.cells(names, numbers)?;
    if cells.rows.is_empty() {
        refuse!("{} has a header, but no rows", table.path().display());
    }
    Ok(cells)
}

fn known_positions(
    vocabulary: &Vocabulary,
    cells: &TableCells,
    index: usize,
    canonical: Canonical,
) -> Result<Vec<Option<usize>>> {
    let positions = vocabulary.look_up(cells, index, canonical);
    if positions.len() >= ROWS_WITH_A_KNOWN_VALUE && positions.iter().all(Option::is_none) {
        let why = format!("and no row has any of the training file's values: {}", abbreviate_list(&vocabulary.0));
        return Err(cells.error(&cells.rows[0], index, &why));
    }
    Ok(positions)
}
