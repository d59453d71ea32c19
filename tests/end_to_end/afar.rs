//! Watching from another host. `scripts/check-ssh` does it through a real sshd.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::cluster::unshare;
use crate::support::{
    Pty, RANKBOOK, Sandbox, assert_has, eventually, example_trainer, parts, shared_kernel, signal, skips_without,
};

#[test]
fn a_dashboard_follows_and_steers_through_a_command_and_outlasts_its_link() {
    let (mut kernel, laptop) = (shared_kernel(2), Sandbox::new());
    kernel.ok(&(example_trainer().replace("\"digits\"", "\"far\"") + "trainer.run(40)?;"));
    // As a login does, it prints a line of its own first.
    let link = format!(
        "test ! -e down || {{ echo no route to host >&2; exit 255; }}\necho $$ > pid\necho Welcome\nshift\nexec '{RANKBOOK}' \"$@\"\n"
    );
    std::fs::write(laptop.path("link"), link).unwrap();
    let store = kernel.sandbox.path("store");
    let watch = ["watch", "--via", "sh link", "--store", store.to_str().unwrap()];
    let mut dashboard = Pty::start(&laptop, &watch);
    dashboard.shows("● LIVE  step 40 ").press("t").shows("step 41 ");

    std::fs::write(laptop.path("down"), "").unwrap();
    signal(std::fs::read_to_string(laptop.path("pid")).unwrap().trim().parse().unwrap(), Signal::KILL);
    dashboard.shows("the link through `sh link` is down: no route to host");
    assert_eq!(
        Pty::start(&laptop, &watch).shows("cannot reach a store through `sh link`: no route to host").ends_cleanly(),
        1
    );
    kernel.ok(":step 959");
    std::fs::remove_file(laptop.path("down")).unwrap();
    dashboard.shows("● LIVE  step 1,000 ");

    // Sealing moves the points into blocks, which must then be copied.
    kernel.ok(":restart");
    let mut near = Pty::start(&kernel.sandbox, &["watch", "far"]);
    let [far, near] = [&mut dashboard, &mut near].map(|it| it.shows("■ finished").press(":500\r").shows("at step 500"));
    eventually("both draw the same", || far.screen() == near.screen());
    assert_eq!(dashboard.press("5").shows("finished").press("q").ends_cleanly(), 0);
}

#[test]
fn another_host_that_shares_the_store_leaves_a_live_run_alone() {
    if skips_without("user namespaces", unshare().arg("true")) {
        return;
    }
    let mut kernel = shared_kernel(2);
    kernel.ok(&(example_trainer() + "trainer.run(5)?;"));
    let elsewhere = |arguments: &[&str]| {
        let mut command = unshare();
        command.args(["sh", "-c", "hostname login && exec \"$@\"", "sh", RANKBOOK]).args(arguments);
        parts(command.arg("--store").arg(kernel.sandbox.path("store")).output().unwrap())
    };

    let runs: Value = serde_json::from_str(&elsewhere(&["runs", "--json"]).1).unwrap();

    assert_eq!(runs[0]["state"], "live");
    assert_has(&elsewhere(&["report", "latest"]).2, &format!("--via \"ssh {}\"", rankbook_runs::host_name()));
    assert_has(&elsewhere(&["delete", "latest"]).2, "still being recorded");
    kernel.ok(":step");
    assert_eq!(kernel.sandbox.report("latest")["steps"], 6);
}

#[test]
fn the_demo_has_both_faults_and_completions_know_the_flags() {
    let mut demo = Pty::start(&Sandbox::new(), &["demo"]);
    demo.press("G").shows("step 600 of 600").press("f").shows("bad-batch").shows("straggler");
    assert_eq!(demo.press("q").ends_cleanly(), 0);

    let script = Sandbox::new().stdout(&["completions", "bash"]);
    let complete = "COMP_WORDS=(rankbook watch --v); COMP_CWORD=2; _rankbook rankbook --v watch; echo $COMPREPLY";
    let output = Command::new("bash").arg("-c").arg(format!("{script}\n{complete}")).output().unwrap();
    assert_eq!(parts(output).1, "--via\n");
}
