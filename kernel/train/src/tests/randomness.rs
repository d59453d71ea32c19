//! candle's own random numbers follow the run's seed in all code that a trainer calls.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use super::*;

fn noise(like: &Tensor) -> Result<Tensor> {
    like.randn_like(0.0, 1.0)? + like.rand_like(0.0, 1.0)?
}

/// Returns what the loss, the transform and the hook have drawn in steps 3 and 4 and in an evaluation.
fn draws(seed: u64, prefetch: bool, is_resumed: bool) -> Result<Vec<f32>> {
    let own_folder = tempfile::tempdir()?;
    let dir = world().on_rank_zero(|| Ok(own_folder.path().to_owned()))?;
    let drawn = Rc::new(RefCell::new(Vec::new()));
    let rows = Dataset::new([("x", Tensor::zeros((24, 1), DType::F32, &Device::Cpu)?)])?;
    let build = || {
        let (in_loss, in_hook) = (drawn.clone(), drawn.clone());
        let loss = move |w: &Tensor, batch: &Batch| {
            let (first, second) = (noise(w)?, noise(w)?);
            in_loss.borrow_mut().extend([&first, &second, &batch["x"]].map(|it| values(it)[0]));
            w * first
        };
        let loader = Loader::new(rows.clone()).batch_per_rank(1).transform("x", |row, _| noise(row));
        scalar_trainer(&Params::new(Precision::F32, seed), loss)?
            .data(if prefetch { loader.prefetch(2) } else { loader })
            .every(1, move |it| noise(&it.params().get("w")?).map(|it| in_hook.borrow_mut().extend(values(&it))))
            .checkpoints(Checkpoints::new(&dir).every(2))
            .build()
    };
    let mut trainer = build()?;
    trainer.run(2)?;
    if is_resumed {
        trainer = build()?;
        trainer.resume(&dir)?;
    }
    drawn.borrow_mut().clear();
    trainer.run(2)?;
    trainer.evaluate(&rows.split_at(2).0)?;
    Ok(drawn.take())
}

pub(super) fn repeatable_draws(_: &Tape) -> Result<Vec<f32>> {
    let first = draws(7, false, false)?;
    assert_eq!([&first; 2], [&draws(7, true, false)?, &draws(7, true, true)?]);
    Ok([first, draws(8, false, false)?].concat())
}

pub(super) fn assert_all_differ(by_rank: &[Vec<f32>]) {
    let different = BTreeSet::from_iter(by_rank.concat().into_iter().map(f32::to_bits));
    assert_eq!(different.len(), by_rank.len() * 2 * (4 + 4 + 3), "two ranks, seeds or calls drew alike: {by_rank:?}");
}

#[test]
fn candles_draws_repeat_and_differ_between_ranks_seeds_and_calls() {
    assert_all_differ(&on_ranks(2, repeatable_draws));
}
