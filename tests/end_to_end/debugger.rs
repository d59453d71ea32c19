//! Background training, breaks, inspections and rewinds, from cells and from a dashboard.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    Kernel, Pty, Sandbox, assert_has, eventually, example_trainer, printed_accuracy, shared_kernel, signal,
};

const FOR_EVER: &str = ":train 1_000_000_000";

/// By rank, as `:status` has them.
fn steps(kernel: &mut Kernel) -> Vec<u64> {
    let status = kernel.ok(":status").stdout;
    let rows = status.lines().skip(1).filter(|line| line.ends_with("idle"));
    rows.map(|row| row.split_whitespace().nth_back(1).unwrap().replace(',', "").parse().unwrap()).collect()
}

#[test]
fn the_debugging_notebook_finds_one_row_of_sixty_thousand() {
    let sandbox = Sandbox::new();
    sandbox.stdout(&["new", "d.ipynb", "--from", "debugging"]);

    let output = sandbox.stdout(&["run", "d.ipynb"]);

    // Row 41,250 is the 35th of batch 645, and rank 1 has the second 32.
    assert_has(&output, "41250 of the data set, on rank 1");
    // The notebook follows this advice.
    assert!(output.contains("Run :rewind 900, and lower the learning rate"), "{output}");
    assert!(printed_accuracy(&output) >= 0.88);
    let runs: Value = serde_json::from_str(&sandbox.stdout(&["runs", "--json"])).unwrap();
    let with_steps = |steps: u64| runs.as_array().unwrap().iter().find(|run| run["steps"] == steps).unwrap();
    let [first, second, third] = [645, 950, 900].map(with_steps);
    assert_eq!([&second["parent"], &third["parent"]], [&first["id"], &second["id"]]);
    let [first, second] = [first, second].map(|run| sandbox.report(run["id"].as_str().unwrap()));
    let found = &first["inspections"][0];
    assert_eq!(
        json!([found["step"], found["verdict"], found["rows"]]),
        json!([645, "data", [{ "rank": 1, "row": 41_250, "loss": null }]])
    );
    let changes = json!([{ "after_step": 644, "what": ":skip 645" }, { "after_step": 900, "what": ":set lr 1" }]);
    assert_eq!(second["changes"], changes);
    assert!(second["overflows"].as_array().unwrap().iter().all(|overflow| overflow["step"] != 645));
}

