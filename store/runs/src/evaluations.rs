//! Tells from its name whether a series is an evaluation, and which of its values is the best.

use serde::{Deserialize, Serialize};

use crate::{Name, Run, Series};

const HELD_OUT: [&str; 7] = ["eval", "evaluation", "val", "valid", "validation", "test", "dev"];
const LOWER_IS_BETTER: [&str; 13] =
    ["loss", "perplexity", "ppl", "error", "err", "mse", "rmse", "mae", "mape", "nll", "wer", "cer", "fid"];
const HIGHER_IS_BETTER: [&str; 16] = [
    "score",
    "accuracy",
    "acc",
    "auc",
    "auroc",
    "f1",
    "precision",
    "recall",
    "r2",
    "bleu",
    "rouge",
    "iou",
    "miou",
    "map",
    "dice",
    "reward",
];

/// The best and the last value of one evaluated series. A value that is not finite is left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    pub name: String,
    /// This is `None` too if the name does not say whether a lower value is better.
    pub best: Option<f32>,
    pub last: Option<f32>,
}

/// Returns whether a name such as `eval/loss`, `val_acc` or `Loss/test` has one of these words.
pub(crate) fn has_word(name: &str, words: &[&str]) -> bool {
    name.split(|symbol: char| !symbol.is_alphanumeric()).any(|own| words.iter().any(|it| it.eq_ignore_ascii_case(own)))
}

pub(crate) fn is_evaluation(name: &str) -> bool {
    has_word(name, &HELD_OUT) && !has_word(name, &["runtime", "second", "time"])
}

/// The last part of a name decides, so that the name of a data set does not.
pub fn is_lower_better(name: &str) -> Option<bool> {
    name.rsplit('/').find_map(|part| match (has_word(part, &LOWER_IS_BETTER), has_word(part, &HIGHER_IS_BETTER)) {
        (false, false) => None,
        (is_lower, _) => Some(is_lower),
    })
}

/// Orders the values of a metric, the best first and a missing one last.
pub fn best_first(name: &str, a: Option<f32>, b: Option<f32>) -> std::cmp::Ordering {
    let sign = if is_lower_better(name) == Some(false) { -1.0 } else { 1.0 };
    let [a, b] = [a, b].map(|value| value.filter(|it| !it.is_nan()).map_or(f32::INFINITY, |it| it * sign));
    a.total_cmp(&b)
}

impl Evaluation {
    /// The value by which runs are ranked.
    pub fn score(&self) -> Option<f32> {
        self.best.or(self.last)
    }
}

impl Run {
    /// Each evaluated series. Where ranks have logged their own, it is that of the lowest one.
    pub(crate) fn evaluated_series(&self) -> impl Iterator<Item = (&Name, &Series)> {
        let names = self.names().filter(|name| name.shown().is_some_and(is_evaluation));
        names.filter_map(|name| Some((name, self.all(name).iter().find(|it| it.first_in(0..=u64::MAX).is_some())?)))
    }

    /// The points of an evaluation. Where ranks have logged their own values, each point is their mean.
    fn evaluated_points(&self, name: &Name) -> Vec<(u64, f32)> {
        let mut sums = std::collections::BTreeMap::<u64, (f64, f64)>::new();
        for (step, value) in self.all(name).iter().flat_map(|series| series.points(0..=u64::MAX)) {
            let (sum, count) = sums.entry(step).or_default();
            (*sum, *count) = (*sum + f64::from(value), *count + 1.0);
        }
        sums.into_iter().map(|(step, (sum, count))| (step, (sum / count) as f32)).collect()
    }

    pub fn evaluations(&self) -> Vec<Evaluation> {
        let describe = |(name, _): (&Name, &Series)| {
            let (points, name) = (self.evaluated_points(name), name.shown().unwrap_or_default());
            let finite = points.iter().map(|(_, value)| *value).filter(|value| value.is_finite());
            let best =
                is_lower_better(name).and_then(|is_lower| finite.reduce(if is_lower { f32::min } else { f32::max }));
            let last = points.last().map(|(_, value)| *value).filter(|value| value.is_finite());
            Evaluation { name: name.to_owned(), best, last }
        };
        self.evaluated_series().map(describe).collect()
    }

    /// The first step at which an evaluation had its best value.
    pub(crate) fn best_step(&self, evaluation: &Evaluation) -> Option<u64> {
        let (name, _) = self.evaluated_series().find(|(name, _)| name.shown() == Some(&evaluation.name))?;
        self.evaluated_points(name).into_iter().find(|(_, value)| Some(*value) == evaluation.best).map(|(step, _)| step)
    }
}

/// Lists the names of these evaluations: the commonest first, and a loss before the others.
pub fn metric_names<'a>(evaluations: impl Iterator<Item = &'a Evaluation>) -> Vec<&'a str> {
    let mut counts = std::collections::BTreeMap::<&str, usize>::new();
    evaluations.for_each(|it| *counts.entry(&it.name).or_default() += 1);
    let mut names = Vec::from_iter(counts.keys().copied());
    names.sort_by_key(|name| (std::cmp::Reverse(counts[name]), !has_word(name, &["loss"]), name.len()));
    names
}
