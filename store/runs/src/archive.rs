//! The file of a run's blocks. It grows while the run is live, and a snapshot and a summary at its end seal it.
//!
//! So sealing writes only what is still in memory, however long the run.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::error::IoContext;
use crate::export::windows;
use crate::files::{replace_file, temp_file_beside};
use crate::format::{self, Frame, FrameReader, Kind};
use crate::series::{BlockReader, Spill};
use crate::summary::Summary;
use crate::{Header, Result, Run, State, Update};

/// Leaves are small, since a chart reads one for each column, and every series keeps up to one in memory.
const LEAF_POINTS: usize = 256;

const PRIVATE_MODE: u32 = 0o600;
/// An export moves its points into blocks whenever it has this many in memory.
const COPIED_POINTS: usize = 2_000_000;

pub(crate) struct Archive {
    file: File,
    pub(crate) blocks_end: u64,
    blocks: Arc<BlockReader>,
}

impl Archive {
    pub(crate) fn begin(file: File, path: &Path, header: &Header) -> io::Result<Self> {
        let preamble = format::preamble(header)?;
        file.write_all_at(&preamble, 0)?;
        Self::reopen(file, path, preamble.len() as u64)
    }

    pub(crate) fn reopen(file: File, path: &Path, blocks_end: u64) -> io::Result<Self> {
        Ok(Self { blocks: Arc::new(BlockReader::new(file.try_clone()?, path)), file, blocks_end })
    }

    /// Moves the run's points into blocks: all of them, or those that fill a leaf. A failure leaves the run unchanged.
    pub(crate) fn spill(&mut self, run: &mut Run, takes_all: bool) -> io::Result<()> {
        let mut spill = Spill::at(self.blocks_end, LEAF_POINTS, takes_all)?;
        let spilled =
            run.contents.series.values().flatten().map(|series| spill.add(series)).collect::<io::Result<Vec<_>>>()?;
        self.file.write_all_at(&spill.bytes, self.blocks_end)?;
        self.file.sync_data()?;
        self.blocks_end += spill.bytes.len() as u64;
        for (series, spilled) in run.contents.series.values_mut().flatten().zip(spilled) {
            spilled.commit(series, &self.blocks);
        }
        run.blocks = vec![self.blocks.clone()];
        Ok(())
    }

    fn finish(&mut self, run: &mut Run) -> io::Result<()> {
        self.spill(run, true)?;
        let snapshot = format::snapshot_frame(run, self.blocks_end, 0)?;
        self.file.write_all_at(&snapshot, self.blocks_end)?;
        let summary = Summary { snapshot_offset: self.blocks_end, ..run.summary() };
        write_summary(&self.file, self.blocks_end + snapshot.len() as u64, &summary)
    }

    /// Finishes the file and renames it, so that it appears at `to` complete or not at all.
    pub(crate) fn seal(&mut self, run: &mut Run, from: &Path, to: &Path) -> io::Result<()> {
        self.finish(run)?;
        std::fs::rename(from, to)?;
        // The log is deleted next, so the new name must be on the disk first.
        File::open(to.parent().unwrap_or(to))?.sync_all()
    }
}

fn write_summary(file: &File, offset: u64, summary: &Summary) -> io::Result<()> {
    let mut end = format::json_frame(Kind::Summary, summary)?;
    end.extend((end.len() as u32).to_le_bytes());
    file.write_all_at(&end, offset)?;
    file.set_len(offset + end.len() as u64)?;
    file.sync_all()
}

/// Writes a run that is wholly in memory.
pub(crate) fn write(run: &mut Run, path: &Path) -> Result<()> {
    let mut write = || {
        let partial = temp_file_beside(path, PRIVATE_MODE)?;
        Archive::begin(partial.reopen()?, path, &run.header)?.seal(run, partial.path(), path)
    };
    write().context("write", path)
}

