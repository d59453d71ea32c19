//! What a preprocessor learns about one field: the mean and spread of its numbers, or the vocabulary of its text.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::data::records::TableCells;
use crate::{Result, refuse};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Normalizer {
    pub(super) mean: f64,
    /// The population's standard deviation, or 1 for a constant field.
    pub(super) deviation: f64,
    pub(super) has_missing: bool,
}

impl Normalizer {
    pub(super) fn fit(cells: &TableCells, index: usize) -> Result<Self> {
        let values: Vec<f64> =
            cells.rows.iter().filter_map(|row| cells.number(row, index).transpose()).collect::<Result<_>>()?;
        if values.is_empty() {
            refuse!("the field {} has no value in any row\nhelp: leave it out", cells.names[index]);
        }
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let deviation = (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt();
        // The mean of equal values may be off by a rounding error, which must not become the unit.
        let is_constant = values.iter().all(|value| *value == values[0]);
        Ok(Self {
            mean,
            deviation: if is_constant { 1.0 } else { deviation },
            has_missing: values.len() < cells.rows.len(),
        })
    }

    pub(super) fn apply(&self, value: f64) -> f32 {
        ((value - self.mean) / self.deviation) as f32
    }
}

/// The distinct values of a field, each as it was first spelt. Numbers are in order of size, and text is alphabetical.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Vocabulary(pub(super) Vec<String>);

impl Vocabulary {
    pub(super) fn fit(cells: &TableCells, index: usize, canonical: Canonical) -> Self {
        let spellings = cells.rows.iter().rev().map(|row| (canonical(&row.cells[index]), row.cells[index].to_owned()));
        let mut values = Vec::from_iter(BTreeMap::from_iter(spellings));
        let size = |text: &str| text.parse().unwrap_or(f64::INFINITY);
        values.sort_by(|a, b| size(&a.0).total_cmp(&size(&b.0)));
        Self(values.into_iter().map(|(_, spelling)| spelling).collect())
    }

    /// Returns the position in the vocabulary of each row's value, if it has one.
    pub(super) fn look_up(&self, cells: &TableCells, index: usize, canonical: Canonical) -> Vec<Option<usize>> {
        let positions: HashMap<String, usize> = self.0.iter().map(|value| canonical(value)).zip(0..).collect();
        cells.rows.iter().map(|row| positions.get(&canonical(&row.cells[index])).copied()).collect()
    }
}

/// Gives the form that all the spellings of one value share.
pub(super) type Canonical = fn(&str) -> String;

/// Ids may differ in letter case alone. Only the `.0` that a spreadsheet adds to a whole number is ignored.
pub(super) fn as_id(cell: &str) -> String {
    cell.strip_suffix(".0").filter(|number| number.parse::<i64>().is_ok()).unwrap_or(cell).to_owned()
}

/// Letter case and a final full stop are ignored too.
pub(super) fn as_category(cell: &str) -> String {
    as_id(cell).trim_end_matches('.').to_lowercase()
}
