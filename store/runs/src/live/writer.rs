//! Records one run, and seals it.
//!
//! Invariant: the snapshot on the disk and the updates in the database together are the run. While the disk fails, the
//! run is kept in memory up to a limit, and is written when there is room again.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankbook_events::{Event, RunId, RunSetup};

use super::serve::{Feed, Server, Tail};
use super::{ADDRESS_FILE, Address, BLOCKS_FILE, DATABASE, SNAPSHOT_FILE, open_database, sealed_path};
use crate::archive::Archive;
use crate::digest::Digest;
use crate::error::During;
use crate::format::{self, Kind, Snapshot};
use crate::{Header, Result, Run, Series, State, Store, Update, host_name, socket_dir};

/// The points, and the updates, that make it time for a snapshot.
const SNAPSHOT_AFTER: (usize, u64) = (2_000_000, 10_000);
/// While the disk fails, points beyond this many are dropped and counted.
const MAX_UNWRITTEN_POINTS: usize = 3_000_000;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Writer {
    store: Store,
    folder: PathBuf,
    digest: Digest,
    run: Run,
    archive: Archive,
    feed: Arc<Feed>,
    next_update: u64,
    /// The first update that the last snapshot does not hold, and the points since.
    unwritten: (u64, usize),
    /// When the disk last failed, if it has not worked since.
    failed_at: Option<Instant>,
    _server: Server,
    /// Locked, to show that the run is live to one who cannot reach the socket.
    _address_file: File,
}

impl Writer {
    pub fn create(store: &Store, id: RunId, setup: RunSetup) -> Result<Self> {
        let run = Run::new(Header { id: id.to_string(), parent: None, started: chrono::Utc::now(), setup });
        let folder = store.live_path(&run.header.id);
        let address =
            Address { host: host_name(), pid: std::process::id(), socket: socket_dir()?.join(format!("{id}.sock")) };
        let create = || -> io::Result<Self> {
            // The folder gets its name only once it is whole and locked, so nobody takes it for a crashed run.
            fs::create_dir_all(store.path())?;
            let staged = tempfile::Builder::new().prefix(".starting-").tempdir_in(store.path())?;
            let blocks = File::create_new(staged.path().join(BLOCKS_FILE))?;
            let archive = Archive::begin(blocks, &folder.join(BLOCKS_FILE), &run.header)?;
            let snapshot = snapshot_frame(&run, &archive, 0)?;
            fs::write(staged.path().join(SNAPSHOT_FILE), &snapshot)?;
            let mut address_file = File::create(staged.path().join(ADDRESS_FILE))?;
            address_file.write_all(&serde_json::to_vec(&address)?)?;
            // Some network file systems have no locks. The socket then shows that the run is live.
            let _ = address_file.try_lock();
            let server = Server::bind(&address.socket)?;
            fs::rename(staged.path(), &folder)?;
            let database = open_database(&folder.join(DATABASE)).inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
            let tail = Tail {
                summary: run.summary().into(),
                snapshot: (snapshot.into(), 0),
                next_update: 0,
                is_closed: false,
            };
            let feed = Arc::new(Feed::new(database, tail));
            server.serve(&feed)?;
            Ok(Self {
                store: store.clone(),
                folder,
                digest: Digest::new(&run.header.setup),
                run,
                archive,
                feed,
                next_update: 0,
                unwritten: (0, 0),
                failed_at: None,
                _server: server,
                _address_file: address_file,
            })
        };
        create().during("record a run in", store.path())
    }

    /// Viewers' orders for the run `id` go there.
    pub fn send_pleas_to(&self, id: RunId, pleas: std::sync::mpsc::Sender<super::Plea>) {
        self.feed.desk.get_or_init(|| (id, pleas));
    }

    pub fn run(&self) -> &Run {
        &self.run
    }

