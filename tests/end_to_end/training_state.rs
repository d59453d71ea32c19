//! The bars, `:status` and the run's record agree on whether training is running, paused, interrupted, failed or done.

use rustix::process::Signal;

use crate::support::{Kernel, Ran, assert_has, example_trainer, shared_kernel, signal};

/// Returns the text of the cell's only bar.
#[track_caller]
fn bar(ran: &Ran) -> String {
    let displayed = ran.displayed();
    let [bar] = Vec::from_iter(displayed.lines().filter(|line| line.starts_with('[')))[..] else { panic!("{ran:#?}") };
    bar.to_owned()
}

#[track_caller]
fn assert_stopped(ran: &Ran, step: &str, state: &str) {
    let bar = bar(ran);
    assert!(bar.contains(step) && bar.ends_with(state) && !bar.contains(" left"), "{bar}");
}

fn trainer_that_panics_at_step_50() -> String {
    example_trainer().replace("let logits", "assert!(batch.step() != 50 || rank() == 0, \"planted\");\nlet logits")
}

#[test]
fn each_command_draws_a_live_bar_and_the_end_is_announced() {
    let mut kernel = shared_kernel(2);
    kernel.ok(&example_trainer());
    let first = kernel.ok(":train 2000000").display_ids.remove(0);
    kernel.redrawn_with(&first, " left  in the background");

    for (command, state) in [
        (":status", "in the background"),
        (":pause", "paused; :resume goes on"),
        (":status", "paused; :resume goes on"),
        (":resume", "in the background"),
    ] {
        let ran = kernel.ok(command);
        assert!(bar(&ran).ends_with(state) && ran.display_ids[0] == first, "{ran:#?}");
    }
    assert!(kernel.redrawn_with(&first, " left").contains("steps/s"));

    let short = kernel.ok(":train 100").display_ids.remove(0);
    kernel.redrawn_with(&short, "  done");
    let status = kernel.ok(":status").stdout;
    assert!(
        status.starts_with("Training is done after step ") && status.matches("Training is done").count() == 2,
        "{status}"
    );
}

#[test]
fn a_panic_in_the_background_is_called_a_failure_and_has_its_place() {
    let mut kernel = shared_kernel(2);
    let cell = trainer_that_panics_at_step_50();
    let line = 1 + cell.lines().position(|line| line.contains("planted")).unwrap();
    let number = kernel.ok(&cell).reply["execution_count"].clone();

    let id = kernel.ok(":train 100").display_ids.remove(0);

    let cause = format!("rank 1 panicked: planted (cell {number}, line {line})");
    let shown = kernel.redrawn_with(&id, "failed");
    assert!(shown.contains("step 49/100") && shown.ends_with(&format!("failed: {cause}")), "{shown}");
    assert_stopped(&kernel.ok(":pause"), "step 49/100", &cause);
    assert_has(&kernel.ok(":status").stdout, &format!("Training has failed after step 49 of 100: {cause}."));
}

#[test]
fn one_bar_has_the_last_step_and_why_training_stopped() {
    let mut kernel = shared_kernel(2);
    kernel.ok(&trainer_that_panics_at_step_50());
    assert_stopped(&kernel.run("trainer.run(100)?;"), "step 49/100", "failed: rank 1 panicked: planted");

    kernel.ok(&example_trainer()
        .replace(".build()", ".evaluate_every(10, test.clone()).stop_early(Best::highest(\"eval/loss\"), 1).build()"));
    assert_stopped(&kernel.ok(":train 100\n:wait"), "/100", "stopped early");
    kernel.ok(&example_trainer());
    assert_stopped(
        &kernel.ok(":break step 30\n:train 100\n:wait"),
        "step 30/100",
        "paused at a break; :resume goes on",
    );
    assert_stopped(&kernel.ok(":break off\n:resume\n:wait"), "step 100/100", "done");

    let interrupted = kernel.run_with_cue("trainer.run(1_000_000)?;", " left", |kernel| {
        assert_eq!(kernel.complete("trainer.ru"), ["run", "run_until"]);
        kernel.interrupt();
    });
    let steps = rankbook_runs::text::count(kernel.value("trainer.steps()").parse().unwrap());
    assert_stopped(&interrupted, &format!("step {steps}/1,000,100"), "interrupted");
    assert_eq!(interrupted.status_before_idle, "busy");
    assert_has(&kernel.ok(":status").stdout, &format!("Training was interrupted after step {steps} of 1,000,100."));
}

#[test]
fn a_run_that_a_restart_cuts_short_says_so_and_a_recovered_one_has_one_account() {
    let mut kernel = Kernel::start();
    kernel.ok(&format!(":ranks 2\n{}trainer.run(20)?;", example_trainer()));
    signal(kernel.rank_pids()[1], Signal::KILL);
    kernel.error(":step", "RankLost");
    kernel.ok(":recover");
    let report = kernel.sandbox.stdout(&["report", "latest"]);
    assert!(
        !report.contains("took no steps") && report.contains("The first 20 steps are those of the run"),
        "{report}"
    );

    let id = kernel.ok(":train 2000000").display_ids.remove(0);
    kernel.redrawn_with(&id, " left");
    kernel.shut_down();

    let report = kernel.sandbox.report("latest");
    assert_eq!(report["state"], "interrupted", "{report:#}");
    assert!(report["reason"].as_str().unwrap().starts_with("it was cut short after step "), "{report:#}");
    assert_has(&kernel.sandbox.stdout(&["runs"]), "interrupted");
}
