//! What goes wrong on a rank is a cell error that names it, and the model outlives it.

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Kernel, Sandbox, assert_has, eventually, example_trainer, is_running, shared_kernel, signal};

#[test]
fn a_panic_names_its_rank_and_line_and_releases_the_others() {
    let mut kernel = shared_kernel(3);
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
The cell bound or moved these variables, so they are lost: fresh. The others are kept."
    );
    assert_eq!(error, expected);
    let ran = kernel.ok("world().barrier()?; kept");
    assert_eq!((ran.stdout.as_str(), ran.value.as_deref()), ("", Some("1")));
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
    let mut kernel = shared_kernel(2);
    kernel.ok(&example_trainer());
    let alone = kernel.error("if rank() == 0 {\n    trainer.evaluate(&test)?;\n}", "Error");
    assert_has(&alone, "for rank 1, which ended the cell without that call\n --> cell N, line 2\n");
    assert_has(&alone, "help: every rank must call trainer.evaluate");

    let shapes =
        kernel.error("world().all_gather(&Tensor::zeros([(3, 4), (4, 3)][rank()], DType::F32, &device())?)?", "Error");
    assert_has(&shapes, "  rank 0  all_gather f32 [3, 4]\n  rank 1  all_gather f32 [4, 3]\n");

    let crossed =
        kernel.error("if rank() == 0 { trainer.run(2)?; } else { trainer.run(1)?; world().barrier()?; }", "Error");
    assert_has(&crossed, "the ranks wait for each other");
    assert_eq!(kernel.value("trainer.run(2)?; trainer.steps()"), "3");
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
    let mut kernel = shared_kernel(3);
    kernel.ok(&example_trainer().replace("global_batch(64)", "global_batch(63)"));
    let (id, mut sent) = (kernel.submit("trainer.run(u64::MAX)?;"), false);

    let ran = kernel.collect(&id, |kernel, text| {
        if text.contains("steps/s") && !std::mem::replace(&mut sent, true) {
            assert_eq!(kernel.kernel_info()["implementation"], "rankbook");
            kernel.interrupt();
        }
    });

    let steps = kernel.value("trainer.steps()");
    assert_eq!(ran.errors[0].0, "Interrupted");
    assert_has(&ran.errors[0].1, &format!("ranks 0-2 interrupted after step {steps}\n"));
    kernel.value("trainer.run(1)?; params.checksum()?").parse::<u64>().unwrap();
}

#[test]
fn code_that_never_yields_is_named_and_a_second_interrupt_kills_it() {
    let mut kernel = shared_kernel(2);
    let id = kernel.submit("println!(\"begun\"); while rank() == 1 { std::thread::park(); } world().barrier()?;");

    let ran = kernel.collect(&id, |kernel, text| {
        if text == "begun\n" || text.starts_with("Still running") {
            kernel.interrupt();
        }
    });

    assert_has(&ran.stderr, "Still running on rank 1.");
    assert_has(&ran.errors[0].1, "rank 1 was killed by SIGKILL");
    assert_eq!(kernel.value("rank()"), "0");
}

fn interrupt_at(cue: &str) -> impl Fn(&mut Kernel, &str) {
    move |kernel, text| {
        if text.contains(cue) {
            kernel.interrupt();
        }
    }
}

#[test]
fn an_interrupt_ends_a_shell_command_and_costs_a_cell_that_has_not_run_nothing() {
    let mut kernel = shared_kernel(1);
    kernel.ok("let (shadowed, moved) = (1, vec![2]);");

    let id = kernel.submit("!echo begun; sleep 1000");
    let ran = kernel.collect(&id, interrupt_at("begun"));
    assert_eq!(ran.errors[0].1, "the command was interrupted");

    let id = kernel.submit(":vars\nlet shadowed = String::new(); drop(moved);");
    let ran = kernel.collect(&id, interrupt_at("moved: "));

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
    assert_has(&kernel.ok(":status").stdout, "lost: was killed by SIGABRT");
    kernel.ok(":ranks 2");
    let report = kernel.sandbox.report("latest");
    assert_eq!(json!([report["state"], report["reason"]]), json!(["failed", "rank 0 was killed by SIGABRT"]));
    assert_eq!(kernel.value(&(example_trainer() + "params.load(\"rescued\")?; params.checksum()?")), before);
}

#[test]
fn a_killed_kernel_leaves_no_rank_and_a_crashed_run() {
    let mut kernel = Kernel::start();
    kernel.ok(&example_trainer());
    let pids = kernel.rank_pids();
    kernel.submit("trainer.run(u64::MAX)?;");
    let steps = |kernel: &Kernel| kernel.sandbox.report("latest")["steps"].as_u64().unwrap();
    eventually("it has taken 100 steps", || steps(&kernel) >= 100);
    // The database is flushed five times a second, and a run may lose its last second.
    let seen = steps(&kernel);
    std::thread::sleep(std::time::Duration::from_secs(2));
    let mut dashboard = crate::support::Pty::start(&kernel.sandbox, &["watch"]);
    dashboard.shows("● LIVE");

    signal(kernel.process.id(), Signal::KILL);

    eventually("the ranks are gone", || !pids.iter().copied().any(is_running));
    dashboard.shows("✕ crashed  its kernel died").shows("loss scale");
    assert_eq!(kernel.sandbox.report("latest")["state"], "crashed");
    assert!(steps(&kernel) >= seen);
}

#[test]
fn a_missing_part_of_the_toolchain_is_named_with_its_cure() {
    use std::os::unix::fs::PermissionsExt;

    let sandbox = Sandbox::new();
    let tools = sandbox.path("bin");
    std::fs::create_dir(&tools).unwrap();
    let mut kernel = Kernel::start_with(
        sandbox,
        &[("PATH", tools.as_os_str()), ("CARGO_HOME", tools.as_os_str()), ("RUST_SRC_PATH", "".as_ref())],
    );
    let add = |name: &str, script: &str| {
        std::fs::write(tools.join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        std::fs::set_permissions(tools.join(name), std::fs::Permissions::from_mode(0o755)).unwrap();
    };
    let rustc =
        |release: &str| format!("case $1 in -vV) printf 'host: h\\nrelease: {release}\\n';; *) echo /absent;; esac");

    assert_has(
        &kernel.error("1", "KernelError"),
        "cargo is not on the PATH, and rankbook needs it to compile cells\nhelp: install Rust",
    );
    add("cargo", "");
    add("rustc", &rustc("1.80.0"));
    assert_has(
        &kernel.error("1", "KernelError"),
        "rustc is version 1.80.0, but rankbook needs 1.95 or newer\nhelp: run `rustup update stable`",
    );
    add("rustc", &rustc("1.100.0"));
    assert_has(&kernel.error("1", "KernelError"), "there is no `cc` on the PATH");
    add("cc", "");
    assert_has(&kernel.error("1", "KernelError"), "help: run `rustup component add rust-src`");
}
