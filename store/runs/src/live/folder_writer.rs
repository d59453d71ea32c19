//! Writes the folder of a run that is being recorded, and owns the socket that serves it.
//!
//! Invariant: the blocks and the log together are the run, unless the disk has failed.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::liveness::SignsOfLife;
use super::log::Log;
use super::server::{Published, Publisher, Server};
use super::steer::RequestSender;
use super::{ADDRESS_FILE, BLOCKS_FILE, ENDING_FILE, UnsealedEnding, sealed_path};
use crate::archive::Archive;
use crate::files::make_tree_private;
use crate::format::snapshot_frame;
use crate::{Run, Store};

const ENDING_BYTES: usize = 4096;

pub(super) struct FolderWriter {
    pub(super) folder: PathBuf,
    pub(super) archive: Archive,
    pub(super) publisher: Arc<Publisher>,
    pub(super) log: Log,
    /// The number of updates so far, including those that the log could not take.
    pub(super) next_update: u64,
    _server: Server,
    _signs_of_life: SignsOfLife,
}

impl FolderWriter {
    /// Creates the folder, with a first snapshot of everything that the run holds so far.
    pub(super) fn create(store: &Store, run: &Run, socket: &Path, requests: &RequestSender) -> io::Result<Self> {
        let folder = store.live_path(&run.header.id);
        store.make_folder()?;
        // The folder gets its name only once it is whole and shows signs of life, so nobody takes it for a crashed run.
        let mut builder = tempfile::Builder::new();
        let staged =
            builder.prefix(".starting-").permissions(Permissions::from_mode(0o700)).tempdir_in(store.path())?;
        let blocks = File::create_new(staged.path().join(BLOCKS_FILE))?;
        let archive = Archive::begin(blocks.try_clone()?, &folder.join(BLOCKS_FILE), &run.header)?;
        // A host that crashes must not leave a log with no header beside it.
        blocks.sync_data()?;
        fs::write(staged.path().join(ENDING_FILE), [b' '; ENDING_BYTES])?;
        let snapshot = snapshot_frame(run, archive.blocks_end, 0)?;
        let log = Log::begin(staged.path(), &snapshot)?;
        let signs_of_life = SignsOfLife::take(&staged.path().join(ADDRESS_FILE), &run.header.id, socket)?;
        make_tree_private(staged.path());
        let published = Published {
            summary: run.summary().into(),
            snapshot: (snapshot.into(), 0),
            updates: Vec::new(),
            is_closed: false,
        };
        let publisher = Arc::new(Publisher::new(requests.clone(), published));
        let server = Server::bind(socket)?;
        server.serve(&publisher)?;
        fs::rename(staged.path(), &folder)?;
        Ok(Self { folder, archive, publisher, log, next_update: 0, _server: server, _signs_of_life: signs_of_life })
    }

    /// Sends viewers a new snapshot, and returns its frame. They get it even if the disk then fails.
    pub(super) fn publish_snapshot(&mut self, run: &Run) -> io::Result<Arc<Vec<u8>>> {
        let frame = Arc::new(snapshot_frame(run, self.archive.blocks_end, self.next_update)?);
        self.publisher.publish(|published| {
            published.snapshot = (frame.clone(), self.next_update);
            published.updates.clear();
        });
        Ok(frame)
    }

    pub(super) fn write_snapshot(&mut self, frame: &[u8]) -> io::Result<()> {
        self.log = Log::begin(&self.folder, frame)?;
        Ok(())
    }

    /// Seals the run. If that fails, the folder records how the run ended, for whoever seals it later.
    pub(super) fn seal(&mut self, run: &mut Run) -> io::Result<()> {
        self.archive.seal(run, &self.folder.join(BLOCKS_FILE), &sealed_path(&self.folder)).inspect_err(|_| {
            let _ = self.write_ending(run);
        })
    }

    fn write_ending(&self, run: &Run) -> io::Result<()> {
        // The reason is cut so that it fits even if every character must be escaped.
        let reason = run.reason.as_ref().map(|reason| reason.chars().take(ENDING_BYTES / 8).collect());
        let points = run.point_count() + run.missing_events();
        let mut bytes = serde_json::to_vec(&UnsealedEnding { state: run.state, reason, steps: run.steps(), points })?;
        bytes.resize(ENDING_BYTES, b' ');
        File::options().write(true).open(self.folder.join(ENDING_FILE))?.write_all_at(&bytes, 0)
    }
}

impl Drop for FolderWriter {
    fn drop(&mut self) {
        self.publisher.publish(|published| published.is_closed = true);
    }
}
