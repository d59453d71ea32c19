//! A notebook's state, and the running of its cells one after another.

pub(crate) mod commands;
mod failure;
mod journal;
mod orders;
mod pending_cell;
mod rank_lifecycle;
mod recovery;
mod rust_code;
mod training;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use rankbook_events::Break;

use crate::cell_output::{CellError, ErrorKind, Sink};
use crate::compiler::{AnalyzerQuery, AnalyzerReply, Compiler, Target};
use crate::names::Names;
use crate::ranks::RecordingOptions;
use crate::ranks::{LaunchConfig, Outcome, Ranks};
use crate::signals::Signals;
use crate::source::{Cell, CompiledCells};
use commands::{Role, split_commands};
use journal::Journal;
use pending_cell::PendingCell;
use recovery::Recovery;
use training::BackgroundTraining;

pub(crate) struct Session {
    recording: RecordingOptions,
    signals: Arc<Signals>,
    /// This comes from `--ranks`, which overrides `:ranks`.
    forced_size: Option<usize>,
    chosen: Option<LaunchConfig>,
    ranks: Option<Ranks>,
    compiler: Compiler,
    compiled_cells: CompiledCells,
    /// The number and the text of the cell that is running.
    running_cell: (u64, String),
    journal: Journal,
    /// This is set from when `:recover` has stopped the old ranks until the new ones have the model.
    recovery: Option<Recovery>,
    /// The cell that last lost a rank. It is forgotten once anything else trains or runs Rust.
    pending_cell: Option<PendingCell>,
    /// The step at which a restart was last refused, because it could not be saved.
    unsaved_step: Option<u64>,
    /// The `:dep` lines, in order.
    dependencies: Vec<String>,
    /// Whether the compiler is a new one, which has yet to be given the dependencies and items.
    needs_definitions: bool,
    background: Option<BackgroundTraining>,
    /// The breaks last as long as the ranks, and also through a recovery.
    breaks: Vec<Break>,
    /// For each variable that is gone, the reason and the cure.
    gone_variables: BTreeMap<String, String>,
}

impl Session {
    pub(crate) fn new(
        recording: RecordingOptions,
        forced_size: Option<usize>,
        private_dir: &Path,
        signals: Arc<Signals>,
    ) -> Self {
        Self {
            recording,
            signals,
            forced_size,
            chosen: None,
            ranks: None,
            compiler: Compiler::new(private_dir),
            compiled_cells: CompiledCells::default(),
            running_cell: Default::default(),
            journal: Journal::default(),
            recovery: None,
            pending_cell: None,
            unsaved_step: None,
            dependencies: Vec::new(),
            needs_definitions: false,
            background: None,
            breaks: Vec::new(),
            gone_variables: BTreeMap::new(),
        }
    }

    /// Starts the compiler in the background, for the target that the ranks will most likely need.
    pub(crate) fn warm_up(&mut self) {
        self.compiler.set_target(&Target::for_this_host());
    }

    /// `None` if the compiler is not ready, or has nothing to say.
    pub(crate) fn analyze(&mut self, query: AnalyzerQuery) -> Option<AnalyzerReply> {
        self.compiler.analyze(query)
    }

    pub(crate) fn names(&self) -> Names {
        Names::new(self.compiler.variables.clone(), self.compiled_cells.named_items(), self.compiler.library_files())
    }

    /// `number` names the cell in messages.
    pub(crate) fn execute(&mut self, text: &str, number: u64, show: Sink<'_>) -> Result<(), CellError> {
        self.signals.begin_cell();
        self.running_cell = (number, text.to_owned());
        let (commands, code) = split_commands(text).map_err(CellError::command)?;
        let mut chosen =
            commands.iter().filter_map(|command| if let Role::On(ranks) = &command.role { Some(ranks) } else { None });
        let cell = Arc::new(Cell::for_ranks(code, chosen.next().cloned()));
        if chosen.next().is_some() {
            return Err(CellError::command("a cell can have only one :on\nhelp: list the ranks, as in `:on 0,2-3`"));
        } else if cell.on.is_some() && cell.is_empty {
            return Err(CellError::command(":on chooses where Rust runs, but this cell has none"));
        }
        if let Some(line) = cell.returns_at {
            let help = "help: put the rest of the cell in an `else`, or stop it with an error and `?`";
            return Err(CellError::new(
                ErrorKind::CompileError,
                format!("line {line}: a cell cannot `return`\n{help}"),
            ));
        }
        pending_cell::run_cell(self, commands, cell, show)
    }

    fn steps(&self) -> u64 {
        self.ranks.as_ref().map_or(0, |ranks| ranks.steps)
    }

    fn require_survivors(&mut self, show: Sink<'_>) -> Result<(), CellError> {
        let (number, text) = self.running_cell.clone();
        let ranks = self.ranks(show)?;
        ranks.set_running_cell(number, &text);
        if ranks.lost().count() == ranks.size() {
            let help = "help: :recover starts new ones, from a checkpoint if there is one";
            return Err(CellError::new(ErrorKind::RankLost, format!("every rank is lost\n{help}")));
        }
        Ok(())
    }

    fn trainer_ranks(&mut self, show: Sink<'_>) -> Result<&mut Ranks, CellError> {
        self.require_survivors(show)?;
        let none = || CellError::command("there is no trainer yet\nhelp: build one with Trainer::builder(&params)");
        self.ranks.as_mut().filter(|ranks| ranks.has_trainer).ok_or_else(none)
    }

    fn check_outcome(&self, outcome: &Outcome) -> Result<(), CellError> {
        if outcome.succeeded() {
            return Ok(());
        }
        let mut error = failure::explain(outcome, &self.compiled_cells);
        error.text += &failure::what_survives(&Default::default(), self.ranks.as_ref());
        Err(error)
    }
}
