//! A notebook's state, and the running of its cells one after another.

mod code;
mod commands;
mod failure;
mod shell;
mod tables;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rankbook_runs::Store;

use crate::MAX_RANKS;
use crate::compiler::{Compiler, Starting};
use crate::ranks::{Layout, Ranks};
use crate::shown::{CellError, Sink};
use crate::signals::Signals;
use crate::source::{Cell, History, split_commands};

const DEFAULT_RANKS: usize = 2;

pub(crate) struct Session {
    private_dir: PathBuf,
    /// One of these two is set, unless the compiler failed to start. The next cell then tries again.
    starting: Option<Starting>,
    compiler: Option<Compiler>,
    state: State,
}

/// All but the compiler, so that it can be used while the compiler waits for a cell to run.
struct State {
    store: Store,
    signals: Arc<Signals>,
    /// From `--ranks`, which overrides `:ranks`.
    forced_size: Option<usize>,
    chosen: Option<Layout>,
    ranks: Option<Ranks>,
    history: History,
    dependencies: BTreeSet<String>,
}

impl Session {
    /// Begins to warm up at once, in the background.
    pub(crate) fn new(store: Store, forced_size: Option<usize>, private_dir: &Path, signals: Arc<Signals>) -> Self {
        let state = State {
            store,
            signals,
            forced_size,
            chosen: None,
            ranks: None,
            history: History::default(),
            dependencies: BTreeSet::new(),
        };
        Self {
            private_dir: private_dir.to_owned(),
            starting: Some(Starting::begin(private_dir)),
            compiler: None,
            state,
        }
    }

    /// `number` names the cell in messages.
    pub(crate) fn execute(&mut self, text: &str, number: u64, show: Sink<'_>) -> Result<(), CellError> {
        self.state.signals.begin_cell();
        let (commands, code) = split_commands(text).map_err(CellError::command)?;
        let cell = Arc::new(Cell::new(code));
        if let Some(line) = cell.returns_at {
            let help = "help: put the rest of the cell in an `else`, or stop it with an error and `?`";
            return Err(CellError::new("CompileError", format!("line {line}: a cell cannot `return`\n{help}")));
        }
        if commands.is_empty() && cell.is_empty {
            return Ok(());
        }
        let compiler = match self.compiler.take() {
            Some(compiler) => compiler,
            None => {
                let starting = self.starting.take().unwrap_or_else(|| Starting::begin(&self.private_dir));
                starting.finish(&self.state.signals, show).map_err(|(starting, error)| {
                    self.starting = starting;
                    error
                })?
            }
        };
        let compiler = self.compiler.insert(compiler);
        commands.into_iter().try_for_each(|command| self.state.obey(command, compiler, show))?;
        if cell.is_empty { Ok(()) } else { self.state.run_code(&cell, number, compiler, show) }
    }
}

impl State {
    /// The ranks, which are started when they are first needed.
    fn ranks(&mut self, compiler: &Compiler, show: Sink<'_>) -> Result<&mut Ranks, CellError> {
        let ranks = match self.ranks.take() {
            Some(ranks) => ranks,
            None => Ranks::start(self.layout()?, &compiler.runtime, &self.store, &self.signals, show)?,
        };
        Ok(self.ranks.insert(ranks))
    }

    fn layout(&self) -> Result<Layout, CellError> {
        Ok(Layout { size: self.size()?, launcher: self.chosen.as_ref().and_then(|chosen| chosen.launcher.clone()) })
    }

    fn size(&self) -> Result<usize, CellError> {
        let given = self.forced_size.or(self.chosen.as_ref().map(|chosen| chosen.size));
        match (given, std::env::var("RANKBOOK_RANKS").unwrap_or_default().trim()) {
            (Some(size), _) => Ok(size),
            (None, "") => Ok(DEFAULT_RANKS),
            (None, text) => text.parse().ok().filter(|size| (1..=MAX_RANKS).contains(size)).ok_or_else(|| {
                CellError::command(format!(
                    "RANKBOOK_RANKS is {text:?}, but it must be a number from 1 to {MAX_RANKS}\n\
                     help: `:ranks N` overrides it"
                ))
            }),
        }
    }
}
