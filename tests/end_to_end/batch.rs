//! `rankbook run` as a batch job.

use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::unshare;
use crate::support::{RANKBOOK, Sandbox, assert_has, eventually, example_trainer, parts, signal, skips_without};

/// It trains slowly until there is a file named `hurry`, and then prints whether it has the weights of an unbroken run.
fn write_job(sandbox: &Sandbox) {
    let slowed = ".checkpoints(Checkpoints::new(dir).every(1000))
        .every(1, |_| Ok(if !std::path::Path::new(\"hurry\").exists() { std::thread::sleep(std::time::Duration::from_millis(50)) }))
        .build()";
    let trainer = example_trainer().replace(".build()", slowed);
    let control = example_trainer().replace("\"digits\"", "\"control\"");
    let verdict = format!(
        "let ended = params.checksum()?;\n{control}trainer.run(steps)?;\nprintln!(\"same: {{}}\", ended == params.checksum()?);"
    );
    let cells = [
        ":ranks 2\nlet steps: u64 = 1;\nlet dir = \"unset\";",
        &format!("{trainer}trainer.resume_if_any(dir)?;"),
        "trainer.run_until(steps)?;",
        &verdict,
    ];
    sandbox.write_notebook("job.ipynb", &cells);
}

const JOB: [&str; 8] = ["run", "job.ipynb", "--param", "steps=1500", "--param", "dir=saved", "--output", "out.ipynb"];

fn runs(sandbox: &Sandbox) -> Vec<Value> {
    serde_json::from_str(&sandbox.stdout(&["runs", "--json"])).unwrap()
}

/// Waits until the newest of so many runs has taken steps of its own.
pub fn wait_for_steps(sandbox: &Sandbox, count: usize) {
    eventually("it trains", || {
        let steps: Vec<_> = runs(sandbox).iter().map(|run| run["steps"].as_u64().unwrap()).collect();
        steps.len() == count && steps[0] > steps.get(1).unwrap_or(&0) + 3
    });
}

pub fn start(mut command: Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// With their command lines.
pub fn descendants(pid: u32) -> Vec<(u32, String)> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        tasks.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()).collect();
    let with_own = |child: u32| {
        let line = std::fs::read_to_string(format!("/proc/{child}/cmdline")).unwrap_or_default();
        [(child, line.replace('\0', " "))].into_iter().chain(descendants(child))
    };
    children.split_whitespace().flat_map(|child| with_own(child.parse().unwrap())).collect()
}

#[test]
fn a_job_that_is_preempted_twice_and_loses_a_rank_ends_as_an_unbroken_one() {
    let sandbox = Sandbox::new();
    write_job(&sandbox);
    let (code, _, stderr) = sandbox.run(&["run", "job.ipynb", "--param", "step=3"]);
    assert!(code == 2 && stderr.contains("no parameter step; it has [steps, dir, "), "{stderr}");

    for (count, sent) in [(1, Signal::USR1), (2, Signal::TERM)] {
        let job = start(sandbox.command(&JOB));
        wait_for_steps(&sandbox, count);
        // A scheduler warns the job's own process, and then ends every one.
        let others = if sent == Signal::TERM { descendants(job.id()) } else { Vec::new() };
        [job.id()].into_iter().chain(others.into_iter().map(|(pid, _)| pid)).for_each(|pid| signal(pid, sent));

        let (code, stdout, stderr) = parts(job.wait_with_output().unwrap());
        let report = sandbox.report("latest");
        assert_eq!((code, &report["state"]), (75, &json!("preempted")), "{stdout}{stderr}");
        assert_has(&stderr, &format!("digits stopped after step {}, which is saved in ", report["steps"]));
        assert_has(&std::fs::read_to_string(sandbox.path("out.ipynb")).unwrap(), "let steps: u64 = 1500;");
    }

    let job = start(sandbox.command(&[&JOB[..], &["--recover", "1"]].concat()));
    wait_for_steps(&sandbox, 3);
    // Only rank 0 records the rate, and a rank that is killed takes with it the events that it has not sent yet.
    let is_rank_1 = |pid: &u32| {
        let mut threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        threads.any(|thread| std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"rank 1\n"))
    };
    let ranks = descendants(job.id()).into_iter().filter(|(_, line)| line.contains("internal rank"));
    signal(ranks.map(|(pid, _)| pid).find(is_rank_1).unwrap(), Signal::KILL);
    std::fs::write(sandbox.path("hurry"), "").unwrap();

    let (code, stdout, stderr) = parts(job.wait_with_output().unwrap());
    assert!(
        code == 0 && stdout.contains("same: true") && stderr.contains("Recovery 1 of at most 1"),
        "{stdout}{stderr}"
    );
    let runs = runs(&sandbox);
    assert_eq!(
        Vec::from_iter(runs.iter().map(|run| &run["state"])),
        ["finished", "finished", "failed", "preempted", "preempted"]
    );
    assert!(runs[1..].windows(2).all(|pair| pair[0]["parent"] == pair[1]["id"]), "{runs:?}");
    let whole = sandbox.stdout(&["export", runs[1]["id"].as_str().unwrap(), "--format", "csv"]);
    assert_eq!(whole.matches(",lr,").count(), 1500);
    let check = |run: &Value| sandbox.run(&["report", run["id"].as_str().unwrap(), "--check"]).0;
    assert_eq!([check(&runs[2]), check(&runs[3])], [1, 0]);
}

#[test]
fn a_job_that_is_preempted_before_it_resumes_saves_nothing_and_an_interrupt_ends_the_wait_for_a_cell() {
    for is_stuck in [false, true] {
        let sandbox = Sandbox::new();
        let trainer =
            example_trainer().replace(".build()", ".checkpoints(Checkpoints::new(\"saved\").every(9)).build()");
        let waits = "std::fs::write(\"begun\", \"\")?;\nwhile !std::fs::exists(\"go\")? { std::thread::yield_now() }";
        sandbox.write_notebook("n.ipynb", &[&format!(":ranks 1\n{trainer}"), waits, "trainer.run(9)?;"]);
        let job = start(sandbox.command(&["run", "n.ipynb"]));
        eventually("the cell runs", || sandbox.path("begun").exists());

        signal(job.id(), Signal::USR1);
        std::thread::sleep(std::time::Duration::from_millis(500));
        if is_stuck {
            signal(job.id(), Signal::INT)
        } else {
            std::fs::write(sandbox.path("go"), "").unwrap()
        }

        let (code, _, stderr) = parts(job.wait_with_output().unwrap());
        assert!(code == 75 && stderr.contains("digits stopped before its first step") != is_stuck, "{stderr}");
        assert_eq!(
            std::fs::read_dir(sandbox.path("saved"))
                .into_iter()
                .flatten()
                .flatten()
                .filter(|it| it.path().is_dir())
                .count(),
            0
        );
    }
}

#[test]
fn training_outlasts_the_terminal_of_its_dashboard() {
    let (sandbox, terminal) = (Sandbox::new(), portable_pty::native_pty_system().openpty(Default::default()).unwrap());
    write_job(&sandbox);
    let mut command = portable_pty::CommandBuilder::new(RANKBOOK);
    command.args([&JOB[..], &["--watch", "--store", "store"]].concat());
    command.cwd(sandbox.path(""));
    command.env("CUDA_VISIBLE_DEVICES", "");
    let mut job = terminal.slave.spawn_command(command).unwrap();
    let drawn = std::io::BufReader::new(terminal.master.try_clone_reader().unwrap());
    assert!(
        std::io::BufRead::split(drawn, b'\x1b').any(|piece| String::from_utf8_lossy(&piece.unwrap()).contains("LIVE"))
    );

    drop(terminal);
    std::fs::write(sandbox.path("hurry"), "").unwrap();

    assert_eq!(job.wait().unwrap().exit_code(), 0);
    assert_has(&std::fs::read_to_string(sandbox.path("out.ipynb")).unwrap(), "same: true");
}

#[test]
fn a_prepared_notebook_runs_with_only_loopback() {
    if skips_without("user namespaces", unshare().arg("true")) {
        return;
    }
    let sandbox = Sandbox::new();
    let cells =
        [":dep roman = \"0.1\"\nlet year = 2026;", &example_trainer(), ":dep adler = \"1\"\nroman::to(year).unwrap()"];
    sandbox.write_notebook("n.ipynb", &cells);
    assert_has(&sandbox.stdout(&["prepare", "n.ipynb"]), "n.ipynb is ready to run with no network.");

    let mut offline = unshare();
    offline.args([RANKBOOK, "run", "n.ipynb", "--store", "store"]).current_dir(sandbox.path(""));
    let (code, stdout, stderr) =
        parts(offline.env("CUDA_VISIBLE_DEVICES", "").env_remove("CARGO_NET_OFFLINE").output().unwrap());

    assert!(code == 0 && stdout.contains("MMXXVI"), "{stdout}{stderr}");
    let (code, _, stderr) = sandbox.run(&["prepare", "n.ipynb", "--cuda"]);
    assert!(code == 1 && stderr.contains("--cuda=90"), "{stderr}");
}

#[test]
fn cell_tags_are_honoured_and_the_saved_bar_of_background_training_is_its_last() {
    let sandbox = Sandbox::new();
    let first = format!(":ranks 1\n{}", example_trainer());
    sandbox.write_notebook("n.ipynb", &[&first, "this is no Rust", "panic!(\"expected\");", ":train 300"]);
    let read = |name: &str| serde_json::from_slice::<Value>(&std::fs::read(sandbox.path(name)).unwrap()).unwrap();
    let mut notebook = read("n.ipynb");
    notebook["cells"][1]["metadata"]["tags"] = json!(["skip-execution"]);
    notebook["cells"][1]["outputs"] = json!([{ "output_type": "stream", "name": "stdout", "text": "kept" }]);
    notebook["cells"][2]["metadata"]["tags"] = json!(["raises-exception"]);
    std::fs::write(sandbox.path("n.ipynb"), notebook.to_string()).unwrap();

    sandbox.stdout(&["run", "n.ipynb", "--output", "out.ipynb"]);

    let cells = &read("out.ipynb")["cells"];
    assert_eq!((&cells[1], &cells[2]["outputs"][0]["ename"]), (&notebook["cells"][1], &json!("Panic")));
    let bar = cells[3]["outputs"][0]["data"]["text/plain"].as_str().unwrap();
    assert!(bar.contains("step 300/300") && bar.ends_with("done"), "{bar}");
}
