//! The process that the launcher starts for each rank. It lives exactly as long as its link to the kernel.

use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rankbook_link::{End, Link, Secret, handshake};
use rankbook_mpi_job::Job;
use rankbook_runs::host_name;
use rankbook_wire::{self as wire, Task, ToRank};
use signal_hook::consts::{SIGHUP, SIGINT};

use super::hydra::HydraSocket;
use super::{FromAgent, HEARTBEAT, Hello, SECRET_VARIABLE, ToAgent, VERSION, server_links};
use crate::compiler::Runtime;
use crate::rank_process::{Placement, Process, RankEvent};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// `addresses` are the kernel's, on the host `kernel_host`.
pub fn agent(kernel_host: &str, addresses: &[SocketAddr]) -> Result<()> {
    serve(kernel_host, addresses).with_context(|| format!("on {}", host_name()))
}

fn serve(kernel_host: &str, addresses: &[SocketAddr]) -> Result<()> {
    let Job { launcher, rank, size } = Job::of_this_process()
        .context("the launcher did not tell this process its rank\nhelp: use mpirun, mpiexec or srun")?;
    // This is dropped last, once the rank has been killed and the folder removed.
    let _hydra = HydraSocket::inherited(launcher);
    let gpus = crate::gpus::visible();
    let secret = std::env::var(SECRET_VARIABLE).ok().and_then(|text| Secret::from_text(&text));
    let secret = secret
        .with_context(|| format!("the launcher did not pass on the secret\nhelp: make it export {SECRET_VARIABLE}"))?;
    let (mut incoming, mut outgoing) = dial(kernel_host, addresses, secret)?;
    rankbook_wire::send(&mut outgoing, &Hello { version: VERSION.clone(), host: host_name(), rank, size })?;
    rankbook_wire::send(&mut outgoing, &gpus)?;

    let (outbox, messages) = sync_channel(64);
    std::thread::spawn(move || {
        while let Ok(message) = messages
            .recv_timeout(HEARTBEAT)
            .or_else(|why| (why == RecvTimeoutError::Timeout).then_some(FromAgent::Heartbeat).ok_or(why))
            && rankbook_wire::send(&mut outgoing, &message).is_ok()
        {}
    });
    crate::signals::survive_preemption()?;
    // These signals close the link, which ends the loop below, so the destructors still run.
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGHUP])?;
    let socket = incoming.socket.try_clone()?;
    std::thread::spawn(move || signals.forever().next().map(|_| socket.shutdown(std::net::Shutdown::Both)));

    let folder = tempfile::Builder::new()
        .prefix("rankbook-rank-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir()
        .context("cannot make a folder for the runtime\nhelp: set TMPDIR")?;
    let here = |name: &Path| folder.path().join(name.file_name().unwrap_or_default());
    let mut process: Option<Process> = None;
    while let Ok(message) = wire::receive(&mut incoming) {
        match (message, &process) {
            (ToAgent::File { name, bytes }, _) => {
                std::fs::write(here(name.as_ref()), bytes)
                    .with_context(|| format!("cannot write {name} into {}", folder.path().display()))?;
            }
            (ToAgent::Start { runtime, library_dirs, mpi_library, ranks, ranks_on_host, gpu }, None) => {
                let runtime = Runtime {
                    library: here(runtime.as_ref()),
                    standard_library_dir: PathBuf::from(folder.path()),
                    other_library_dirs: library_dirs,
                };
                let threads = threads(ranks_on_host);
                let placement =
                    Placement { rank, size: ranks, threads, memory: None, mpi_library, gpu, shares_gpus: false };
                let outbox = outbox.clone();
                let on_event = Box::new(move |event| drop(outbox.send(FromAgent::RankEvent(event))));
                process = Some(Process::start(&runtime, placement, on_event)?);
            }
            (ToAgent::Forward(mut message), Some(process)) => {
                if let ToRank::Do(Task::Cell { library, .. }) = &mut message {
                    *library = here(library);
                }
                process.send(&message);
            }
            (ToAgent::Listen(address, ranks), Some(process)) => {
                let announce = |port| drop(outbox.send(FromAgent::RankEvent(RankEvent::Listening(port))));
                server_links::accept(address, ranks, secret, announce)?
                    .into_iter()
                    .for_each(|link| process.send_server_link(link));
            }
            (ToAgent::Dial(servers), Some(process)) => {
                servers.iter().try_for_each(|server| {
                    server_links::dial(*server, secret).map(|link| process.send_server_link(link))
                })?;
            }
            (ToAgent::Kill, Some(process)) => process.kill(),
            _ => {}
        }
    }
    Ok(())
}

fn dial(kernel_host: &str, addresses: &[SocketAddr], secret: Secret) -> Result<Link> {
    let mut failures = String::new();
    for address in addresses.iter().filter(|address| !address.ip().is_loopback() || kernel_host == host_name()) {
        match TcpStream::connect_timeout(address, CONNECT_TIMEOUT).map(|socket| handshake(socket, secret, End::Dialer))
        {
            Ok(Ok(link)) => return Ok(link),
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::WouldBlock => {
                failures += &format!("  {address}: it does not answer\n")
            }
            Ok(Err(_)) => failures += &format!("  {address}: it does not share this rank's secret\n"),
            Err(error) => failures += &format!("  {address}: {error}\n"),
        }
    }
    bail!(
        "cannot join the kernel on {kernel_host}\n{failures}\
         help: the launcher must pass on {SECRET_VARIABLE} unchanged, and RANKBOOK_ADDRESS can name an address \
         that this host reaches"
    )
}

/// A launcher may have bound this rank to cores of its own, or left it to share the host's.
fn threads(ranks_on_host: usize) -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let of_host = cpuinfo.lines().filter(|line| line.starts_with("processor")).count();
    allowed.min(of_host / ranks_on_host.max(1)).max(1)
}
