//! `:recover`.

use rustix::process::Signal;
use serde_json::json;

use crate::failures::{assert_model_is_whole, trainer_for_any_ranks, training};
use crate::support::{Kernel, assert_has, is_running, ranks_command, shared_kernel, signal};

const LOSE_RANK_0: &str = "if rank() == 0 { std::process::abort(); }\nworld().barrier()?;";

#[test]
fn a_run_that_loses_a_rank_goes_on_bit_for_bit_with_its_variables() {
    let mut kernel = training(3);
    kernel.ok(":step 2");
    let learned = "(accuracy_then, steps_then, &log, own)";
    kernel.ok("let steps_then = trainer.steps();
let accuracy_then = trainer.evaluate(&test)?[\"accuracy\"];
let (mut log, own) = (vec![trainer.step()?.loss], rank());
params.save(\"weights\")?;
println!(\"once\");");
    kernel.ok(":on 1\nlog.push(-1.0); std::fs::write(\"replayed\", is_replaying().to_string())?;");
    let (before, pids) = (kernel.value(learned), kernel.rank_pids());
    std::fs::remove_file(kernel.sandbox.path("weights")).unwrap();
    let lost = kernel.run_with_cue("trainer.run(u64::MAX)?;", "steps/s", |_| signal(pids[1], Signal::KILL));
    assert_has(&lost.errors[0].1, "help: :recover starts all ranks again");
    let old_run = kernel.sandbox.report("latest")["id"].clone();

    let said = kernel.ok(":recover").stdout;

    assert_has(&said, "their other side effects were repeated");
    assert_has(&said, "Not restored: what these failed cells changed");
    assert!(!said.contains("once") && !pids.into_iter().any(is_running) && !kernel.sandbox.path("weights").exists());
    assert_eq!(std::fs::read_to_string(kernel.sandbox.path("replayed")).unwrap(), "true");
    assert_eq!(kernel.value(learned), before);
    let (steps, new_run) = (kernel.value("trainer.steps()"), kernel.sandbox.report("latest"));
    assert_has(&said, &format!("digits goes on after step {steps}."));
    assert_eq!(json!([new_run["parent"], new_run["steps"].to_string()]), json!([old_run, steps]));
    assert_eq!(kernel.sandbox.report(old_run.as_str().unwrap())["state"], "failed");
    assert_model_is_whole(&mut kernel);
}

#[test]
fn the_failed_cell_that_built_the_trainer_is_replayed_only_that_far() {
    let mut kernel = shared_kernel(2);
    kernel.error(&format!("{}trainer.run(9)?;\n{LOSE_RANK_0}", trainer_for_any_ranks()), "RankLost");

    for _twice in 0..2 {
        assert_has(&kernel.ok(":recover").stdout, "digits goes on after step 9.");
    }

    assert_model_is_whole(&mut kernel);
}

#[test]
fn with_no_survivor_it_goes_on_from_a_checkpoint_or_says_that_it_cannot() {
    let mut kernel = training(1);
    kernel.error(LOSE_RANK_0, "RankLost");
    assert_has(&kernel.error("1", "RankLost"), "help: :recover starts new ones");
    assert_eq!(
        kernel.error(":recover", "NotRestored"),
        "digits is back at step 0, because no rank survived and it has no .checkpoints(..)"
    );
    assert_eq!(kernel.value("trainer.steps()"), "0");

    let saving =
        trainer_for_any_ranks().replace(".build()", ".checkpoints(Checkpoints::new(\"alone\").every(10)).build()");
    kernel.error(&format!("{saving}trainer.run(37)?;\n{LOSE_RANK_0}"), "RankLost");

    let said = kernel.run(":recover");

    assert_has(&said.stdout, "digits goes on after step 30, from ");
    assert_model_is_whole(&mut kernel);
}

#[test]
fn a_cell_that_fails_in_the_replay_costs_its_variables_and_never_the_model() {
    let mut kernel = training(2);
    kernel.ok("fn one() -> u8 { 1 }\nlet fragile = one(); assert!(!is_replaying(), \"not twice\");");
    kernel.ok("let dependent = fragile + 1;");
    kernel.ok("let sturdy = one();");
    kernel.error(LOSE_RANK_0, "RankLost");

    let said = kernel.ok(":recover").stdout;

    assert_has(&said, "failed this time: ranks 0-1 panicked: not twice\n");
    assert_has(&said, "Not restored: these variables: dependent, fragile.\n");
    assert_eq!(kernel.value(":recover\nsturdy"), "1");
    assert_model_is_whole(&mut kernel);

    kernel.ok(&format!(":restart\nassert!(!is_replaying());\n{}trainer.run(4)?;", trainer_for_any_ranks()));
    let error = kernel.error(":recover", "NotRestored");
    let resume =
        error.strip_prefix("digits was not built again; once it is, ").unwrap().split(" goes on").next().unwrap();
    assert_eq!(kernel.value(&format!("{}{resume}; trainer.steps()", trainer_for_any_ranks())), "4");
    assert_model_is_whole(&mut kernel);
}

#[test]
fn a_recovery_that_is_cut_short_can_be_run_again_even_on_other_ranks() {
    let mut kernel = training(2);
    let checksum = kernel.value("params.checksum()?");
    kernel.ok("if is_replaying() && rank() == 1 && std::fs::create_dir(\"died\").is_ok() { std::process::abort(); }");

    assert_has(&kernel.error(":recover", "RankLost"), "The model is safe in the kernel. The recovery is not finished.");
    assert_has(&kernel.error("1", "CommandError"), "help: run :recover again");
    let interrupted = kernel.run_with_cue(":recover", "Started", Kernel::interrupt);
    assert!(interrupted.errors.iter().all(|(name, _)| name == "Interrupted"), "{interrupted:?}");
    if !interrupted.errors.is_empty() {
        kernel.ok(":recover");
    }
    assert_eq!(kernel.value("params.checksum()?"), checksum);

    std::fs::remove_dir(kernel.sandbox.path("died")).unwrap();
    kernel.error(":recover", "RankLost");
    let ran = kernel.ok(&format!("{}\n:recover\n(world_size(), params.checksum()?)", ranks_command(3)));
    assert_eq!(ran.value, Some(format!("(3, {checksum})")));
}
