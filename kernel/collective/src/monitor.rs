//! What a waiting rank learns from outside, and what it shows of itself.
//!
//! The kernel knows when a rank has left a cell, so a wait for that rank ends with no time-out.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rankbook_events::Lane;

use crate::{Call, Error, Result};

/// Why a rank will make no more calls in this cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Finished,
    Failed,
    Lost,
    /// It is in another call, which waits for this rank.
    Deadlocked,
}

#[derive(Default)]
pub struct Monitor {
    broken: AtomicBool,
    /// Why it broke, if no call was there to be told.
    cause: Mutex<Option<Error>>,
    departed: Mutex<BTreeMap<usize, Departure>>,
    activity: Mutex<Activity>,
}

#[derive(Default)]
struct Activity {
    /// By lane.
    open: [Option<Stall>; 2],
    /// By lane: calls that have been made or started, and are not over.
    unfinished: [usize; 2],
    /// Whether the rank's own work is held up, as it is not by a call that it has only started.
    blocked: bool,
    calls: u64,
    /// The oldest call that is still on the device, and when it was made.
    on_device: Option<(Call, Instant)>,
}

/// A call that is under way.
#[derive(Clone, Debug)]
pub struct Stall {
    pub call: Call,
    pub since: Instant,
    /// Differs between any two calls of this rank.
    pub serial: u64,
    /// A rank of the world that has not entered the call, and how often it has been found absent.
    pub absent: Option<(usize, u64)>,
}

impl Monitor {
    pub fn note_departure(&self, rank: usize, departure: Departure) {
        lock(&self.departed).insert(rank, departure);
    }

    /// A new cell begins, in which every living rank takes part.
    pub fn begin_cell(&self) {
        lock(&self.departed).retain(|_, departure| *departure == Departure::Lost);
    }

    /// Ends this rank's calls, open and future, until the communicator is reset.
    pub fn abort(&self) {
        self.broken.store(true, Ordering::SeqCst);
    }

    /// Like [`Monitor::abort`], for a failure that is found after its call has returned. The next call gives it.
    pub fn abort_for(&self, cause: &Error) {
        *lock(&self.cause) = Some(cause.clone());
        self.abort();
    }

    /// Whether the communicator needs a reset.
    pub fn is_broken(&self) -> bool {
        self.broken.load(Ordering::SeqCst)
    }

    /// The call that this rank is in.
    pub fn open_call(&self) -> Option<Call> {
        let activity = lock(&self.activity);
        let on_host = activity.open.iter().flatten().map(|stall| &stall.call);
        on_host.chain(activity.on_device.iter().map(|(call, _)| call)).next().cloned()
    }

    /// The oldest call that is still on the device, and when it was made.
    pub fn on_device(&self) -> Option<(Call, Instant)> {
        lock(&self.activity).on_device.clone()
    }

    pub fn note_on_device(&self, oldest: Option<(&Call, Instant)>) {
        let known = &mut lock(&self.activity).on_device;
        if known.as_ref().map(|(_, since)| *since) != oldest.map(|(_, since)| since) {
            *known = oldest.map(|(call, since)| (call.clone(), since));
        }
    }

    /// The open call, if this rank can do nothing else until it is over.
    pub fn stall(&self) -> Option<Stall> {
        let activity = lock(&self.activity);
        let mut lanes = (0..2).filter(|&lane| activity.blocked && activity.unfinished[lane] > 0);
        lanes.next().filter(|_| lanes.next().is_none()).and_then(|lane| activity.open[lane].clone())
    }

    /// A backend calls this each time that it has looked for `rank` in a call, and found that it has not entered.
    pub(crate) fn note_absence(&self, lane: Lane, rank: usize) {
        if let Some(stall) = &mut lock(&self.activity).open[lane as usize] {
            stall.absent = Some((rank, stall.absent.map_or(1, |(_, looks)| looks + 1)));
        }
    }

    /// Fails if there is no point in waiting for `rank`, a rank of the world.
    ///
    /// A rank may do its part and then leave. So check first, then look for its part, and fail only if that is absent.
    pub fn check(&self, rank: usize, call: &Call) -> Result<()> {
        match lock(&self.departed).get(&rank) {
            Some(&departure) => Err(Error::PeerLeft { call: Box::new(call.clone()), rank, departure }),
            None if self.is_broken() => Err(Error::Aborted),
            None => Ok(()),
        }
    }

    /// Like [`Monitor::check`], for a wait that any rank could be holding up by breaking off an earlier call.
    pub fn check_all(&self, call: &Call) -> Result<()> {
        let broke_off =
            lock(&self.departed).iter().find(|(_, why)| **why != Departure::Finished).map(|(&rank, _)| rank);
        match broke_off {
            Some(rank) => self.check(rank, call),
            None if self.is_broken() => Err(Error::Aborted),
            None => Ok(()),
        }
    }

    pub(crate) fn cause(&self) -> Option<Error> {
        lock(&self.cause).clone()
    }

    pub(crate) fn mend(&self) {
        *lock(&self.cause) = None;
        self.broken.store(false, Ordering::SeqCst);
    }

    pub(crate) fn note_queued(&self, lane: Lane) {
        lock(&self.activity).unfinished[lane as usize] += 1;
    }

    pub(crate) fn note_opened(&self, lane: Lane, call: &Call, since: Instant) {
        let mut activity = lock(&self.activity);
        activity.calls += 1;
        activity.open[lane as usize] = Some(Stall { call: call.clone(), since, serial: activity.calls, absent: None });
    }

    pub(crate) fn note_over(&self, lane: Lane) {
        let mut activity = lock(&self.activity);
        activity.open[lane as usize] = None;
        activity.unfinished[lane as usize] -= 1;
    }

    pub(crate) fn while_blocked<T>(&self, wait: impl FnOnce() -> T) -> T {
        lock(&self.activity).blocked = true;
        let outcome = wait();
        lock(&self.activity).blocked = false;
        outcome
    }
}

/// A cell may panic at any point, and the next cell must still work.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
