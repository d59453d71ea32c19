//! Seals the run of a kernel that died.

use std::path::Path;
use std::{fs, io};

use super::{DATABASE, LiveFolder, open_database, sealed_path};
use crate::error::During;
use crate::format::{self, Frame, Reader, Tally};
use crate::{Result, State, socket_dir};

/// Seals the frames up to the first that is absent or damaged, as a crashed run, and removes the folder if
/// those were all.
///
/// sled rewrites a database as it opens it, and may panic on a damaged one. So this works on a copy, and a program
/// that must survive calls it in a child process.
pub fn salvage(folder: &Path) -> Result<()> {
    let live = LiveFolder::read(folder)?;
    let copy = tempfile::Builder::new()
        .prefix(".salvage-")
        .tempdir_in(folder.parent().unwrap_or(folder))
        .during("copy", folder)?;
    if folder.join(DATABASE).exists() {
        copy_tree(&folder.join(DATABASE), copy.path()).during("copy", folder)?;
    }
    let database = open_database(copy.path()).during("open", folder)?;
    // Two viewers may salvage at once, and the one that was slower may have copied half of a deleted folder.
    if sealed_path(folder).exists() {
        return Ok(());
    }
    let (aside, mut is_whole) = (folder.with_extension("damaged"), true);
    format::seal(&sealed_path(folder), &live.header, |out| {
        let mut tally = Tally::new(&live.header);
        while let Ok(Some(bytes)) = database.get(tally.event_frames.to_be_bytes())
            && let Ok(Frame::Events { rank, events }) = Reader::new(&*bytes, folder).frame()
        {
            out.write_all(&bytes)?;
            tally.count(rank, &events);
        }
        // sled opens a ruined database as an empty one, with no error.
        is_whole = tally.event_frames > 0 && database.range(tally.event_frames.to_be_bytes()..).next().is_none();
        let kept = format!("; some events may be unreadable, so its database is kept in {}", aside.display());
        Ok(tally.ending(State::Crashed, Some(format!("its kernel died{}", if is_whole { "" } else { &kept }))))
    })?;
    if let Some(address) =
        live.address.filter(|address| socket_dir().is_ok_and(|own| address.socket.parent() == Some(&own)))
    {
        let _ = fs::remove_file(address.socket);
    }
    let _ = if is_whole { fs::remove_dir_all(folder) } else { fs::rename(folder, aside) };
    Ok(())
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &target)
        } else {
            fs::copy(entry.path(), target).map(drop)
        }
    })
}
