//! The frames that a run's files and sockets carry. `docs/run-format.md` describes them.
//!
//! Invariant: every byte is checksummed or compared with a constant, so damage is an error and never a wrong figure.

use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use postcard::ser_flavors::Size;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::IoContext;
use crate::run::Contents;
use crate::summary::Summary;
use crate::{Error, Header, Result, Run, Update};

const MAGIC: &[u8; 8] = b"RANKBOOK";
pub(crate) const VERSION: u32 = 2;
/// A frame may have this many bytes, both before and after decompression.
const MAX_FRAME_BYTES: usize = 256 << 20;
pub(crate) const MAX_RANKS: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Header = 1,
    Update,
    Summary,
    Leaf,
    Node,
    Snapshot,
}

/// A run as it stood at one time.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot<C = Contents> {
    pub(crate) contents: C,
    /// The offset in the run's file at which its blocks end.
    pub(crate) blocks_end: u64,
    /// The number of the first update that the snapshot does not include.
    pub(crate) next_update: u64,
}

pub(crate) enum Frame {
    Header(Header),
    Update(Update),
    Summary(Box<Summary>),
    Snapshot(Box<Snapshot>),
    /// A leaf or a node, which only its series reads.
    Block,
}

pub(crate) fn frame(kind: Kind, payload: &[u8]) -> Vec<u8> {
    let mut frame = [&[kind as u8][..], &(payload.len() as u32).to_le_bytes(), payload, &[0; 4]].concat();
    let (covered, sum) = frame.split_at_mut(5 + payload.len());
    sum.copy_from_slice(&crc32fast::hash(covered).to_le_bytes());
    frame
}

pub(crate) fn unframe(frame: &[u8]) -> io::Result<(Kind, &[u8])> {
    let kinds = [Kind::Header, Kind::Update, Kind::Summary, Kind::Leaf, Kind::Node, Kind::Snapshot];
    match frame.split_last_chunk() {
        Some((covered @ [number, _, _, _, _, payload @ ..], sum)) if crc32fast::hash(covered).to_le_bytes() == *sum => {
            let kind = kinds.into_iter().find(|kind| *kind as u8 == *number);
            Ok((kind.ok_or_else(|| io::Error::other(format!("a frame is of the unknown kind {number}")))?, payload))
        }
        _ => Err(io::Error::other("a frame does not match its checksum")),
    }
}

pub(crate) fn json_frame(kind: Kind, value: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(frame(kind, &serde_json::to_vec(value)?))
}

pub(crate) fn packed_frame(kind: Kind, value: &impl Serialize) -> io::Result<Vec<u8>> {
    let size = postcard::serialize_with_flavor(value, Size::default()).map_err(io::Error::other)?;
    if size > MAX_FRAME_BYTES {
        return Err(io::Error::other("the run has too many series"));
    }
    let mut plain = vec![0; size];
    let packed = zstd::bulk::compress(postcard::to_slice(value, &mut plain).map_err(io::Error::other)?, 1)?;
    drop(plain);
    Ok(frame(kind, &packed))
}

pub(crate) fn snapshot_frame(run: &Run, blocks_end: u64, next_update: u64) -> io::Result<Vec<u8>> {
    packed_frame(Kind::Snapshot, &Snapshot { contents: &run.contents, blocks_end, next_update })
}

fn unpack<T: DeserializeOwned>(payload: &[u8]) -> io::Result<T> {
    let mut plain = Vec::new();
    zstd::Decoder::with_buffer(payload)?.take(MAX_FRAME_BYTES as u64).read_to_end(&mut plain)?;
    postcard::from_bytes(&plain).map_err(io::Error::other)
}

/// Encodes the magic, the version and the header, with which a file or a viewer's connection begins.
pub(crate) fn preamble(header: &Header) -> io::Result<Vec<u8>> {
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), &json_frame(Kind::Header, header)?].concat())
}

pub(crate) struct FrameReader<R> {
    pub(crate) bytes: R,
    path: PathBuf,
    pub(crate) offset: u64,
}

impl<R: Read> FrameReader<R> {
    /// `path` names the source in errors.
    pub(crate) fn new(bytes: R, path: &Path) -> Self {
        Self { bytes, path: path.to_owned(), offset: 0 }
    }

    pub(crate) fn preamble(&mut self) -> Result<Header> {
        match self.array::<8>() {
            Ok(magic) if magic == *MAGIC => {}
            Err(error @ Error::Io { .. }) => return Err(error),
            _ => return Err(Error::NotARun { path: self.path.clone() }),
        }
        match u32::from_le_bytes(self.array()?) {
            // Version 1 reads the same way, since version 2 only added variants, and fields of JSON.
            1..=VERSION => self.offset = 12,
            0 => return Err(self.damaged("its version is 0")),
            found => return Err(Error::NewerVersion { path: self.path.clone(), found }),
        }
        match self.frame()? {
            Frame::Header(header) if is_valid(&header) => Ok(header),
            _ => Err(self.damaged("it has no valid header")),
        }
    }

    pub(crate) fn frame(&mut self) -> Result<Frame> {
        let head = self.array::<5>()?;
        let [_, length @ ..] = head;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(self.damaged("a frame is too long"));
        }
        let mut frame = head.to_vec();
        self.bytes.by_ref().take(length as u64).read_to_end(&mut frame).context("read", &self.path)?;
        frame.extend(self.array::<4>()?);
        let decoded = unframe(&frame).and_then(|(kind, payload)| {
            Ok(match kind {
                Kind::Header => Frame::Header(serde_json::from_slice(payload)?),
                Kind::Summary => Frame::Summary(serde_json::from_slice(payload)?),
                Kind::Update => Frame::Update(unpack(payload)?),
                Kind::Snapshot => Frame::Snapshot(unpack(payload)?),
                Kind::Leaf | Kind::Node => Frame::Block,
            })
        });
        let decoded = decoded.map_err(|error| self.damaged(error))?;
        self.offset += frame.len() as u64;
        Ok(decoded)
    }

    pub(crate) fn summary(&mut self) -> Result<Summary> {
        match self.frame()? {
            Frame::Summary(summary) if is_valid(&summary.header) => Ok(*summary),
            _ => Err(self.damaged("it has no summary")),
        }
    }

    pub(crate) fn snapshot(&mut self) -> Result<Snapshot> {
        match self.frame()? {
            Frame::Snapshot(snapshot) => Ok(*snapshot),
            _ => Err(self.damaged("it has no snapshot")),
        }
    }

    pub(crate) fn damaged(&self, what: impl ToString) -> Error {
        Error::Damaged { path: self.path.clone(), offset: self.offset, what: what.to_string() }
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        match self.bytes.read_exact(&mut array) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(self.damaged("it is cut short")),
            outcome => outcome.map(|()| array).context("read", &self.path),
        }
    }
}

/// Checks the count of ranks, and that the ids are safe to use as file names.
fn is_valid(header: &Header) -> bool {
    let is_id = |id: &String| (1..=64).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    (1..=MAX_RANKS).contains(&header.setup.ranks) && is_id(&header.id) && header.parent.iter().all(is_id)
}
