//! A live run's frames, and the socket that serves them.
//!
//! Each viewer has a thread and its own place in the database, so a frozen one never slows the writer. The socket
//! just closes when the run ends, and a viewer takes the rest from the sealed file.

use std::io::{self, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use rankbook_events::Event;

use super::Request;
use crate::format::{self, Frame, Tally};
use crate::{Ending, Header, State};

pub(super) struct Feed {
    /// Encoded frames under their big-endian numbers. No key is ever written twice.
    database: sled::Db,
    tail: Mutex<Tail>,
    changed: Condvar,
}

struct Tail {
    /// It gains a parent if the run is resumed.
    header: Header,
    tally: Tally,
    closed: bool,
}

impl Feed {
    pub(super) fn new(header: Header, database: sled::Db) -> Self {
        let tail = Mutex::new(Tail { tally: Tally::new(&header), header, closed: false });
        Self { database, tail, changed: Condvar::new() }
    }

    pub(super) fn header(&self) -> Header {
        self.tail().header.clone()
    }

    pub(super) fn set_parent(&self, parent: &str) {
        self.tail().header.parent = Some(parent.to_owned());
    }

    pub(super) fn progress(&self) -> Ending {
        self.tail().tally.ending(State::Live, None)
    }

    /// Only the writer calls this.
    pub(super) fn append(&self, rank: u32, events: Vec<Event>) -> io::Result<()> {
        let (key, frame) = (self.tail().tally.event_frames.to_be_bytes(), Frame::Events { rank, events });
        self.database.insert(key, frame.encode()?)?;
        if let Frame::Events { events, .. } = &frame {
            self.tail().tally.count(rank, events);
        }
        self.changed.notify_all();
        Ok(())
    }

    pub(super) fn write_frames(&self, mut numbers: Range<u64>, out: &mut dyn Write) -> io::Result<()> {
        numbers.try_for_each(|number| match self.database.get(number.to_be_bytes())? {
            Some(frame) => out.write_all(&frame),
            None => Err(io::Error::other(format!("the database has lost frame {number}"))),
        })
    }

    pub(super) fn close(&self) {
        self.tail().closed = true;
        self.changed.notify_all();
    }

    fn tail(&self) -> MutexGuard<'_, Tail> {
        self.tail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer(&self, mut socket: &UnixStream) -> io::Result<()> {
        let mut request = [0];
        socket.read_exact(&mut request)?;
        let follows = request == [Request::Follow as u8];
        let (mut out, progress) = (BufWriter::new(socket), self.progress());
        let mut sent = if follows { progress.event_frames } else { 0 };
        out.write_all(&format::opening(&self.header())?)?;
        self.write_frames(0..sent, &mut out)?;
        out.write_all(&Frame::Ending(progress).encode()?)?;
        out.flush()?;
        while follows && let Some(count) = self.wait_for_more_than(sent) {
            self.write_frames(sent..count, &mut out)?;
            out.flush()?;
            sent = count;
        }
        Ok(())
    }

    fn wait_for_more_than(&self, frames: u64) -> Option<u64> {
        let tail =
            self.changed.wait_while(self.tail(), |tail| !tail.closed && tail.tally.event_frames == frames).ok()?;
        (!tail.closed).then_some(tail.tally.event_frames)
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

    pub(super) fn serve(&self, feed: &Arc<Feed>) -> io::Result<()> {
        let (listener, feed) = (self.listener.try_clone()?, Arc::downgrade(feed));
        let accept = move || {
            while let Ok((socket, _)) = listener.accept()
                && let Some(feed) = feed.upgrade()
            {
                let _ = std::thread::Builder::new().name("viewer".to_owned()).spawn(move || feed.answer(&socket));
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
