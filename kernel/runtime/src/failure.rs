//! Remembers why and where the current task failed.

use std::fmt::Display;
use std::panic::Location;

use parking_lot::Mutex;
use rankbook_train::rank::{Context, ErrorCause};
use rankbook_wire::{Failure, FailureKind, Place};

use crate::source_map;

const MAX_MESSAGE_BYTES: usize = 20_000;

static LAST_FAILURE: Mutex<Option<(FailureKind, String, Option<Place>)>> = Mutex::new(None);
/// The text of the last error that a function or a closure of a cell has returned, and the first line that returned it.
static RETURNED: Mutex<Option<(String, &'static Location<'static>)>> = Mutex::new(None);
static STATEMENT: Mutex<Option<u32>> = Mutex::new(None);

/// Records this thread's panics instead of printing them. Those of other threads are printed as usual.
pub(crate) fn catch_panics_of_this_thread() {
    let thread = std::thread::current().id();
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().id() != thread {
            return print(panic);
        }
        let message = panic.payload_as_str().unwrap_or("a panic with no message").to_owned();
        *LAST_FAILURE.lock() = Some((FailureKind::Panic, message, panic.location().map(source_map::place)));
    }));
}

pub(crate) fn note_error(message: String, location: Option<&Location<'_>>) {
    *LAST_FAILURE.lock() = Some((FailureKind::Error, message, location.map(source_map::place)));
}

#[cold]
pub(crate) fn note_returned(error: &dyn Display, location: &'static Location<'static>) {
    let message = error.to_string();
    let mut returned = RETURNED.lock();
    if !message.is_empty() && returned.as_ref().is_none_or(|(inner, _)| !message.contains(inner)) {
        *returned = Some((message, location));
    }
}

pub(crate) fn note_statement(line: u32) {
    *RETURNED.lock() = None;
    *STATEMENT.lock() = Some(line);
}

/// Returns the failure to report if the task has failed, and forgets it either way.
pub(crate) fn take(context: &Context) -> Failure {
    let unexplained = || (FailureKind::Error, "the cell returned before its last statement".to_owned(), None);
    let (mut kind, message, mut place) = LAST_FAILURE.lock().take().unwrap_or_else(unexplained);
    let mut deadlock = None;
    // The cell may have handled either error. Text is compared, as only that survives `unwrap` or a user's type.
    if let Some((_, location)) = RETURNED.lock().take().filter(|(returned, _)| message.contains(returned)) {
        place = Some(source_map::place(location));
    }
    if let Some(raised) = context.take_raised().filter(|raised| message.contains(&raised.message)) {
        kind = match raised.cause {
            ErrorCause::PeerFailed => FailureKind::PeerFailed,
            ErrorCause::Interrupted => FailureKind::Interrupted,
            ErrorCause::Deadlock(found) => {
                deadlock = Some(found);
                kind
            }
            ErrorCause::Other => kind,
        };
        place = Some(source_map::place(raised.caller)).filter(|caller| !caller.file.starts_with("kernel/")).or(place);
    }
    Failure { kind, message: shortened(message), deadlock, place, statement: STATEMENT.lock().take() }
}

/// Cuts out the middle of a long message, since the end may hold the help, or the right side of an `assert_eq!`.
fn shortened(message: String) -> String {
    if message.len() <= MAX_MESSAGE_BYTES {
        return message;
    }
    let start = message.floor_char_boundary(MAX_MESSAGE_BYTES / 2);
    let end = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
    format!("{} … ({} bytes are cut) … {}", &message[..start], end - start, &message[end..])
}
