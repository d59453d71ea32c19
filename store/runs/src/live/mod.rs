//! A run that is still being recorded: a folder with its blocks, a log of a snapshot and the updates since, and its
//! writer's address.
//!
//! Invariant: viewers ask the writer, and the log is read only once that is dead. Nothing here needs file locks.

mod folder_writer;
mod liveness;
mod log;
mod salvage;
mod server;
mod sled_folder;
mod steer;
mod writer;

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use salvage::salvage;
pub use steer::ViewerRequest;
pub(crate) use steer::steer;
pub use writer::Writer;

use self::liveness::Address;
use crate::error::IoContext;
use crate::format::FrameReader;
use crate::{Error, Header, Result, State, host_name};

pub(crate) const BLOCKS_FILE: &str = "blocks";
const LOG_FILE: &str = "log";
const ADDRESS_FILE: &str = "writer.json";
const ENDING_FILE: &str = "ending.json";

/// The first byte that a viewer sends.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    /// The writer sends the preamble and a summary.
    Summary = 1,
    /// The writer sends the preamble, a snapshot, the updates since, a summary, and then each new update or snapshot.
    Follow = 2,
    /// The viewer sends an action as JSON, and is given the reply.
    Steer = 3,
}

/// The ending of a run that could not be sealed. Its file is made with the run, so that a full disk has room for it.
#[derive(Serialize, Deserialize)]
struct UnsealedEnding {
    state: State,
    reason: Option<String>,
    steps: u64,
    /// The run's count of points, including those that were already counted as missing.
    points: u64,
}

pub(crate) enum WriterStatus {
    Connected(UnixStream),
    /// The writer may be alive, on another host or in another container.
    OutOfReach,
    Dead,
}

pub(crate) struct LiveFolder {
    pub(crate) path: PathBuf,
    pub(crate) header: Header,
    /// This is `None` if `writer.json` was deleted, which is how a user says that a writer on another host is dead.
    address: Option<Address>,
}

impl LiveFolder {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let (header_file, address_file) = (path.join(BLOCKS_FILE), path.join(ADDRESS_FILE));
        let header =
            FrameReader::new(File::open(&header_file).context("open", &header_file)?, &header_file).preamble()?;
        let address = match std::fs::read(&address_file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            bytes => {
                Some(serde_json::from_slice(&bytes.context("read", &address_file)?).context("read", &address_file)?)
            }
        };
        Ok(Self { path: path.to_owned(), header, address })
    }

    pub(crate) fn out_of_reach(self) -> Error {
        let host = self.address.map(|address| address.host).unwrap_or_default();
        Error::Elsewhere { id: self.header.id, host, address_file: self.path.join(ADDRESS_FILE) }
    }

    pub(crate) fn connect(&self, request: Request) -> WriterStatus {
        let Some(address) = &self.address else { return WriterStatus::Dead };
        if address.host != host_name() {
            return WriterStatus::OutOfReach;
        }
        let connect = || {
            let mut socket = UnixStream::connect(&address.socket)?;
            // A stopped kernel accepts a connection and never answers.
            socket.set_read_timeout(Some(Duration::from_secs(5)))?;
            socket.write_all(&[request as u8]).map(|()| socket)
        };
        match connect() {
            Ok(socket) => WriterStatus::Connected(socket),
            Err(_) if address.is_dead(&self.path.join(ADDRESS_FILE), &self.header.id) => WriterStatus::Dead,
            Err(_) => WriterStatus::OutOfReach,
        }
    }
}

fn sealed_path(live_folder: &Path) -> PathBuf {
    live_folder.with_extension(crate::store::SEALED)
}
