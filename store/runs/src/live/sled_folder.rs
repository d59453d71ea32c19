//! Reads the updates of a live folder from before the log, which kept them in a sled database.

use std::fs;
use std::io;
use std::path::Path;

use crate::error::IoContext;
use crate::format::{Frame, FrameReader};
use crate::{Result, Run, socket_dir};

/// Such a folder has this file in place of the log. It holds only the snapshot.
pub(super) const SNAPSHOT_FILE: &str = "snapshot";
const DATABASE: &str = "db";

/// Applies the updates from the number `next` up to the first that is absent or damaged. Says whether those were all.
///
/// sled rewrites a database as it opens it, and needs a lock. So this works on a copy, in a folder on a local disk.
pub(super) fn apply_updates(folder: &Path, mut next: u64, run: &mut Run) -> Result<bool> {
    let local = socket_dir()?;
    let copy = tempfile::Builder::new().prefix("salvage-").tempdir_in(&local).context("write into", &local)?;
    if folder.join(DATABASE).exists() {
        copy_tree(&folder.join(DATABASE), copy.path()).context("copy", folder)?;
    }
    // sled's default cache is 1 GiB.
    let database = sled::Config::new().path(copy.path()).cache_capacity(16 << 20).open().context("open", folder)?;
    while let Ok(Some(bytes)) = database.get(next.to_be_bytes())
        && let Ok(Frame::Update(update)) = FrameReader::new(&*bytes, folder).frame()
    {
        run.apply(update);
        next += 1;
    }
    // sled opens a ruined database as an empty one, with no error.
    Ok(next > 0 && database.range(next.to_be_bytes()..).next().is_none())
}

fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let target = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &target)?;
        } else {
            fs::copy(entry.path(), target)?;
        }
    }
    Ok(())
}
