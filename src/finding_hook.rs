//! Gives each new warning or error to the command of `--on-finding`.
//!
//! Invariant: this follows a run as any viewer does, so a command that is slow or fails cannot touch training.

use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rankbook_runs::findings::NewFindings;
use rankbook_runs::{Run, RunReader, State, Store, StreamItem, report};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

/// A command is ended after this long. Once the job is over, all those still to run get as long together.
const TIME_LIMIT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct FindingHook {
    store: Store,
    findings: Sender<Value>,
    caller: JoinHandle<()>,
    /// This is set when the job is over.
    deadline: Arc<OnceLock<Instant>>,
}

impl FindingHook {
    /// `warnings` is told of a command that fails.
    pub fn start(command: String, store: &Store, warnings: Sender<String>) -> Self {
        let (findings, queue) = channel();
        let deadline = Arc::<OnceLock<_>>::default();
        let shared = deadline.clone();
        let caller = std::thread::spawn(move || call_for_each(&command, &queue, &shared, &warnings));
        Self { store: store.clone(), findings, caller, deadline }
    }

    pub fn follow(&self, id: &str) {
        let (store, id, findings) = (self.store.clone(), id.to_owned(), self.findings.clone());
        std::thread::spawn(move || read_findings(&store, &id, &findings));
    }

    /// Waits for the commands that are still to run.
    pub fn finish(self) {
        self.deadline.get_or_init(|| Instant::now() + TIME_LIMIT);
        drop(self.findings);
        let _ = self.caller.join();
    }
}

fn read_findings(store: &Store, id: &str, findings: &Sender<Value>) -> rankbook_runs::Result<()> {
    let mut reader = RunReader::new(store, &store.entry(id)?);
    let (mut run, mut new) = (None::<Run>, NewFindings::default());
    while run.as_ref().is_none_or(|run| run.state == State::Live) {
        match reader.read()? {
            StreamItem::Snapshot(whole) => run = Some(*whole),
            StreamItem::Update(update) => run.as_mut().into_iter().zip([update]).for_each(|(run, it)| run.apply(it)),
        }
        // The command may send a finding anywhere, so it gets nothing that the ranks have printed.
        run.iter_mut().for_each(Run::forget_cells);
        for (run, finding) in run.iter().flat_map(|run| new.take(run).into_iter().map(move |it| (run, it))) {
            let mut json = report::finding_json(run, &finding);
            json["run"] = run.header.id.clone().into();
            json["name"] = run.header.setup.name.clone().into();
            json["text"] = finding.to_string().into();
            let _ = findings.send(json);
        }
    }
    Ok(())
}

fn call_for_each(command: &str, queue: &Receiver<Value>, deadline: &OnceLock<Instant>, warnings: &Sender<String>) {
    let is_late = || deadline.get().is_some_and(|deadline| Instant::now() > *deadline);
    let mut said = std::collections::HashSet::new();
    while !is_late() {
        match queue.recv_timeout(Duration::from_secs(1)).map(|finding| call(command, &finding, &is_late)) {
            Ok(Err(error)) if said.insert(error.to_string()) => drop(warnings.send(format!("--on-finding: {error}"))),
            Err(std::sync::mpsc::RecvTimeoutError::Disconnected) => return,
            _ => {}
        }
    }
    if let unsent @ 1.. = queue.try_iter().count() {
        let _ = warnings.send(format!("--on-finding: there was no time for the last {unsent} findings"));
    }
}

/// The command's input and output are files, so that neither side can block the other.
fn call(command: &str, finding: &Value, is_late: &dyn Fn() -> bool) -> Result<()> {
    let (mut input, mut errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    writeln!(input, "{finding}").and_then(|()| input.rewind())?;
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).stdin(input).stdout(Stdio::null()).stderr(errors.try_clone()?).process_group(0);
    let (mut child, began) = (shell.spawn()?, Instant::now());
    while child.try_wait()?.is_none() {
        if began.elapsed() > TIME_LIMIT || is_late() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            child.wait()?;
            bail!("the command took too long, and was ended");
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    let status = child.wait()?;
    if !status.success() {
        let said = errors
            .rewind()
            .and_then(|()| std::io::read_to_string(std::io::Read::take(errors, 500)))
            .unwrap_or_default();
        bail!("the command failed ({status}) {}", rankbook_runs::text::escape_controls(said.trim()));
    }
    Ok(())
}
