//! Runs the user's launcher, and gathers the agents that it starts.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rankbook_events::RankSet;
use rankbook_link::{Secret, accept_waiting};
use rankbook_mpi_job::{JOB_VARIABLES, LIBRARY_VARIABLE};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{Hello, Remote, SECRET_VARIABLE, VERSION};
use crate::cell_output::{CellOutput, Sink, plain_text};
use crate::programs::{exit_if_ended, path_variable};
use crate::signals::Signals;

const POLL: Duration = Duration::from_millis(10);
/// A job may wait in a queue for any time. But once one rank has come, the others have this long.
const STRAGGLER_TIMEOUT: Duration = Duration::from_secs(60);
const SAY_WAITING_AFTER: Duration = Duration::from_secs(10);
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const LINES_KEPT: usize = 25;
/// Ends the launcher's process group when the kernel's end of standard input closes, so that a job that is still in a
/// queue does not outlive a killed kernel. The trap makes the shell wait for the launcher to clean up.
const WATCHDOG: &str = "exec 3<&0 < /dev/null; (read -r _ <&3; kill -TERM 0) > /dev/null 2>&1 & exec 3<&-; trap : TERM";

pub(crate) struct Launcher {
    /// The child is reaped only on drop, so that its pid cannot pass to another process meanwhile.
    child: Child,
    last_lines: Arc<Mutex<VecDeque<String>>>,
    reader: JoinHandle<()>,
}

impl Launcher {
    /// Gives the agents in order of rank. The kernel listens only until they have all come.
    pub(crate) fn launch(
        command: &str,
        ranks: usize,
        servers: usize,
        signals: &Signals,
        show: Sink<'_>,
    ) -> Result<(Self, Vec<Remote>)> {
        let secret = Secret::generate()?;
        let (listener, addresses) = listen()?;
        let launcher = Self::spawn(command, secret, &addresses)?;
        let size = ranks + servers;
        let (arrive, arrivals) = channel();
        let mut joined = BTreeMap::<usize, Remote>::new();
        let mut say_waiting_at = Some(Instant::now() + SAY_WAITING_AFTER);
        let mut deadline = None;
        while joined.len() < size {
            accept_waiting(&listener, secret, Remote::greet, &arrive);
            if let Ok(remote) = arrivals.recv_timeout(POLL) {
                check_hello(&remote.hello, size, servers > 0, &joined)?;
                joined.insert(remote.hello.rank, remote);
                deadline = Some(Instant::now() + STRAGGLER_TIMEOUT);
                continue;
            }
            let absent: RankSet = (0..size).filter(|rank| !joined.contains_key(rank)).collect();
            if let Some(how) = exit_if_ended(&launcher.child) {
                bail!("the launcher {how} before {absent} had joined{}", launcher.last_output());
            } else if signals.wants_stop() {
                bail!("interrupted while waiting for {absent} to join{}", launcher.last_output());
            } else if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                let seconds = STRAGGLER_TIMEOUT.as_secs();
                bail!("{absent} did not join within {seconds} s of the others{}", launcher.last_output());
            } else if say_waiting_at.take_if(|at| Instant::now() > *at).is_some() {
                let notice = format!("Waiting for the launcher to start {absent}.{}", launcher.last_output());
                show(CellOutput::Display(plain_text(notice)));
            }
        }
        Ok((launcher, joined.into_values().collect()))
    }

    /// Gives the launcher's last output as lines to add to an error. They are empty if it has printed nothing.
    pub(crate) fn last_output(&self) -> String {
        // What the launcher printed as it exited may not have been read yet.
        wait_until(Duration::from_millis(200), || self.reader.is_finished());
        let lines = self.last_lines.lock();
        let said: String = lines.iter().map(|line| format!("\n    {line}")).collect();
        if said.is_empty() { said } else { format!("\nthe launcher's last output:{said}") }
    }

    /// Gives a line to add to the last output of a rank whose library ended it as MPI started, or else nothing.
    pub(crate) fn advice(rank_output: &str) -> String {
        if !rank_output.contains("MPI_Init_thread") {
            return String::new();
        }
        format!(
            "\nhelp: MPI's library must suit the launcher: srun needs --mpi=pmix for Open MPI and --mpi=pmi2 for \
             MPICH, and {LIBRARY_VARIABLE} can name another library"
        )
    }

    fn spawn(command: &str, secret: Secret, addresses: &[SocketAddr]) -> Result<Self> {
        let program = path_variable("RANKBOOK_PROGRAM").map_or_else(std::env::current_exe, Ok)?;
        let (output, their_output) = std::io::pipe()?;
        // A shell runs the command, so that the user's quotes and variables, such as $SLURM_NTASKS, work.
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("{WATCHDOG}\n{command} \"$@\"")).arg("launcher").arg(program);
        shell.args(["internal", "agent", &rankbook_runs::host_name()]).args(addresses.iter().map(ToString::to_string));
        shell.env(SECRET_VARIABLE, secret.to_text()).process_group(0);
        for name in JOB_VARIABLES {
            shell.env_remove(name);
        }
        // Without these, Open MPI ends the job when one agent exits, and buries a dead rank's output in a backtrace.
        for (name, default) in [("OMPI_MCA_orte_allowed_exit_without_sync", "1"), ("OMPI_MCA_opal_signal", "")] {
            shell.env(name, std::env::var_os(name).unwrap_or(default.into()));
        }
        shell.stdin(Stdio::piped()).stdout(their_output.try_clone()?).stderr(their_output);
        let child = shell.spawn().context("cannot run the launcher")?;

        let last_lines = Arc::new(Mutex::new(VecDeque::new()));
        let kept = last_lines.clone();
        let reader = std::thread::spawn(move || {
            let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
            for line in lines.filter(|line| !line.trim_matches([' ', '-']).is_empty()) {
                let mut kept = kept.lock();
                if !kept.contains(&line) {
                    kept.push_back(line);
                }
                if kept.len() > LINES_KEPT {
                    kept.pop_front();
                }
            }
        });
        Ok(Self { child, last_lines, reader })
    }
}

