use rankbook_events::{Inspection, Origin, Role, Verdict};

use super::*;

type Spoil = fn(&Batch, Tensor) -> Result<Tensor>;

#[derive(Clone, Copy)]
struct Case {
    /// Rows of the 600, and what one of their pixels becomes.
    corrupt: &'static [(usize, f32)],
    /// It is given the second layer's output.
    spoil: Spoil,
    scale: f64,
    accumulate: u64,
    step: u64,
}

/// With no shuffle, step s has the rows from 48 (s − 1), and 24 of them on each rank.
const SOUND: Case = Case { corrupt: &[], spoil: |_, x| Ok(x), scale: 64.0, accumulate: 1, step: 5 };

fn build(case: Case, params: &Params) -> Result<Trainer> {
    let digits = datasets::digits()?.split_at(600).0;
    let mut pixels = values(&digits["x"]);
    case.corrupt.iter().for_each(|&(row, value)| pixels[row * 64 + 20] = value);
    let data = Dataset::new([("x", Tensor::from_vec(pixels, (600, 64), &device())?), ("y", digits["y"].clone())])?;
    let builder = Trainer::builder(params).data(Loader::new(data).global_batch(48)).optimizer(AdamW::new(3e-3));
    let builder =
        builder.loss_scale(LossScale::fixed(case.scale)).accumulate(case.accumulate).loss_with(move |builder| {
            let (first, second) =
                (Linear::new(64, 32, builder.pp("first"))?, Linear::new(32, 20, builder.pp("second"))?);
            let last = Linear::new(20, 10, builder.pp("last"))?;
            Ok(move |batch: &Batch| {
                let hidden = second.forward(&dropout(&relu(&first.forward(&batch["x"])?)?, 0.1)?)?;
                cross_entropy(&last.forward(&(case.spoil)(batch, hidden)?)?, &batch["y"])
            })
        });
    builder.build()
}

fn inspected(tape: &Tape, step: u64) -> Result<Option<Inspection>> {
    Ok(tape.order(Action::Inspect(step))?.map(|reply| match reply {
        Reply::Inspected(inspection, _) => *inspection,
        other => panic!("{other:?}"),
    }))
}

/// It also checks that the inspection records nothing else, and changes neither the weights nor the future.
fn inspect(case: Case) -> Inspection {
    let by_rank = on_ranks(2, move |tape| {
        let [control, params] = [(); 2].map(|()| Params::new(Precision::F16, 3));
        build(case, &control)?.run(20)?;
        let trainer = build(case, &params)?;
        trainer.run(12)?;
        let before = params.checksum()?;
        tape.events.lock().unwrap().clear();
        let found = inspected(tape, case.step)?;
        let stored = found.iter().map(|found| Event::Inspected(Box::new(found.clone())));
        assert_eq!(format!("{:?}", tape.events.lock().unwrap()), format!("{:?}", stored.collect::<Vec<_>>()));
        assert_eq!((trainer.steps(), params.checksum()?), (12, before));
        trainer.run(8)?;
        assert_eq!(params.checksum()?, control.checksum()?);
        Ok(found)
    });
    by_rank.into_iter().flatten().next().unwrap()
}

fn rows(found: &Inspection) -> Vec<(u32, u32)> {
    found.rows.iter().map(|row| (row.rank, row.row)).collect()
}

fn first(found: &Inspection) -> (Role, &str, &[u64]) {
    let first = found.first.as_ref().unwrap();
    (first.role.clone(), first.name.as_deref().unwrap_or_default(), &first.shape)
}

#[test]
fn corrupt_rows_are_named_with_their_ranks() {
    let found = inspect(Case { corrupt: &[(221, f32::NAN)], ..SOUND });
    assert_eq!((found.verdict, found.origin, &found.ranks[..]), (Verdict::Data, Some(Origin::Forward), &[1][..]));
    assert_eq!((rows(&found), first(&found)), (vec![(1, 221)], (Role::Column, "x", &[24, 64][..])));
    assert_eq!(
        (found.repeats, found.repeats_on_another_rank, found.finite_in_f32),
        (Some(true), Some(true), Some(false))
    );

    // f16 cannot hold the second, though f32 can.
    let found =
        inspect(Case { corrupt: &[(195, f32::INFINITY), (200, 1e6), (270, 1e6)], accumulate: 2, step: 3, ..SOUND });
    assert_eq!((found.verdict, rows(&found)), (Verdict::Data, vec![(0, 195), (0, 200), (1, 270)]));
}

#[test]
fn one_ranks_row_is_found_though_a_collective_spreads_its_nan() {
    let spoil: Spoil = |_, x| world().all_reduce(&x, Reduce::Mean);
    let found = inspect(Case { corrupt: &[(221, f32::NAN)], spoil, ..SOUND });
    assert_eq!((found.verdict, &found.ranks[..], rows(&found)), (Verdict::Data, &[0, 1][..], vec![(1, 221)]));
}

