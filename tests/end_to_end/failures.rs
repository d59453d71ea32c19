//! What goes wrong on a rank is a cell error that names it, and the model outlives it.

use std::sync::MutexGuard;

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Kernel, assert_has, eventually, example_trainer, is_running, ranks_command};
use crate::support::{shared_kernel, signal};

/// The shared kernel with the example's trainer, 5 steps in.
pub fn training(ranks: usize) -> MutexGuard<'static, Kernel> {
    let mut kernel = shared_kernel(ranks);
    kernel.ok(&(trainer_for_any_ranks() + "trainer.run(5)?;"));
    kernel
}

pub fn trainer_for_any_ranks() -> String {
    example_trainer().replace("global_batch(64)", "global_batch(48)")
}

/// Takes 3 more steps, and compares every rank's weights with those of a run that nothing has disturbed.
#[track_caller]
pub fn assert_model_is_whole(kernel: &mut Kernel) {
    let kept = kernel.value("let kept = Trainer::latest()?; kept.run(3)?; kept.params().checksum()?");
    let undisturbed = trainer_for_any_ranks() + "trainer.run(kept.steps())?; params.checksum()?";
    assert_eq!(kept.parse::<u64>().unwrap().to_string(), kernel.value(&undisturbed));
}

#[test]
fn a_panic_names_its_rank_and_line_and_releases_the_others() {
    let mut kernel = training(3);
    let defined =
        kernel.ok("let kept = 1;\nfn check() {\n    assert!(rank() != 1, \"not me\");\n}").reply["execution_count"]
            .clone();

    let error = kernel.error("let fresh = 2;\nprint!(\"open\");\ncheck();\nworld().barrier()?;", "Panic");

    let expected = format!(
        "rank 1 panicked: not me
 --> cell {defined}, line 3
  3 |     assert!(rank() != 1, \"not me\");
 --> called from cell N, line 3
  3 | check();
ranks 0, 2 waited in barrier for rank 1, which failed
The cell bound or moved these variables, so they are lost: fresh. The others are kept. Trainer::latest() still has the model."
    );
    assert_eq!(error, expected);
    let ran = kernel.ok("world().barrier()?; kept");
    assert_eq!((ran.stdout.as_str(), ran.value.as_deref()), ("", Some("1")));
    assert_model_is_whole(&mut kernel);
}

#[test]
fn a_returned_error_names_the_line_that_it_came_from() {
    let mut kernel = shared_kernel(2);
    kernel.ok("enum Opaque { Odd }
        fn even(n: u8) -> std::result::Result<u8, Opaque> { let n = (n % 2 == 0).then_some(n).ok_or(Opaque::Odd)?; Ok(n) }
        fn halved(text: &str) -> Option<u8> { let n: u8 = text.parse().ok()?; Some((|| Ok::<_, Opaque>(even(n)? / 2))().ok()?) }
        fn summed(texts: &[&str]) -> Result<i32> {
            let all: Vec<i32> = texts.iter().map(|it| it.parse()).collect::<std::result::Result<_, _>>()?;
            Ok(all.iter().sum())
        }
        fn two_layers(layer: &Linear, x: &Tensor, width: usize) -> Result<Tensor> {
            let x = x.reshape(((), width))?;
            layer.forward(&x)
        }
        let two = inference(|| -> Result<_> { Ok(Tensor::new(2_u8, &device())?.to_scalar::<u8>()?) })?;");
    assert_eq!(kernel.ok("(halved(\"4\") == Some(two), halved(\"3\"))").value.as_deref(), Some("(true, None)"));
    let train = |width: usize| {
        format!(
            "{{ let params = Params::new(Precision::F32, 7);
            let layer = Linear::new(64, 10, params.builder())?;
            let data = Loader::new(datasets::digits()?).global_batch(4);
            Trainer::builder(&params).data(data).optimizer(Sgd::new(0.1)).loss(move |batch| {{
                let logits = two_layers(&layer, &batch[\"x\"], {width})?;
                let logits = logits.narrow(1, 0, 11)?;
                cross_entropy(&logits, &batch[\"y\"])
            }}).build()?.run(1)?; }}"
        )
    };
    for (width, line) in [(7, "let x = x.reshape("), (32, "layer.forward(&x)\n"), (64, "let logits = logits.narrow(")] {
        assert_has(&kernel.error(&train(width), "Error"), line);
    }
    // An error that was handled is not blamed for a later one.
    let error =
        kernel.error("summed(&[\"x\"]).or_else(|_| Tensor::new(1_u8, &device())?.dim(3).map(|_| 0))?;", "Error");
    assert!(!error.contains("texts.iter()") && error.contains("dim(3)"), "{error}");
    let error = kernel.error("let three = inference(|| Ok(rand_normal(3)?))?;", "CompileError");
    assert_has(&error, "give it a return type, as in `|| -> Result<_> { .. }`");
    let error = kernel.error("fn extra(x: Tensor) -> Result<Tensor> { Ok(x?) }", "CompileError");
    assert!(error.contains("the `?` operator can only be applied") && !error.contains("before_try"), "{error}");
    kernel.ok(":clear");
}

#[test]
fn an_error_on_one_rank_drops_the_cells_variables_on_all() {
    let mut kernel = shared_kernel(2);
    kernel.ok("let shared = std::rc::Rc::new(());");

    let error =
        kernel.error("let copy = shared.clone();\nlet n = [\"1\", \"x\"][rank()]\n    .parse::<u8>()?;", "Error");

    assert_has(&error, "rank 1 failed: invalid digit found in string\n --> cell N, line 3\n");
    assert_eq!(kernel.value("std::rc::Rc::strong_count(&shared)"), "1");
}

#[test]
fn a_skipped_or_mismatched_collective_is_an_error_and_not_a_hang() {
    let mut kernel = training(2);
    let alone = kernel.error("if rank() == 0 {\n    trainer.evaluate(&test)?;\n}", "Error");
    assert_has(&alone, "for rank 1, which ended the cell without that call\n --> cell N, line 2\n");
    assert_has(&alone, "help: every rank must call trainer.evaluate");
    assert_eq!(kernel.sandbox.alarms("latest"), json!([["hang", [1], [5, 5]]]));

    let shapes =
        kernel.error("world().all_gather(&Tensor::zeros([(3, 4), (4, 3)][rank()], DType::F32, &device())?)?", "Error");
    assert_has(&shapes, "  rank 0  all_gather f32 [3, 4]\n  rank 1  all_gather f32 [4, 3]\n");
    kernel.ok("world().barrier()?;");

    let crossed =
        kernel.error("if rank() == 0 { trainer.run(2)?; } else { trainer.run(1)?; world().barrier()?; }", "Error");
    assert_has(&crossed, "the ranks wait for each other");
    assert_eq!(kernel.value("trainer.steps()"), "6");
    assert_model_is_whole(&mut kernel);
}

#[test]
fn on_runs_a_cell_on_some_ranks_and_a_world_collective_there_is_an_error() {
    let mut kernel = training(4);
    kernel.ok("let pair = world().split(rank() / 2)?;");
    let ran = kernel.ok(":on 0,2-3\nlet own = rank();\nprintln!(\"chosen\");\nown / 2");
    assert_eq!((ran.stdout.as_str(), ran.value.as_deref()), ("chosen\n", Some("[rank 0] 0\n[ranks 2-3] 1")));
    assert_has(&kernel.error("own", "CompileError"), "cannot find value `own`");
    assert_eq!(
        kernel.value(":on 2-3\npair.all_gather(&Tensor::new(&[rank() as u8], &device())?)?.to_vec1::<u8>()?"),
        "[2, 3]"
    );

    let alone = kernel.error("// alone\n:on 0\nlet a = 1;\n\ntrainer.evaluate(&test)?;", "Error");

    assert_has(
        &alone,
        "ended the cell without that call\n --> cell N, line 5\n  5 | trainer.evaluate(&test)?;\nhelp: every rank must call trainer.evaluate\nnote: the ranks that :on leaves out",
    );
    assert_has(
        &kernel.error(":on 1\nlet a: u8 = \"\";", "CompileError"),
        "cell N, line 2\n  2 | let a: u8 = \"\";\n    |             ^^ expected",
    );
    assert_eq!(kernel.error(":on 3-5\n1", "CommandError"), ":on names ranks 4-5, but the kernel has only ranks 0-3");
    assert_has(&kernel.error(":on 1\n:step", "CommandError"), "this cell has none");
    assert_model_is_whole(&mut kernel);
}

#[test]
fn a_slow_rank_is_named_and_nothing_is_aborted() {
    let mut kernel = training(2);
    let slow = "while rank() == 1 && !std::fs::exists(\"hurry\")? { std::thread::sleep(std::time::Duration::from_millis(20)); }";

    let ran = kernel.run_with_cue(&format!("{slow}\ntrainer.run(1)?;"), "After 10 s", |kernel| {
        eventually("it is a hang", || kernel.sandbox.alarms("latest") == json!([["hang", [1], [5, 5]]]));
        std::fs::write(kernel.sandbox.path("hurry"), "").unwrap()
    });

    assert_eq!(ran.reply["status"], "ok");
    assert_has(&ran.stderr, "rank 0 waiting for rank 1, in all_reduce");
    assert_eq!(kernel.sandbox.alarms("latest"), json!([]));
    assert_model_is_whole(&mut kernel);
}

#[test]
fn a_death_is_told_while_the_other_ranks_are_still_busy() {
    let mut kernel = training(2);
    let cell = "if rank() == 1 { println!(\"bye\"); std::process::exit(3); }\nwhile !std::fs::exists(\"told\")? {}";

    let ran = kernel
        .run_with_cue(cell, "The cell has failed", |kernel| std::fs::write(kernel.sandbox.path("told"), "").unwrap());

    assert_eq!(
        ran.stderr,
        "rank 1 exited with status 3\nits last output:\n    bye\nThe cell has failed, and will end when it does on rank 0.\n"
    );
    assert_eq!(ran.errors[0].0, "RankLost");
}

#[test]
fn a_panic_in_the_loss_keeps_the_model_at_the_last_whole_step() {
    let mut kernel = shared_kernel(2);
    let undisturbed = kernel.value(&(example_trainer() + "trainer.run(10)?; params.checksum()?"));
    let panics_once = "static ONCE: std::sync::Once = std::sync::Once::new();
        if rank() == 1 && batch.step() == 7 && !ONCE.is_completed() { ONCE.call_once(|| {}); panic!(\"seven\"); }
        let logits";

    let error = kernel.error(&(example_trainer().replace("let logits", panics_once) + "trainer.run(10)?;"), "Panic");

    assert_has(&error, "rank 1 panicked: seven\n --> cell N, line 10\n");
    assert_has(
        &error,
        "lost: model, params, test, train, trainer. The others are kept. Trainer::latest() still has the model.",
    );
    assert_eq!(
        kernel.value(
            "let trainer = Trainer::latest()?; trainer.run(10 - trainer.steps())?; trainer.params().checksum()?"
        ),
        undisturbed
    );
}

#[test]
fn an_interrupt_stops_every_rank_after_the_same_step() {
    let mut kernel = training(3);

    let ran = kernel.run_with_cue("trainer.run(u64::MAX)?;", "steps/s", |kernel| {
        assert_eq!(kernel.kernel_info()["implementation"], "rankbook");
        kernel.interrupt();
    });

    let steps = kernel.value("trainer.steps()");
    assert_eq!(ran.errors[0].0, "Interrupted");
    assert_has(&ran.errors[0].1, &format!("ranks 0-2 interrupted after step {steps}\n"));
    assert_model_is_whole(&mut kernel);
}

#[test]
fn code_that_never_yields_is_named_and_a_second_interrupt_kills_it() {
    let mut kernel = training(2);
    let id = kernel.submit("println!(\"begun\"); while rank() == 1 { std::thread::park(); } world().barrier()?;");

    let ran = kernel.collect(&id, |kernel, text| {
        if text == "begun\n" || text.starts_with("Still running") {
            kernel.interrupt();
        }
    });

    assert_has(&ran.stderr, "Still running on rank 1.");
    assert_has(&ran.errors[0].1, "rank 1 was killed by SIGKILL");
    assert_eq!(kernel.value("rank()"), "0");
    kernel.ok(":recover");
    assert_model_is_whole(&mut kernel);
}

#[test]
fn an_interrupt_ends_a_shell_command_and_costs_a_cell_that_has_not_run_nothing() {
    let mut kernel = shared_kernel(1);
    kernel.ok("let (shadowed, moved) = (1, vec![2]);");

    let ran = kernel.run_with_cue("!echo begun; sleep 1000", "begun", Kernel::interrupt);
    assert_eq!(ran.errors[0].1, "the command was interrupted");

    // It would take the compiler days.
    let endless = "#[allow(long_running_const_eval)] const NEVER: u8 = loop {};";
    let cell = format!(":vars\n{endless} let shadowed = NEVER; drop(moved);");
    let ran = kernel.run_with_cue(&cell, "moved: ", Kernel::interrupt);

    assert_eq!(ran.errors[0].1, "interrupted before the cell ran, so nothing has changed");
    assert_eq!(kernel.value("(shadowed, &moved)"), "(1, [2])");
}

#[test]
fn a_rank_that_dies_is_named_and_the_survivors_keep_the_model() {
    let mut kernel = shared_kernel(2);
    let before = kernel.value(&(example_trainer() + "trainer.run(5)?; params.checksum()?"));

    let error = kernel
        .error("if rank() == 0 { eprintln!(\"last words\"); std::process::abort(); }\ntrainer.run(5)?;", "RankLost");

    assert!(
        error
            .starts_with("rank 0 was killed by SIGABRT\nits last output:\n    last words\nrank 1 waited in all_reduce"),
        "{error}"
    );
    assert_eq!(kernel.value("params.save(\"rescued\")?; params.checksum()?"), before);
    let status = kernel.ok(":status").stdout;
    assert!(status.lines().nth(1).is_some_and(|line| line.contains("lost: ") && line.ends_with("SIGABRT")), "{status}");
    assert_has(&kernel.ok(&ranks_command(2)).stdout, ":recover starts these ranks with the model");
    assert_has(&kernel.ok(":restart").stdout, "Trainer::latest()");
    let report = kernel.sandbox.report("latest");
    let reason = report["reason"].as_str().unwrap();
    assert!(report["state"] == "failed" && reason.starts_with("rank 0 ") && reason.ends_with("SIGABRT"), "{report}");
    assert_eq!(kernel.sandbox.alarms("latest"), json!([["rank-lost", [0], [5, 5]]]));
    assert_eq!(kernel.value(&(example_trainer() + "params.load(\"rescued\")?; params.checksum()?")), before);
}

#[test]
fn a_kernel_killed_in_a_checkpoint_leaves_no_rank_and_a_crashed_run_that_resumes_bit_for_bit() {
    let mut kernel = Kernel::start();
    let dir = kernel.sandbox.path("saved");
    // The large parameter makes a save slow enough to be caught.
    let plain = example_trainer().replace("let trainer", "params.builder().get(400_000, \"large\")?;\nlet trainer");
    let plain = plain.replace(".build()", ".optional(\"large\").build()");
    let saving =
        plain.replace(".build()", &format!(".checkpoints(Checkpoints::new({dir:?}).every(15).keep(1)).build()"));
    kernel.ok(&format!("{}\n{saving}", ranks_command(2)));
    let pids = kernel.rank_pids();
    kernel.submit("trainer.run(u64::MAX)?;");
    let steps = |kernel: &Kernel| kernel.sandbox.report("latest")["steps"].as_u64().unwrap();
    eventually("it is in its second epoch", || steps(&kernel) > 30);
    // The log is flushed often, and a run may lose its last second.
    let seen = steps(&kernel);
    std::thread::sleep(std::time::Duration::from_secs(2));
    let mut dashboard = crate::support::Pty::start(&kernel.sandbox, &["watch"]);
    dashboard.shows("● LIVE");
    eventually("rank 0 is stopped with its newest checkpoint half written", || {
        signal(pids[0], Signal::CONT);
        std::thread::sleep(std::time::Duration::from_millis(3));
        signal(pids[0], Signal::STOP);
        eventually("it stops", || std::fs::read_to_string(format!("/proc/{}/stat", pids[0])).unwrap().contains(") T "));
        let newest = std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path()).max().unwrap();
        newest.join("model.safetensors").exists() && !newest.join("manifest.json").exists()
    });

    [pids[0], kernel.process.id()].into_iter().for_each(|pid| signal(pid, Signal::KILL));

    eventually("the ranks are gone", || !pids.iter().copied().any(is_running));
    dashboard.shows("✕ crashed  its kernel died").shows("loss scale");
    let crashed = kernel.sandbox.report("latest");
    assert!(crashed["state"] == "crashed" && steps(&kernel) >= seen);

    let mut next = shared_kernel(2);
    let resumed = next.ok(&format!("{plain}trainer.resume({dir:?})?; trainer.run(9)?; params.checksum()?"));
    assert_has(&resumed.stderr, "it has no manifest.json");
    assert_eq!(next.sandbox.report("latest")["parent"], crashed["id"]);
    let steps = next.value("trainer.steps()");
    assert_eq!(Some(next.value(&format!("{plain}trainer.run({steps})?; params.checksum()?"))), resumed.value);
}
