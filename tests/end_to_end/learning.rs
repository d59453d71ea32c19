//! Runs that raise no error and still go wrong. Each fault is planted, named, and then cured as its advice says.

use std::sync::MutexGuard;

use serde_json::{Value, json};

use crate::support::{Kernel, assert_has, shared_kernel};

/// `digits` trains linear layers of these sizes. `between` is given each hidden layer's number and output.
const DIGITS: &str = r#"
type Between = fn(usize, &Batch, Tensor) -> Result<Tensor>;

fn digits(name: &str, sizes: &[usize], between: Between) -> Result<TrainerBuilder> {
    let params = Params::new(Precision::F32, 7);
    let layer = |(index, pair): (usize, &[usize])| Linear::new(pair[0], pair[1], params.builder().pp("layers").pp(index));
    let layers = sizes.windows(2).enumerate().map(layer).collect::<Result<Vec<_>>>()?;
    let data = Loader::new(datasets::digits()?.split_at(1500).0).global_batch(64).shuffle(7);
    Ok(Trainer::builder(&params).name(name).data(data).optimizer(AdamW::new(3e-3)).loss(move |batch| {
        let mut x = layers[0].forward(&batch["x"])?;
        for (index, layer) in layers.iter().enumerate().skip(1) {
            x = layer.forward(&between(index, batch, x)?)?;
        }
        cross_entropy(&x, &batch["y"])
    }))
}

fn mlp(name: &str) -> Result<TrainerBuilder> {
    digits(name, &[64, 64, 32, 10], |_, _, x| relu(&x))
}
"#;

fn kernel_with_digits() -> MutexGuard<'static, Kernel> {
    let mut kernel = shared_kernel(2);
    kernel.ok(DIGITS);
    kernel
}

#[test]
fn weights_that_do_not_move_are_named_with_the_cause() {
    let mut kernel = kernel_with_digits();
    kernel.ok(r#"
        mlp("no rate")?.optimizer_for("layers.1", AdamW::new(0.0)).build()?.run(60)?;
        digits("dead", &[64, 64, 32, 10], |layer, _, x| relu(&(x - if layer == 2 { 50.0 } else { 0.0 })?))?.build()?.run(60)?;
        mlp("tiny rate")?.optimizer(AdamW::new(1e-9)).build()?.run(60)?;
        mlp("one tiny rate")?.optimizer_for("layers.0", Sgd::new(1e-8)).build()?.run(60)?;

        mlp("cured")?.build()?.run(300)?;
        let frozen = mlp("frozen base")?.build()?;
        frozen.params().freeze("layers.0")?;
        frozen.run(300)?;
        mlp("warm-up")?.schedule(Schedule::constant().warm_up(1_000_000)).build()?.run(300)?;
        mlp("decay")?.schedule(Schedule::polynomial(400, 8.0)).build()?.run(400)?;"#);

    for (run, evidence) in [
        ("no rate", "the learning rate of layers.1."),
        ("dead", "the gradient of layers.2.weight, layers.1."),
        ("tiny rate", "an update changes all 6 tensors"),
        ("one tiny rate", "an update changes layers.0."),
    ] {
        assert_has(kernel.sandbox.only_alarm(run, "not-learning")["evidence"].as_str().unwrap(), evidence);
    }
    ["cured", "frozen base", "warm-up", "decay"].iter().for_each(|run| kernel.sandbox.assert_healthy(run));
}

#[test]
fn a_rate_that_is_too_high_is_named_with_one_that_works() {
    let mut kernel = kernel_with_digits();
    kernel.ok(r#"
        mlp("adam")?.optimizer(AdamW::new(0.3)).build()?.run(60)?;
        mlp("sgd")?.optimizer(Sgd::new(30.0)).build()?.run(60)?;
        mlp("brisk")?.optimizer(AdamW::new(3e-2)).build()?.run(300)?;
        mlp("raised")?.build()?.run(312)?;"#);
    kernel.ok(":set lr 0.3\n:step 40");

    let mut cures = String::new();
    for (run, optimizer, first) in [("adam", "AdamW", 1), ("sgd", "Sgd", 1), ("raised", "AdamW", 313)] {
        let found = kernel.sandbox.alarm(run, "rate-too-high");
        assert_eq!(found["steps"][0], first, "{found}");
        let rate = found["advice"].as_str().unwrap().rsplit("about ").next().unwrap().trim_end_matches('.');
        cures += &format!("mlp(\"cured {run}\")?.optimizer({optimizer}::new({rate})).build()?.run(600)?;\n");
    }
    kernel.ok(&cures);
    for run in ["brisk", "cured adam", "cured sgd", "cured raised"] {
        kernel.sandbox.assert_healthy(run);
        assert!(kernel.sandbox.report(run)["loss"]["last"].as_f64() < Some(0.7), "{run}");
    }
}

#[test]
fn a_deep_stack_of_sigmoids_has_a_vanishing_gradient() {
    let mut kernel = kernel_with_digits();
    kernel.ok(r#"{
        let deep = [&[64][..], &[32; 9], &[10]].concat();
        digits("sigmoids", &deep, |_, _, x| candle_nn::ops::sigmoid(&x))?.optimizer(Sgd::new(0.05)).build()?.run(100)?;
        let normalised: Between = |_, _, x| x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + 1e-5)?.sqrt()?)?.relu();
        digits("normalised", &deep, normalised)?.optimizer(Sgd::new(0.05)).build()?.run(400)?;
    }"#);

    let evidence = kernel.sandbox.only_alarm("sigmoids", "vanishing-gradient")["evidence"].to_string();
    assert!(evidence.contains("in layers.9 to") && evidence.ends_with("in layers.0\""), "{evidence}");
    kernel.sandbox.assert_healthy("normalised");
    assert!(kernel.sandbox.report("normalised")["loss"]["last"].as_f64() < Some(1.0));
}

