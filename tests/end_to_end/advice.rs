//! Each verdict of `:inspect`. A test plants the fault, does what the verdict says, and ends with a healthy run.

use std::sync::MutexGuard;

use serde_json::json;

use crate::support::{Kernel, assert_has, shared_kernel};

/// A classifier whose loss is a function of the batch and the logits.
const TRAINER: &str = r#"
fn trainer(name: &str, precision: Precision, data: Dataset, loss: fn(&Batch, Tensor) -> Result<Tensor>) -> TrainerBuilder {
    let (inputs, params) = (data["x"].dims()[1], Params::new(precision, 7));
    let trainer = Trainer::builder(&params).name(name).data(Loader::new(data).global_batch(64));
    trainer.optimizer(AdamW::new(3e-3)).loss_with(move |builder| {
        let model = Mlp::new(&[inputs, 128, 10], builder)?;
        Ok(move |batch: &Batch| loss(batch, model.forward(&batch["x"])?))
    })
}

fn usual(batch: &Batch, logits: Tensor) -> Result<Tensor> {
    cross_entropy(&logits, &batch["y"])
}

/// Returns 1,536 of the digits, with each pixel changed by its row and its number.
fn changed(change: fn(usize, usize, f32) -> f32) -> Result<Dataset> {
    let digits = datasets::digits()?.split_at(1536).0;
    let pixels = digits["x"].flatten_all()?.to_vec1::<f32>()?.into_iter().enumerate();
    let pixels = Tensor::from_iter(pixels.map(|(index, value)| change(index / 64, index % 64, value)), &Device::Cpu)?;
    Dataset::new([("x", pixels.reshape(((), 64))?), ("y", digits["y"].clone())])
}

fn clean() -> Result<Dataset> {
    changed(|_, _, value| value)
}
"#;

fn kernel_with_trainer() -> MutexGuard<'static, Kernel> {
    let mut kernel = shared_kernel(2);
    kernel.ok(TRAINER);
    kernel
}

/// Runs the `:inspect` that the first alarm advises, and returns what it says. The verdict must be `verdict`.
#[track_caller]
fn inspect_as_advised(kernel: &mut Kernel, verdict: &str) -> String {
    let findings = kernel.sandbox.report("latest")["findings"].clone();
    let advice = findings[0]["advice"].as_str().unwrap_or_else(|| panic!("{findings}"));
    let step = advice.split(":inspect ").nth(1).unwrap_or_else(|| panic!("{findings:#}"));
    let said = kernel.ok(&format!(":inspect {}", step.split([' ', ',', '.']).next().unwrap())).stdout;
    assert_eq!(kernel.sandbox.report("latest")["inspections"][0]["verdict"], verdict, "{said}");
    assert!(!findings.to_string().contains("drop"), "{findings:#}");
    said
}

#[track_caller]
fn assert_learns(kernel: &mut Kernel, cell: &str) {
    kernel.ok(cell);
    kernel.sandbox.assert_healthy("latest");
    let loss = &kernel.sandbox.report("latest")["loss"];
    assert!(loss["last"].as_f64().unwrap() < loss["first"].as_f64().unwrap() / 2.0, "{loss}");
}

