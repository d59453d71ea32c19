//! A folder of runs: `ID.rkb` for a sealed one and `ID.live/` for one that is being recorded.
//!
//! A sealed file never changes, so a new name is kept beside it, in `ID.name`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use rankbook_events::{Action, Reply, check_run_name};

use crate::error::IoContext;
use crate::files::{is_disk_full, make_private, make_tree_private, temp_file_beside};
use crate::format::FrameReader;
use crate::live::{BLOCKS_FILE, LiveFolder, Request, WriterStatus};
use crate::remote::{Question, RemoteStore};
use crate::summary::Summary;
use crate::{Ending, Error, Header, Result, Run, RunReader, State, archive, salvage};

pub(crate) const SEALED: &str = "rkb";
const LIVE: &str = "live";
const NAME: &str = "name";
const DAMAGED: &str = "damaged";
/// A chain of resumed runs is drawn back this far.
const MAX_ANCESTORS: usize = 100;

#[derive(Clone, Debug)]
pub struct Store {
    path: PathBuf,
    salvager: Vec<OsString>,
    /// This is set if the store is on another host. Its runs can then only be viewed and steered.
    pub(crate) remote: Option<Arc<RemoteStore>>,
}

/// A run, without its series.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Entry {
    pub header: Header,
    pub ending: Ending,
    pub(crate) path: PathBuf,
}

#[derive(Debug, Default)]
pub struct Listing {
    /// The runs, the newest first.
    pub runs: Vec<Entry>,
    /// A run that cannot be read is reported here, so that it does not hide the others.
    pub unreadable: Vec<Error>,
}

impl Store {
    /// Opens a store, by default in the user's data folder. Nothing is created until a run is recorded.
    pub fn at(path: Option<PathBuf>) -> Result<Self> {
        let path = path.or_else(|| Some(dirs::data_dir()?.join("rankbook").join("runs"))).ok_or(Error::NoHome)?;
        let store =
            Self { path: std::path::absolute(&path).context("find", &path)?, salvager: Vec::new(), remote: None };
        store.make_private();
        Ok(store)
    }

