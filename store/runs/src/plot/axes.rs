//! Chooses a chart's axes and their ticks.

use crate::{Extent, quantile, text};

/// Values whose greatest is this many times their lower ones get a log axis.
const LOG_SPAN: f32 = 30.0;
/// A log axis may leave this share of the values at its bottom edge, because they are 0 or below.
const LOST_SHARE: f32 = 0.1;

pub(super) struct YAxis {
    is_log: bool,
    /// The ends, which on a log axis are logarithms.
    low: f64,
    high: f64,
    pub(super) ticks: Vec<(f64, String)>,
}

impl YAxis {
    /// Chooses by the bulk of `means`, so that one odd value does not decide. `all` spans every value.
    pub(super) fn fitting(means: &[f32], all: Extent) -> Self {
        let positive = Vec::from_iter(means.iter().copied().filter(|mean| *mean > 0.0));
        let is_mostly_positive = positive.len() as f32 >= means.len() as f32 * (1.0 - LOST_SHARE);
        match quantile(&positive, 0.05).zip(quantile(&positive, 0.0)) {
            Some((lower, least)) if is_mostly_positive && all.max > lower * LOG_SPAN => {
                Self::logarithmic(f64::from(all.min_positive.max(least / 10.0)).log10(), f64::from(all.max).log10())
            }
            _ if all.has_finite() => Self::linear(all.min.into(), all.max.into()),
            _ => Self { is_log: false, low: 0.0, high: 1.0, ticks: Vec::new() },
        }
    }

    pub(super) fn linear(min: f64, max: f64) -> Self {
        if max - min <= max.abs() * 1e-6 {
            let margin = max.abs().max(1.0);
            return Self {
                is_log: false,
                low: max - margin,
                high: max + margin,
                ticks: vec![(max, text::number(max as f32))],
            };
        }
        let margin = (max - min) / 20.0;
        let (low, high) = (min - margin, max + margin);
        let size = round_size((high - low) / 6.0);
        let values = ((low / size).ceil() as i64..=(high / size).floor() as i64).map(|index| index as f64 * size);
        let ticks = values.map(|value| (value, label(value, size))).collect();
        Self { is_log: false, low, high, ticks }
    }

    fn logarithmic(low: f64, high: f64) -> Self {
        let (low, high) = (low - (high - low) / 30.0, high + (high - low) / 30.0);
        let digits: &[f64] = if high - low < 3.0 { &[1.0, 3.0] } else { &[1.0] };
        let stride = ((high - low) / 6.0).ceil() as i32;
        let powers = (low.floor() as i32..=high.ceil() as i32).filter(|power| power % stride == 0);
        let values = powers.flat_map(|power| digits.iter().map(move |digit| digit * 10_f64.powi(power)));
        let ticks =
            values.filter(|value| (low..=high).contains(&value.log10())).map(|it| (it, label(it, it))).collect();
        Self { is_log: true, low, high, ticks }
    }

    pub(super) fn powers_of_two(all: Extent) -> Self {
        let [low, high] =
            [all.min_positive, all.max].map(|scale| if all.has_finite() { scale.log2().round() as i32 } else { 0 });
        let powers = (low..=high).rev().step_by((high - low) as usize / 3 + 1).map(|power| 2_f64.powi(power));
        let ticks = powers.map(|scale| (scale, text::power_of_two(scale as f32))).collect();
        let [low, high] = [low - 1, high + 1].map(|power| f64::from(power) * 2_f64.log10());
        Self { is_log: true, low, high, ticks }
    }

    /// Returns 0 for the top and 1 for the bottom. A value beyond the axis is put on its edge.
    pub(super) fn depth(&self, value: f64) -> f64 {
        let place = if self.is_log { value.max(f64::MIN_POSITIVE).log10() } else { value };
        ((self.high - place) / (self.high - self.low)).clamp(0.0, 1.0)
    }
}

/// Returns at most five round steps, so that their labels fit on a phone.
pub(super) fn step_ticks([first, last]: [u64; 2]) -> Vec<(u64, String)> {
    let size = round_size((last - first) as f64 / 4.9).max(1.0) as u64;
    let units = [(1_000_000_000, "G"), (1_000_000, "M"), (1000, "k")];
    let unit = units.into_iter().find(|(unit, _)| last >= (*unit).max(10_000) && size >= unit / 10);
    let label = |step: u64| match unit {
        Some((unit, suffix)) if step > 0 => format!("{}{suffix}", step as f64 / unit as f64),
        _ => text::count(step),
    };
    (first.div_ceil(size)..=last / size).map(|index| (index * size, label(index * size))).collect()
}

/// Returns the next of 1, 2 and 5 times a power of ten.
fn round_size(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power).find(|size| *size >= least).unwrap_or(10.0 * power)
}

/// Writes as many digits as tell ticks that are `size` apart from each other.
fn label(value: f64, size: f64) -> String {
    let power = |value: f64| (value.abs().log10() + 1e-9).floor();
    match value.abs() {
        0.0 => "0".to_owned(),
        0.00099..1e6 => format!("{value:.*}", (-power(size)).max(0.0) as usize),
        _ => format!("{value:.*e}", (power(value) - power(size)).max(0.0) as usize),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(values: &[f32]) -> String {
        let all = values.iter().copied().map(Extent::of).fold(Extent::EMPTY, Extent::join);
        Vec::from_iter(YAxis::fitting(values, all).ticks.into_iter().map(|(_, label)| label)).join(" ")
    }

    #[test]
    fn an_axis_suits_the_bulk_of_the_values_and_repeats_no_label() {
        let falling = Vec::from_iter((0..40).map(|step| 2.0 * 0.7_f32.powi(step)).chain([0.0]));
        assert_eq!(labels(&falling), "1e-4 0.01 1");
        assert_eq!(labels(&[3e-3; 9]), "3.0e-3");
        assert_eq!(labels(&[0.9181, 0.9193]), "0.9185 0.9190");
        assert_eq!(labels(&[-40.0, 0.0, 55.0]), "-40 -20 0 20 40");
        let steps = |range| Vec::from_iter(step_ticks(range).into_iter().map(|(_, label)| label)).join(" ");
        assert_eq!(
            [[0, 1], [0, 2000], [0, 1_000_000], [28_000, 28_050]].map(steps),
            ["0 1", "0 500 1,000 1,500 2,000", "0 0.5M 1M", "28,000 28,020 28,040"]
        );
    }
}
