//! The norms of a model's parameters, and how their names group and sort.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rankbook_events::layers::{self, TensorSample};

use crate::{Extent, LayerFigure, Name, Run, Series, Update, text};

/// Sums of squares over one or more parameters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Squares {
    gradient: f64,
    weights_and_update: Option<[f64; 2]>,
}

impl Squares {
    pub(crate) fn of<'a>(samples: impl IntoIterator<Item = &'a TensorSample>) -> Self {
        samples.into_iter().fold(Self::default(), |sum, sample| {
            let pairs = sum.weights_and_update.into_iter().chain(sample.weight_and_update_squares);
            let weights_and_update = pairs.reduce(|a, b| [a[0] + b[0], a[1] + b[1]]);
            Self { gradient: sum.gradient + sample.gradient_squares, weights_and_update }
        })
    }

    pub(crate) fn gradient_norm(self) -> f32 {
        self.gradient.sqrt() as f32
    }

    /// Weights that are all zero, as a bias is at first, have no ratio.
    pub(crate) fn update_ratio(self) -> Option<f32> {
        let [weights, update] = self.weights_and_update.filter(|[weights, _]| *weights != 0.0)?;
        Some((update / weights).sqrt() as f32)
    }

    fn figure(self, figure: LayerFigure) -> Option<f32> {
        match figure {
            LayerFigure::UpdateRatio => self.update_ratio(),
            LayerFigure::GradientNorm => Some(self.gradient_norm()),
            LayerFigure::WeightNorm => self.weights_and_update.map(|[weights, _]| weights.sqrt() as f32),
        }
    }
}

/// Adds a rank's share of a parameter to the shares so far.
pub(crate) fn add_share(samples: &mut BTreeMap<String, TensorSample>, mut share: TensorSample) {
    let sum = Squares::of(samples.get(&share.tensor).into_iter().chain([&share]));
    (share.gradient_squares, share.weight_and_update_squares) = (sum.gradient, sum.weights_and_update);
    samples.insert(share.tensor.clone(), share);
}

/// Gathers the samples that have the same `key`.
pub(crate) fn grouped(
    samples: &BTreeMap<String, TensorSample>,
    key: fn(&str) -> &str,
) -> BTreeMap<&str, Vec<&TensorSample>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    samples.values().for_each(|sample| groups.entry(key(&sample.tensor)).or_default().push(sample));
    groups
}

pub(crate) fn write(step: u64, samples: &BTreeMap<String, TensorSample>, update: &mut Update) {
    let mut add = |name: fn(LayerFigure, String) -> Name, key: fn(&str) -> &str| {
        for (group, members) in grouped(samples, key) {
            let squares = Squares::of(members);
            for figure in LayerFigure::ALL {
                update.add(name(figure, group.to_owned()), squares.figure(figure).map(|value| (0, step, value)));
            }
        }
    };
    add(Name::Tensor, |tensor| tensor);
    add(Name::Block, block_of);
}

/// The module that holds a parameter, as `mlp.up` holds `mlp.up.weight`.
pub(crate) fn layer_of(tensor: &str) -> &str {
    tensor.rsplit_once('.').map_or(tensor, |(layer, _)| layer)
}

/// A parameter's name up to its first number, as in `model.layers.3`, or else its layer.
pub fn block_of(tensor: &str) -> &str {
    let numbered = tensor.split('.').position(|part| part.ends_with(|symbol: char| symbol.is_ascii_digit()));
    let end = numbered.map(|parts| tensor.match_indices('.').nth(parts).map_or(tensor.len(), |(dot, _)| dot));
    end.map_or(layer_of(tensor), |end| &tensor[..end])
}

/// Sorts names so that `layers.2` comes before `layers.10`.
pub(crate) fn sort_naturally(names: &mut [&str]) {
    names.sort_by_cached_key(|name| {
        let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        Vec::from_iter(runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())))
    });
}

