//! A folder of runs: `ID.rkb` for a sealed one and `ID.live/` for one that is being recorded.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::error::During;
use crate::format::{Frame, Reader, read_summary};
use crate::live::{Contact, LiveFolder, Request};
use crate::{Ending, Error, Header, Result, Run, Stream, salvage};

pub(crate) const SEALED: &str = "rkb";
const LIVE: &str = "live";

#[derive(Clone, Debug)]
pub struct Store {
    path: PathBuf,
    salvager: Vec<OsString>,
}

/// A run, without its events.
#[derive(Clone, Debug)]
pub struct Entry {
    pub header: Header,
    pub ending: Ending,
    pub(crate) path: PathBuf,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// Newest first.
    pub runs: Vec<Entry>,
    /// One run that cannot be read hides no other.
    pub unreadable: Vec<Error>,
}

impl Store {
    /// With no path, the store in the user's data folder. Nothing is created until a run is recorded.
    pub fn at(path: Option<PathBuf>) -> Result<Self> {
        let path = path.or_else(|| Some(dirs::data_dir()?.join("rankbook").join("runs"))).ok_or(Error::NoHome)?;
        Ok(Self { path: std::path::absolute(&path).during("find", &path)?, salvager: Vec::new() })
    }

    /// Salvages crashed runs in a child process: this command, with the run's folder added, must call [`salvage`].
    pub fn salvaging_with(self, command: Vec<OsString>) -> Self {
        Self { salvager: command, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The ids in the store, from the names of its files alone.
    pub fn ids(&self) -> Result<BTreeSet<String>> {
        let entries = match std::fs::read_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeSet::new()),
            entries => entries.during("list", &self.path)?,
        };
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let id = |name: String| {
            name.rsplit_once('.').filter(|(_, kind)| [SEALED, LIVE].contains(kind)).map(|(id, _)| id.to_owned())
        };
        Ok(names.filter_map(id).collect())
    }

    pub fn list(&self) -> Result<Listing> {
        let mut listing = Listing::default();
        for id in self.ids()? {
            match self.entry(&id) {
                Ok(entry) => listing.runs.push(entry),
                Err(error) => listing.unreadable.push(error),
            }
        }
        listing.runs.sort_by_key(|entry| std::cmp::Reverse(entry.header.started));
        Ok(listing)
    }

    /// Finds a run by its id, `latest`, its name (the newest of that name), the start of its id, or its file's path.
    pub fn find(&self, wanted: &str) -> Result<Entry> {
        let ids = self.ids()?;
        if ids.contains(wanted) {
            return self.entry(wanted);
        }
        let Listing { runs, mut unreadable } = self.list()?;
        let is_wanted = |header: &Header| [&header.setup.name, &header.id, "latest"].contains(&wanted);
        let found = runs.iter().find(|entry| is_wanted(&entry.header));
        // An older run must not stand in for a damaged one unnoticed.
        let is_better =
            |header: Header| is_wanted(&header) && found.is_none_or(|found| found.header.started < header.started);
        if let Some(index) = unreadable.iter().position(|error| header_of_damaged(error).is_some_and(is_better)) {
            return Err(unreadable.swap_remove(index));
        }
        if let Some(entry) = found {
            return Ok(entry.clone());
        }
        let begun: Vec<_> = ids.into_iter().filter(|id| !wanted.is_empty() && id.starts_with(wanted)).collect();
        match begun.as_slice() {
            [id] => self.entry(id),
            [] if Path::new(wanted).is_file() || wanted.ends_with(".rkb") => sealed_entry(wanted.into()),
            [] if runs.is_empty() => {
                Err(unreadable.into_iter().next().unwrap_or(Error::NoRuns { store: self.path.clone() }))
            }
            [] => Err(Error::NoSuchRun { store: self.path.clone(), wanted: wanted.to_owned() }),
            _ => Err(Error::Ambiguous { wanted: wanted.to_owned(), ids: begun }),
        }
    }

    /// All of a run, as far as it has come.
    pub fn load(&self, entry: &Entry) -> Result<Run> {
        Stream::open(self, entry)?.catch_up()
    }

    /// Seals the run first if its writer has died.
    pub fn entry(&self, id: &str) -> Result<Entry> {
        let sealed = self.path.join(format!("{id}.{SEALED}"));
        if sealed.exists() {
            return sealed_entry(sealed);
        }
        match self.live_entry(id) {
            Ok(Some(entry)) => Ok(entry),
            // The run may have been sealed in the meantime.
            Err(error) if !sealed.exists() => Err(error),
            _ => sealed_entry(sealed),
        }
    }

    pub(crate) fn live_path(&self, id: &str) -> PathBuf {
        self.path.join(format!("{id}.{LIVE}"))
    }

    fn live_entry(&self, id: &str) -> Result<Option<Entry>> {
        let live = LiveFolder::read(&self.live_path(id))?;
        let ending = match live.contact(Request::Summary) {
            Contact::Dead => return self.salvage(&live.path).map(|()| None),
            Contact::OutOfReach => None,
            Contact::Connected(socket) => {
                let mut reader = Reader::new(socket, &live.path);
                match reader.opening().and_then(|_| reader.frame()) {
                    Ok(Frame::Ending(progress)) => Some(progress),
                    _ => None,
                }
            }
        };
        Ok(Some(Entry { header: live.header, ending: ending.unwrap_or_else(Ending::of_new_run), path: live.path }))
    }

    fn salvage(&self, folder: &Path) -> Result<()> {
        let Some((program, arguments)) = self.salvager.split_first() else { return salvage(folder) };
        let output = Command::new(program)
            .args(arguments)
            .arg(folder)
            .stdin(Stdio::null())
            .output()
            .during("salvage", folder)?;
        if output.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let why = said.lines().find(|line| !line.is_empty()).map_or(output.status.to_string(), str::to_owned);
        Err(Error::Unsalvageable { path: folder.to_owned(), why })
    }
}

fn header_of_damaged(error: &Error) -> Option<Header> {
    let Error::Damaged { path, .. } = error else { return None };
    Reader::new(std::fs::File::open(path).ok()?, path).opening().ok()
}

fn sealed_entry(path: PathBuf) -> Result<Entry> {
    let (header, ending) = read_summary(&path)?;
    Ok(Entry { header, ending, path })
}
