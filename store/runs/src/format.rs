//! The bytes of a run. `docs/run-format.md` describes them.
//!
//! Invariant: every byte is under a checksum or compared with a constant, and the ending counts the frames, so damage
//! is an error and never a wrong figure.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use rankbook_events::{Event, Resumption, RunSetup};
use serde::{Deserialize, Serialize};

use crate::error::During;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"RANKBOOK";
pub(crate) const VERSION: u32 = 1;
/// For a frame, before and after decompression.
const MAX_FRAME_BYTES: usize = 256 << 20;
const MAX_RANKS: u32 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub id: String,
    pub parent: Option<String>,
    pub started: DateTime<Utc>,
    #[serde(flatten)]
    pub setup: RunSetup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Live,
    Finished,
    /// Its last step failed, or it lost a rank.
    Failed,
    /// Its kernel died.
    Crashed,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How a run ended or, in the state `Live`, how far it has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub state: State,
    pub reason: Option<String>,
    pub steps: u64,
    pub event_frames: u64,
}

impl Ending {
    pub(crate) fn of_new_run() -> Self {
        Self { state: State::Live, reason: None, steps: 0, event_frames: 0 }
    }
}

/// Counts event frames and steps as they are written.
pub(crate) struct Tally {
    pub(crate) event_frames: u64,
    last_step_by_rank: Vec<u64>,
}

impl Tally {
    pub(crate) fn new(header: &Header) -> Self {
        Self { event_frames: 0, last_step_by_rank: vec![0; header.setup.ranks as usize] }
    }

    pub(crate) fn count(&mut self, rank: u32, events: &[Event]) {
        self.event_frames += 1;
        if let Some(resumed) = resumption_in(events) {
            self.last_step_by_rank.iter_mut().for_each(|last| *last = resumed.steps.max(*last));
        }
        let step =
            events.iter().rev().find_map(|event| if let Event::Step(step) = event { Some(step.step) } else { None });
        if let Some((last, step)) = self.last_step_by_rank.get_mut(rank as usize).zip(step) {
            *last = step;
        }
    }

    pub(crate) fn ending(&self, state: State, reason: Option<String>) -> Ending {
        let steps = self.last_step_by_rank.iter().copied().min().unwrap_or(0);
        Ending { state, reason, steps, event_frames: self.event_frames }
    }
}

pub(crate) fn resumption_in(events: &[Event]) -> Option<&Resumption> {
    events.iter().find_map(|event| if let Event::Resumed(resumed) = event { Some(resumed) } else { None })
}

#[derive(Debug, PartialEq)]
pub(crate) enum Frame {
    Header(Header),
    Events { rank: u32, events: Vec<Event> },
    Ending(Ending),
}

impl Frame {
    pub(crate) fn encode(&self) -> io::Result<Vec<u8>> {
        let (kind, payload) = match self {
            Self::Header(header) => (1, serde_json::to_vec(header)?),
            Self::Events { rank, events } => {
                (2, zstd::bulk::compress(&postcard::to_stdvec(&(rank, events)).map_err(io::Error::other)?, 1)?)
            }
            Self::Ending(ending) => (3, serde_json::to_vec(ending)?),
        };
        let mut frame = [&[kind][..], &(payload.len() as u32).to_le_bytes(), &payload].concat();
        frame.extend(crc32fast::hash(&frame).to_le_bytes());
        Ok(frame)
    }

    fn decode(kind: u8, payload: &[u8]) -> io::Result<Self> {
        Ok(match kind {
            1 => Self::Header(serde_json::from_slice(payload)?),
            2 => {
                let mut plain = Vec::new();
                zstd::Decoder::with_buffer(payload)?.take(MAX_FRAME_BYTES as u64).read_to_end(&mut plain)?;
                let (rank, events) = postcard::from_bytes(&plain).map_err(io::Error::other)?;
                Self::Events { rank, events }
            }
            3 => Self::Ending(serde_json::from_slice(payload)?),
            other => return Err(io::Error::other(format!("a frame is of the unknown kind {other}"))),
        })
    }
}

/// What a file or a viewer's connection begins with.
pub(crate) fn opening(header: &Header) -> io::Result<Vec<u8>> {
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), &Frame::Header(header.clone()).encode()?].concat())
}

