//! Seals the run of a kernel that died.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::{BLOCKS_FILE, ENDING_FILE, LOG_FILE, LiveFolder, UnsealedEnding, sealed_path, sled_folder};
use crate::archive::Archive;
use crate::error::IoContext;
use crate::files::temp_file_beside;
use crate::format::{Frame, FrameReader, Snapshot};
use crate::series::BlockReader;
use crate::text::count;
use crate::{Header, Result, Run, State, socket_dir};

/// Seals the snapshot and the updates up to the first that is damaged, as a crashed run, and removes the folder if
/// those were all.
///
/// Several processes may do this at once with no lock, since each seals a copy of its own and they are all the same.
/// sled may panic on an older folder's damaged database, so a program that must survive calls this in a child process.
pub fn salvage(folder: &Path) -> Result<()> {
    match seal_and_remove(folder) {
        // Another process has sealed the run, and has taken the folder away.
        Err(_) if sealed_path(folder).exists() => Ok(()),
        outcome => outcome,
    }
}

fn seal_and_remove(folder: &Path) -> Result<()> {
    let live = LiveFolder::read(folder)?;
    let (mut run, blocks_end, is_complete) = read_run(folder, live.header)?;
    let aside = folder.with_extension("damaged");
    let writer = if run.header.setup.pytorch.is_some() { "recorder" } else { "kernel" };
    let kept = format!("; some events may be unreadable, so its folder is kept as {}", aside.display());
    (run.state, run.reason) =
        (State::Crashed, Some(format!("its {writer} died{}", if is_complete { "" } else { &kept })));
    let ending = fs::read(folder.join(ENDING_FILE)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let is_complete = is_complete || ending.is_some();
    if let Some(ending) = ending {
        apply_ending(&mut run, ending);
    }
    // The folder is removed only after the run is sealed. So if it is not sealed yet, all that was read was whole.
    if sealed_path(folder).exists() {
        return Ok(());
    }
    seal_copy(folder, run, blocks_end).context("seal", folder)?;
    if let Some(address) =
        live.address.filter(|address| socket_dir().is_ok_and(|own| address.socket.parent() == Some(&own)))
    {
        let _ = fs::remove_file(address.socket);
    }
    if is_complete {
        // The first attempt fails if another process begins its copy meanwhile.
        let _ = fs::remove_dir_all(folder).or_else(|_| fs::remove_dir_all(folder));
    } else {
        let _ = fs::rename(folder, aside);
    }
    Ok(())
}

/// Returns the run, the offset at which its blocks end, and whether every update could be read.
fn read_run(folder: &Path, header: Header) -> Result<(Run, u64, bool)> {
    let open = |path: &Path| File::open(path).context("open", path);
    let has_sled = folder.join(sled_folder::SNAPSHOT_FILE).exists();
    let path = folder.join(if has_sled { sled_folder::SNAPSHOT_FILE } else { LOG_FILE });
    let mut log = FrameReader::new(BufReader::new(open(&path)?), &path);
    let Snapshot { contents, blocks_end, next_update } = log.snapshot()?;
    let blocks = folder.join(BLOCKS_FILE);
    let mut run = Run::from_snapshot(header, contents, BlockReader::new(open(&blocks)?, &blocks));
    let is_complete = if has_sled {
        sled_folder::apply_updates(folder, next_update, &mut run)?
    } else {
        apply_updates(&mut log, &mut run).context("read", &path)?
    };
    Ok((run, blocks_end, is_complete))
}

/// Applies the log's updates up to the first that is cut short or damaged, and says whether those were all.
fn apply_updates(log: &mut FrameReader<impl BufRead>, run: &mut Run) -> io::Result<bool> {
    while !log.bytes.fill_buf()?.is_empty() {
        let Ok(Frame::Update(update)) = log.frame() else { return Ok(false) };
        run.apply(update);
    }
    Ok(true)
}

/// The copy is made inside the folder, so that one that is interrupted is removed with that.
fn seal_copy(folder: &Path, mut run: Run, blocks_end: u64) -> io::Result<()> {
    let blocks = folder.join(BLOCKS_FILE);
    let mut copy = temp_file_beside(&blocks, 0o600)?;
    io::copy(&mut File::open(&blocks)?.take(blocks_end), copy.as_file_mut())?;
    Archive::reopen(copy.as_file().try_clone()?, &blocks, blocks_end)?.seal(&mut run, copy.path(), &sealed_path(folder))
}

/// Gives the run its recorded ending, and counts the points that the full disk lost.
fn apply_ending(run: &mut Run, ending: UnsealedEnding) {
    let missing = ending.points.saturating_sub(run.point_count());
    let steps = format!("it took {} steps, of which {} were written", count(ending.steps), count(run.steps()));
    let full = (missing > run.missing_events()).then(|| format!("the store's disk was full as it ended: {steps}"));
    let reasons: Vec<_> = ending.reason.into_iter().chain(full).collect();
    run.contents.missing_events = missing;
    run.state = ending.state;
    run.reason = Some(reasons.join("; ")).filter(|reason| !reason.is_empty());
}
