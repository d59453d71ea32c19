pub mod hub;
mod kernel;
mod pty;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub use kernel::{Kernel, OVER_MPI, Ran, ranks_command, shared_kernel, with_servers};
pub use pty::Pty;

pub const RANKBOOK: &str = env!("CARGO_BIN_EXE_rankbook");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Long enough for the first build of the runtime. It only ends a test that would otherwise hang.
pub const DEADLINE: Duration = Duration::from_secs(1200);

/// A folder with a store in it, and spaces in its path.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self::named("a sandbox ")
    }

    pub fn named(prefix: &str) -> Self {
        Self(tempfile::Builder::new().prefix(prefix).tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(RANKBOOK);
        command
            .args(arguments)
            .current_dir(self.0.path())
            .env("RANKBOOK_STORE", self.path("store"))
            .env("CUDA_VISIBLE_DEVICES", "")
            .env_remove("RANKBOOK_RANKS");
        command
    }

    /// The exit code, standard output and standard error.
    pub fn run(&self, arguments: &[&str]) -> (i32, String, String) {
        parts(self.command(arguments).output().unwrap())
    }

    #[track_caller]
    pub fn stdout(&self, arguments: &[&str]) -> String {
        let (code, stdout, stderr) = self.run(arguments);
        assert_eq!(code, 0, "{stdout}{stderr}");
        stdout
    }

    #[track_caller]
    pub fn report(&self, run: &str) -> Value {
        serde_json::from_str(&self.stdout(&["report", run, "--json"])).unwrap()
    }

    /// The kind, ranks and steps of each finding that is more than a note.
    #[track_caller]
    pub fn alarms(&self, run: &str) -> Value {
        let report = self.report(run);
        let serious = report["findings"].as_array().unwrap().iter().filter(|finding| finding["level"] != "note");
        serious.map(|finding| json!([finding["kind"], finding["ranks"], finding["steps"]])).collect()
    }

    /// The first finding of this kind.
    #[track_caller]
    pub fn alarm(&self, run: &str, kind: &str) -> Value {
        let findings = self.report(run)["findings"].clone();
        let found = findings.as_array().unwrap().iter().find(|finding| finding["kind"] == kind);
        found.unwrap_or_else(|| panic!("{run} has no {kind}: {findings:#}")).clone()
    }

    #[track_caller]
    pub fn only_alarm(&self, run: &str, kind: &str) -> Value {
        assert_eq!(self.alarms(run).as_array().unwrap().len(), 1, "{run}: {:#}", self.report(run)["findings"]);
        self.alarm(run, kind)
    }

    #[track_caller]
    pub fn assert_healthy(&self, run: &str) {
        assert_eq!(self.alarms(run), json!([]), "{run}: {:#}", self.report(run)["findings"]);
    }

    pub fn write_notebook(&self, name: &str, cells: &[&str]) {
        let cells: Vec<_> =
            cells.iter().map(|code| json!({ "cell_type": "code", "source": code, "metadata": {} })).collect();
        let notebook = json!({ "nbformat": 4, "nbformat_minor": 4, "metadata": { "own": 1 }, "cells": cells });
        std::fs::write(self.path(name), notebook.to_string()).unwrap();
    }
}

/// Whether a test must be skipped because `probe` fails. It says so, and in CI that is a failure.
pub fn skips_without(what: &str, probe: &mut Command) -> bool {
    let is_missing = !probe.output().is_ok_and(|output| output.status.success());
    if is_missing {
        assert!(std::env::var_os("RANKBOOK_NO_SKIPS").is_none(), "CI needs {what}");
        // Written past the test harness, which would hide it.
        std::io::Write::write_all(&mut std::io::stderr(), format!("SKIPPED: a test needs {what}\n").as_bytes())
            .unwrap();
    }
    is_missing
}

/// A Python that has these modules and the kernel, with the sandbox as its folder. `None` means that the test is skipped.
pub fn python_with(modules: &str, sandbox: &Sandbox) -> Option<Command> {
    let python = std::env::var("RANKBOOK_TEST_PYTHON").unwrap_or("python3".to_owned());
    let what = format!("{modules}, in python3 or RANKBOOK_TEST_PYTHON");
    if skips_without(&what, Command::new(&python).args(["-c", &format!("import {modules}")])) {
        return None;
    }
    sandbox.stdout(&["install", "--prefix", "prefix", "--store", "store"]);
    let mut command = Command::new(python);
    command.current_dir(sandbox.path("")).env("JUPYTER_PATH", sandbox.path("prefix/share/jupyter"));
    command.env("CUDA_VISIBLE_DEVICES", "").env_remove("RANKBOOK_STORE").env_remove("RANKBOOK_RANKS");
    Some(command)
}

pub fn warm_build_folder() -> PathBuf {
    let installed = Sandbox::new().stdout(&["install", "--prefix", "prefix"]);
    installed.rsplit("is ready in ").next().unwrap().trim_end_matches(['.', '\n']).into()
}

pub fn parts(output: Output) -> (i32, String, String) {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap_or(-1), text(output.stdout), text(output.stderr))
}

#[track_caller]
pub fn assert_has(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A process that has exited but that nobody has reaped holds no memory, and does not count.
pub fn is_running(pid: u32) -> bool {
    std::fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("stat"))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

/// The number after `accuracy` on the last line that has one.
#[track_caller]
pub fn printed_accuracy(output: &str) -> f64 {
    let number = output.lines().rev().find_map(|line| line.trim().strip_prefix("accuracy ")?.parse().ok());
    number.unwrap_or_else(|| panic!("no accuracy in:\n{output}"))
}

/// The README's example, a statement each.
pub fn example() -> Vec<String> {
    let readme = include_str!("../../../README.md");
    let code = readme.split("```rust\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let mut statements: Vec<String> = Vec::new();
    for line in code.split_inclusive('\n') {
        match statements.last_mut() {
            Some(statement) if line.starts_with(' ') => statement.push_str(line),
            _ => statements.push(line.to_owned()),
        }
    }
    statements
}

/// The example up to its `build()`, in one cell.
pub fn example_trainer() -> String {
    example()[..4].concat()
}
