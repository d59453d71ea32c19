//! Values by step, with summaries so that the extent of any range costs about the same.

use std::ops::{Range, RangeInclusive};

/// How many entries of one level a summary of the next covers.
const FAN: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Series {
    steps: Vec<u64>,
    values: Vec<f32>,
    /// Level k has an extent for each whole run of `FAN` ^ (k + 1) values.
    summaries: Vec<Vec<Extent>>,
}

/// What a set of values spans. With no finite value, `min` is above `max`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub min: f32,
    pub max: f32,
    /// The least value that a log axis can hold.
    pub min_positive: f32,
    pub any_not_finite: bool,
}

impl Extent {
    pub const EMPTY: Self =
        Self { min: f32::INFINITY, max: f32::NEG_INFINITY, min_positive: f32::INFINITY, any_not_finite: false };

    pub fn of(value: f32) -> Self {
        if !value.is_finite() {
            return Self { any_not_finite: true, ..Self::EMPTY };
        }
        Self {
            min: value,
            max: value,
            min_positive: if value > 0.0 { value } else { f32::INFINITY },
            any_not_finite: false,
        }
    }

    pub fn join(self, other: Self) -> Self {
        Self {
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            min_positive: self.min_positive.min(other.min_positive),
            any_not_finite: self.any_not_finite || other.any_not_finite,
        }
    }

    pub fn has_finite(&self) -> bool {
        self.min <= self.max
    }
}

impl Series {
    /// Steps only go forward, so a value for an earlier or the same step is ignored.
    pub fn push(&mut self, step: u64, value: f32) {
        if self.steps.last().is_some_and(|&last| step <= last) {
            return;
        }
        self.steps.push(step);
        self.values.push(value);
        let (mut level, mut count) = (0, self.values.len());
        while count.is_multiple_of(FAN) {
            let extent = self.join_level(level, count - FAN..count);
            if self.summaries.len() == level {
                self.summaries.push(Vec::new());
            }
            self.summaries[level].push(extent);
            (level, count) = (level + 1, count / FAN);
        }
    }

    pub fn points(&self) -> impl Iterator<Item = (u64, f32)> + '_ {
        self.steps.iter().copied().zip(self.values.iter().copied())
    }

    pub fn last_step(&self) -> u64 {
        self.steps.last().copied().unwrap_or(0)
    }

    pub fn at(&self, step: u64) -> Option<f32> {
        self.steps.binary_search(&step).ok().map(|index| self.values[index])
    }

    pub fn values(&self, steps: RangeInclusive<u64>) -> &[f32] {
        &self.values[self.indices(steps)]
    }

    pub fn extent(&self, steps: RangeInclusive<u64>) -> Extent {
        let Range { mut start, mut end } = self.indices(steps);
        let (mut extent, mut level) = (Extent::EMPTY, 0);
        loop {
            let inner = start.next_multiple_of(FAN)..end / FAN * FAN;
            if inner.is_empty() {
                return extent.join(self.join_level(level, start..end));
            }
            extent =
                extent.join(self.join_level(level, start..inner.start)).join(self.join_level(level, inner.end..end));
            (start, end, level) = (inner.start / FAN, inner.end / FAN, level + 1);
        }
    }

    fn indices(&self, steps: RangeInclusive<u64>) -> Range<usize> {
        let start = self.steps.partition_point(|step| step < steps.start());
        start..self.steps.partition_point(|step| step <= steps.end()).max(start)
    }

    /// Level 0 is the values themselves.
    fn join_level(&self, level: usize, indices: Range<usize>) -> Extent {
        match level.checked_sub(1) {
            None => self.values[indices].iter().copied().map(Extent::of).fold(Extent::EMPTY, Extent::join),
            Some(summary) => self.summaries[summary][indices].iter().copied().fold(Extent::EMPTY, Extent::join),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn an_extent_equals_a_plain_scan(
            values in prop::collection::vec(prop_oneof![999 => -1e6_f32..1e6, 1 => Just(f32::NAN)], 0..9000),
            ranges in prop::collection::vec((0_u64..18_100, 0_u64..18_100), 20),
        ) {
            let mut series = Series::default();
            (1..).zip(&values).for_each(|(index, &value)| series.push(2 * index, value));
            for (first, last) in ranges {
                let steps = first..=last;
                let inside = || (1..).zip(&values).filter(|(i, _)| steps.contains(&(2 * i))).map(|(_, &value)| value);
                let expected = Extent {
                    min: inside().fold(f32::INFINITY, f32::min),
                    max: inside().fold(f32::NEG_INFINITY, f32::max),
                    min_positive: inside().filter(|&value| value > 0.0).fold(f32::INFINITY, f32::min),
                    any_not_finite: inside().any(f32::is_nan),
                };
                prop_assert_eq!(series.extent(steps), expected);
            }
        }
    }
}
