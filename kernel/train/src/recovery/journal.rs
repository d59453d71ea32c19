//! What a cell learned from training, so that its replay takes the same branches and binds the same values.
//!
//! Only the cell's own calls are kept. One that is made inside another, as by a loss, is not made at all in a replay.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use candle_core::Error;
use rankbook_events::{RunId, Shaping};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::registry::{self, Birth};
use crate::Result;
use crate::context::Context;

/// For one cell on one rank. It holds about 15,000 calls of `step`, and any later ones replay with no figures.
const LIMIT_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Call {
    /// Not the user's: the trainers' counts as the cell begins, which `:step` and failed cells have changed too.
    Counts,
    Build,
    Resume,
    Step,
    Run,
    Evaluate,
    Checksum,
    Load,
    FindCheckpoint,
}

impl Call {
    fn shapes_the_run(self) -> bool {
        matches!(self, Self::Build | Self::Resume)
    }
}

type Memo = (Call, Result<Vec<u8>, String>);

/// What the kernel has kept of a cell that is to run again.
pub struct Replay {
    pub memos: Vec<u8>,
    /// For a cell that failed: it ends after this many shapings.
    pub stop_after: Option<usize>,
}

#[derive(Default)]
struct Journal {
    serial: u64,
    births: u64,
    is_in_call: bool,
    unsent: Vec<u8>,
    written_bytes: usize,
    /// `None` unless this is a replay.
    unread: Option<VecDeque<Memo>>,
    shapings_left: Option<usize>,
}

thread_local! {
    static OF_CELL: RefCell<Option<Journal>> = const { RefCell::new(None) };
}

pub fn begin_cell(serial: u64, replay: Option<Replay>) {
    Context::current().replaying.store(replay.is_some(), SeqCst);
    let shapings_left = replay.as_ref().and_then(|replay| replay.stop_after);
    let written_bytes = replay.as_ref().map_or(0, |replay| replay.memos.len());
    let unread = replay.map(|replay| {
        let (mut rest, mut memos) = (&replay.memos[..], VecDeque::new());
        while let Ok((memo, after)) = postcard::take_from_bytes(rest) {
            memos.push_back(memo);
            rest = after;
        }
        memos
    });
    OF_CELL.set(Some(Journal { serial, written_bytes, unread, shapings_left, ..Journal::default() }));

    let runs = registry::runs();
    match enter::<Vec<(RunId, (u64, u64))>>(Call::Counts) {
        Entered::Live(call) => drop(call.leave(Ok(runs.iter().map(|run| (run.first_id, run.counts())).collect()))),
        Entered::Replayed(all) => all.into_iter().flatten().for_each(|(id, counts)| {
            runs.iter().filter(|run| run.first_id == id).for_each(|run| run.set_counts(counts));
        }),
    }
}

/// Says whether the cell was a replay that ended where it was meant to, short of its last statement.
pub fn end_cell() -> bool {
    let (context, journal) = (Context::current(), OF_CELL.take().unwrap_or_default());
    context.replaying.store(false, SeqCst);
    if !journal.unsent.is_empty() {
        context.recorder.remember(journal.unsent, None);
    }
    journal.shapings_left == Some(0)
}

pub(crate) enum Entered<T> {
    /// What the call gave when the cell first ran.
    Replayed(Result<T>),
    /// The call must be made.
    Live(OpenCall<T>),
}

/// It is no closure, so that errors still name the caller's line.
pub(crate) struct OpenCall<T> {
    /// `None` unless it is a cell's own call.
    call: Option<Call>,
    outcome: std::marker::PhantomData<T>,
}

pub(crate) fn enter<T: DeserializeOwned>(call: Call) -> Entered<T> {
    let live = |call| Entered::Live(OpenCall { call, outcome: std::marker::PhantomData });
    OF_CELL.with_borrow_mut(|journal| {
        let Some(journal) = journal.as_mut().filter(|journal| !journal.is_in_call) else { return live(None) };
        match journal.unread.as_mut().and_then(|unread| take_memo(unread, call)) {
            Some((_, Ok(bytes))) => Entered::Replayed(postcard::from_bytes(&bytes).map_err(Error::wrap)),
            Some((_, Err(message))) => Entered::Replayed(Err(Error::Msg(message))),
            None => {
                journal.is_in_call = true;
                live(Some(call))
            }
        }
    })
}

/// A branch that depends on the weights may go another way in a replay. The calls that shape the run still pair.
fn take_memo(unread: &mut VecDeque<Memo>, call: Call) -> Option<Memo> {
    let next = unread.iter().position(|(kept, _)| !call.shapes_the_run() || kept.shapes_the_run())?;
    (unread[next].0 == call).then(|| unread.drain(..=next).next_back())?
}

impl<T: Serialize> OpenCall<T> {
    pub(crate) fn leave(self, outcome: Result<T>) -> Result<T> {
        let Some(call) = self.call else { return outcome };
        OF_CELL.with_borrow_mut(|journal| {
            let Some(journal) = journal.as_mut().filter(|journal| journal.unread.is_none()) else { return Ok(()) };
            if journal.written_bytes < LIMIT_BYTES || call.shapes_the_run() {
                let memo: Memo = match &outcome {
                    Ok(value) => (call, Ok(postcard::to_stdvec(value).map_err(Error::wrap)?)),
                    Err(error) => (call, Err(error.to_string())),
                };
                let bytes = postcard::to_stdvec(&memo).map_err(Error::wrap)?;
                journal.written_bytes += bytes.len();
                journal.unsent.extend(bytes);
            }
            Ok::<_, Error>(())
        })?;
        outcome
    }
}

impl<T> Drop for OpenCall<T> {
    fn drop(&mut self) {
        OF_CELL.with_borrow_mut(|journal| {
            journal.iter_mut().filter(|_| self.call.is_some()).for_each(|journal| journal.is_in_call = false);
        });
    }
}

/// The kernel hears of it at once, since the rank may not live to end the cell.
pub(crate) fn note_shaping(shaping: Shaping) {
    let must_stop = OF_CELL.with_borrow_mut(|journal| {
        let Some(journal) = journal.as_mut().filter(|journal| !journal.is_in_call) else { return false };
        if journal.unread.is_none() {
            Context::current().recorder.remember(std::mem::take(&mut journal.unsent), Some(shaping));
        }
        journal.shapings_left = journal.shapings_left.map(|left| left.saturating_sub(1));
        journal.shapings_left == Some(0)
    });
    if must_stop {
        std::panic::resume_unwind(Box::new(()));
    }
}

/// Whether the cell made more calls than were kept.
pub(crate) fn is_cut_short() -> bool {
    OF_CELL.with_borrow(|journal| journal.as_ref().is_some_and(|journal| journal.written_bytes >= LIMIT_BYTES))
}

pub(super) fn next_birth() -> Option<Birth> {
    OF_CELL.with_borrow_mut(|journal| {
        let journal = journal.as_mut().filter(|journal| !journal.is_in_call)?;
        journal.births += 1;
        Some((journal.serial, journal.births - 1))
    })
}
