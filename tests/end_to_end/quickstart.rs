//! The main job, in both ways of running it.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Pty, ROOT, Sandbox, parts, printed_accuracy, skips_without};

#[test]
fn run_watch_shows_it_live_and_then_prints_the_accuracy() {
    let sandbox = Sandbox::new();
    let mut terminal = Pty::start(&sandbox, &["run", &format!("{ROOT}/notebooks/quickstart.ipynb"), "--watch"]);

    terminal.shows("● LIVE").shows("2 ranks · shm · f16").shows("at step 2,000").shows("routine-overflow");

    assert_eq!(terminal.ends_cleanly(), 0);
    assert!(printed_accuracy(&terminal.screen()) >= 0.88);
    let runs: Value = serde_json::from_str(&sandbox.stdout(&["runs", "--json"])).unwrap();
    let listed = ["name", "state", "ranks", "steps", "parent"].map(|key| runs[0][key].clone());
    assert_eq!(json!(listed), json!(["digits", "finished", 2, 2000, null]));
    let first = &sandbox.report("digits")["overflows"][0];
    assert_eq!(json!([first["step"], first["origin"]]), json!([1, "backward"]));
}

#[test]
fn jupyter_client_runs_it_while_watch_shows_it_and_replay_ends_on_the_same_figures() {
    let python = std::env::var("RANKBOOK_TEST_PYTHON").unwrap_or("python3".to_owned());
    if skips_without(
        "jupyter_client, in python3 or RANKBOOK_TEST_PYTHON",
        Command::new(&python).args(["-c", "import jupyter_client"]),
    ) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.stdout(&["install", "--prefix", "prefix", "--store", "store"]);
    sandbox.stdout(&["new", "q.ipynb"]);
    let mut watch = Pty::start(&sandbox, &["watch"]);
    watch.shows("Waiting for a run");

    let mut client = Command::new(python);
    client.arg(format!("{ROOT}/tests/run_with_jupyter_client.py")).arg(sandbox.path("q.ipynb"));
    client.env("JUPYTER_PATH", sandbox.path("prefix/share/jupyter")).env_remove("RANKBOOK_STORE");
    let client = std::thread::spawn(move || parts(client.output().unwrap()));
    watch.shows("● LIVE");
    let (code, stdout, stderr) = client.join().unwrap();

    assert_eq!(code, 0, "{stdout}{stderr}");
    assert!(printed_accuracy(&stdout) >= 0.88);
    let updates = sandbox.report("digits")["updates"].as_u64().unwrap();
    let counts = format!("2,000  {},{:03} updates", updates / 1000, updates % 1000);
    let figures =
        |terminal: &Pty| terminal.screen().lines().take(39).map(|line| line.trim_end().to_owned()).collect::<Vec<_>>();
    let live = figures(watch.shows(&format!("■ finished  step {counts}")));
    let mut replay = Pty::start(&sandbox, &["replay", "digits"]);
    assert_eq!(figures(replay.shows(&format!("step 2,000 of {counts}  finished"))), live);
    assert_eq!([watch.press("q").ends_cleanly(), replay.press("q").ends_cleanly()], [0, 0]);
}
