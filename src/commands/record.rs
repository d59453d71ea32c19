//! Runs a command as a shell would, while `rankbook-record` records it. A failure to record never stops the command.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result};
use rankbook_record::{Notice, Recording};
use rankbook_runs::Store;
use rankbook_tui::Direction;
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

use crate::watcher::Watcher;

#[derive(clap::Args)]
pub struct Args {
    /// The run's name [default: the script's]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    #[command(flatten)]
    watch: super::WatchArgs,
    /// The job, such as `torchrun --nproc-per-node 4 train.py`
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    pub fn run(self, store: Result<Store>) -> Result<()> {
        let (sender, notices) = channel();
        let start = |store: Store| Ok((Recording::start(store.clone(), self.run_name(), sender)?, store));
        let started = store.and_then(start).inspect_err(|error| say(&format!("the job is not recorded: {error:#}")));
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        let Ok((recording, store)) = started else {
            return Err(std::os::unix::process::CommandExt::exec(&mut command)).with_context(|| self.cannot_run());
        };
        recording.attach(&mut command);
        let held = self.watch.theme().map(|_| HeldOutput::of(&mut command)).transpose()?;
        let mut child = command.spawn().with_context(|| self.cannot_run())?;
        let watcher = self.watch.start(&store);
        let presenter = std::thread::spawn(move || present(watcher, held, &notices));
        let _ = forward_signals(Pid::from_child(&child), recording.signal_notifier());
        let status = child.wait()?;
        let code = status.code().or(status.signal().map(|signal| -signal)).unwrap_or(1);
        recording.finish(child.id(), code);
        let _ = presenter.join();
        if code < 0 {
            let _ = signal_hook::low_level::emulate_default_handler(-code);
        }
        std::process::exit(if code < 0 { 128 - code } else { code })
    }

    fn run_name(&self) -> String {
        let mut paths = self.command.iter().map(Path::new);
        let script = paths.clone().find(|path| path.extension().is_some_and(|it| it == "py")).or(paths.next());
        let stem = script.and_then(Path::file_stem).and_then(|stem| parse_name(&stem.to_string_lossy()).ok());
        self.name.clone().or(stem).unwrap_or("pytorch".to_owned())
    }

    fn cannot_run(&self) -> String {
        format!("cannot run {}", self.command[0].display())
    }
}

fn parse_name(name: &str) -> Result<String, String> {
    rankbook_events::check_run_name(name).map(|()| name.to_owned())
}

fn say(text: &str) {
    let _ = std::io::stderr().write_all(format!("rankbook: {text}\n").as_bytes());
}

/// Passes on the signals that are sent to this process alone. One from a terminal or a scheduler has reached the
/// command too, and a second could cut its checkpoint short. An idle `cat` shows which it is, by dying of the latter.
fn forward_signals(child: Pid, on_signal: impl Fn() + Send + 'static) -> std::io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let start_cat = || Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let mut cat = start_cat();
    let forward = move || {
        loop {
            let mut received: BTreeSet<i32> = signals.wait().collect();
            if received.is_empty() {
                continue;
            }
            on_signal();
            std::thread::sleep(Duration::from_millis(100));
            received.extend(signals.pending());

            if cat.as_mut().is_ok_and(|cat| cat.try_wait().is_ok_and(|status| status.is_some())) {
                cat = start_cat();
            } else {
                let known = received.into_iter().filter_map(Signal::from_named_raw);
                for signal in known {
                    let _ = rustix::process::kill_process(child, signal);
                }
            }
        }
    };
    std::thread::Builder::new().spawn(forward).map(drop)
}

/// The command's output while the dashboard has the terminal. A pipe would break if this process were killed.
struct HeldOutput {
    file: File,
    shown: u64,
}

impl HeldOutput {
    fn of(command: &mut Command) -> std::io::Result<Self> {
        let file = File::from(rustix::fs::memfd_create("output", rustix::fs::MemfdFlags::CLOEXEC)?);
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).env("PYTHONUNBUFFERED", "1");
        if std::io::stderr().is_terminal() {
            command.stderr(file.try_clone()?);
        }
        Ok(Self { file, shown: 0 })
    }

    fn show_new(&mut self) {
        let mut buffer = [0; 1 << 16];
        while let Ok(length @ 1..) = self.file.read_at(&mut buffer, self.shown) {
            let _ = std::io::stdout().write_all(&buffer[..length]).and_then(|()| std::io::stdout().flush());
            self.shown += length as u64;
        }
    }
}

/// Shows the notices until the recording ends.
fn present(mut watcher: Watcher, mut held: Option<HeldOutput>, notices: &Receiver<Notice>) {
    let (mut texts, mut has_ended) = (Vec::new(), false);
    while !has_ended {
        match notices.recv_timeout(Duration::from_millis(100)) {
            Ok(Notice::RunStarted { id }) => {
                watcher.add_run(&id);
                texts.push(format!("recording the run {id}"));
            }
            Ok(Notice::Text(text)) => texts.push(text),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                has_ended = true;
                texts.extend(watcher.finish(Direction::CloseSoon).err().map(|error| error.to_string()));
            }
        }
        if !watcher.has_the_terminal() {
            held.iter_mut().for_each(HeldOutput::show_new);
            texts.drain(..).chain(watcher.take_warnings()).for_each(|text| say(&text));
        }
    }
}
