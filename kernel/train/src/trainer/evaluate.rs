//! Runs the loss over a data set, with no update.

use std::collections::BTreeMap;

use candle_core::DType;
use rankbook_events::{Event, RankSet, series};

use super::Trainer;
use crate::context::Cause;
use crate::data::Dataset;
use crate::group::Group;
use crate::recovery::journal::{self, Call, Entered};
use crate::{Result, refuse};

/// For each name, the sum of value × rows, and the rows.
type Totals = BTreeMap<String, (f64, u64)>;

impl Trainer {
    /// The mean of `"loss"` and of each logged value, over every row exactly once.
    ///
    /// The ranks share the rows, so every rank must call it with the same data, and all get the same result.
    #[track_caller]
    pub fn evaluate(&self, dataset: &Dataset) -> Result<BTreeMap<String, f64>> {
        let call = match journal::enter(Call::Evaluate) {
            Entered::Replayed(outcome) => return outcome,
            Entered::Live(call) => call,
        };
        call.leave(self.evaluate_anew(dataset))
    }

    #[track_caller]
    fn evaluate_anew(&self, dataset: &Dataset) -> Result<BTreeMap<String, f64>> {
        let run = &self.0;
        if dataset.is_empty() {
            refuse!("trainer.evaluate: the data set has no rows");
        }
        let _scope = run.recording.enter(None);
        let world = Group::world_of(&run.context).on_behalf_of("trainer.evaluate");
        let all = world.gather(&(dataset.len(), self.evaluate_share(dataset, &world)?))?;
        let (lengths, shares): (Vec<_>, Vec<_>) = all.into_iter().unzip();

        let sides = RankSet::group(lengths.into_iter().enumerate());
        if sides.len() > 1 {
            let sides: Vec<_> = sides.iter().map(|(ranks, rows)| format!("{rows} rows on {ranks}")).collect();
            refuse!(
                "trainer.evaluate: the data set has {}, but every rank must pass the whole set",
                sides.join(" and ")
            );
        }
        let Some(shares) = shares.into_iter().collect::<Option<Vec<_>>>() else {
            return Err(run.context.raise(Cause::Interrupted, "interrupted in trainer.evaluate".to_owned()));
        };
        let mut totals = Totals::new();
        shares.into_iter().flatten().for_each(|(name, (sum, rows))| add(&mut totals, name, sum, rows));
        let means: BTreeMap<_, _> = totals.into_iter().map(|(name, (sum, rows))| (name, sum / rows as f64)).collect();
        for (name, mean) in &means {
            run.recording.for_whole_run(Event::Evaluated {
                step: self.steps(),
                name: name.clone(),
                value: *mean as f32,
            });
        }
        Ok(means)
    }

    /// Goes through this rank's rows in batches of the training size. `None` if it was interrupted.
    fn evaluate_share(&self, dataset: &Dataset, world: &Group) -> Result<Option<Totals>> {
        let mut machinery = self.0.machinery("evaluate")?;
        let bound = |rank: usize| (dataset.len() * rank).div_ceil(world.size());
        let (end, batch) = (bound(world.rank() + 1), machinery.feed.local);
        let mut totals = Totals::new();
        for start in (bound(world.rank())..end).step_by(batch) {
            if self.0.context.wants_stop() {
                return Ok(None);
            }
            let rows = dataset.slice(start, batch.min(end - start));
            let (loss, mut values) = self.0.forward(&mut machinery.loss, &rows, self.steps(), false)?;
            values.push((series::LOSS.to_owned(), loss.to_dtype(DType::F64)?.reshape(1)?));
            for (name, mean) in values {
                add(&mut totals, name, mean.to_vec1::<f64>()?[0] * rows.len() as f64, rows.len() as u64);
            }
        }
        Ok(Some(totals))
    }
}

fn add(totals: &mut Totals, name: String, sum: f64, rows: u64) {
    let total = totals.entry(name).or_default();
    *total = (total.0 + sum, total.1 + rows);
}