#[test]
fn an_activation_that_overflows_only_in_f16_is_named_and_the_future_is_unchanged() {
    let mut kernel = shared_kernel(2);
    kernel.ok("fn wide_trainer() -> Result<Trainer> {
        Trainer::builder(&Params::new(Precision::F16, 7))
            .data(Loader::new(datasets::digits()?).global_batch(64))
            .optimizer(AdamW::new(3e-3))
            .loss_with(|builder| {
                let first = candle_nn::linear(64, 48, builder.pp(\"first\"))?;
                let last = candle_nn::linear(48, 10, builder.pp(\"last\"))?;
                Ok(move |batch: &Batch| {
                    let gain = if batch.step() == 20 { 6e4 } else { 1.0 };
                    let hidden = ((first.forward(&batch[\"x\"])? + 2.0)? * gain)?;
                    let hidden = candle_nn::ops::dropout(&(hidden / gain)?, 0.1)?;
                    cross_entropy(&last.forward(&hidden)?, &batch[\"y\"])
                })
            })
            .build()
    }
    let control = wide_trainer()?;
    control.run(60)?;
    let trainer = wide_trainer()?;
    trainer.run(40)?;");

    let said = kernel.ok(":inspect 20").stdout;

    for expected in
        ["the result of affine, after first.bias: f16 [32, 48]", "it is finite in f32", "The precision is at fault"]
    {
        assert_has(&said, expected);
    }
    assert_eq!(kernel.value("trainer.run(20)?; trainer.params().checksum()? == control.params().checksum()?"), "true");
    assert_has(&kernel.error(":inspect 62", "CommandError"), "1 to 61");
}

#[test]
fn cells_run_between_the_steps_of_background_training_and_change_nothing() {
    let mut kernel = shared_kernel(2);
    assert_has(&kernel.error(":train 5", "CommandError"), "there is no trainer");
    let talkative =
        example_trainer().replace(".build()", ".every(1, |it| Ok(if it.steps() == 3 { println!(\"third\") })).build()");
    kernel.ok(&talkative);
    assert_has(&kernel.error(":pause", "CommandError"), "nothing is training");

    kernel.ok(FOR_EVER);
    eventually("a later cell shows what it printed", || kernel.ok(":break").stdout.contains("third"));
    let seen: u64 = kernel.value("trainer.steps()").parse().unwrap();
    eventually("it trains on", || steps(&mut kernel)[0] > seen);
    kernel.ok(":pause");
    let paused = steps(&mut kernel)[0];
    assert_has(&kernel.ok(":wait").stdout, "Training is paused");
    assert_eq!(steps(&mut kernel), [paused; 2]);
    let last = paused + 150;
    assert_has(
        &kernel.ok(&format!(":break step {last}\n:resume\n:wait")).stdout,
        &format!("Stopped after step {last}."),
    );

    let checksum = kernel.value("params.checksum()?");
    assert_eq!(kernel.value(&format!("{}trainer.run({last})?; params.checksum()?", example_trainer())), checksum);
    assert_has(&kernel.error(":resume", "CommandError"), "nothing is training");
}

#[test]
fn a_failure_in_the_background_is_told_and_a_rewound_run_recovers_as_it_was() {
    let mut kernel = shared_kernel(2);
    kernel.ok(&(example_trainer().replace("let trainer", "let twin = model.clone();\nlet trainer") + "trainer.run(20)?;"));
    kernel.ok("trainer.set_loss(move |batch| {
        assert!(batch.step() < 30 || rank() == 0, \"planted\");
        cross_entropy(&twin.forward(&batch[\"x\"])?, &batch[\"y\"])
    });");
    assert_has(&kernel.error(":train 100\n:wait", "Panic"), "rank 1 panicked: planted");
    assert_has(&kernel.ok(":rewind 10\n:skip 15").stdout, "Undone: set_loss after step 20.");

    signal(kernel.rank_pids()[1], Signal::KILL);
    kernel.error(":resume\n:wait", "RankLost");
    kernel.ok(":recover\n:resume\n:wait");

    assert_eq!(steps(&mut kernel), [120; 2]);
    let checksum = kernel.value("params.checksum()?");
    kernel.ok(&example_trainer());
    assert_has(&kernel.ok(":skip 15\n:step 16").displayed(), "left out by :skip");
    assert_eq!(kernel.value("trainer.run(104)?; params.checksum()?"), checksum);
}

#[test]
fn a_dashboard_pauses_every_rank_at_one_step_and_a_read_only_one_cannot() {
    let mut kernel = shared_kernel(3);
    kernel.ok(&example_trainer().replace("(64)", "(48)"));
    kernel.ok(FOR_EVER);
    let [mut onlooker, mut dashboard] =
        [&["watch", "latest", "--read-only"][..], &["watch", "latest"]].map(|it| Pty::start(&kernel.sandbox, it));
    for key in ["p", "t", "I", "R"] {
        onlooker.press("0").shows("● LIVE").press(key).shows("this dashboard is read-only");
    }
    assert_has(&kernel.ok(":status").stdout, "Training in the background");

    dashboard.shows("● LIVE").press("p").shows("‖ PAUSED");

    let paused = steps(&mut kernel)[0];
    assert_eq!(steps(&mut kernel), [paused; 3]);
    dashboard.press("t");
    eventually("it has taken one step", || steps(&mut kernel) == [paused + 1; 3]);
    dashboard.shows("‖ PAUSED").press("r").shows("● LIVE");
    eventually("it trains on", || steps(&mut kernel)[0] > paused + 50);
    kernel.ok(":pause");
    assert_eq!([onlooker.press("q").ends_cleanly(), dashboard.press("q").ends_cleanly()], [0, 0]);
}

#[test]
fn a_dashboard_inspects_and_rewinds_inside_a_running_cell() {
    let mut kernel = shared_kernel(2);
    let planted = "&(&batch[\"x\"] * if (batch.step(), rank()) == (30, 1) { f64::NAN } else { 1.0 })?";
    kernel.ok(&(example_trainer().replace("&batch[\"x\"]", planted) + "trainer.run(40)?;"));
    let parent = kernel.sandbox.report("latest")["id"].clone();
    let cell = kernel.submit("trainer.run(1_000_000_000)?;");
    let mut dashboard = Pty::start(&kernel.sandbox, &["watch", parent.as_str().unwrap()]);
    eventually("the cell trains", || kernel.sandbox.report("latest")["steps"].as_u64() > Some(40));

    dashboard.shows("● LIVE").press("p").shows("‖ PAUSED");
    dashboard.press(":30\rI").shows("Step 30 is not finite on rank 1").shows("One device is at fault");
    dashboard.press("f,R").shows("just after step 29").press("y").shows("parent dim");
    dashboard.press("0").shows("‖ PAUSED  step 29").press("t").shows("‖ PAUSED  step 30");
    kernel.interrupt();

    let ran = kernel.collect(&cell, |_, _| {});
    assert_has(&ran.stdout, "is back at just after step 29");
    assert_eq!((ran.errors[0].0.as_str(), steps(&mut kernel)), ("Interrupted", vec![30; 2]));
    assert_eq!(kernel.sandbox.report("latest")["parent"], parent);
    assert_eq!(dashboard.press("q").ends_cleanly(), 0);
}