    /// Makes the runs private, since they hold cells' text and output. So is the folder, if it holds nothing else.
    fn make_private(&self) {
        let Ok(entries) = std::fs::read_dir(&self.path) else { return };
        let is_own = |path: &PathBuf| {
            let (id, kind) = (path.file_stem().unwrap_or_default(), path.extension().unwrap_or_default());
            let is_id = id.len() == 12 && id.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit);
            let is_partial =
                [".partial-", ".starting-", ".salvage-"].iter().any(|it| id.to_string_lossy().starts_with(it));
            is_partial || is_id && [SEALED, LIVE, NAME, DAMAGED].iter().any(|own| kind == *own)
        };
        let (own, others): (Vec<_>, Vec<_>) = entries.flatten().map(|entry| entry.path()).partition(is_own);
        own.iter().for_each(|path| make_tree_private(path));
        if others.is_empty() {
            let _ = self.path.canonicalize().and_then(|folder| make_private(&folder));
        }
    }

    pub fn make_folder(&self) -> std::io::Result<()> {
        self.path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.path)
    }

    /// Opens the store of the host that `command`, such as `ssh HOST`, reaches. With no path it is the default one.
    pub fn via(command: &str, path: Option<&Path>) -> Result<Self> {
        let (remote, path) = RemoteStore::connect(command, path)?;
        Ok(Self { path, salvager: Vec::new(), remote: Some(Arc::new(remote)) })
    }

    /// Sends a command to a live run, and waits until the ranks have carried it out.
    pub fn steer(&self, id: &str, action: &Action) -> Result<Reply> {
        match &self.remote {
            Some(remote) => remote.ask(&Question::Steer(id.to_owned(), action.clone())),
            None => crate::live::steer(&self.entry(id)?, action),
        }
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
        if let Some(remote) = &self.remote {
            return remote.ids();
        }
        let entries = match std::fs::read_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeSet::new()),
            entries => entries.context("list", &self.path)?,
        };
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let id = |name: String| {
            name.rsplit_once('.').filter(|(_, kind)| [SEALED, LIVE].contains(kind)).map(|(id, _)| id.to_owned())
        };
        Ok(names.filter_map(id).collect())
    }

    pub fn list(&self) -> Result<Listing> {
        if let Some(remote) = &self.remote {
            return Ok(Listing { runs: remote.ask(&Question::List)?, unreadable: Vec::new() });
        }
        let mut listing = Listing::default();
        for id in self.ids()? {
            match self.entry(&id) {
                Ok(entry) => listing.runs.push(entry),
                // Another command has deleted it meanwhile.
                Err(_) if !self.path_of(&id, SEALED).exists() && !self.live_path(&id).join(BLOCKS_FILE).exists() => {}
                Err(error) => listing.unreadable.push(error),
            }
        }
        listing.runs.sort_by_key(|entry| std::cmp::Reverse(entry.header.started));
        Ok(listing)
    }

    /// Finds a run by its id, `latest`, its name (the newest of that name), the start of its id, or its file's path.
    pub fn find(&self, wanted: &str) -> Result<Entry> {
        if let Some(remote) = &self.remote {
            return remote.ask(&Question::Find(wanted.to_owned()));
        }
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
        let matching: Vec<_> = ids.into_iter().filter(|id| !wanted.is_empty() && id.starts_with(wanted)).collect();
        match matching.as_slice() {
            [id] => self.entry(id),
            [] if Path::new(wanted).is_file() || wanted.ends_with(".rkb") => sealed_entry(wanted.into()),
            [] if runs.is_empty() => {
                Err(unreadable.into_iter().next().unwrap_or(Error::NoRuns { store: self.path.clone() }))
            }
            [] => Err(Error::NoSuchRun { store: self.path.clone(), wanted: wanted.to_owned() }),
            _ => Err(Error::Ambiguous { wanted: wanted.to_owned(), ids: matching }),
        }
    }

    /// Reads a run as far as it has come. Every byte of a sealed run is checked first.
    pub fn load(&self, entry: &Entry) -> Result<Run> {
        if entry.ending.state != State::Live {
            archive::verify(&entry.path)?;
        }
        self.open(entry)
    }

    /// Like [`Store::load`], but adds the steps of the runs that this one continues from.
    pub fn load_with_ancestry(&self, entry: &Entry) -> Result<Run> {
        let mut run = self.load(entry)?;
        self.add_ancestry(&mut run).map(|()| run)
    }

    /// Like [`Store::load`], but damage is found only when a query meets it: see [`Run::check`].
    pub fn open(&self, entry: &Entry) -> Result<Run> {
        RunReader::new(self, entry).catch_up()
    }

    /// Gives a run the steps of its ancestors, as far as the store has them. Only a link that is down is an error.
    pub fn add_ancestry(&self, run: &mut Run) -> Result<()> {
        let mut chain: Vec<Run> = Vec::new();
        while let Some(id) = chain.last().unwrap_or(run).header.parent.as_ref().filter(|_| chain.len() < MAX_ANCESTORS)
        {
            match self.entry(id).and_then(|entry| self.open(&entry)) {
                Ok(parent) => chain.push(parent),
                Err(error @ Error::LinkDown { .. }) => return Err(error),
                Err(_) => break,
            }
        }
        let parent = chain.into_iter().rev().reduce(|older, mut younger| {
            younger.adopt_steps_of(older);
            younger
        });
        if let Some(parent) = parent {
            run.adopt_steps_of(parent);
        }
        Ok(())
    }

    pub fn rename(&self, entry: &Entry, name: &str) -> Result<()> {
        self.check_contains(entry)?;
        check_run_name(name).map_err(Error::Refused)?;
        let path = self.path_of(&entry.header.id, NAME);
        let partial = temp_file_beside(&path, 0o600).context("write", &path)?;
        std::fs::write(&partial, name).and_then(|()| Ok(partial.persist(&path).map(drop)?)).context("write", &path)
    }

    /// Deletes a run, and says whether it was still there, since another command may have deleted it.
    pub fn delete(&self, entry: &Entry) -> Result<bool> {
        self.check_contains(entry)?;
        if entry.ending.state == State::Live {
            return Err(Error::StillLive { id: entry.header.id.clone() });
        }
        match std::fs::remove_file(&entry.path).context("delete", &entry.path) {
            Err(error) if error.is_not_found() => return Ok(false),
            deleted => deleted?,
        }
        let _ = std::fs::remove_file(self.path_of(&entry.header.id, NAME));
        [DAMAGED, LIVE].iter().for_each(|kind| drop(std::fs::remove_dir_all(self.path_of(&entry.header.id, kind))));
        Ok(true)
    }

    /// Returns the entry of a run. If its writer has died, the run is sealed first.
    pub fn entry(&self, id: &str) -> Result<Entry> {
        if let Some(remote) = &self.remote {
            return remote.ask(&Question::Entry(id.to_owned()));
        }
        let mut entry = self.entry_as_recorded(id)?;
        if let Ok(name) = std::fs::read_to_string(self.path_of(id, NAME)) {
            entry.header.setup.name = name;
        }
        Ok(entry)
    }

    pub(crate) fn path_of(&self, id: &str, extension: &str) -> PathBuf {
        self.path.join(format!("{id}.{extension}"))
    }

    fn check_contains(&self, entry: &Entry) -> Result<()> {
        if [SEALED, LIVE].iter().any(|kind| self.path_of(&entry.header.id, kind) == entry.path) {
            return Ok(());
        }
        Err(Error::Refused(format!("{} is not in the store\nhelp: `rankbook import` adds it", entry.path.display())))
    }

    fn entry_as_recorded(&self, id: &str) -> Result<Entry> {
        let sealed = self.path_of(id, SEALED);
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
        self.path_of(id, LIVE)
    }

    fn live_entry(&self, id: &str) -> Result<Option<Entry>> {
        let live = LiveFolder::read(&self.live_path(id))?;
        let summary = match live.connect(Request::Summary) {
            WriterStatus::Dead => return self.salvage(&live.path).map(|()| None),
            WriterStatus::OutOfReach => None,
            WriterStatus::Connected(socket) => {
                let mut reader = FrameReader::new(socket, &live.path);
                reader.preamble().and_then(|_| reader.summary()).ok()
            }
        };
        let (header, ending) = summary.map_or((live.header, Ending::default()), |it| (it.header, it.ending));
        Ok(Some(Entry { header, ending, path: live.path }))
    }

    fn salvage(&self, folder: &Path) -> Result<()> {
        let Some((program, arguments)) = self.salvager.split_first() else { return salvage(folder) };
        let output = Command::new(program).args(arguments).arg(folder).stdin(Stdio::null()).output();
        let output = output.context("salvage", folder)?;
        if output.status.success() {
            return Ok(());
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        // The cause must be read from the child's output, since sled may have panicked with it in an older folder.
        let is_full = |code: i32| is_disk_full(&std::io::Error::from_raw_os_error(code));
        let codes =
            stderr.split("os error ").chain(stderr.split("code: ")).filter_map(|rest| rest.split([')', ',']).next());
        if codes.filter_map(|code| code.parse().ok()).any(is_full) {
            return Err(Error::NoRoom { path: folder.to_owned() });
        }
        let why = stderr.lines().find(|line| !line.is_empty()).map_or(output.status.to_string(), str::to_owned);
        Err(Error::Unsalvageable { path: folder.to_owned(), why })
    }
}

fn header_of_damaged(error: &Error) -> Option<Header> {
    let Error::Damaged { path, .. } = error else { return None };
    FrameReader::new(std::fs::File::open(path).ok()?, path).preamble().ok()
}

pub(crate) fn sealed_entry(path: PathBuf) -> Result<Entry> {
    let Summary { header, ending, .. } = archive::read_summary(&path)?;
    Ok(Entry { header, ending, path })
}
