//! A cell's `!COMMAND`. evcxr would run it too, but no interrupt could then end it.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::ranks::ending_if_exited;
use crate::shown::{CellError, Shown, Sink, Stream};
use crate::signals::Signals;

const TICK: Duration = Duration::from_millis(50);
const LIMIT_BYTES: u64 = 1 << 20;

pub(super) fn run(command: &str, signals: &Signals, show: Sink<'_>) -> Result<(), CellError> {
    let spawn = || {
        let (output, theirs) = std::io::pipe()?;
        let mut shell = Command::new("sh");
        shell.args(["-c", command]).process_group(0).stdin(Stdio::null()).stdout(theirs.try_clone()?).stderr(theirs);
        shell.spawn().map(|child| (child, output))
    };
    let (mut child, output) = spawn().context("cannot run sh")?;
    let (sender, lines) = sync_channel(1024);
    std::thread::spawn(move || {
        let mut kept = std::io::BufReader::new(output).take(LIMIT_BYTES);
        for line in std::io::BufRead::split(&mut kept, b'\n').map_while(Result::ok) {
            let _ = sender.send(String::from_utf8_lossy(&line).into_owned() + "\n");
        }
        if kept.limit() == 0 {
            let _ = sender.send("The output was cut at 1 MiB.\n".to_owned());
        }
        std::io::copy(&mut kept.into_inner(), &mut std::io::sink())
    });

    let ending = loop {
        if signals.wants_stop() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        }
        // Taken first, so that whatever it printed before it ended is shown.
        let ending = ending_if_exited(&child);
        match (lines.recv_timeout(TICK), ending) {
            (Ok(line), _) => show(Shown::Text(Stream::Stdout, std::iter::once(line).chain(lines.try_iter()).collect())),
            (Err(_), Some(ending)) => break ending,
            (Err(RecvTimeoutError::Disconnected), None) => std::thread::sleep(TICK / 10),
            (Err(RecvTimeoutError::Timeout), None) => {}
        }
    };
    match child.wait().context("cannot wait for sh")?.success() {
        true => Ok(()),
        false if signals.wants_stop() => Err(CellError::interrupted("the command was interrupted")),
        false => Err(CellError::command(format!("the command {ending}"))),
    }
}
