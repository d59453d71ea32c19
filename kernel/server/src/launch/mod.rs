//! Ranks on other hosts. A launcher such as mpirun places an [`agent`] for each, which dials back to the kernel,
//! receives the runtime and each cell, and runs the rank as its own child. So no disk need be shared.
//!
//! Invariant: the link carries code, so nothing crosses it before both ends have proved the launch's secret.

mod agent;
mod hydra;
mod launcher;
mod remote;
mod server_links;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use rankbook_link::SILENCE_TIMEOUT;
use rankbook_wire::ToRank;
use serde::{Deserialize, Serialize};

pub use agent::agent;
pub(crate) use launcher::Launcher;
pub(crate) use remote::Remote;

use crate::rank_process::RankEvent;

/// Open MPI hands every variable that starts with `OMPI_` to its ranks, and only `OMPI_MCA_` ones go on a command line.
/// Hydra and srun hand on the whole environment.
const SECRET_VARIABLE: &str = "OMPI_RANKBOOK_SECRET";
/// Each end sends something this often, and treats the other as lost after `SILENCE_TIMEOUT`.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// This version differs between any two builds whose messages or runtimes may differ.
static VERSION: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = crc32fast::Hasher::new();
    let files = crate::compiler::RUNTIME_FILES.iter().filter(|(name, _)| *name != "Cargo.lock");
    files.for_each(|(_, contents)| hasher.update(contents));
    hasher.update(include_bytes!("mod.rs"));
    format!(concat!(env!("CARGO_PKG_VERSION"), " ({:08x})"), hasher.finalize())
});

/// An agent's first message. The GPUs that it sees come next.
/// This form must never change, or the kernel could not report an agent of another version.
#[derive(Serialize, Deserialize)]
struct Hello {
    version: String,
    host: String,
    rank: usize,
    size: usize,
}

#[derive(Serialize, Deserialize)]
enum ToAgent {
    Heartbeat,
    /// A library to store. Later messages refer to it by name.
    File {
        name: String,
        bytes: Vec<u8>,
    },
    Start {
        runtime: String,
        library_dirs: Vec<PathBuf>,
        /// The kernel's choice of MPI's library, since Open MPI does not pass the environment to other hosts.
        mpi_library: Option<PathBuf>,
        /// The number of ranks. The job's remaining processes are parameter servers.
        ranks: usize,
        ranks_on_host: usize,
        gpu: Option<usize>,
    },
    /// A server's agent answers with its port, and listens until this many ranks have connected.
    Listen(IpAddr, usize),
    /// A rank's agent connects to these servers, in order.
    Dial(Vec<SocketAddr>),
    Forward(ToRank),
    Kill,
}

#[derive(Serialize, Deserialize)]
enum FromAgent {
    Heartbeat,
    RankEvent(RankEvent),
}
