//! Makes one rank's part of any batch, by the batch's number.

use candle_core::Tensor;

use super::loader::Source;
use super::stream_sampler::StreamSampler;
use super::{Dataset, Loader};
use crate::core::{Random, random};
use crate::{Result, refuse};

#[derive(Clone, Copy)]
pub(super) struct BatchSplit {
    pub(super) rank: usize,
    pub(super) ranks: usize,
    /// The number of rows that each rank gets of a batch.
    pub(super) local: usize,
    pub(super) seed: u64,
}

impl BatchSplit {
    pub(super) fn global(&self) -> usize {
        self.local * self.ranks
    }
}

#[derive(Clone)]
pub(crate) struct BatchRows {
    pub(crate) data: Dataset,
    /// The index of each row in the source.
    pub(crate) row_ids: Vec<u32>,
}

pub(super) struct DistributedSampler {
    loader: Loader,
    split: BatchSplit,
    /// The last epoch that was shuffled, and its order of rows.
    order: Option<(u64, Vec<u32>)>,
    stream: StreamSampler,
}

impl DistributedSampler {
    pub(super) fn new(loader: Loader, split: BatchSplit) -> Self {
        Self { loader, split, order: None, stream: StreamSampler::default() }
    }

    /// Returns this rank's transformed rows of a batch. `batch` counts from 0 across epochs.
    pub(super) fn rows(&mut self, batch: u64) -> Result<BatchRows> {
        let (epoch, BatchRows { data, row_ids }) = match &self.loader.source {
            Source::InMemory(dataset) => self.in_memory_rows(dataset.clone(), batch)?,
            Source::Stream(records) => self.stream.rows(records, &self.loader, self.split, batch)?,
        };
        let random = |index: usize, row: usize| {
            Some(Random::keyed(self.split.seed, "transform", &[index as u64, epoch, row_ids[row].into()]))
        };
        Ok(BatchRows { data: transformed(&self.loader, data.collated()?, random)?, row_ids })
    }

    /// Returns the batch's epoch, and this rank's rows of it.
    fn in_memory_rows(&mut self, dataset: Dataset, batch: u64) -> Result<(u64, BatchRows)> {
        let BatchSplit { rank, local, .. } = self.split;
        let global = self.split.global();
        let per_epoch = (dataset.len() / global) as u64;
        let epoch = batch / per_epoch;
        let start = (batch % per_epoch) as usize * global + rank * local;
        let Some(seed) = self.loader.shuffle else {
            return Ok((
                epoch,
                BatchRows { data: dataset.slice(start, local), row_ids: (start as u32..).take(local).collect() },
            ));
        };
        self.order.take_if(|(known, _)| *known != epoch);
        let (_, order) = self.order.get_or_insert_with(|| {
            (epoch, random::permutation(dataset.len() as u32, &mut Random::keyed(seed, "shuffle", &[epoch])))
        });
        let row_ids = order[start..][..local].to_vec();
        Ok((epoch, BatchRows { data: dataset.select(&row_ids)?, row_ids }))
    }
}

/// Applies the loader's transforms. `random` is given the transform's index and the row's.
pub(super) fn transformed(
    loader: &Loader,
    mut data: Dataset,
    random: impl Fn(usize, usize) -> Option<Random>,
) -> Result<Dataset> {
    for (index, (column, change)) in loader.transforms.iter().enumerate() {
        let changed = (0..data.len()).map(|row| {
            let mut random = random(index, row);
            let _other_draws = random.as_ref().map(Random::scope);
            change(&data[column].get(row)?, random.as_mut())
        });
        let rows = changed.collect::<Result<Vec<_>>>()?;
        if let Some(other) = rows.iter().find(|row| row.dims() != rows[0].dims()) {
            refuse!(
                "Loader: the transform of {column:?} gave {:?} and {:?}, but rows must be alike",
                rows[0].dims(),
                other.dims()
            );
        }
        data = data.with(column, Tensor::stack(&rows, 0)?);
    }
    Ok(data)
}
