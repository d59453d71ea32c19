//! A data file that knows how far it has been read.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use candle_core::Error;

use crate::{Result, refuse};

pub(super) struct DataFile {
    path: PathBuf,
    pub(super) bytes: Box<dyn BufRead + Send>,
    /// After any decompression.
    offset: u64,
    /// Where the last piece began.
    piece: u64,
}

impl DataFile {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
            std::io::Result::<Box<dyn BufRead + Send>>::Ok(match file.fill_buf()? {
                [0x1f, 0x8b, 8, ..] => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(file))),
                _ => Box::new(file),
            })
        };
        let bytes = open().or_else(|error| refuse!("cannot read {}: {error}", path.display()))?;
        Ok(Self { path: path.to_owned(), bytes, offset: 0, piece: 0 })
    }

    /// Fewer only at the end.
    pub(super) fn up_to(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count.min(1 << 20));
        self.piece = self.offset;
        self.bytes.by_ref().take(count as u64).read_to_end(&mut bytes).map_err(|error| self.fault(error))?;
        self.offset += bytes.len() as u64;
        Ok(bytes)
    }

    pub(super) fn exactly(&mut self, count: usize, what: &str) -> Result<Vec<u8>> {
        match self.up_to(count)? {
            bytes if bytes.len() == count => Ok(bytes),
            bytes => {
                Err(self.fault(format!("it is cut short: {what} needs {count} bytes, and {} are left", bytes.len())))
            }
        }
    }

    pub(super) fn is_at_its_end(&mut self) -> Result<bool> {
        self.piece = self.offset;
        self.bytes.fill_buf().map(<[u8]>::is_empty).map_err(|error| self.fault(error))
    }

    pub(super) fn fault(&self, what: impl Display) -> Error {
        Error::Msg(format!("{}: {what}", self.place()))
    }

    pub(super) fn place(&self) -> String {
        format!("{}, at byte {}", self.path.display(), self.piece)
    }
}

/// Absolute, since a cell may change the working folder. Each is tried now, and not in the middle of an epoch.
pub(super) fn in_order(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Vec<PathBuf>> {
    let checked = |path: &Path| DataFile::open(path).and_then(|_| Ok(std::path::absolute(path)?));
    let mut paths = paths.into_iter().map(|path| checked(path.as_ref())).collect::<Result<Vec<_>>>()?;
    if paths.is_empty() {
        refuse!("Records: no file is named, but it needs one or more");
    }
    paths.sort();
    Ok(paths)
}
