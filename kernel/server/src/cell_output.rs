//! A cell's output and errors, independent of the Jupyter messages that carry them.

use std::collections::BTreeMap;

/// Maps each MIME type to the same content in that format.
pub(crate) type MimeBundle = BTreeMap<String, String>;

pub(crate) fn plain_text(text: impl Into<String>) -> MimeBundle {
    MimeBundle::from([("text/plain".to_owned(), text.into())])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq)]
pub(crate) enum CellOutput {
    Text(Stream, String),
    Display(MimeBundle),
    /// The value of the cell's final expression.
    Value(MimeBundle),
    /// A line that is redrawn in place, and whether it is complete.
    Progress(DisplayUpdate, String, bool),
    /// A plot that is redrawn in place. A terminal leaves it out, since it has the dashboard.
    Plot(DisplayUpdate, MimeBundle),
    RunStarted {
        id: String,
        name: String,
    },
}

pub(crate) type Sink<'a> = &'a mut dyn FnMut(CellOutput);

/// A client sees a variant's name as the error's `ename`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub(crate) enum ErrorKind {
    CommandError,
    CompileError,
    /// The cell's own code gave an error.
    Error,
    Interrupted,
    KernelError,
    NotRestored,
    Panic,
    RankLost,
}

#[derive(Clone, Debug)]
pub(crate) struct CellError {
    pub(crate) kind: ErrorKind,
    /// The first line must make sense alone, since some clients show only that.
    pub(crate) text: String,
}

impl CellError {
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }

    pub(crate) fn command(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::CommandError, text)
    }

    pub(crate) fn interrupted(text: impl Into<String>) -> Self {
        Self::new(ErrorKind::Interrupted, text)
    }
}

impl From<anyhow::Error> for CellError {
    fn from(error: anyhow::Error) -> Self {
        Self::new(ErrorKind::KernelError, format!("{error:#}"))
    }
}

pub(crate) fn bar(done: u64, total: u64) -> String {
    const WIDTH: usize = 20;
    let filled = (WIDTH as f64 * done as f64 / total.max(1) as f64).min(WIDTH as f64) as usize;
    format!("[{}{}]", "#".repeat(filled), "-".repeat(WIDTH - filled))
}

pub(crate) fn stdout_text(text: impl Into<String>) -> CellOutput {
    CellOutput::Text(Stream::Stdout, text.into())
}

pub(crate) fn stderr_text(text: impl Into<String>) -> CellOutput {
    CellOutput::Text(Stream::Stderr, text.into())
}

/// Names a place in a cell's output that can be redrawn, like IPython's `DisplayHandle`.
#[derive(Clone, Default)]
pub(crate) struct DisplayHandle {
    id: Option<String>,
    has_a_place: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct DisplayUpdate {
    pub(crate) id: String,
    pub(crate) is_first: bool,
}

impl DisplayHandle {
    pub(crate) fn progress(&mut self, line: String, is_complete: bool) -> CellOutput {
        CellOutput::Progress(self.next_update(), line, is_complete)
    }

    pub(crate) fn plot(&mut self, bundle: MimeBundle) -> CellOutput {
        CellOutput::Plot(self.next_update(), bundle)
    }

    /// Gives the display another place, in the running cell, at its next update. Later updates redraw both.
    pub(crate) fn show_again(&mut self) {
        self.has_a_place = false;
    }

    fn next_update(&mut self) -> DisplayUpdate {
        let is_first = !std::mem::replace(&mut self.has_a_place, true);
        DisplayUpdate { id: self.id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string()).clone(), is_first }
    }
}
