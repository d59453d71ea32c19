//! Loss and gradient norm against PyTorch. `reference/regenerate` writes the curves.

use super::*;

fn check(curve: &'static str, accumulate: u64, configure: fn(TrainerBuilder) -> TrainerBuilder) {
    for ranks in [1, 2, 4] {
        let checksums = on_ranks(ranks, move |_| {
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
            params.checksum()
        });
        assert_all_equal(&checksums);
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
