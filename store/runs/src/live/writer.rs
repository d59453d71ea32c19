//! Records one run, and seals it.
//!
//! Invariant: while the disk fails, from the run's start to its end, the run is kept in memory up to a limit, and is
//! written when there is room again.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use rankbook_events::{Event, RunId, RunSetup};

use super::folder_writer::FolderWriter;
use super::steer::RequestSender;
use super::{ViewerRequest, sealed_path};
use crate::aggregator::Aggregator;
use crate::error::IoContext;
use crate::files::is_disk_full;
use crate::format::{self, Kind};
use crate::{Header, Result, Run, Series, State, Store, Update, socket_dir};

/// A snapshot is due after this many points, this many updates, or updates of this many bytes.
const SNAPSHOT_POINTS: usize = 2_000_000;
const SNAPSHOT_UPDATES: usize = 10_000;
const SNAPSHOT_BYTES: usize = 16 << 20;
/// While the disk fails, points beyond this many are dropped and counted.
const MAX_UNWRITTEN_POINTS: usize = 3_000_000;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Writer {
    store: Store,
    socket: PathBuf,
    aggregator: Aggregator,
    run: Run,
    /// This is `None` until the store has had room for the run's folder.
    disk: Option<FolderWriter>,
    request_sender: RequestSender,
    /// The number of points that were added since the last snapshot.
    unwritten_points: usize,
    /// The size of the updates since the last snapshot, which are kept in memory for viewers.
    logged_bytes: usize,
    /// When the disk last failed, if it has not worked since.
    failed_at: Option<Instant>,
    /// Whether the run has changed since the disk and the viewers last had all of it.
    is_behind: bool,
}

impl Writer {
    /// A full disk is not an error here. The next call that writes reports it.
    pub fn create(store: &Store, id: RunId, setup: RunSetup) -> Result<Self> {
        let run = Run::new(Header { id: id.to_string(), parent: None, started: chrono::Utc::now(), setup });
        let socket = socket_dir()?.join(format!("{id}.sock"));
        let request_sender = RequestSender::default();
        let disk = match FolderWriter::create(store, &run, &socket, &request_sender) {
            Err(error) if is_disk_full(&error) => None,
            disk => Some(disk.context("record a run in", store.path())?),
        };
        Ok(Self {
            store: store.clone(),
            socket,
            aggregator: Aggregator::new(&run.header.setup),
            run,
            is_behind: disk.is_none(),
            disk,
            request_sender,
            unwritten_points: 0,
            logged_bytes: 0,
            failed_at: None,
        })
    }

    /// Forwards viewers' commands for the run `id` to `requests`. Only the first call has an effect.
    pub fn send_requests_to(&mut self, id: RunId, requests: Sender<ViewerRequest>) {
        let _ = self.request_sender.set((id, requests));
    }

    pub fn run(&self) -> &Run {
        &self.run
    }

    /// Takes one rank's next events. After an error the run goes on, and this may be called again.
    pub fn append(&mut self, rank: u32, events: Vec<Event>) -> Result<()> {
        for event in &events {
            if let Event::Resumed(resumed) = event
                && let Some(unit) = self.store.entry(&resumed.parent).ok().and_then(|parent| parent.ending.loss_unit)
            {
                self.aggregator.inherit_loss_unit(unit);
            }
        }
        let update = self.aggregator.add_events(rank, events);
        if update.is_empty() { Ok(()) } else { self.record(update).context("record into", &self.folder()) }
    }

    /// Tries at once to write what a failed disk has not taken.
    pub fn catch_up(&mut self) -> Result<()> {
        if self.is_behind { self.take_snapshot().context("record into", &self.folder()) } else { Ok(()) }
    }

    /// Turns the run into one file. If that fails nothing is lost, and it may be called again.
    pub fn seal(&mut self, state: State, reason: Option<String>) -> Result<PathBuf> {
        self.run.apply(self.aggregator.finish());
        let folder = self.folder();
        let path = sealed_path(&folder);
        let (disk, run) = self.open_disk().context("write", &path)?;
        (run.state, run.reason) = (state, reason);
        let sealed = disk.seal(run).context("write", &path);
        // Viewers are served a live run until it is sealed.
        self.run.state = State::Live;
        sealed?;
        self.disk = None;
        let _ = std::fs::remove_dir_all(folder);
        Ok(path)
    }

    fn folder(&self) -> PathBuf {
        self.store.live_path(&self.run.header.id)
    }

    fn record(&mut self, update: Update) -> io::Result<()> {
        let frame = format::packed_frame(Kind::Update, &update)?;
        let has_facts = !update.facts.is_empty();
        self.unwritten_points += update.point_count();
        self.run.apply(update);
        let mut is_due = self.unwritten_points >= SNAPSHOT_POINTS;
        let mut is_logged = false;
        if let Some(disk) = &mut self.disk {
            is_logged = self.failed_at.is_none() && disk.log.append(&frame).is_ok();
            disk.next_update += 1;
            self.logged_bytes += frame.len();
            let summary = has_facts.then(|| Arc::new(self.run.summary()));
            disk.publisher.publish(|published| {
                published.updates.extend(is_logged.then(|| frame.into()));
                is_due |= published.updates.len() >= SNAPSHOT_UPDATES || self.logged_bytes >= SNAPSHOT_BYTES;
                if let Some(summary) = summary {
                    published.summary = summary;
                }
            });
        }
        self.is_behind |= !is_logged;
        if is_logged && !is_due || self.failed_at.is_some_and(|at| at.elapsed() < RETRY_INTERVAL) {
            return Ok(());
        }
        self.take_snapshot()
    }

    /// Takes a snapshot, which begins a new log. After a failure nothing is logged until one has been taken.
    fn take_snapshot(&mut self) -> io::Result<()> {
        let written = self.write_snapshot();
        self.logged_bytes = 0;
        self.is_behind = written.is_err();
        self.failed_at = written.is_err().then(Instant::now);
        written
    }

    fn write_snapshot(&mut self) -> io::Result<()> {
        let spilled = self.open_disk().and_then(|(disk, run)| disk.archive.spill(run, false));
        if spilled.is_ok() {
            self.unwritten_points = 0;
        } else if self.unwritten_points > MAX_UNWRITTEN_POINTS {
            let all = self.run.contents.series.values_mut().flatten();
            self.run.contents.missing_events += all.map(Series::drop_points_in_memory).sum::<usize>() as u64;
            self.unwritten_points = 0;
        }
        let Some(disk) = &mut self.disk else { return spilled };
        let frame = disk.publish_snapshot(&self.run)?;
        spilled.and_then(|()| disk.write_snapshot(&frame))
    }

    fn open_disk(&mut self) -> io::Result<(&mut FolderWriter, &mut Run)> {
        let create = || FolderWriter::create(&self.store, &self.run, &self.socket, &self.request_sender);
        let disk = self.disk.take().map_or_else(create, Ok)?;
        Ok((self.disk.insert(disk), &mut self.run))
    }
}
