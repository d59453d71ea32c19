//! The loss, the gradient norm and the norms of each layer against PyTorch. `reference/regenerate` writes the curves.

use super::*;

fn check(curve: &'static str, accumulate: u64, configure: fn(TrainerBuilder) -> TrainerBuilder) {
    for ranks in [1, 2, 4] {
        let results = on_ranks(ranks, move |tape| {
            let params = Params::new(Precision::F32, 7);
            // PyTorch's epoch is 23 batches of 64.
            let data = Loader::new(datasets::digits()?.split_at(23 * 64).0).global_batch(64 / accumulate as usize);
            let builder = configure(digits_trainer(&params, unspoiled)?.data(data).accumulate(accumulate));
            params.load(format!("{REFERENCE}/initial.safetensors"))?;
            let trainer = builder.build()?;
            for line in std::fs::read_to_string(format!("{REFERENCE}/{curve}.jsonl"))?.lines() {
                let expected: serde_json::Value = serde_json::from_str(line).unwrap();
                let outcome = trainer.step()?;
                for (key, value) in [("loss", outcome.mean_loss), ("grad_norm", outcome.grad_norm)] {
                    let error = (value - expected[key].as_f64().unwrap()).abs();
                    assert!(error < 1e-4, "{key} is {value} on {ranks} ranks, but PyTorch has {expected}");
                }
            }
            assert_eq!(trainer.steps(), 100);
            Ok((
                params.checksum()?,
                tape.pick(
                    |event| if let Event::Layers { step, tensors } = event { Some((step, tensors)) } else { None },
                ),
            ))
        });
        let (checksums, samples): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        assert_all_equal(&checksums);

        let lines = std::fs::read_to_string(format!("{REFERENCE}/{curve}.jsonl")).unwrap();
        let lines = Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()));
        let mut count = 0;
        for (step, tensors) in samples.into_iter().flatten() {
            for sample in tensors {
                let expected = &lines[step as usize - 1]["weight_gradient_and_update_norms"][&sample.tensor];
                let [weights, update] = sample.weight_and_update_squares.unwrap();
                for (index, squares) in [weights, sample.gradient_squares, update].into_iter().enumerate() {
                    let wanted = expected[index].as_f64().unwrap();
                    assert!(
                        (squares.sqrt() - wanted).abs() <= 1e-3 * wanted,
                        "step {step}: {sample:?}, but PyTorch has {expected}"
                    );
                }
                count += 1;
            }
        }
        assert_eq!(count, 11 * 4, "each tensor is measured by one rank at each of 11 steps");
    }
}

#[test]
fn adamw() {
    check("adamw", 1, |builder| builder.optimizer(AdamW::new(3e-3)));
}

#[test]
fn sgd() {
    check("sgd", 1, |builder| builder.optimizer(Sgd::new(0.1)));
}

#[test]
fn sgd_with_momentum_and_a_loss_scale() {
    check("momentum", 1, |builder| {
        builder.optimizer(Sgd::new(0.05).momentum(0.9)).loss_scale(LossScale::fixed(1000.0))
    });
}

#[test]
fn clipping_with_accumulation_and_small_buckets() {
    check("clipped", 2, |builder| {
        builder.optimizer(Sgd::new(0.05).momentum(0.9)).clip_norm(0.3).fusion(Fusion::Size(64))
    });
}