/// Writes a sealed file, which appears at `path` whole or not at all. `body` writes the event frames.
pub(crate) fn seal(
    path: &Path,
    header: &Header,
    body: impl FnOnce(&mut dyn Write) -> io::Result<Ending>,
) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mode = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let partial = tempfile::Builder::new().prefix(".sealing-").permissions(mode).tempfile_in(folder)?;
        let mut out = BufWriter::new(partial.as_file());
        out.write_all(&opening(header)?)?;
        let ending = Frame::Ending(body(&mut out)?).encode()?;
        out.write_all(&ending)?;
        out.write_all(&(ending.len() as u32).to_le_bytes())?;
        out.into_inner()?.sync_all()?;
        partial.persist(path)?;
        // The database is deleted next, so the new name must be on the disk first.
        File::open(folder)?.sync_all()
    };
    write().during("write", path)
}

pub(crate) struct Reader<R> {
    bytes: R,
    path: PathBuf,
    offset: u64,
}

impl<R: Read> Reader<R> {
    /// `path` names the source in errors.
    pub(crate) fn new(bytes: R, path: &Path) -> Self {
        Self { bytes, path: path.to_owned(), offset: 0 }
    }

    pub(crate) fn opening(&mut self) -> Result<Header> {
        match self.array::<8>() {
            Ok(magic) if magic == *MAGIC => {}
            Err(error @ Error::Io { .. }) => return Err(error),
            _ => return Err(Error::NotARun { path: self.path.clone() }),
        }
        match u32::from_le_bytes(self.array()?) {
            VERSION => self.offset = 12,
            0 => return Err(self.damaged("its version is 0")),
            found => return Err(Error::NewerVersion { path: self.path.clone(), found }),
        }
        match self.frame()? {
            Frame::Header(header) if (1..=MAX_RANKS).contains(&header.setup.ranks) => Ok(header),
            _ => Err(self.damaged("it has no valid header")),
        }
    }

    pub(crate) fn frame(&mut self) -> Result<Frame> {
        let head = self.array::<5>()?;
        let [kind, length @ ..] = head;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(self.damaged("a frame is too long"));
        }
        let mut frame = head.to_vec();
        self.bytes.by_ref().take(length as u64).read_to_end(&mut frame).during("read", &self.path)?;
        if u32::from_le_bytes(self.array()?) != crc32fast::hash(&frame) {
            return Err(self.damaged("a frame does not match its checksum"));
        }
        let decoded = Frame::decode(kind, &frame[head.len()..]).map_err(|error| self.damaged(error))?;
        self.offset += frame.len() as u64 + 4;
        Ok(decoded)
    }

    /// Checks what follows the ending of a sealed file, given the offset at which the ending began.
    pub(crate) fn check_trailer(&mut self, ending_offset: u64) -> Result<()> {
        let length = u32::from_le_bytes(self.array()?);
        if u64::from(length) != self.offset - ending_offset || self.array::<1>().is_ok() {
            return Err(self.damaged("its last bytes are wrong"));
        }
        Ok(())
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    pub(crate) fn damaged(&self, what: impl ToString) -> Error {
        Error::Damaged { path: self.path.clone(), offset: self.offset, what: what.to_string() }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        match self.bytes.read_exact(&mut array) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(self.damaged("it is cut short")),
            outcome => outcome.map(|()| array).during("read", &self.path),
        }
    }
}

/// Reads a sealed file's two ends and nothing between.
pub(crate) fn read_summary(path: &Path) -> Result<(Header, Ending)> {
    let mut reader = Reader::new(BufReader::new(File::open(path).during("open", path)?), path);
    let header = reader.opening()?;
    let trailer = reader.bytes.seek(SeekFrom::End(-4)).during("read", path)?;
    reader.offset = trailer;
    let length = u32::from_le_bytes(reader.array()?);
    let Some(start) = trailer.checked_sub(length.into()) else { return Err(reader.damaged("it is cut short")) };
    reader.offset = reader.bytes.seek(SeekFrom::Start(start)).during("read", path)?;
    match reader.frame()? {
        Frame::Ending(ending) if ending.state != State::Live => Ok((header, ending)),
        _ => Err(reader.damaged("it has no ending")),
    }
}
