use rankbook_events::{Origin, Overflow};

use super::*;

fn overflows(tape: &Tape) -> Vec<Overflow> {
    tape.pick(|event| if let Event::Overflow(overflow) = event { Some(overflow) } else { None })
}

fn spoil_rank_1_at(step: u64, value: f64) -> impl Fn(&Batch) -> Result<Tensor> {
    move |batch| &batch["x"] + if batch.step() == step && rank() == 1 { value } else { 0.0 }
}

#[test]
fn a_bad_batch_on_one_rank_skips_the_step_on_all_in_every_precision() {
    for (precision, value) in
        [(Precision::F16, f64::INFINITY), (Precision::Bf16, f64::INFINITY), (Precision::F32, f64::NAN)]
    {
        let results = on_ranks(3, move |tape| {
            let params = Params::new(precision, 7);
            let trainer =
                digits_trainer(&params, spoil_rank_1_at(5, value))?.clip_norm(1.0).fusion(Fusion::Size(64)).build()?;
            trainer.run(4)?;
            let before = params.checksum()?;

            let outcome = trainer.step()?;

            assert_eq!((outcome.skipped, outcome.overflow_ranks), (true, vec![1]));
            assert_eq!(outcome.loss.is_finite(), rank() != 1);
            let scales = if precision == Precision::F16 { (65_536.0, 32_768.0) } else { (1.0, 1.0) };
            assert_eq!((outcome.loss_scale, outcome.next_loss_scale), scales);
            assert_eq!(params.checksum()?, before, "a skipped step changed the weights");
            trainer.run(5)?;
            assert_eq!((trainer.steps(), trainer.updates()), (10, 9), "a NaN got into the optimizer's state");
            Ok((params.checksum()?, overflows(tape)))
        });
        assert_all_equal(&results.iter().map(|(checksum, _)| checksum).collect::<Vec<_>>());
        let tensors =
            ["layers.1.bias", "layers.1.weight", "layers.0.bias", "layers.0.weight"].map(String::from).to_vec();
        assert_eq!(results[0].1, [Overflow { step: 5, ranks: vec![1], tensors, origin: Origin::Forward }]);
    }
}

/// The loss is `slope * w + quiet`, so the gradient of `w` is the rank's slope and that of `quiet` is 1.
fn first_overflow(precision: Precision, scale: f64, slopes: &'static [f64]) -> Vec<Overflow> {
    let mut by_rank = on_ranks(slopes.len(), move |tape| {
        let params = Params::new(precision, 0);
        let quiet = params.builder().get((), "quiet")?;
        let loss = move |w: &Tensor, _: &Batch| (w * slopes[rank()])? + &quiet;
        scalar_trainer(&params, loss)?.loss_scale(LossScale::fixed(scale)).build()?.step()?;
        Ok(overflows(tape))
    });
    by_rank.remove(0)
}

#[test]
fn a_gradient_too_large_for_f16_names_its_ranks_and_tensor() {
    let expected = Overflow { step: 1, ranks: vec![0, 2], tensors: vec!["w".into()], origin: Origin::Backward };
    assert_eq!(first_overflow(Precision::F16, 1024.0, &[64.0, 63.0, -64.0]), [expected]);
}

#[test]
fn f16_gradients_are_summed_in_f32() {
    assert_eq!(first_overflow(Precision::F16, 1024.0, &[63.0, 63.0]), []);
}

#[test]
fn finite_gradients_whose_sum_overflows_blame_every_rank() {
    let expected = Overflow { step: 1, ranks: vec![0, 1], tensors: vec!["w".into()], origin: Origin::Reduce };
    assert_eq!(first_overflow(Precision::F32, 1.0, &[3e38, 3e38]), [expected]);
}

#[test]
fn a_skipped_step_does_not_move_adams_bias_correction() {
    on_ranks(1, |_| {
        let params = Params::new(Precision::F32, 0);
        let loss = |w: &Tensor, batch: &Batch| w * if batch.step() <= 3 { f64::NAN } else { 5.0 };
        scalar_trainer(&params, loss)?.optimizer(AdamW::new(0.25).weight_decay(0.0)).build()?.run(4)?;
        // Adam's first update is the learning rate, whatever the gradient.
        assert!((params.get("w")?.to_scalar::<f32>()? - 0.75).abs() < 1e-6);
        Ok(())
    });
}

#[test]
fn a_rank_whose_loss_jumps_records_the_rows_that_the_loss_saw() {
    on_ranks(2, |tape| {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let own = seen.clone();
        let loss = move |w: &Tensor, batch: &Batch| {
            let is_odd = (batch.step(), rank()) == (8, 1);
            own.lock().unwrap().extend(batch["x"].to_vec1::<f32>()?.into_iter().filter(|_| is_odd).map(|x| x as u32));
            (w - w.detach())? + if is_odd { 1.0 } else { 0.0 }
        };
        let data = Loader::new(counting(24)?).global_batch(6).shuffle(3);
        scalar_trainer(&Params::new(Precision::F32, 0), loss)?.data(data).accumulate(2).build()?.run(9)?;

        let rows = tape.pick(|event| if let Event::Rows { step: 8, rows } = event { Some(rows) } else { None });
        assert_eq!((rows.len(), rows.concat()), (rank(), seen.lock().unwrap().clone()));
        Ok(())
    });
}

#[test]
fn gradients_are_sampled_before_the_sum_at_the_first_step_and_every_tenth() {
    on_ranks(2, |tape| {
        let params = Params::new(Precision::F16, 0);
        let v = params.builder().get(4, "v")?;
        // At a scale of 4, the second of these is half of f16's least normal number, and the third is that number.
        let slopes = Tensor::new(&[0.0, 2_f32.powi(-17), 2_f32.powi(-16), -3.0 - rank() as f32], &device())?;
        let loss = move |w: &Tensor, _: &Batch| {
            (v.to_dtype(DType::F32)? * &slopes)?.sum_all()? + (w - w.detach())?.to_dtype(DType::F32)?
        };
        scalar_trainer(&params, loss)?.loss_scale(LossScale::fixed(4.0)).build()?.run(21)?;

        let samples = tape.pick(|event| {
            let Event::Gradients { step, ranges } = event else { return None };
            ranges.iter().find(|range| range.tensor == "v").map(|range| (step, range.max, range.underflow))
        });
        assert_eq!(samples, [1, 10, 20].map(|step| (step, 12.0 + 4.0 * rank() as f32, 1.0 / 3.0)));
        Ok(())
    });
}
