//! `diff`, sweeps and `--on-finding`, on real runs.

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_has, example_trainer, shared_kernel};

#[test]
fn diff_finds_a_changed_rate_and_a_changed_row_and_a_resumed_twin_agrees() {
    let mut kernel = shared_kernel(2);
    let named = |name: &str| example_trainer().replace("\"digits\"", &format!("{name:?}")).replace(".shuffle(7)", "");
    kernel.ok(&(named("base") + "trainer.run(120)?;"));
    kernel.ok(&(named("rate") + "trainer.run(40)?;"));
    kernel.ok(":set lr 1e-3\n:step 80");
    let spoil = "let x = train[\"x\"].slice_assign(&[1000..1001, 0..64], &train[\"x\"].narrow(0, 0, 1)?)?;
        let train = Dataset::new([(\"x\", x), (\"y\", train[\"y\"].clone())])?;\nlet params";
    kernel.ok(&(named("row").replace("let params", spoil) + "trainer.run(120)?;"));
    let saving = named("twin").replace(".build()", ".checkpoints(Checkpoints::new(\"twin\").every(55)).build()");
    kernel.ok(&(saving.clone() + "trainer.run(55)?;"));
    kernel.ok(&(saving + "trainer.resume(\"twin\")?; trainer.run_until(120)?;"));
    let sandbox = &kernel.sandbox;
    let diff = |other: &str, more: &[&str]| {
        let (code, stdout, stderr) = sandbox.run(&[&["diff", "base", other, "--json"], more].concat());
        (code, serde_json::from_str::<Value>(&stdout).unwrap_or_else(|_| panic!("{stderr}")))
    };

    // The new rate makes update 41, which the loss of step 42 is the first to see.
    let (code, rate) = diff("rate", &[]);
    assert_eq!(json!([code, rate["first_step"], rate["ranks"]]), json!([1, 42, [0, 1]]));
    assert_eq!(rate["settings"], json!({ "after step 40": [null, ":set lr 0.001"] }));
    assert_eq!(json!([rate["first_layer"]["step"], rate["first_layer"]["figure"]]), json!([50, "update_ratio"]));
    assert_eq!(diff("rate", &["--tolerance", "5"]).0, 0);
    // Row 1,000 is in the second half of batch 16.
    let (code, row) = diff("row", &[]);
    assert_eq!(json!([code, row["first_step"], row["ranks"]]), json!([1, 16, [1]]));
    assert!(
        !row.to_string().contains("slice_assign")
            && diff("row", &["--with-cells"]).1.to_string().contains("slice_assign")
    );
    let (code, twin) = diff("twin", &[]);
    assert_eq!(json!([code, twin["first_step"], twin["steps"]]), json!([0, null, [120, 120]]));
    assert_has(&sandbox.stdout(&["diff", "base", "twin"]), "The losses agree in all 120 steps.");
    assert_has(&sandbox.run(&["diff", "base", "row"]).1, "The losses part at step 16, on rank 1.");
    assert_eq!(sandbox.run(&["diff", "base", "row", "--tolerance", "-1"]).0, 2);
}

#[test]
fn a_sweep_is_ranked_by_its_evaluations_and_a_command_hears_of_each_finding() {
    let sandbox = Sandbox::new();
    let more = ".setting(\"width\", 128).evaluate_every(100, test).build()";
    let trainer = example_trainer().replace("3e-3", "lr * factor").replace(".build()", more);
    let sweep = format!("let lr = 1.0;\nfor factor in [1e-9, 3e-3, 1e-4] {{\n{trainer}trainer.run(200)?;\n}}");
    sandbox.write_notebook("n.ipynb", &[&sweep]);

    let hook = "cat >> heard; echo no route >&2; exit 3";
    let (code, _, stderr) = sandbox.run(&["run", "n.ipynb", "--param", "lr=2", "--on-finding", hook]);

    assert_eq!(code, 0, "{stderr}");
    assert_has(&stderr, "--on-finding: the command failed (exit status: 3) no route");
    let heard: Value = serde_json::from_str(&std::fs::read_to_string(sandbox.path("heard")).unwrap()).unwrap();
    let runs: Value = serde_json::from_str(&sandbox.stdout(&["runs", "--sort", "accuracy", "--json"])).unwrap();
    let [best, middle, worst] = [0, 1, 2].map(|place| runs[place]["id"].as_str().unwrap());
    assert_eq!(json!([heard["kind"], heard["level"], heard["run"]]), json!(["not-learning", "warning", worst]));
    let settings = &runs[0]["settings"];
    assert_eq!(json!([settings["lr"], settings["optimizer.lr"], settings["width"]]), json!(["2", "0.006", "128"]));
    let listed = sandbox.stdout(&["runs", "--sort", "eval/loss"]);
    assert!(
        listed.lines().nth(1).is_some_and(|it| it.starts_with(best) && it.ends_with("  optimizer.lr=0.006")),
        "{listed}"
    );
    assert_has(&sandbox.run(&["runs", "--sort", "bleu"]).2, "they have eval/loss, eval/accuracy, loss");

    let text = sandbox.stdout(&["report", worst, best, middle, "--html", "sweep.html"]);
    let page = std::fs::read_to_string(sandbox.path("sweep.html")).unwrap();
    assert!(text.starts_with("The best eval/loss is 0.") && text.contains("in the run optimizer.lr=0.006."), "{text}");
    assert!(page.find("<h2>Evaluations").unwrap() < page.find("<h2>Time").unwrap() && page.contains("not-learning"));
    let both: Value = serde_json::from_str(&sandbox.stdout(&["report", best, worst, "--json"])).unwrap();
    assert!(both[0]["evaluations"]["eval/accuracy"]["best"].as_f64() > Some(0.85), "{both}");
}