#[test]
fn an_activation_that_overflows_only_in_f16_is_named_by_its_layer_and_a_mask_is_not() {
    let spoil: Spoil = |batch, x| {
        let mask = Tensor::new(&[[f32::NEG_INFINITY], [0.0]], x.device())?.to_dtype(x.dtype())?;
        let masked = x.reshape(((), 2, 10))?.broadcast_add(&mask)?.exp()?.reshape(x.shape())?;
        let factor = if batch.step() == 5 { 3e4 } else { 1.0 };
        (((masked.unsqueeze(0)? * factor)? * factor)? / (factor * factor))?.squeeze(0)
    };
    let found = inspect(Case { spoil, ..SOUND });
    assert_eq!((found.verdict, found.finite_in_f32, found.many_rows), (Verdict::Precision, Some(true), true));
    assert!(
        matches!(first(&found), (Role::ValueOf(it), "second.bias", [1, 24, 20]) if it.name == "affine"),
        "{found:?}"
    );
}

#[test]
fn arithmetic_that_fails_in_f32_too_is_the_models() {
    let found =
        inspect(Case { spoil: |batch, x| if batch.step() == 5 { (&x - &x)?.log()?.neg() } else { Ok(x) }, ..SOUND });
    assert_eq!((found.verdict, found.finite_in_f32), (Verdict::Model, Some(false)));
    assert_eq!(found.first.map(|first| (first.nans, first.infinities)), Some((0, 24 * 20)));
}

#[test]
fn a_scale_that_is_too_high_gives_the_gradient_and_a_scale_that_fits() {
    let found = inspect(Case { scale: 2_f64.powi(26), ..SOUND });
    assert_eq!(
        (found.verdict, found.origin, first(&found).0),
        (Verdict::Precision, Some(Origin::Backward), Role::Gradient)
    );
    assert!(first(&found).1.starts_with("last."), "{found:?}");
    let scale = f64::from(found.finite_at_scale.unwrap());
    for (scale, overflows) in [(scale, false), (2.0 * scale, true)] {
        let skipped = on_ranks(2, move |tape| {
            let trainer = build(Case { scale: 2_f64.powi(26), ..SOUND }, &Params::new(Precision::F16, 3))?;
            trainer.run(4)?;
            tape.obey(Action::SetLossScale(scale))?;
            Ok(trainer.step()?.skipped)
        });
        assert_eq!(skipped[0], overflows);
    }
}

#[test]
fn a_fault_that_stays_with_one_rank_is_its_devices() {
    let found =
        inspect(Case { spoil: |batch, x| x * if (batch.step(), rank()) == (5, 1) { f64::NAN } else { 1.0 }, ..SOUND });
    assert_eq!(
        (found.verdict, &found.ranks[..], found.repeats_on_another_rank),
        (Verdict::Device, &[1][..], Some(false))
    );
}

#[test]
fn a_spike_gives_the_rows_with_the_highest_loss_and_a_sound_step_no_blame() {
    let found = inspect(Case { corrupt: &[(530, 2e4)], scale: 1.0, step: 12, ..SOUND });
    assert_eq!(
        (found.verdict, found.origin, &found.ranks[..], rows(&found)[0]),
        (Verdict::Data, None, &[0][..], (0, 530))
    );
    assert_eq!(inspect(Case { step: 12, ..SOUND }).verdict, Verdict::Nothing);
}

#[test]
fn a_fault_that_does_not_come_again_is_said_not_to() {
    on_ranks(1, |tape| {
        let mut calls = 0;
        let once = move |w: &Tensor, _: &Batch| {
            calls += 1;
            w * if calls == 2 { f64::NAN } else { 1.0 }
        };
        // The step that was just skipped needs no snapshot.
        scalar_trainer(&Params::new(Precision::F32, 1), once)?.snapshot_budget(0).build()?.run(2)?;
        let found = inspected(tape, 2)?.unwrap();
        assert_eq!((found.verdict, found.repeats), (Verdict::Unknown, Some(false)));
        tape.assert_reply(Action::Inspect(4), "1 to 3")
    });
}

#[test]
fn a_hand_written_step_is_inspected_and_keeps_no_update() {
    on_ranks(2, |tape| {
        let params = Params::new(Precision::F32, 1);
        let [a, b] = ["a", "b"].map(|name| params.builder().get_with_hints((), name, candle_nn::init::ONE).unwrap());
        let builder = Trainer::builder(&params).data(Loader::new(counting(24)?).global_batch(8));
        let builder = builder.optimizer_for("a", AdamW::new(0.1)).optimizer_for("b", AdamW::new(0.1));
        let trainer = builder.step_with(move |step| {
            let batch = step.batch()?;
            step.minimize("a", &a.sqr()?)?;
            let loss = b.broadcast_div(&(&batch["x"] - 13.0)?)?.mean_all()?;
            step.minimize("b", &loss).map(|()| loss)
        });
        trainer.build()?.run(3)?;
        let before = params.checksum()?;
        let found = inspected(tape, 2)?;
        assert!(found.iter().all(|found| rows(found) == [(1, 13)] && found.verdict == Verdict::Model), "{found:?}");
        assert!(found.iter().all(|found| matches!(first(found).0, Role::ValueOf(it) if it.name == "div")), "{found:?}");
        inspected(tape, 4)?;
        assert_eq!(params.checksum()?, before);
        Ok(())
    });
}
