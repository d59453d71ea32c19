//! Tells whether a writer that does not answer has died. Its socket may only be hidden, as in another container.
//!
//! A writer holds two things that the system releases when it dies. One is a name among the abstract sockets, which
//! needs no file system but is seen only in its own network namespace. The other is a lock on its address file, which
//! every namespace sees but not every file system has.
//!
//! Invariant: a writer is dead only if neither is seen to be held, and one that it did hold is seen to be free.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::host_name;

#[derive(Serialize, Deserialize)]
pub(super) struct Address {
    pub(super) host: String,
    pid: u32,
    pub(super) socket: PathBuf,
    /// The boot and the network namespace in which the writer holds its name, if it does.
    name_scope: Option<String>,
    /// This is `None` for a writer that kept its updates in sled, which could not run without locks.
    is_locked: Option<bool>,
}

/// What a writer holds for as long as it lives.
pub(super) struct SignsOfLife {
    _name: Option<UnixDatagram>,
    _address_file: File,
}

impl SignsOfLife {
    /// Takes both signs as far as the system has them, and writes the address file.
    pub(super) fn take(address_file: &Path, id: &str, socket: &Path) -> io::Result<Self> {
        let mut file = File::create(address_file)?;
        // Any user can reach an abstract socket, so this one receives nothing.
        let name = abstract_name(id).and_then(|name| UnixDatagram::bind_addr(&name));
        let name = name.ok().inspect(|name| drop(name.shutdown(Shutdown::Read)));
        let address = Address {
            host: host_name(),
            pid: std::process::id(),
            socket: socket.to_owned(),
            name_scope: name.as_ref().and_then(|_| name_scope()),
            is_locked: Some(file.try_lock().is_ok()),
        };
        file.write_all(&serde_json::to_vec(&address)?).and_then(|()| file.sync_data())?;
        Ok(Self { _name: name, _address_file: file })
    }
}

impl Address {
    /// Says whether the writer of the run `id`, on this host, is known to have died.
    pub(super) fn is_dead(&self, address_file: &Path, id: &str) -> bool {
        let held = [self.holds_name(id), self.holds_lock(address_file)];
        held.contains(&Some(false)) && !held.contains(&Some(true))
    }

    /// `None` means that this process cannot tell.
    fn holds_name(&self, id: &str) -> Option<bool> {
        if *self.name_scope.as_ref()? != name_scope()? {
            return None;
        }
        match UnixDatagram::unbound().ok()?.connect_addr(&abstract_name(id).ok()?) {
            Ok(()) => Some(true),
            Err(error) => (error.kind() == ErrorKind::ConnectionRefused).then_some(false),
        }
    }

    /// `None` means that this process cannot tell.
    fn holds_lock(&self, address_file: &Path) -> Option<bool> {
        match (File::open(address_file).ok()?.try_lock_shared(), self.is_locked) {
            (_, Some(false)) | (Err(TryLockError::Error(_)), Some(true)) => None,
            (Ok(()), _) => Some(false),
            (Err(TryLockError::WouldBlock), _) => Some(true),
            // The store has lost its locks since that writer began, and only its pid is left to go by.
            (Err(TryLockError::Error(_)), None) => Some(Path::new(&format!("/proc/{}", self.pid)).exists()),
        }
    }
}

fn abstract_name(id: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("rankbook-writer-{id}"))
}

fn name_scope() -> Option<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), fs::read_link("/proc/thread-self/ns/net").ok()?.display()))
}
