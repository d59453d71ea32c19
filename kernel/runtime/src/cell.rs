//! The calls that the kernel inserts into a cell's code before compiling it. Notebooks must not call any of them.
#![doc(hidden)]

use std::fmt::Display;
use std::io::Write;
use std::panic::{Location, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rankbook_train::rank::journal;
use rankbook_wire::{FromRank, Value};

use crate::failure;
use crate::kernel_link::Link;

/// The link to the kernel, and its verdicts on whether to keep each cell's variables. A process is one rank.
static KERNEL: OnceLock<(Arc<Link>, Mutex<Receiver<bool>>)> = OnceLock::new();
static REACHED_END: AtomicBool = AtomicBool::new(false);

pub(crate) fn attach(link: Arc<Link>, verdicts: Receiver<bool>) {
    KERNEL.get_or_init(|| (link, Mutex::new(verdicts)));
}

/// Returns whether the last cell reached its end on this rank, and clears that flag.
pub(crate) fn take_reached_end() -> bool {
    REACHED_END.swap(false, SeqCst)
}

/// Runs before each statement, and records its line.
pub fn at(line: u32) {
    failure::note_statement(line);
    if let Err(error) = journal::before_statement() {
        failure::note_error(error.to_string(), None);
        abandon();
    }
}

/// Is `at` for statements inside `:on`. evcxr moves only outer statements to new lines, so the kernel tells them apart.
pub fn within(line: u32) {
    at(line);
}

pub fn is_chosen(ranks: &[usize]) -> bool {
    ranks.contains(&rankbook_train::prelude::rank())
}

/// Runs after the last statement. If the cell failed on another rank, this drops its new variables here too, so that
/// all ranks always have the same ones.
pub fn finish() {
    REACHED_END.store(true, SeqCst);
    let _ = std::io::stdout().flush();
    let keep = KERNEL.get().is_some_and(|(link, verdicts)| {
        link.send(&FromRank::CellEnded);
        verdicts.lock().recv() == Ok(true)
    });
    if !keep {
        abandon();
    }
}

/// Unwinds to evcxr's handler, without the panic hook.
fn abandon() -> ! {
    resume_unwind(Box::new(()))
}

/// Stands for `?` in a cell's own statements. evcxr would only print the error, and lose its line.
pub trait OrFailCell: Sized {
    #[track_caller]
    fn or_fail_cell(self) -> Self::Value
    where
        Self: Fallible,
        Self::Error: Display,
    {
        match self.into_result() {
            Ok(value) => value,
            Err(error) => {
                failure::note_error(error.to_string(), Some(Location::caller()));
                abandon()
            }
        }
    }

    /// With `note_error_line`, comes before a `?` in a function or a closure, which would lose the error's line.
    #[inline]
    fn before_try(self) -> Tried<Self> {
        Tried(self)
    }
}

impl<T> OrFailCell for T {}

/// The operand of a `?`. rustc takes its own method where that applies, and otherwise the one of `NoErrorToNote`.
pub struct Tried<T>(T);

impl<T, E: Display> Tried<Result<T, E>> {
    #[inline]
    #[track_caller]
    pub fn note_error_line(self) -> Result<T, E> {
        if let Err(error) = &self.0 {
            failure::note_returned(error, Location::caller());
        }
        self.0
    }
}

/// Lets through an `Option`, an error that has no text, and anything that rustc will refuse with its own message.
pub trait NoErrorToNote<T> {
    fn note_error_line(self) -> T;
}

impl<T> NoErrorToNote<T> for Tried<T> {
    #[inline]
    fn note_error_line(self) -> T {
        self.0
    }
}

#[diagnostic::on_unimplemented(
    message = "the `?` operator in a cell needs a `Result`, not `{Self}`",
    label = "this is not a `Result`",
    note = "an `Option` becomes one with `.ok_or(\"what is missing\")`"
)]
pub trait Fallible {
    type Value;
    type Error;

    fn into_result(self) -> Result<Self::Value, Self::Error>;
}

/// `E` has no bound because evcxr's rust-analyzer expands no derive macros. It could not prove a bound, and so would
/// not know the type of the value.
impl<T, E> Fallible for Result<T, E> {
    type Value = T;
    type Error = E;

    fn into_result(self) -> Self {
        self
    }
}

pub(crate) fn send_value(value: Value) {
    if let Some((link, _)) = KERNEL.get() {
        link.send(&FromRank::Value(value));
    }
}
