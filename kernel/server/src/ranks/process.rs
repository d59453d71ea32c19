//! One rank's process, and the thread that listens to it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result};
use rankbook_wire::{self as wire, FromRank, ToRank};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, waitid};

use super::recorder::Inlet;
use crate::compiler::Runtime;
use crate::shown::Stream;

const LAST_OUTPUT_BYTES: usize = 1000;
/// More than a pipe holds, yet bounded, so that a flood cannot keep the link from being read.
const DRAIN_BYTES: u64 = 128 << 10;

pub(super) enum Heard {
    Message(FromRank),
    Output(Stream, Vec<u8>),
    Exit(Loss),
}

#[derive(Clone, Debug)]
pub(crate) struct Loss {
    /// As in "was killed by SIGKILL".
    pub(crate) how: String,
    pub(crate) last_output: String,
}

pub(super) struct Rank {
    /// Reaped only on drop, so that its number cannot pass to another process meanwhile.
    child: Child,
    link: UnixStream,
    pub(super) loss: Option<Loss>,
}

impl Rank {
    pub(super) fn start(
        rank: usize,
        size: usize,
        runtime: &Runtime,
        memory: &OwnedFd,
        outbox: SyncSender<(usize, Heard)>,
        recorder: Inlet,
    ) -> Result<Self> {
        let (link, theirs) = UnixStream::pair()?;
        wire::send_descriptor(&link, memory)?;
        wire::send(&link, &ToRank::Join { rank, size })?;
        let child = command(runtime, size)?
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut process = Self { child, link, loss: None };

        let stdout = pipe(process.child.stdout.take().context("no standard output")?.into())?;
        let stderr = pipe(process.child.stderr.take().context("no standard error")?.into())?;
        let pipes = vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)];
        let listener = Listener {
            rank,
            pid: process.pid(),
            link: process.link.try_clone()?,
            pipes,
            last_output: VecDeque::new(),
            outbox,
            recorder,
        };
        std::thread::Builder::new().name(format!("rank {rank}")).spawn(|| listener.listen())?;
        Ok(process)
    }

    /// A rank that cannot be told has died, and its listener says so.
    pub(super) fn tell(&self, message: &ToRank) {
        let _ = wire::send(&self.link, message);
    }

    pub(super) fn has_exited(&self) -> bool {
        exit_status(self.pid(), WaitIdOptions::NOHANG).is_some()
    }

    /// With any process that its cells have started.
    pub(super) fn kill(&self) {
        let _ = kill_process_group(self.pid(), Signal::KILL);
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
    }
}

fn command(runtime: &Runtime, size: usize) -> Result<Command> {
    let mut command = Command::new(crate::own_program());
    // In a group of its own, so that a client's SIGINT to the kernel's group spares the model.
    command.arg0("rankbook").args(["internal", "rank"]).arg(&runtime.library).process_group(0);
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let inherited = std::env::split_paths(&inherited).filter(|path| !path.as_os_str().is_empty());
    command.env("LD_LIBRARY_PATH", std::env::join_paths(runtime.library_dirs.iter().cloned().chain(inherited))?);

    let threads = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / size).max(1));
    // With RUST_BACKTRACE set, candle would put a backtrace into the text of every error.
    for (name, default) in [("RAYON_NUM_THREADS", threads.to_string()), ("RUST_LIB_BACKTRACE", "0".to_owned())] {
        command.env(name, std::env::var_os(name).unwrap_or(default.into()));
    }
    Ok(command)
}

fn pipe(pipe: OwnedFd) -> Result<File> {
    rustix::fs::fcntl_setfl(&pipe, rustix::fs::OFlags::NONBLOCK)?;
    Ok(pipe.into())
}

fn exit_status(pid: Pid, options: WaitIdOptions) -> Option<WaitIdStatus> {
    waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | options).ok().flatten()
}

struct Listener {
    rank: usize,
    pid: Pid,
    link: UnixStream,
    pipes: Vec<(Stream, File)>,
    last_output: VecDeque<u8>,
    outbox: SyncSender<(usize, Heard)>,
    recorder: Inlet,
}

impl Listener {
    fn listen(mut self) {
        loop {
            let mut sources = vec![PollFd::new(&self.link, PollFlags::IN)];
            sources.extend(self.pipes.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN)));
            let has_message = poll(&mut sources, None).is_ok() && !sources[0].revents().is_empty();
            // First, so that all that a cell printed comes before the word that it is done.
            self.drain_pipes();
            match has_message.then(|| wire::receive(&self.link)) {
                None => {}
                Some(Ok(FromRank::Record(record))) => self.recorder.record(self.rank, record),
                Some(Ok(message)) => self.pass_on(Heard::Message(message)),
                Some(Err(_)) => break,
            }
        }
        // A rank that is still alive, but whose link is broken, exits when the link closes.
        let _ = self.link.shutdown(std::net::Shutdown::Both);
        let how = describe(exit_status(self.pid, WaitIdOptions::empty()));
        self.drain_pipes();
        self.recorder.note_exit(self.rank, &how);
        let last_output = String::from_utf8_lossy(self.last_output.make_contiguous()).into_owned();
        self.pass_on(Heard::Exit(Loss { how, last_output }));
    }

    fn drain_pipes(&mut self) {
        let mut read = Vec::new();
        self.pipes.retain(|(stream, pipe)| {
            let mut bytes = Vec::new();
            let is_open = match pipe.take(DRAIN_BYTES).read_to_end(&mut bytes) {
                Ok(count) => count as u64 == DRAIN_BYTES,
                Err(error) => error.kind() == ErrorKind::WouldBlock,
            };
            read.push((*stream, bytes));
            is_open
        });
        for (stream, bytes) in read.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            self.last_output.extend(&bytes);
            self.last_output.drain(..self.last_output.len().saturating_sub(LAST_OUTPUT_BYTES));
            self.pass_on(Heard::Output(stream, bytes));
        }
    }

    fn pass_on(&self, heard: Heard) {
        let _ = self.outbox.send((self.rank, heard));
    }
}

fn describe(status: Option<WaitIdStatus>) -> String {
    match (
        status.as_ref().and_then(WaitIdStatus::terminating_signal),
        status.as_ref().and_then(WaitIdStatus::exit_status),
    ) {
        (Some(signal), _) => format!(
            "was killed by {}",
            signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), String::from)
        ),
        (_, Some(code)) => format!("exited with status {code}"),
        _ => "is gone".to_owned(),
    }
}
