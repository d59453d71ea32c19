//! What a waiting rank learns from outside, and what it shows of itself.
//!
//! The kernel knows when a rank has left a cell, so a wait for that rank ends with no time-out.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rankbook_events::Lane;

use crate::{Call, Error, Result};

/// Why a rank will make no more calls in this cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Finished,
    Failed,
    Lost,
}

#[derive(Default)]
pub struct Monitor {
    broken: AtomicBool,
    departed: Mutex<BTreeMap<usize, Departure>>,
    open_calls: Mutex<[Option<(Call, Instant)>; 2]>,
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

    /// Whether the communicator needs a reset.
    pub fn is_broken(&self) -> bool {
        self.broken.load(Ordering::SeqCst)
    }

    /// The call that this rank is in, and for how long.
    pub fn open_call(&self) -> Option<(Call, Duration)> {
        lock(&self.open_calls).iter().flatten().next().map(|(call, since)| (call.clone(), since.elapsed()))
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

    pub(crate) fn mend(&self) {
        self.broken.store(false, Ordering::SeqCst);
    }

    pub(crate) fn set_open_call(&self, lane: Lane, call: Option<(Call, Instant)>) {
        lock(&self.open_calls)[lane as usize] = call;
    }
}

/// A cell may panic at any point, and the next cell must still work.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
