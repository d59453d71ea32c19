//! What a cell shows, apart from how a client is told.

use std::collections::BTreeMap;

/// One thing in several forms, by MIME type.
pub(crate) type Forms = BTreeMap<String, String>;

pub(crate) fn plain(text: impl Into<String>) -> Forms {
    Forms::from([("text/plain".to_owned(), text.into())])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Shown {
    Text(Stream, String),
    Display(Forms),
    /// The value of the cell's final expression.
    Value(Forms),
    /// A line that is redrawn in place each time its `id` comes again.
    Progress {
        id: String,
        first: bool,
        line: String,
        complete: bool,
    },
    /// Like `Progress`, but a terminal has the dashboard for this.
    Plot {
        id: String,
        first: bool,
        forms: Forms,
    },
    RunStarted {
        id: String,
        name: String,
    },
}

pub(crate) type Sink<'a> = &'a mut dyn FnMut(Shown);

#[derive(Debug)]
pub(crate) struct CellError {
    pub(crate) kind: &'static str,
    /// Its first line stands for the whole where there is room for one.
    pub(crate) text: String,
}

impl CellError {
    pub(crate) fn new(kind: &'static str, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }

    pub(crate) fn command(text: impl Into<String>) -> Self {
        Self::new("CommandError", text)
    }

    pub(crate) fn interrupted(text: impl Into<String>) -> Self {
        Self::new("Interrupted", text)
    }
}

impl From<anyhow::Error> for CellError {
    fn from(error: anyhow::Error) -> Self {
        Self::new("KernelError", format!("{error:#}"))
    }
}

pub(crate) fn bar(done: u64, total: u64) -> String {
    const WIDTH: usize = 20;
    let filled = (WIDTH as f64 * done as f64 / total.max(1) as f64).min(WIDTH as f64) as usize;
    format!("[{}{}]", "#".repeat(filled), "-".repeat(WIDTH - filled))
}

pub(crate) fn aside(text: impl Into<String>) -> Shown {
    Shown::Text(Stream::Stderr, text.into())
}

/// A place in a cell's output, which is filled once and then updated.
#[derive(Clone, Default)]
pub(crate) struct Slot {
    id: Option<String>,
}

impl Slot {
    pub(crate) fn progress(&mut self, line: String, complete: bool) -> Shown {
        let (id, first) = self.claim();
        Shown::Progress { id, first, line, complete }
    }

    pub(crate) fn plot(&mut self, forms: Forms) -> Shown {
        let (id, first) = self.claim();
        Shown::Plot { id, first, forms }
    }

    fn claim(&mut self) -> (String, bool) {
        let first = self.id.is_none();
        (self.id.get_or_insert_with(|| uuid::Uuid::new_v4().to_string()).clone(), first)
    }
}
