//! Records one run, and seals it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use rankbook_events::{Event, RunId, RunSetup};

use super::serve::{Feed, Server};
use super::{ADDRESS_FILE, Address, DATABASE, HEADER_FILE, open_database, sealed_path};
use crate::error::During;
use crate::format::{self, Frame};
use crate::{Ending, Header, Result, State, Store, host_name, socket_dir};

pub struct Writer {
    folder: PathBuf,
    feed: Arc<Feed>,
    /// Events that could not be stored, and that no stored event counts yet.
    missing: u64,
    _server: Server,
    /// Locked, to show that the run is live to one who cannot reach the socket.
    _address_file: File,
}

impl Writer {
    pub fn create(store: &Store, id: RunId, setup: RunSetup) -> Result<Self> {
        let header = Header { id: id.to_string(), parent: None, started: chrono::Utc::now(), setup };
        let folder = store.live_path(&header.id);
        let address = Address {
            host: host_name(),
            pid: std::process::id(),
            socket: socket_dir()?.join(format!("{}.sock", header.id)),
        };
        let create = || -> io::Result<Self> {
            // The folder gets its name only once it is whole and locked, so nobody takes it for a crashed run.
            fs::create_dir_all(store.path())?;
            let staged = tempfile::Builder::new().prefix(".starting-").tempdir_in(store.path())?;
            fs::write(staged.path().join(HEADER_FILE), format::opening(&header)?)?;
            let mut address_file = File::create(staged.path().join(ADDRESS_FILE))?;
            address_file.write_all(&serde_json::to_vec(&address)?)?;
            // Some network file systems have no locks. The socket then shows that the run is live.
            let _ = address_file.try_lock();
            let server = Server::bind(&address.socket)?;
            fs::rename(staged.path(), &folder)?;
            let database = open_database(&folder.join(DATABASE)).inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
            let feed = Arc::new(Feed::new(header, database));
            server.serve(&feed)?;
            Ok(Self { folder, feed, missing: 0, _server: server, _address_file: address_file })
        };
        create().during("record a run in", store.path())
    }

    /// Stores one rank's next events. If that fails they are counted as missing, and the run goes on.
    pub fn append(&mut self, rank: u32, mut events: Vec<Event>) -> Result<()> {
        let count: u64 =
            events.iter().map(|event| if let Event::Missing { events } = event { *events } else { 1 }).sum();
        if self.missing > 0 {
            events.insert(0, Event::Missing { events: self.missing });
        }
        let adopted = format::resumption_in(&events).map_or(Ok(()), |resumed| self.adopt(&resumed.parent));
        let stored = self.feed.append(rank, events);
        self.missing = if stored.is_ok() { 0 } else { self.missing + count };
        stored.and(adopted).during("record into", &self.folder)
    }

    /// A listing reads only the header, so the parent goes there too.
    fn adopt(&self, parent: &str) -> io::Result<()> {
        self.feed.set_parent(parent);
        let partial = self.folder.join(HEADER_FILE).with_extension("partial");
        fs::write(&partial, format::opening(&self.feed.header())?)?;
        fs::rename(partial, self.folder.join(HEADER_FILE))
    }

    /// Turns the run into one file. If that fails the folder stays, and later opens as a crashed run.
    pub fn seal(self, state: State, reason: Option<String>) -> Result<PathBuf> {
        let path = sealed_path(&self.folder);
        format::seal(&path, &self.feed.header(), |out| {
            let mut ending = Ending { state, reason, ..self.feed.progress() };
            self.feed.write_frames(0..ending.event_frames, out)?;
            if self.missing > 0 {
                out.write_all(
                    &Frame::Events { rank: 0, events: vec![Event::Missing { events: self.missing }] }.encode()?,
                )?;
                ending.event_frames += 1;
            }
            Ok(ending)
        })?;
        let folder = self.folder.clone();
        drop(self);
        let _ = fs::remove_dir_all(folder);
        Ok(path)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.feed.close();
    }
}
