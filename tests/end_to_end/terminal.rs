//! The dashboard in a real terminal.

use rustix::process::Signal;

use crate::support::{Pty, ROOT, Sandbox, assert_has, example_trainer, signal};

fn stored_run() -> String {
    format!("{ROOT}/store/runs/tests/fixtures/version-1.rkb")
}

#[test]
fn replay_takes_keys_and_follows_a_resize() {
    let mut terminal = Pty::start(&Sandbox::new(), &["replay", &stored_run()]);
    terminal.shows("step 20 of 20").shows("finished").press(":7\r").shows("at step 7").shows("overflow in forward");
    terminal.press("2").shows("work time").press("\t").shows("layers.1.bias +3").press("\t").shows("all_reduce");
    terminal.press("5").shows("The store has no runs.");
    let tab = terminal.screen().split("Overview").next().unwrap().chars().count() + 1;
    terminal.press(&format!("\x1b[<0;{tab};1M")).shows("Overview]");
    terminal
        .press("\x1b[C")
        .shows("step 8 of 20")
        .resize(80, 24)
        .shows(" step 8  r0 ")
        .resize(30, 5)
        .shows("Charts need");
    assert_eq!(terminal.press("q").ends_cleanly(), 0);
}

#[test]
fn ctrl_c_and_sigterm_restore_the_terminal() {
    let sandbox = Sandbox::new();
    assert_eq!(Pty::start(&sandbox, &["watch"]).shows("Waiting for a run").press("\x03").ends_cleanly(), 0);
    let mut terminal = Pty::start(&sandbox, &["watch", &stored_run(), "--ascii"]);
    assert!(terminal.shows("q quit").screen().is_ascii());
    signal(terminal.pid(), Signal::TERM);
    terminal.ends_cleanly();
}

#[test]
fn the_dashboard_ends_when_its_terminal_is_closed() {
    let (sandbox, terminal) = (Sandbox::new(), portable_pty::native_pty_system().openpty(Default::default()).unwrap());
    let mut command = portable_pty::CommandBuilder::new(crate::support::RANKBOOK);
    command.args(["watch".as_ref(), "--store".as_ref(), sandbox.path("store").as_os_str()]);
    let mut child = terminal.slave.spawn_command(command).unwrap();
    let drawn = std::io::BufReader::new(terminal.master.try_clone_reader().unwrap());
    assert!(std::io::BufRead::split(drawn, b'\x1b').any(|piece| piece.unwrap().ends_with(b"quits")));

    drop(terminal);

    crate::support::eventually("it exits", || child.try_wait().unwrap().is_some());
}

#[test]
fn an_error_behind_the_dashboard_stays_on_the_screen() {
    let sandbox = Sandbox::new();
    let wait_then_panic =
        "while !std::path::Path::new(\"go\").exists() { trainer.step()?; }\npanic!(\"behind the screen\");";
    sandbox.write_notebook("n.ipynb", &[&example_trainer(), wait_then_panic]);
    let mut terminal = Pty::start(&sandbox, &["run", "n.ipynb", "--watch", "--ranks", "1"]);

    terminal.shows("● LIVE").shows("steps/s");
    std::fs::write(sandbox.path("go"), "").unwrap();

    assert_eq!(terminal.ends_cleanly(), 1);
    assert_has(&terminal.screen(), "rank 0 panicked: behind the screen");
}
