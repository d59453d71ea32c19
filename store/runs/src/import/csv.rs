//! CSV as people save it: long, with a column of names and one of values, or wide, with a column for each series.

use std::path::Path;

use ::csv::StringRecord;
use rankbook_events::series;

use super::numbers::Decimal;
use super::{Points, Refusal};
use crate::text::inert;

const MAX_BYTES: u64 = 1 << 30;
/// Titles and comments may come before the row of names.
const MAX_TITLE_ROWS: usize = 50;
/// The best first.
const STEP_NAMES: [&str; 9] =
    ["step", "steps", "global_step", "global step", "trainer/global_step", "_step", "iteration", "iter", "epoch"];
const SERIES_NAMES: [&str; 5] = ["series", "tag", "metric", "name", "key"];
const TIME_NAMES: [&str; 5] = ["wall time", "wall_time", "timestamp", "_timestamp", "_runtime"];
const ABSENT: [&str; 7] = ["", "-", "na", "n/a", "#n/a", "null", "none"];

/// What each column is.
struct Layout {
    /// In lower case.
    names: Vec<String>,
    step: usize,
    rank: Option<usize>,
    /// The columns of names and of values, in a long file.
    long: Option<(usize, usize)>,
}

pub(super) fn read(path: &Path, points: &mut Points) -> Refusal {
    if path.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
        return Err("it is larger than 1 GiB, which is the limit".into());
    }
    let text = decode(std::fs::read(path).map_err(|error| error.to_string())?)?;
    let found = [b',', b';', b'\t', b'|'].into_iter().flat_map(|delimiter| {
        let mut rows = rows(&text, delimiter).take(MAX_TITLE_ROWS).map_while(Result::ok).enumerate();
        rows.find_map(|(index, row)| Some((delimiter, index, Layout::of(&row)?)))
    });
    let (delimiter, index, layout) = found.max_by_key(|(_, _, layout)| layout.names.len()).ok_or(
        "no row names a column `step` and at least one more\n\
         help: give it the columns step, rank, series and value, or step and one column for each series",
    )?;
    let body = || rows(&text, delimiter).skip(index + 1);
    let shown = body()
        .map_while(Result::ok)
        .find_map(|row| row.iter().map(Decimal::shown_by).find(|it| *it != Decimal::Unknown));
    let decimal = shown.unwrap_or(if delimiter == b',' { Decimal::Point } else { Decimal::Unknown });

    // By column: whether it has had a number, and its first cell that is none.
    let mut seen = vec![(false, None::<String>); layout.names.len()];
    for row in body() {
        let row = row.map_err(|error| error.to_string())?;
        let line = row.position().map_or(0, csv::Position::line);
        layout.read_row(&row, decimal, &mut seen, points).map_err(|why| format!("line {line}: {why}"))?;
    }
    for (name, (has_number, text)) in layout.names.iter().zip(seen) {
        match text {
            Some(text) if has_number || layout.long.is_some() => return Err(text),
            Some(_) => points.remarks.push(format!("the column {} holds no numbers, and is left out", inert(name))),
            None => {}
        }
    }
    Ok(())
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All).comment(Some(b'#'));
    builder.from_reader(text.as_bytes()).into_records()
}

fn decode(bytes: Vec<u8>) -> Refusal<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [b'P', b'K', 3, 4, ..] => {
            return Err("it is a spreadsheet or an archive\nhelp: save it as CSV, or unpack it".into());
        }
        [0x1f, 0x8b, ..] => return Err("it is compressed\nhelp: run gunzip on it".into()),
        // Older spreadsheets write Latin-1.
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|error| error.as_bytes().iter().map(|&byte| char::from(byte)).collect()),
    };
    match text.trim_start_matches('\u{feff}') {
        text if text.trim().is_empty() => Err("it is empty".into()),
        text if text.contains('\0') => Err("it is not a sealed run, an event file, or text in UTF-8".into()),
        text if text.contains('\n') => Ok(text.to_owned()),
        text => Ok(text.replace('\r', "\n")),
    }
}

impl Layout {
    fn of(row: &StringRecord) -> Option<Self> {
        let names: Vec<String> = row.iter().map(str::to_lowercase).collect();
        let find = |wanted: &[&str]| wanted.iter().find_map(|wanted| names.iter().position(|name| name == wanted));
        let step = find(&STEP_NAMES).filter(|_| names.iter().filter(|name| !name.is_empty()).count() > 1)?;
        Some(Self { step, rank: find(&["rank"]), long: find(&SERIES_NAMES).zip(find(&["value"])), names })
    }

    fn read_row(
        &self,
        row: &StringRecord,
        decimal: Decimal,
        seen: &mut [(bool, Option<String>)],
        points: &mut Points,
    ) -> Refusal {
        let cell = |column: usize| row.get(column).unwrap_or_default();
        // Files that were joined repeat their names.
        if row.iter().all(str::is_empty) || cell(self.step).to_lowercase() == self.names[self.step] {
            return Ok(());
        } else if row.iter().skip(self.names.len()).any(|extra| !extra.is_empty()) {
            return Err(format!(
                "it has {} cells, but there are {} names; is a decimal comma not in quotes?",
                row.len(),
                self.names.len()
            ));
        } else if self.long.is_some_and(|(name, value)| row.len() <= name.max(value)) {
            return Err("it is cut short".into());
        }
        let count = |column: usize| match decimal.read(cell(column))? {
            Some(number) if number >= 0.0 && number.fract() == 0.0 => Ok(number as u64),
            _ => Err(format!(
                "the {} is {:?}, but it must be a whole number from 0",
                inert(&self.names[column]),
                cell(column)
            )),
        };
        let rank = self.rank.filter(|&column| !cell(column).is_empty()).map(count).transpose()?;
        let (step, rank) = (count(self.step)?, rank.map(|rank| rank.try_into().unwrap_or(u32::MAX)));
        for (column, name) in self.series_in(row) {
            match decimal.read(cell(column))? {
                Some(value) => {
                    seen[column].0 = true;
                    points.add(plain_name(name), rank, step, 0.0, value as f32)?
                }
                None if ABSENT.contains(&cell(column).to_lowercase().as_str()) => {}
                None => {
                    let line = row.position().map_or(0, csv::Position::line);
                    seen[column].1.get_or_insert_with(|| {
                        format!("line {line}: {} is {:?}, which is no number", inert(name), cell(column))
                    });
                }
            }
        }
        Ok(())
    }

    fn series_in<'a>(&'a self, row: &'a StringRecord) -> Vec<(usize, &'a str)> {
        let is_series = |(column, name): &(usize, &str)| {
            *column != self.step && Some(*column) != self.rank && !name.is_empty() && !TIME_NAMES.contains(name)
        };
        match self.long {
            Some((name, value)) => vec![(value, &row[name])],
            None => self.names.iter().map(String::as_str).enumerate().filter(is_series).collect(),
        }
    }
}

/// Without the apostrophe that keeps a spreadsheet from running it, and rankbook's own names in its own case.
fn plain_name(name: &str) -> &str {
    let own = series::BUILT_IN.into_iter().find(|own| own.eq_ignore_ascii_case(name));
    own.or(name.strip_prefix('\'').filter(|rest| rest.starts_with(['=', '+', '-', '@']))).unwrap_or(name)
}