#[test]
fn overfitting_names_the_best_step_and_early_stopping_cures_it() {
    let mut kernel = kernel_with_digits();
    kernel.ok(r#"
        for name in ["few rows", "stopped"] {
            let (train, test) = datasets::digits()?.split_at(32);
            let trainer = mlp(name)?.data(Loader::new(train).global_batch(32)).evaluate_every(10, test);
            if name == "stopped" { trainer.stop_early(Best::lowest("eval/loss"), 2) } else { trainer }.build()?.run(300)?;
        }"#);

    let found = kernel.sandbox.only_alarm("few rows", "overfitting");
    assert_eq!(found["steps"][0], kernel.sandbox.report("few rows")["evaluations"]["eval/loss"]["best_step"]);
    assert_has(found["advice"].as_str().unwrap(), ".stop_early(Best::lowest(\"eval/loss\"), 2)");
    kernel.sandbox.assert_healthy("stopped");

    // Its export, which has only series, gets the same finding.
    kernel.sandbox.stdout(&["export", "few rows", "--format", "csv", "--output", "few.csv"]);
    kernel.sandbox.stdout(&["import", "few.csv"]);
    assert_eq!(kernel.sandbox.only_alarm("few", "overfitting")["evidence"], found["evidence"]);
    assert_eq!(kernel.sandbox.report("few")["layers"], kernel.sandbox.report("few rows")["layers"]);
}

#[test]
fn a_leak_on_one_rank_and_steps_that_grow_slow_are_named() {
    let mut kernel = kernel_with_digits();
    kernel.ok(r#"{
        let leak: Between = |layer, batch, x| {
            if layer == 1 {
                std::mem::forget(vec![1_u8; rank() << 19]);
                std::thread::sleep(std::time::Duration::from_millis(if batch.step() > 600 { 45 } else { 15 }));
            }
            relu(&x)
        };
        digits("leak", &[64, 32, 10], leak)?.build()?.run(750)?;
    }"#);

    let creep = kernel.sandbox.alarm("leak", "memory-creep");
    let evidence = creep["evidence"].as_str().unwrap();
    let kib: f32 = evidence.split("grows by ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(creep["ranks"] == json!([1]) && (450.0..600.0).contains(&kib), "{creep}");
    assert_has(evidence, "runs out near step ");
    let slowdown = kernel.sandbox.alarm("leak", "slowdown");
    assert_eq!(slowdown["steps"][0], 601, "{slowdown}");
    assert_has(slowdown["evidence"].as_str().unwrap(), "the excess is in forward");
}

#[test]
fn ranks_that_draw_the_same_rows_are_named() {
    let mut kernel = shared_kernel(3);
    kernel.ok(r#"
        for (name, stride) in [("same", 0), ("own", 1)] {
            let (params, digits) = (Params::new(Precision::F16, 7), datasets::digits()?);
            let model = Mlp::new(&[64, 32, 10], params.builder())?;
            let trainer = Trainer::builder(&params).name(name).optimizer(AdamW::new(3e-3)).step_with(move |step| {
                let first = 16 * (3 * step.number() as usize + if rank() == 1 { 1 } else { stride * rank() });
                let [x, y] = ["x", "y"].map(|name| digits[name].narrow(0, first, 16));
                let loss = cross_entropy(&model.forward(&x?)?, &y?)?;
                step.minimize("default", &loss).map(|()| loss)
            });
            trainer.build()?.run(20)?;
        }"#);

    assert_eq!(kernel.sandbox.alarms("same"), json!([["same-data", [0, 2], [1, 8]]]));
    kernel.sandbox.assert_healthy("own");
}

#[test]
fn a_loss_that_broadcasts_a_column_against_a_vector_is_named_by_its_line() {
    let mut kernel = shared_kernel(2);
    let cell = r#"{
        let params = Params::new(Precision::F32, 7);
        let (model, x) = (Mlp::new(&[4, 16, 1], params.builder())?, rand_normal((640, 4))?);
        let data = Dataset::new([("y", x.sum(1)?), ("x", x)])?;
        let trainer = Trainer::builder(&params).name("regression").data(Loader::new(data).global_batch(64));
        let loss = move |batch: &Batch| model.forward(&batch["x"])?.broadcast_sub(&batch["y"])?.sqr()?.mean_all();
        trainer.optimizer(AdamW::new(1e-2)).loss(loss).build()?.run(300)?;
    }"#;

    let number = kernel.ok(cell).reply["execution_count"].clone();

    let found: Value = kernel.sandbox.only_alarm("regression", "broadcast");
    assert_has(
        found["evidence"].as_str().unwrap(),
        &format!("broadcast_sub in cell {number}, line 6 combines the shapes [32, 1] and [32]"),
    );
    assert!(kernel.sandbox.report("regression")["loss"]["last"].as_f64() > Some(1.0));
    kernel.ok(&cell.replace(".broadcast_sub", ".squeeze(1)?.broadcast_sub"));
    kernel.sandbox.assert_healthy("regression");
    assert!(kernel.sandbox.report("regression")["loss"]["last"].as_f64() < Some(0.05));
}
