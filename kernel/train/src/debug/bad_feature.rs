//! Finds a feature that is at fault in so many rows that dropping rows would be no cure.

use rankbook_events::{Feature, FirstFault, Role};

use super::bad_value;
use super::timeline::median;
use crate::Result;
use crate::data::Dataset;

/// A feature is at fault in a batch if it is so in this share of the rows, and in this many.
const MIN_SHARE: f32 = 0.25;
const MIN_ROWS: usize = 3;

/// Finds a feature of the float column `name` whose values are often not finite, or of a magnitude above `limit`.
pub(super) fn in_column(rows: &Dataset, name: &str, limit: f32) -> Result<Option<FirstFault>> {
    let column = &rows[name];
    let values = bad_value::values_on_host(column)?;
    let width = values.len() / rows.len().max(1);
    let magnitudes = |index: usize| values.iter().skip(index).step_by(width).map(|value| value.abs());
    let bad_rows = |index| magnitudes(index).filter(|size| !size.is_finite() || *size > limit).count();
    let is_bad = |index: &usize| bad_rows(*index) >= MIN_ROWS.max((rows.len() as f32 * MIN_SHARE) as usize);
    let bad = Vec::from_iter((0..width).filter(is_bad));
    let greatest = |index| magnitudes(index).max_by(f32::total_cmp).unwrap_or(0.0);
    let Some(index) = bad.iter().copied().max_by(|a, b| greatest(*a).total_cmp(&greatest(*b))) else { return Ok(None) };
    let feature = Feature {
        index: index as u64,
        field: rows.fields.get(name).filter(|fields| fields.len() == width).map(|fields| fields[index].clone()),
        rows: bad_rows(index) as u64,
        other_features: bad.len() as u64 - 1,
        magnitude: greatest(index),
    };
    bad_value::describe(Role::Feature(feature), Some(name), column).map(Some)
}

/// Finds a feature that f16 can hold, but that is so much larger than the others that what is computed from it overflows.
pub(super) fn far_larger_than_the_rest(rows: &Dataset) -> Result<Option<FirstFault>> {
    const FACTOR: f32 = 1000.0;
    for (name, column) in rows.columns().iter().filter(|(_, it)| it.dtype().is_float() && it.rank() > 1) {
        let mut magnitudes = Vec::from_iter(bad_value::values_on_host(column)?.into_iter().map(f32::abs));
        let usual = median(&mut magnitudes).unwrap_or(0.0).max(1.0);
        if let Some(found) = in_column(rows, name, FACTOR * usual)? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
