//! Deals a data set to the ranks.
//!
//! Invariant: a global batch is a function of its number, so it does not depend on the number of ranks, and the
//! place in the data is only a count of steps.

use super::Dataset;
use crate::{Result, random, refuse};

/// How a data set is cut into batches. Epochs repeat, and rows that do not fill an epoch's last batch are left out.
#[derive(Clone, Debug)]
pub struct Loader {
    dataset: Dataset,
    global_batch: Option<usize>,
    shuffle: Option<u64>,
}

impl Loader {
    /// Takes the rows in order.
    pub fn new(dataset: Dataset) -> Self {
        Self { dataset, global_batch: None, shuffle: None }
    }

    /// The rows in one batch of all ranks together. Rank r gets the r-th of its equal, contiguous slices.
    pub fn global_batch(self, rows: usize) -> Self {
        Self { global_batch: Some(rows), ..self }
    }

    /// Gives each epoch an order that depends on `seed` and the epoch alone.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { shuffle: Some(seed), ..self }
    }

    pub(crate) fn feed(self, rank: usize, ranks: usize) -> Result<Feed> {
        let rows = self.dataset.len();
        let Some(global) = self.global_batch else {
            refuse!("Loader: there is no batch size; give one, as in Loader::new(data).global_batch(64)");
        };
        if global == 0 || global > rows {
            refuse!("Loader: global_batch is {global}, but it must be from 1 to the number of rows, {rows}");
        }
        if global % ranks != 0 {
            let nearest = [global / ranks * ranks, global.next_multiple_of(ranks)]
                .into_iter()
                .filter(|size| (1..=rows).contains(size));
            let cure = match nearest.map(|size| size.to_string()).collect::<Vec<_>>().join(" or ") {
                none if none.is_empty() => "fewer ranks".to_owned(),
                sizes => sizes,
            };
            refuse!(
                "Loader: global_batch is {global}, but it must be a multiple of the number of ranks, {ranks}; \
                 use {cure}"
            );
        }
        if u32::try_from(rows).is_err() {
            refuse!("Loader: the data set has {rows} rows, but it may have at most {}", u32::MAX);
        }
        Ok(Feed { dataset: self.dataset, global, local: global / ranks, rank, shuffle: self.shuffle, order: None })
    }
}

/// One rank's share of a loader.
pub(crate) struct Feed {
    dataset: Dataset,
    global: usize,
    pub(crate) local: usize,
    rank: usize,
    shuffle: Option<u64>,
    /// An epoch, and its order of rows.
    order: Option<(u64, Vec<u32>)>,
}

impl Feed {
    /// This rank's rows of a global batch. `batch` counts from 0 across epochs.
    pub(crate) fn rows(&mut self, batch: u64) -> Result<Dataset> {
        let numbers = self.row_numbers(batch);
        if self.shuffle.is_some() {
            self.dataset.select(&numbers)
        } else {
            Ok(self.dataset.slice(numbers[0] as usize, self.local))
        }
    }

    pub(crate) fn row_numbers(&mut self, batch: u64) -> Vec<u32> {
        let per_epoch = self.batches_per_epoch();
        let epoch = batch / per_epoch;
        let start = (batch % per_epoch) as usize * self.global + self.rank * self.local;
        let Some(seed) = self.shuffle else { return (start as u32..).take(self.local).collect() };
        self.order.take_if(|(known, _)| *known != epoch);
        let (_, order) = self.order.get_or_insert_with(|| {
            (epoch, random::permutation(self.dataset.len() as u32, &mut random::stream(seed, "shuffle", &[epoch])))
        });
        order[start..][..self.local].to_vec()
    }

    pub(crate) fn batches_per_epoch(&self) -> u64 {
        (self.dataset.len() / self.global) as u64
    }

    pub(crate) fn settings(&self) -> [(&'static str, String); 3] {
        let shuffle = self.shuffle.map_or("no".to_owned(), |seed| format!("seed {seed}"));
        [("rows", self.dataset.len().to_string()), ("global_batch", self.global.to_string()), ("shuffle", shuffle)]
    }
}