    /// Takes one rank's next events. After an error the run goes on, and this may be called again.
    pub fn append(&mut self, rank: u32, events: Vec<Event>) -> Result<()> {
        for event in &events {
            if let Event::Resumed(resumed) = event
                && let Some(unit) = self.store.entry(&resumed.parent).ok().and_then(|parent| parent.ending.loss_unit)
            {
                self.digest.inherit_loss_unit(unit);
            }
        }
        let update = self.digest.take(rank, events);
        if update.is_empty() { Ok(()) } else { self.record(update).during("record into", &self.folder) }
    }

    /// Turns the run into one file. If that fails the folder stays, and later opens as a crashed run.
    pub fn seal(mut self, state: State, reason: Option<String>) -> Result<PathBuf> {
        self.run.apply(self.digest.finish());
        (self.run.state, self.run.reason) = (state, reason);
        let (folder, path) = (self.folder.clone(), sealed_path(&self.folder));
        self.archive.seal(&mut self.run, &folder.join(BLOCKS_FILE), &path).during("write", &path)?;
        drop(self);
        let _ = fs::remove_dir_all(folder);
        Ok(path)
    }

    fn record(&mut self, update: Update) -> io::Result<()> {
        let (key, frame) = (self.next_update.to_be_bytes(), format::packed_frame(Kind::Update, &update)?);
        let moves_on = !update.facts.is_empty();
        (self.next_update, self.unwritten.1) = (self.next_update + 1, self.unwritten.1 + update.point_count());
        self.run.apply(update);
        let summary = moves_on.then(|| Arc::new(self.run.summary()));

        let is_logged = self.failed_at.is_none() && self.feed.database.insert(key, frame).is_ok();
        self.feed.publish(|tail| {
            tail.next_update = if is_logged { self.next_update } else { tail.next_update };
            summary.into_iter().for_each(|summary| tail.summary = summary);
        });
        let is_due = self.unwritten.1 >= SNAPSHOT_AFTER.0 || self.next_update - self.unwritten.0 >= SNAPSHOT_AFTER.1;
        if is_logged && !is_due || self.failed_at.is_some_and(|at| at.elapsed() < RETRY_INTERVAL) {
            return Ok(());
        }
        let written = self.take_snapshot();
        // sled never recovers from a failed write, so from then on a snapshot is taken every second.
        self.failed_at = (written.is_err() || !is_logged).then(Instant::now);
        written
    }

    fn take_snapshot(&mut self) -> io::Result<()> {
        let spilled = self.archive.spill(&mut self.run, false);
        if spilled.is_ok() {
            self.unwritten.1 = 0;
        } else if self.unwritten.1 > MAX_UNWRITTEN_POINTS {
            let all = self.run.contents.series.values_mut().flatten();
            let dropped: usize = all.map(Series::drop_points_in_memory).sum();
            (self.run.contents.missing_events, self.unwritten.1) = (self.run.missing_events() + dropped as u64, 0);
        }
        let frame = Arc::new(snapshot_frame(&self.run, &self.archive, self.next_update)?);
        self.feed
            .publish(|tail| (tail.snapshot, tail.next_update) = ((frame.clone(), self.next_update), self.next_update));
        spilled?;

        let mut partial = tempfile::NamedTempFile::new_in(&self.folder)?;
        partial.write_all(&frame).and_then(|()| partial.as_file().sync_data())?;
        partial.persist(self.folder.join(SNAPSHOT_FILE))?;
        let covered = std::mem::replace(&mut self.unwritten.0, self.next_update)..self.next_update;
        let _ = covered.into_iter().try_for_each(|number| self.feed.database.remove(number.to_be_bytes()).map(drop));
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.feed.publish(|tail| tail.is_closed = true);
    }
}

fn snapshot_frame(run: &Run, archive: &Archive, next_update: u64) -> io::Result<Vec<u8>> {
    format::packed_frame(
        Kind::Snapshot,
        &Snapshot { contents: &run.contents, blocks_end: archive.blocks_end, next_update },
    )
}
