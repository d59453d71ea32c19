//! A live run's snapshot and updates, and the socket that serves them.
//!
//! Each viewer has a thread and its own place among the updates, so a frozen one never slows the writer. A viewer that
//! falls behind is sent the snapshot. The socket closes when the run ends, and viewers then open the sealed file.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::Request;
use super::steer::{self, RequestSender};
use crate::format::{self, Kind};
use crate::summary::Summary;

pub(super) struct Publisher {
    request_sender: RequestSender,
    published: Mutex<Published>,
    changed: Condvar,
}

pub(super) struct Published {
    pub(super) summary: Arc<Summary>,
    /// The snapshot's frame, and the number of the first update that it does not include.
    pub(super) snapshot: (Arc<Vec<u8>>, u64),
    /// The frames of the updates since the snapshot.
    pub(super) updates: Vec<Arc<[u8]>>,
    pub(super) is_closed: bool,
}

/// How far a viewer has come: the number of its snapshot, and how many updates it has had since.
type Place = (u64, usize);

impl Published {
    fn end(&self) -> Place {
        (self.snapshot.1, self.updates.len())
    }
}

impl Publisher {
    pub(super) fn new(request_sender: RequestSender, published: Published) -> Self {
        Self { request_sender, published: Mutex::new(published), changed: Condvar::new() }
    }

    /// Changes what viewers see, and wakes them. Only the writer calls this.
    pub(super) fn publish(&self, change: impl FnOnce(&mut Published)) {
        change(&mut self.published.lock());
        self.changed.notify_all();
    }

    fn serve_viewer(self: Arc<Self>, mut socket: &UnixStream) -> io::Result<()> {
        let mut request = [0];
        socket.read_exact(&mut request)?;
        if request == [Request::Steer as u8] {
            // The publisher is dropped first, since a rewind seals this run and must not wait for the reply.
            let request_sender = self.request_sender.clone();
            drop(self);
            return steer::relay(socket, &request_sender);
        }
        let mut out = BufWriter::new(socket);
        let summary = self.published.lock().summary.clone();
        out.write_all(&format::preamble(&summary.header)?)?;
        let follows = request == [Request::Follow as u8];
        let mut place = if follows { Some(self.send_changes(None, &mut out)?) } else { None };
        out.write_all(&format::json_frame(Kind::Summary, &*summary)?)?;
        out.flush()?;
        while let Some(known) = place.filter(|known| self.wait_for_changes(*known)) {
            place = Some(self.send_changes(Some(known), &mut out)?);
            out.flush()?;
        }
        Ok(())
    }

    /// Returns false once the run has ended.
    fn wait_for_changes(&self, known: Place) -> bool {
        let mut published = self.published.lock();
        self.changed.wait_while(&mut published, |now| !now.is_closed && now.end() == known);
        !published.is_closed
    }

    /// Sends what a viewer lacks, and returns its new place.
    fn send_changes(&self, known: Option<Place>, out: &mut dyn Write) -> io::Result<Place> {
        let published = self.published.lock();
        // Even a viewer that is up to date takes a new snapshot, which frees its memory.
        let had = known.filter(|(snapshot, _)| *snapshot == published.snapshot.1).map(|(_, updates)| updates);
        let snapshot = had.is_none().then(|| published.snapshot.0.clone());
        let (updates, end) = (published.updates[had.unwrap_or(0)..].to_vec(), published.end());
        drop(published);
        snapshot.map_or(Ok(()), |frame| out.write_all(&frame))?;
        updates.iter().try_for_each(|frame| out.write_all(frame))?;
        Ok(end)
    }
}

pub(super) struct Server {
    listener: UnixListener,
    path: PathBuf,
}

impl Server {
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        Ok(Self { listener: UnixListener::bind(path)?, path: path.to_owned() })
    }

    pub(super) fn serve(&self, publisher: &Arc<Publisher>) -> io::Result<()> {
        let listener = self.listener.try_clone()?;
        let publisher = Arc::downgrade(publisher);
        let accept = move || {
            while let Ok((socket, _)) = listener.accept()
                && let Some(publisher) = publisher.upgrade()
            {
                let _ = std::thread::Builder::new()
                    .name("viewer".to_owned())
                    .spawn(move || publisher.serve_viewer(&socket));
            }
        };
        std::thread::Builder::new().name("viewers".to_owned()).spawn(accept).map(drop)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
        // This ends the thread that waits in `accept`.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}
