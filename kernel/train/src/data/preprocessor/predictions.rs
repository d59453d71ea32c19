//! Writes a model's predictions beside the rows that they are for.

use std::path::Path;

use candle_core::{DType, Device, Error, Tensor};
use rankbook_table::{Decimal, WriterBuilder, as_spreadsheet_text, is_number};

use super::statistics::{Normalizer, Vocabulary};
use super::{Encoding, Preprocessor};
use crate::core::atomic_file::write_bytes;
use crate::data::Table;
use crate::{Result, refuse};

impl Preprocessor {
    /// Writes a copy of the table with the model's predictions added. `outputs` has the model's output for each row.
    ///
    /// For classes, these are logits: one for each class or, with two classes, only the second one's. The new fields are
    /// `prediction` and each class's probability. For a `target`, the prediction is given in the field's own unit.
    pub fn write_predictions(&self, table: &Table, outputs: &Tensor, path: impl AsRef<Path>) -> Result<()> {
        let (cells, path) = (self.read(table)?, path.as_ref());
        if path.canonicalize().is_ok_and(|path| table.path().canonicalize().ok() == Some(path)) {
            refuse!("write_predictions: {} is the table itself\nhelp: name another file", path.display());
        }
        let rows = cells.rows.len();
        let width = match outputs.dims() {
            _ if !outputs.dtype().is_float() => refuse!(
                "write_predictions: the outputs are {}, but they must be the model's own, before any argmax",
                outputs.dtype().as_str()
            ),
            [length] if *length == rows => 1,
            [length, width] if *length == rows => *width,
            shape => refuse!("write_predictions: the outputs have the shape {shape:?}, but the table has {rows} rows"),
        };
        let outputs = outputs
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F32)?
            .to_dtype(DType::F64)?
            .reshape((rows, width))?
            .to_vec2::<f64>()?;
        if let Some(row) = outputs.iter().position(|row| row.iter().any(|value| !value.is_finite())) {
            refuse!("write_predictions: the output for line {} of the table is not finite", cells.rows[row].line);
        }
        let has_comma = cells.decimal == Decimal::Comma;
        let number = |value: f64| (value as f32).to_string().replace('.', if has_comma { "," } else { "." });
        let mut header = [cells.names.clone(), vec!["prediction".to_owned()]].concat();
        let added: Vec<Vec<String>> = match self.target() {
            Some(Encoding::Target(Normalizer { mean, deviation, .. })) if width == 1 => {
                outputs.iter().map(|row| vec![number(row[0] * deviation + mean)]).collect()
            }
            Some(Encoding::Classes(Vocabulary(classes)))
                if width == classes.len() || (width, classes.len()) == (1, 2) =>
            {
                header.extend(classes.iter().map(|class| format!("probability of {class}")));
                let describe = |logits: Vec<f64>| {
                    let probabilities = softmax(if width < classes.len() { vec![0.0, logits[0]] } else { logits });
                    let best = (0..classes.len()).rev().max_by(|a, b| probabilities[*a].total_cmp(&probabilities[*b]));
                    best.map(|best| classes[best].clone())
                        .into_iter()
                        .chain(probabilities.into_iter().map(number))
                        .collect()
                };
                outputs.into_iter().map(describe).collect()
            }
            Some(_) => refuse!(
                "write_predictions: each row has {width} outputs, but it needs {}",
                self.class_names().len().max(1)
            ),
            None => refuse!("write_predictions: the preprocessor has no .classes or .target"),
        };

        let mut writer = WriterBuilder::new().delimiter(cells.delimiter).from_writer(Vec::new());
        let records =
            cells.rows.iter().zip(added).map(|(row, added)| row.cells.iter().map(String::from).chain(added).collect());
        for record in [header].into_iter().chain(records) {
            let safe = record.into_iter().map(|cell| if is_number(&cell) { cell } else { as_spreadsheet_text(&cell) });
            writer.write_record(safe).map_err(Error::wrap)?;
        }
        let text = writer.into_inner().map_err(|error| error.into_error())?;
        // Excel takes a file for UTF-8 only if it begins with a byte-order mark.
        let mark = if text.is_ascii() { "" } else { "\u{feff}" };
        write_bytes(path, &[mark.as_bytes(), &text].concat())
    }
}

fn softmax(logits: Vec<f64>) -> Vec<f64> {
    let greatest = logits.iter().copied().fold(f64::MIN, f64::max);
    let sum: f64 = logits.iter().map(|logit| (logit - greatest).exp()).sum();
    logits.iter().map(|logit| (logit - greatest).exp() / sum).collect()
}
