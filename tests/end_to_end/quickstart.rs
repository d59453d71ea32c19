//! The main job, in each way of running it.

use serde_json::{Value, json};

use crate::support::{Pty, ROOT, Sandbox, assert_has, parts, printed_accuracy, python_with};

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
    let sandbox = Sandbox::new();
    let Some(mut client) = python_with("jupyter_client", &sandbox) else { return };
    sandbox.stdout(&["new", "q.ipynb"]);
    let mut watch = Pty::start(&sandbox, &["watch"]);
    watch.shows("Waiting for a run");

    client.arg(format!("{ROOT}/tests/jupyter/run_with_client.py")).arg("q.ipynb");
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

#[test]
fn nbconvert_and_papermill_run_it_and_the_saved_notebook_has_the_plot() {
    for arguments in [
        &["-m", "nbconvert", "--to", "notebook", "--execute", "q.ipynb", "--output", "out.ipynb"][..],
        &["-m", "papermill", "q.ipynb", "out.ipynb"],
    ] {
        let sandbox = Sandbox::new();
        let Some(mut python) = python_with(arguments[1], &sandbox) else { return };
        sandbox.stdout(&["new", "q.ipynb"]);

        let (code, stdout, stderr) = parts(python.args(arguments).output().unwrap());

        assert_eq!(code, 0, "{stdout}{stderr}");
        let saved: Value = serde_json::from_slice(&std::fs::read(sandbox.path("out.ipynb")).unwrap()).unwrap();
        let text = |lines: &Value| serde_json::from_value::<Vec<String>>(lines.clone()).unwrap().concat();
        let [bar, plot] = &saved["cells"][11]["outputs"].as_array().unwrap()[..] else { panic!("{saved:#}") };
        assert_has(&text(&bar["data"]["text/plain"]), "step 2,000/2,000");
        assert_has(&text(&plot["data"]["text/plain"]), "over steps 1-2,000");
        assert_has(&text(&plot["data"]["image/svg+xml"]), "rank 1");
        assert!(printed_accuracy(&text(&saved["cells"][13]["outputs"][0]["text"])) >= 0.88);
        assert_eq!(sandbox.report("digits")["state"], "finished");
    }
}
