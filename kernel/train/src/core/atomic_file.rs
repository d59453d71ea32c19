//! Writes a file so that a reader sees either the old one or the whole new one.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::{Result, refuse};

/// Makes a file beside `path`, which is deleted unless it is given to `replace`.
pub(crate) fn partial_file(path: &Path) -> Result<tempfile::NamedTempFile> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    std::fs::create_dir_all(folder)?;
    Ok(tempfile::Builder::new().suffix(".partial").make_in(folder, |path| File::create_new(path))?)
}

pub(crate) fn replace(file: tempfile::NamedTempFile, path: &Path) -> Result<()> {
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop).map_err(|it| it.error)?)
}

/// Replaces a file atomically, since several ranks may write the same one.
pub(crate) fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = partial_file(path).and_then(|mut file| {
        file.as_file_mut().write_all(bytes)?;
        replace(file, path)
    });
    written.or_else(|error| refuse!("cannot write {}: {error}", path.display()))
}
