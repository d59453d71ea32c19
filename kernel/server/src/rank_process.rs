//! One rank's process, and the thread that listens to it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rankbook_mpi_job::LIBRARY_VARIABLE;
use rankbook_wire::{self as wire, FromRank, ToRank, Transport};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, WaitIdOptions, kill_process_group};
use serde::{Deserialize, Serialize};

use crate::cell_output::Stream;
use crate::compiler::Runtime;
use crate::programs::{describe_exit, exit_status, own_program, path_variable};

const LAST_OUTPUT_BYTES: usize = 1000;
const LAST_LINES: usize = 5;
/// This is more than a pipe holds, yet bounded, so that a flood of output cannot keep the link from being read.
const DRAIN_BYTES: u64 = 128 << 10;

pub(crate) type OnEvent = Box<dyn FnMut(RankEvent) + Send>;

#[derive(Serialize, Deserialize)]
pub(crate) enum RankEvent {
    Message(FromRank),
    Output(Stream, Vec<u8>),
    /// The agent of a parameter server listens on this port.
    Listening(u16),
    Exit(RankExit),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RankExit {
    /// Completes a sentence about the rank, as in "was killed by SIGKILL".
    pub(crate) how: String,
    pub(crate) by_sigkill: bool,
    pub(crate) last_output: String,
}

impl RankExit {
    /// Gives lines that say how the process ended and what it last printed.
    pub(crate) fn describe(&self, who: &str) -> String {
        let lines = self.last_output.lines().filter(|line| !line.trim().is_empty() && !line.contains("EVCXR_"));
        let lines: Vec<_> = lines.collect();
        let last = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n    ");
        let last = if last.is_empty() { last } else { format!("its last output:\n    {last}\n") };
        format!("{who} {}\n{last}", self.how)
    }
}

/// What a rank is told as it starts. One whose number is `size` or more is a parameter server.
pub(crate) struct Placement<'a> {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) threads: usize,
    /// The shared memory of the collectives. Without it, the ranks use MPI.
    pub(crate) memory: Option<&'a OwnedFd>,
    /// The MPI library to load, unless this host's environment names one.
    pub(crate) mpi_library: Option<PathBuf>,
    pub(crate) gpu: Option<usize>,
    /// Whether some ranks share a GPU. All ranks are then on this host.
    pub(crate) shares_gpus: bool,
}

pub(crate) struct Process {
    /// The child is reaped only on drop, so that its pid cannot pass to another process meanwhile.
    child: Child,
    link: UnixStream,
}

impl Process {
    /// The last thing that `on_event` is given is the exit.
    pub(crate) fn start(runtime: &Runtime, placement: Placement<'_>, on_event: OnEvent) -> Result<Self> {
        let Placement { rank, size, threads, memory, mpi_library, gpu, shares_gpus } = placement;
        let (link, theirs) = UnixStream::pair()?;
        let transport = if memory.is_some() { Transport::SharedMemory } else { Transport::Mpi };
        let first = if rank < size { ToRank::Join { rank, size, transport, gpu } } else { ToRank::Serve { transport } };
        wire::send(&link, &first)?;
        memory.filter(|_| rank < size).map(|memory| wire::send_descriptor(&link, memory)).transpose()?;
        let mut command = command(runtime, threads)?;
        if let Some(library) = path_variable(LIBRARY_VARIABLE).or(mpi_library) {
            command.env(LIBRARY_VARIABLE, library);
        }
        if shares_gpus {
            // NCCL refuses two ranks on one GPU, unless it believes that they are on different hosts.
            command.env("NCCL_HOSTID", format!("rank-{rank}"));
            command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
        }
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut process = Self { child, link };

        let stdout = pipe(process.child.stdout.take().context("no standard output")?.into())?;
        let stderr = pipe(process.child.stderr.take().context("no standard error")?.into())?;
        let pipes = vec![(Stream::Stdout, stdout), (Stream::Stderr, stderr)];
        let link = process.link.try_clone()?;
        let listener = Listener { pid: process.pid(), link, pipes, last_output: VecDeque::new(), on_event };
        std::thread::Builder::new().name(format!("rank {rank}")).spawn(|| listener.listen())?;
        Ok(process)
    }

    /// A failed send is ignored: the rank has died, and its listener reports that.
    pub(crate) fn send(&self, message: &ToRank) {
        let _ = wire::send(&self.link, message);
    }

    /// Gives the process its end of a socket between a rank and a parameter server.
    pub(crate) fn send_server_link(&self, line: UnixStream) {
        self.send(&ToRank::ServerSocket);
        let _ = wire::send_descriptor(&self.link, line);
    }

    /// Also kills any process that the rank's cells have started.
    pub(crate) fn kill(&self) {
        let _ = kill_process_group(self.pid(), Signal::KILL);
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
    }
}

fn command(runtime: &Runtime, threads: usize) -> Result<Command> {
    let mut command = Command::new(own_program());
    // The rank gets its own process group, so that a client's SIGINT to the kernel's group spares the model.
    command.arg0("rankbook").args(["internal", "rank"]).arg(&runtime.library).process_group(0);
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let inherited = std::env::split_paths(&inherited).filter(|path| !path.as_os_str().is_empty());
    let own = runtime.library.parent().into_iter().chain([&*runtime.standard_library_dir]).map(Into::into);
    command
        .env("LD_LIBRARY_PATH", std::env::join_paths(own.chain(inherited).chain(runtime.other_library_dirs.clone()))?);
    // This variable would override rankbook's own setting, and a collective could then not be aborted.
    command.env_remove("NCCL_COMM_BLOCKING");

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

struct Listener {
    pid: Pid,
    link: UnixStream,
    pipes: Vec<(Stream, File)>,
    last_output: VecDeque<u8>,
    on_event: OnEvent,
}

impl Listener {
    fn listen(mut self) {
        let mut own_reason = None;
        loop {
            let mut sources = vec![PollFd::new(&self.link, PollFlags::IN)];
            sources.extend(self.pipes.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN)));
            let has_message = poll(&mut sources, None).is_ok() && !sources[0].revents().is_empty();
            // The pipes are read first, so that all that a cell printed comes before the message that it is done.
            self.drain_pipes();
            match has_message.then(|| wire::receive(&self.link)) {
                None => {}
                Some(Ok(FromRank::Exiting(why))) => own_reason = Some(why),
                Some(Ok(message)) => (self.on_event)(RankEvent::Message(message)),
                Some(Err(_)) => break,
            }
        }
        // A rank that is still alive, but whose link is broken, exits when the link closes.
        let _ = self.link.shutdown(std::net::Shutdown::Both);
        let status = exit_status(self.pid, WaitIdOptions::empty());
        let signal = status.as_ref().and_then(|status| status.terminating_signal());
        let by_sigkill = own_reason.is_none() && signal == Some(Signal::KILL.as_raw());
        let how = own_reason.unwrap_or_else(|| describe_exit(status));
        self.drain_pipes();

        let last_output = String::from_utf8_lossy(self.last_output.make_contiguous()).into_owned();
        (self.on_event)(RankEvent::Exit(RankExit { how, by_sigkill, last_output }));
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
            (self.on_event)(RankEvent::Output(stream, bytes));
        }
    }
}