/// Writes a run as it now stands, with the steps of any ancestors, into a file for the user.
pub(crate) fn export(run: &Run, path: &Path) -> Result<()> {
    let write = |file: &File| {
        let mut archive = Archive::begin(file.try_clone()?, path, &run.header)?;
        let mut copy = run.clone();
        copy.contents.series.clear();
        let mut in_memory = 0;
        for (name, by_rank) in &run.contents.series {
            for (rank, series) in (0..).zip(by_rank) {
                for steps in windows(vec![series]) {
                    let mut update = Update::default();
                    update.add(name.clone(), series.points(steps).into_iter().map(|(step, value)| (rank, step, value)));
                    in_memory += update.point_count();
                    copy.apply(update);
                    if in_memory >= COPIED_POINTS {
                        archive.spill(&mut copy, false)?;
                        in_memory = 0;
                    }
                }
            }
        }
        run.check().map_err(io::Error::other)?;
        archive.finish(&mut copy)
    };
    replace_file(path, write).context("write", path)
}

/// Checks a sealed file, and copies it with this header.
pub(crate) fn copy(from: &Path, to: &Path, header: &Header) -> Result<()> {
    verify(from)?;
    let (_, summary, offset) = read_both_ends(from)?;
    let copy = || {
        let mut partial = temp_file_beside(to, PRIVATE_MODE)?;
        io::copy(&mut File::open(from)?, partial.as_file_mut())?;
        write_summary(partial.as_file(), offset, &Summary { header: header.clone(), ..summary })?;
        partial.persist(to).map(drop).map_err(io::Error::from)
    };
    copy().context("write", to)
}

/// Reads a sealed file's two ends and, unless it is of version 1, nothing between.
pub(crate) fn read_summary(path: &Path) -> Result<Summary> {
    let (_, mut summary, _) = read_both_ends(path)?;
    if summary.ending.evaluations.is_none() {
        summary.ending.evaluations = open(path).ok().map(|run| run.evaluations());
    }
    Ok(summary)
}

/// Opens a sealed file. No block is read until a query needs it.
pub(crate) fn open(path: &Path) -> Result<Run> {
    let (mut reader, Summary { header, ending, snapshot_offset }, _) = read_both_ends(path)?;
    reader.offset = reader.bytes.seek(SeekFrom::Start(snapshot_offset)).context("read", path)?;
    let contents = reader.snapshot()?.contents;
    let run = Run::from_snapshot(header, contents, BlockReader::new(reader.bytes.into_inner(), path));
    Ok(Run { state: ending.state, reason: ending.reason, ..run })
}

/// Checks every byte of a sealed file.
pub(crate) fn verify(path: &Path) -> Result<()> {
    let (mut reader, summary, summary_offset) = read_both_ends(path)?;
    reader.offset = reader.bytes.seek(SeekFrom::Start(0)).context("read", path)?;
    reader.preamble()?;
    while reader.offset < summary.snapshot_offset {
        let Frame::Block = reader.frame()? else { return Err(reader.damaged("a frame is out of place")) };
    }
    reader.snapshot()?;
    if reader.offset == summary_offset { Ok(()) } else { Err(reader.damaged("a frame is out of place")) }
}

/// Checks the preamble, and returns the reader, the summary and the summary's offset.
fn read_both_ends(path: &Path) -> Result<(FrameReader<BufReader<File>>, Summary, u64)> {
    let mut reader = FrameReader::new(BufReader::new(File::open(path).context("open", path)?), path);
    reader.preamble()?;
    let trailer = reader.bytes.seek(SeekFrom::End(-4)).context("read", path)?;
    reader.offset = trailer;
    let length = u32::from_le_bytes(reader.array()?);
    let Some(start) = trailer.checked_sub(length.into()) else { return Err(reader.damaged("it is cut short")) };
    reader.offset = reader.bytes.seek(SeekFrom::Start(start)).context("read", path)?;
    match reader.summary()? {
        summary if summary.ending.state != State::Live && reader.offset == trailer => Ok((reader, summary, start)),
        _ => Err(reader.damaged("it has no ending")),
    }
}
