//! Reads CSV as people save it: with commas, semicolons, tabs or bars, with titles above the header, and with decimal
//! commas or grouped digits. It is the one reader under `Table` and `rankbook import`.

mod numbers;
mod rows;

pub use csv::{StringRecord, WriterBuilder};
pub use numbers::{Decimal, is_number};
pub use rows::{Options, Row, Rows};

/// Puts an apostrophe before text that a spreadsheet would otherwise run as a formula.
pub fn as_spreadsheet_text(text: &str) -> String {
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text.to_owned() }
}
