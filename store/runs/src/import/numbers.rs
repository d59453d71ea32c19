//! Numbers as spreadsheets write them. One that could be read in two ways is refused, and never guessed.

use super::Refusal;

/// How a file writes a fraction, as far as its own cells show.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Decimal {
    Point,
    Comma,
    Unknown,
}

impl Decimal {
    /// What one cell proves. `1,234` proves nothing.
    pub(super) fn shown_by(cell: &str) -> Self {
        let cell = bare(cell);
        match (read_as(&cell, '.', ','), read_as(&cell, ',', '.')) {
            (Some(_), None) => Self::Point,
            (None, Some(_)) => Self::Comma,
            _ => Self::Unknown,
        }
    }

    /// `None` if it is no number.
    pub(super) fn read(self, cell: &str) -> Refusal<Option<f64>> {
        let text = bare(cell);
        let (text, factor) = text.strip_suffix('%').map_or((&*text, 1.0), |share| (share, 0.01));
        let number = match (read_as(text, '.', ','), read_as(text, ',', '.'), self) {
            (Some(a), Some(b), Self::Unknown) if a != b && a.is_finite() => {
                return Err(format!("{cell:?} could be {a} or {b}; save the file with no separator of thousands"));
            }
            (_, with_comma @ Some(_), Self::Comma) | (None, with_comma, _) => with_comma,
            (with_point, ..) => with_point,
        };
        Ok(number.map(|number| number * factor))
    }
}

fn bare(cell: &str) -> String {
    cell.replace([' ', '\u{a0}', '\u{202f}', '\''], "").replace('−', "-").replace('∞', "inf")
}

fn read_as(text: &str, point: char, thousands: char) -> Option<f64> {
    let (whole, fraction) = text.split_once(point).unwrap_or((text, ""));
    let mut groups = whole.trim_start_matches(['-', '+']).split(thousands);
    let first = groups.next()?;
    let is_grouped = (1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|group| group.len() == 3);
    let is_sound = !fraction.contains(thousands) && (is_grouped || !whole.contains(thousands));
    is_sound.then(|| text.replace(thousands, "").replace(point, ".").parse().ok())?
}
