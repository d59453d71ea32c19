//! The worked cases of `reference/adasum.json`, through real steps.

use std::collections::BTreeMap;

use super::*;

#[test]
fn every_case_gives_its_vector_whatever_the_buckets() {
    for case in parsed::<Vec<serde_json::Value>>(&reference("adasum")["cases"]) {
        for fusion in [Fusion::Off, Fusion::Size(1000)] {
            let case = case.clone();
            on_ranks(parsed(&case["ranks"]), move |_| {
                let (params, inputs) =
                    (Params::new(Precision::F32, 0), parsed::<BTreeMap<String, Vec<Vec<f32>>>>(&case["inputs"]));
                let term = |(name, all): (&String, &Vec<Vec<f32>>)| {
                    Ok((params.builder().get(all[0].len(), name)?, Tensor::new(&all[rank()][..], &device())?))
                };
                let terms = inputs.iter().map(term).collect::<Result<Vec<_>>>()?;
                let trainer = Trainer::builder(&params).optimizer(Sgd::new(1.0)).reducer(Reducer::AdaSumGrad);
                let trainer = trainer.adasum_group(parsed(&case["group"])).fusion(fusion).step_with(move |step| {
                    let zero = Tensor::new(0_f32, &device())?;
                    let loss =
                        terms.iter().try_fold(zero, |sum, (weight, slope)| sum - (weight * slope)?.sum_all()?)?;
                    step.minimize("default", &loss).map(|()| loss)
                });
                trainer.build()?.step()?;
                for name in inputs.keys() {
                    assert_close(&values(&params.get(name)?), &parsed::<Vec<f32>>(&case["expected"][name]), 1e-5);
                }
                Ok(())
            });
        }
    }
}

#[test]
fn both_reducers_train_as_worked_out() {
    for case in parsed::<Vec<serde_json::Value>>(&reference("adasum")["training"]) {
        let checksums = on_ranks(parsed(&case["ranks"]), move |_| {
            let params = Params::new(Precision::F32, 0);
            let vector = |value| Tensor::new(parsed::<Vec<f32>>(value), &device());
            let (w, target) = (params.builder().get(4, "w")?, vector(&case["targets"][rank()])?);
            params.set_masters(&[("w".to_owned(), vector(&case["start"])?)].into())?;
            let trainer = Trainer::builder(&params)
                .data(Loader::new(counting(24)?).batch_per_rank(1))
                .optimizer(Sgd::new(0.1).momentum(0.9))
                .reducer(if case["reducer"] == "AdaSumGrad" { Reducer::AdaSumGrad } else { Reducer::AdaSumDelta })
                .loss_scale(LossScale::fixed(64.0))
                .accumulate(2)
                .loss(move |_| (&w - &target)?.sqr()?.sum_all()? / 2.0)
                .build()?;
            for expected in parsed::<Vec<Vec<f32>>>(&case["expected"]) {
                trainer.step()?;
                assert_close(&values(&params.get("w")?), &expected, 1e-5);
            }
            params.checksum()
        });
        assert_all_equal(&checksums);
    }
}

#[test]
fn the_sum_leaves_out_the_ranks_and_bad_settings_are_refused() {
    on_ranks(3, |_| {
        let builder = || scalar_trainer(&Params::new(Precision::F32, 0), |w, _| w * (rank() + 1) as f64);
        assert_eq!(builder()?.reducer(Reducer::Sum).build()?.step()?.grad_norm, 6.0);
        assert_refused(
            builder()?.reducer(Reducer::AdaSumGrad).adasum_group(2).build(),
            "adasum_group is 2, but it must divide",
        );
        assert_refused(builder()?.reducer(Reducer::AdaSumDelta).shard_updates().build(), "cannot go with AdaSumDelta");
        Ok(())
    });
}