#[test]
fn the_log_of_a_sigmoid_is_named_by_its_line_in_every_precision() {
    let mut kernel = kernel_with_trainer();
    let defined =
        kernel.ok(r#"fn is_zero(batch: &Batch) -> Result<Tensor> { batch["y"].eq(0_u32)?.to_dtype(DType::F32) }
        fn by_hand(batch: &Batch, logits: Tensor) -> Result<Tensor> {
            let (p, y) = (candle_nn::ops::sigmoid(&logits.sum(1)?)?, is_zero(batch)?);
            ((&y * p.log()?)? + ((1.0 - &y)? * (1.0 - &p)?.log()?)?)?.mean_all()?.neg()
        }"#);
    for precision in ["F16", "Bf16"] {
        kernel.ok(&format!("trainer(\"sigmoid\", Precision::{precision}, clean()?, by_hand).build()?.run(400)?;"));
        let said = inspect_as_advised(&mut kernel, "model");
        let line = format!(
            "log in cell {}, line 4 is given a probability that has rounded to 0.",
            defined.reply["execution_count"]
        );
        assert!(
            said.contains(&line) && said.contains("binary_cross_entropy") && !said.contains("train in bf16"),
            "{said}"
        );
    }
    let cured = "|batch, logits| binary_cross_entropy(&logits.sum(1)?, &is_zero(batch)?)";
    assert_learns(&mut kernel, &format!("trainer(\"cured\", Precision::F16, clean()?, {cured}).build()?.run(400)?;"));
}

#[test]
fn each_operation_with_a_hazard_is_cured_as_its_verdict_says() {
    let mut kernel = kernel_with_trainer();
    for (term, verdict, cure) in [
        (
            "z.mul(&z.gt(0.0)?.to_dtype(DType::F32)?)?.sqrt()?",
            "sqrt in cell N, line 1 has no finite slope at 0. Add a small",
            "(z.relu()? + 1e-4)?.sqrt()?",
        ),
        (
            "(Tensor::sqrt as fn(&Tensor) -> Result<Tensor>)(&z.ones_like()?)?.mul(&z.sqrt()?)?",
            "sqrt in cell N, line 1 is given a negative number. Keep its input",
            "z.maximum(1e-4)?.sqrt()?",
        ),
        (
            "(z.relu()? / z.relu()?)?",
            "div in cell N, line 1 divides by 0. Add a small",
            "(z.relu()? / (z.relu()? + 1e-4)?)?",
        ),
        ("(z * 1e4)?.exp()?", "exp in cell N, line 1 overflows.", "(z * 1e4)?.minimum(10.0)?.exp()?"),
    ] {
        let cell = |term: &str| {
            let loss = format!("|batch, z| usual(batch, z.clone())? + ({term}.mean_all()? * 1e-6)?");
            format!("trainer(\"hazard\", Precision::F32, clean()?, {loss}).build()?.run(100)?;")
        };
        let number = kernel.ok(&cell(term)).reply["execution_count"].to_string();
        assert_has(&inspect_as_advised(&mut kernel, "model"), &verdict.replace('N', &number));
        assert_learns(&mut kernel, &cell(cure));
    }
}

#[test]
fn a_feature_that_is_nan_or_too_large_is_named_and_the_rate_is_not_blamed() {
    let mut kernel = kernel_with_trainer();
    let cell = |data: &str| format!("trainer(\"feature\", Precision::F16, {data}, usual).build()?.run(100)?;");
    let feature =
        |value: &str| cell(&format!("changed(|row, pixel, value| if pixel == 20 {{ {value} }} else {{ value }})?"));
    for (value, verdict) in [
        ("f32::NAN", "is not finite. Fill it in"),
        ("if row % 2 == 0 { f32::NAN } else { value }", "is not finite. Fill it in"),
        ("2e5 + 1e5 * value", "is too large for f16. Subtract its mean"),
    ] {
        let shown = kernel.ok(&feature(value)).displayed();
        assert_has(&shown, "No update has been made, so the learning rate is not the cause.");
        assert_has(&inspect_as_advised(&mut kernel, "data"), &format!("feature 20 of the column \"x\" {verdict}"));
    }
    assert_learns(&mut kernel, &feature("0.0"));

    let rows = (0..128).map(|row| format!("{},{},{}\n", row % 7, 100_000 + 1000 * (row % 10), row % 10));
    std::fs::write(kernel.sandbox.path("pay.csv"), format!("age,income,class\n{}", String::from_iter(rows))).unwrap();
    kernel.ok("let pay = Table::new(\"pay.csv\").floats(\"x\", [\"age\", \"income\"]).labels(\"y\", \"class\").records()?.read()?;");
    kernel.ok(&cell("pay.clone()"));
    assert_has(&inspect_as_advised(&mut kernel, "data"), "feature 1 (\"income\") of the column \"x\" is too large");
    let standardised = "let centred = pay[\"x\"].broadcast_sub(&pay[\"x\"].mean(0)?)?;
        let scaled = centred.broadcast_div(&centred.sqr()?.mean(0)?.sqrt()?)?;\n";
    assert_learns(
        &mut kernel,
        &(standardised.to_owned() + &cell("Dataset::new([(\"x\", scaled), (\"y\", pay[\"y\"].clone())])?")),
    );
}

#[test]
fn a_bad_row_is_named_with_the_layers_that_jumped_and_skipping_its_step_cures_it() {
    let mut kernel = kernel_with_trainer();
    let spoiled = "changed(|row, _, value| if row == 1000 { value * 3e3 } else { value })?";
    kernel.ok(&format!("trainer(\"row\", Precision::F32, {spoiled}, usual).build()?.run(22)?;"));

    let found = kernel.sandbox.only_alarm("row", "bad-batch");
    assert_has(found["evidence"].as_str().unwrap(), "the gradients jumped first at step 16, in layers.");
    assert_eq!(found["rows"], json!([{ "rank": 1, "rows": Vec::from_iter(992..1024) }]));
    let said = inspect_as_advised(&mut kernel, "data");
    assert!(said.contains("1000 of the data set, on rank 1") && said.contains("run :rewind 15 and :skip 16"), "{said}");
    kernel.ok(":rewind 15\n:skip 16\n:step 20");
    kernel.sandbox.assert_healthy("latest");
}

#[test]
fn one_wild_value_that_wrecks_the_weights_is_not_blamed_on_the_rate() {
    let mut kernel = kernel_with_trainer();
    for value in ["9999.0", "99999.0"] {
        let spoiled =
            format!("changed(|row, pixel, value| if (row, pixel) == (1000, 20) {{ {value} }} else {{ value }})?");
        kernel.ok(&format!("trainer(\"wild\", Precision::F32, {spoiled}, usual).optimizer(Sgd::new(0.1).momentum(0.9)).build()?.run(36)?;"));

        let findings = kernel.sandbox.report("wild")["findings"].to_string();
        assert!(findings.contains("step 16") && !findings.contains("learning rate"), "{findings}");
        let said = kernel.ok(":inspect 16").stdout;
        assert!(said.contains("1000 of the data set, on rank 1") && said.contains("The data is at fault."), "{said}");
        kernel.ok(":rewind 15\n:skip 16\n:step 20");
        kernel.sandbox.assert_healthy("latest");
    }
}

#[test]
fn the_verdicts_on_precision_are_cured_by_another_type_or_scale() {
    let mut kernel = kernel_with_trainer();
    kernel.ok("fn wide(batch: &Batch, z: Tensor) -> Result<Tensor> { usual(batch, (((z + 9.0)? * 1e4)? / 1e4)?) }");
    let cell =
        |precision: &str| format!("trainer(\"wide\", Precision::{precision}, clean()?, wide).build()?.run(100)?;");
    kernel.ok(&cell("F16"));
    assert_has(&inspect_as_advised(&mut kernel, "precision"), "Compute that layer in f32, or train in bf16.");
    assert_learns(&mut kernel, &cell("Bf16"));
    assert_learns(&mut kernel, &cell("F16").replace("wide)", "|batch, z| wide(batch, z.to_dtype(DType::F32)?))"));

    // With no .loss_with it cannot tell, and it asks for the trainer above.
    kernel.ok("{
        let params = Params::new(Precision::F16, 7);
        let model = Mlp::new(&[64, 10], params.builder())?;
        let trainer = Trainer::builder(&params).data(Loader::new(clean()?).global_batch(64)).optimizer(Sgd::new(0.1));
        trainer.loss(move |batch| wide(batch, model.forward(&batch[\"x\"])?)).build()?.run(20)?;
    }");
    assert_has(&inspect_as_advised(&mut kernel, "precision-or-model"), "With .loss_with on the trainer");

    let scaled = |scale: &str| {
        format!(
            "trainer(\"scale\", Precision::F16, clean()?, usual).loss_scale(LossScale::{scale}).build()?.run(100)?;"
        )
    };
    kernel.ok(&scaled("fixed(1e9)"));
    assert_has(
        &inspect_as_advised(&mut kernel, "precision"),
        "the loss scale is too high. A dynamic one falls by itself.",
    );
    assert_learns(&mut kernel, &scaled("dynamic().initial(1e9)"));
}

#[test]
fn a_spike_of_the_whole_model_is_cured_by_a_rewind_and_a_lower_rate() {
    let mut kernel = kernel_with_trainer();
    kernel.ok("trainer(\"spike\", Precision::F32, clean()?, usual).build()?.run(100)?;");
    kernel.ok(":set lr 2\n:step 12");
    assert_has(&kernel.ok(":inspect 103").stdout, "The model is at fault, since most rows have a high loss. Rewind");
    assert_has(&kernel.ok(":inspect 90").stdout, "Nothing is at fault.");
    kernel.ok(":rewind 100\n:set lr 1e-3\n:step 100");
    kernel.sandbox.assert_healthy("latest");
}

#[test]
fn a_fault_of_one_rank_or_of_one_call_is_cured_in_the_loss() {
    let mut kernel = kernel_with_trainer();
    let cell = |test: &str| {
        let loss =
            format!("|batch, z| usual(batch, (z * if batch.step() == 30 && {test} {{ f64::NAN }} else {{ 1.0 }})?)");
        format!("trainer(\"odd\", Precision::F32, clean()?, {loss}).build()?.run(100)?;")
    };
    kernel.ok(&cell("rank() == 1"));
    assert_has(&inspect_as_advised(&mut kernel, "device"), "code that depends on rank()");
    kernel.ok(&cell("rank() == 1 && std::fs::create_dir(\"once\").is_ok()"));
    assert_has(&inspect_as_advised(&mut kernel, "unknown"), "The loss may keep state");
    assert_learns(&mut kernel, &cell("false"));
}

/// A small batch and a short memory of Adam's get here within a few thousand steps. When exactly depends on rounding.
#[test]
fn a_spike_after_the_loss_has_reached_zero_blames_neither_rows_nor_precision() {
    let mut kernel = kernel_with_trainer();
    let build = |eps: &str| {
        let data = "Loader::new(clean()?.split_at(256).0).global_batch(16).shuffle(7)";
        format!(
            "trainer(\"long\", Precision::F32, clean()?, usual).data({data}).optimizer(AdamW::new(2e-2).betas(0.9, 0.98){eps}).build()?"
        )
    };
    kernel.ok(&format!("{};", build("")));
    let has_alarm = |_: &u64| kernel.ok(":train 4000\n:wait").displayed().contains("warning: ");
    let steps = 4000 * (1..30).find(has_alarm).expect("the loss never spikes");

    let found = kernel.sandbox.alarm("long", "unstable");
    assert_has(found["advice"].as_str().unwrap(), "raise the optimizer's eps to 1e-4");
    assert_has(&kernel.ok(&format!(":inspect {}", found["steps"][0])).stdout, "The optimizer is at fault.");
    assert_learns(&mut kernel, &format!("{}.run({steps})?;", build(".eps(1e-4)")));
}
