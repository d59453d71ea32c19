//! The one way to read a run's events, from its writer or from its sealed file.

use std::fs::File;
use std::io::{BufReader, Read};
use std::time::{Duration, Instant};

use rankbook_events::Event;

use crate::error::During;
use crate::format::{Frame, Reader};
use crate::live::{Contact, LiveFolder, Request};
use crate::{Ending, Entry, Header, Result, Run, State, Store};

/// A writer's socket closes a moment before its lock is released.
const RECONNECT_TIME: Duration = Duration::from_secs(1);

pub enum Update {
    Events {
        rank: usize,
        events: Vec<Event>,
    },
    /// All that has been recorded so far has been read. Unless the state is `Live`, nothing follows.
    CaughtUp(Ending),
}

pub struct Stream {
    store: Store,
    header: Header,
    source: Source,
    delivered: u64,
}

struct Source {
    reader: Reader<BufReader<Box<dyn Read + Send>>>,
    live: bool,
    event_frames: u64,
}

impl Stream {
    pub fn open(store: &Store, entry: &Entry) -> Result<Self> {
        Ok(Self {
            store: store.clone(),
            header: entry.header.clone(),
            source: Source::open(store, entry)?,
            delivered: 0,
        })
    }

    /// Reads all that has been recorded so far.
    pub fn catch_up(&mut self) -> Result<Run> {
        let mut run = Run::new(self.header.clone());
        loop {
            let update = self.read()?;
            let done = matches!(update, Update::CaughtUp(_));
            run.apply(update);
            if done {
                return Ok(run);
            }
        }
    }

    /// The next update. For a live run this waits, and goes on in the sealed file once the writer is gone.
    pub fn read(&mut self) -> Result<Update> {
        let mut reconnects = 0;
        loop {
            let Source { reader, live, event_frames } = &mut self.source;
            let offset = reader.offset();
            match reader.frame() {
                Ok(Frame::Events { rank, events }) if rank < self.header.setup.ranks => {
                    *event_frames += 1;
                    if *event_frames > self.delivered {
                        self.delivered += 1;
                        return Ok(Update::Events { rank: rank as usize, events });
                    }
                }
                Ok(Frame::Ending(ending))
                    if ending.event_frames == *event_frames && *live == (ending.state == State::Live) =>
                {
                    if !*live {
                        reader.check_trailer(offset)?;
                    }
                    return Ok(Update::CaughtUp(ending));
                }
                Ok(_) => return Err(reader.damaged("a frame is missing or out of place")),
                // A writer that breaks off at the same frame every time will not get past it.
                Err(_) if *live && reconnects < 3 => {
                    reconnects += 1;
                    self.source = Source::open(&self.store, &self.store.entry(&self.header.id)?)?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

impl Source {
    fn open(store: &Store, entry: &Entry) -> Result<Self> {
        let (mut entry, began) = (entry.clone(), Instant::now());
        while entry.ending.state == State::Live {
            if let Some(source) = Self::connect(&entry) {
                return Ok(source);
            }
            let overdue = began.elapsed() > RECONNECT_TIME;
            std::thread::sleep(Duration::from_millis(20));
            entry = store.entry(&entry.header.id)?;
            if overdue && entry.ending.state == State::Live {
                return Err(LiveFolder::read(&entry.path)?.out_of_reach());
            }
        }
        Self::begin(Box::new(File::open(&entry.path).during("open", &entry.path)?), &entry, false)
    }

    fn connect(entry: &Entry) -> Option<Self> {
        let Contact::Connected(socket) = LiveFolder::read(&entry.path).ok()?.contact(Request::Follow) else {
            return None;
        };
        let source = Self::begin(Box::new(socket.try_clone().ok()?), entry, true).ok()?;
        // An idle run says nothing for hours.
        socket.set_read_timeout(None).ok().map(|()| source)
    }

    fn begin(bytes: Box<dyn Read + Send>, entry: &Entry, live: bool) -> Result<Self> {
        let mut reader = Reader::new(BufReader::new(bytes), &entry.path);
        reader.opening()?;
        Ok(Self { reader, live, event_frames: 0 })
    }
}