/// Maps the values of a heat map to levels, by their logarithms.
pub struct HeatScale {
    /// The powers of ten at the two ends.
    ends: [f32; 2],
}

impl HeatScale {
    /// Each level's red, green and blue. They grow lighter, so they can be read without telling hues apart.
    pub const COLOURS: [[u8; 3]; 8] = [
        [0x46, 0x20, 0x70],
        [0x42, 0x44, 0x88],
        [0x33, 0x66, 0x8e],
        [0x26, 0x84, 0x8e],
        [0x22, 0xa2, 0x86],
        [0x50, 0xc0, 0x6a],
        [0xa0, 0xd8, 0x3c],
        [0xf4, 0xe4, 0x28],
    ];

    /// The ratio of an update has the same scale in every run, since the same values are healthy in all.
    pub fn new(figure: LayerFigure, rows: impl Iterator<Item = Extent>) -> Self {
        if figure == LayerFigure::UpdateRatio {
            return Self { ends: [-7.0, 0.0] };
        }
        let all = Some(rows.fold(Extent::EMPTY, Extent::join)).filter(|all| all.min_positive.is_finite());
        let [low, high] = all.map_or([0.0; 2], |all| [all.min_positive.log10().floor(), all.max.log10().ceil()]);
        Self { ends: [low, high.max(low + 1.0)] }
    }

    /// Returns `None` for 0, and for a value that is not finite.
    pub fn level(&self, value: f32) -> Option<usize> {
        let share = (value.log10() - self.ends[0]) / (self.ends[1] - self.ends[0]);
        let last = Self::COLOURS.len() - 1;
        share.is_finite().then(|| ((share * last as f32).round() as usize).min(last))
    }

    /// Each level, with the value in its middle.
    pub fn legend(&self) -> impl Iterator<Item = (usize, String)> {
        let last = Self::COLOURS.len() - 1;
        let value = move |level| 10_f32.powf(self.ends[0] + (self.ends[1] - self.ends[0]) * level as f32 / last as f32);
        let is_narrow = self.ends[1] - self.ends[0] < 3.0;
        (0..=last).map(move |level| {
            (level, if is_narrow { text::number(value(level)) } else { format!("{:.0e}", value(level)) })
        })
    }
}

impl Series {
    /// Returns the greatest sample in these steps or, if they lie between two samples, the one before.
    pub fn sample_for(&self, steps: RangeInclusive<u64>) -> Option<f32> {
        let own = self.extent(steps.clone());
        match own.count() {
            _ if steps.is_empty() => None,
            0 => {
                self.last_in(steps.start().saturating_sub(2 * layers::INTERVAL)..=*steps.end()).map(|(_, value)| value)
            }
            _ => Some(if own.not_finite > 0 { f32::NAN } else { own.max }),
        }
    }
}

/// The names of the parameters that have been sampled, in natural order.
pub fn tensors(run: &Run) -> Vec<&str> {
    sampled(run, |name| if let Name::Tensor(LayerFigure::GradientNorm, it) = name { Some(it) } else { None })
}

/// The names of their blocks. An imported run has none.
pub fn blocks(run: &Run) -> Vec<&str> {
    sampled(run, |name| if let Name::Block(LayerFigure::GradientNorm, it) = name { Some(it) } else { None })
}

fn sampled(run: &Run, pick: fn(&Name) -> Option<&String>) -> Vec<&str> {
    let mut names = Vec::from_iter(run.names().filter_map(pick).map(String::as_str));
    sort_naturally(&mut names);
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_group_by_their_first_number_and_sort_by_its_value() {
        let mut names = [
            "w",
            "model.layers.10.mlp.0.weight",
            "fc2.bias",
            "model.layers.2.norm.weight",
            "model.norm.weight",
            "0.bias",
        ];
        sort_naturally(&mut names);
        assert_eq!(names.map(block_of), ["fc2", "model.layers.2", "model.layers.10", "model.norm", "w", "0"]);
    }
}
