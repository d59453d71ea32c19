//! The log of a live run: a snapshot's frame, and then the frame of each update since.
//!
//! Invariant: a log is only appended to, or replaced whole by a rename, so it needs no lock.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;

use super::LOG_FILE;

const FLUSH_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Log {
    file: Arc<File>,
    length: u64,
    flush: Arc<Mutex<Flush>>,
    /// The thread that flushes, which ends when the sender is dropped.
    flusher: Option<(Sender<()>, JoinHandle<()>)>,
}

#[derive(Default)]
struct Flush {
    is_due: bool,
    /// A network file system may report a full disk only at a flush.
    error: Option<io::Error>,
}

impl Log {
    /// Starts a log in `folder`. An older one is replaced only once the snapshot is on the disk.
    pub(super) fn begin(folder: &Path, snapshot: &[u8]) -> io::Result<Self> {
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        partial.write_all(snapshot).and_then(|()| partial.as_file().sync_data())?;
        let file = Arc::new(partial.persist(folder.join(LOG_FILE))?);
        // Not every file system can flush a folder, and the older log is a true account too.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        let flush = Arc::new(Mutex::new(Flush::default()));
        let (stop, stopped) = channel();
        let (flushed, state) = (file.clone(), flush.clone());
        let thread = std::thread::Builder::new().name("log".to_owned()).spawn(move || {
            while stopped.recv_timeout(FLUSH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let is_due = std::mem::take(&mut state.lock().is_due);
                if is_due && let Err(error) = flushed.sync_data() {
                    state.lock().error = Some(error);
                }
            }
        })?;
        Ok(Self { file, length: snapshot.len() as u64, flush, flusher: Some((stop, thread)) })
    }

    /// After an error the log lacks an update, so nothing more may be appended to it.
    pub(super) fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        // Half a frame would look like damage.
        self.file.write_all_at(frame, self.length).inspect_err(|_| drop(self.file.set_len(self.length)))?;
        self.length += frame.len() as u64;
        let mut flush = self.flush.lock();
        flush.is_due = true;
        flush.error.take().map_or(Ok(()), Err)
    }
}

impl Drop for Log {
    /// Waits until the file is closed, since NFS cannot remove the folder of an open file.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.flusher.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