impl Drop for Launcher {
    /// Agents exit when their links close, and the launcher after them. SIGTERM lets it clean up on the other hosts.
    fn drop(&mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            wait_until(EXIT_TIMEOUT, || exit_if_ended(&self.child).is_some());
            let _ = kill_process_group(Pid::from_child(&self.child), signal);
        }
        let _ = self.child.wait();
    }
}

fn wait_until(timeout: Duration, holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() && began.elapsed() < timeout {
        std::thread::sleep(POLL);
    }
}

/// Listens on `RANKBOOK_ADDRESS`, or else on every IPv4 interface, and gives the addresses at which to try it.
fn listen() -> Result<(TcpListener, Vec<SocketAddr>)> {
    let chosen = std::env::var("RANKBOOK_ADDRESS").ok().filter(|text| !text.is_empty());
    let parse = |text: String| {
        text.parse::<IpAddr>()
            .map_err(|_| anyhow!("RANKBOOK_ADDRESS is {text:?}, but it must be an IP address of this host"))
    };
    let chosen = chosen.map(parse).transpose()?;
    let bound = chosen.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    let listener = TcpListener::bind((bound, 0)).with_context(|| format!("cannot listen for ranks on {bound}"))?;
    listener.set_nonblocking(true)?;
    let mut own = match chosen {
        Some(address) => vec![address],
        None => if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).filter(IpAddr::is_ipv4).collect(),
    };
    own.sort_by_key(|address| !address.is_loopback());
    let port = listener.local_addr()?.port();
    Ok((listener, own.into_iter().map(|address| SocketAddr::new(address, port)).collect()))
}

fn check_hello(hello: &Hello, wanted: usize, has_servers: bool, joined: &BTreeMap<usize, Remote>) -> Result<()> {
    let Hello { version, host, rank, size } = hello;
    if *version != *VERSION {
        bail!(
            "{host} has rankbook {version}, but the kernel is {}\nhelp: install the same rankbook on every host",
            *VERSION
        );
    }
    if *size != wanted || *rank >= wanted {
        let what = if has_servers { "ranks and servers" } else { "ranks" };
        bail!(
            "the launcher started a job of {size}, but {wanted} {what} are wanted\n\
             help: give it the same number, as with `-np {wanted}`"
        );
    }
    match joined.get(rank) {
        Some(other) => bail!(
            "both {host} and {} say that they run rank {rank}\nhelp: the launcher must start one job",
            other.host()
        ),
        None => Ok(()),
    }
}
