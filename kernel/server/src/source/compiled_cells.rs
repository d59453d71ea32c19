//! Remembers the cells that have run, to map compiled code back to them and to find what a new cell makes stale.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use rankbook_wire::{CellLines, GENERATED_FILE, Place};

use super::Cell;
use super::diagnostics::quote_line;
use super::rewrite::{Item, STATEMENT_MARK};

#[derive(Default)]
pub(crate) struct CompiledCells {
    /// The cells are in the order in which they ran.
    cells: Vec<Compilation>,
}

struct Compilation {
    number: u64,
    cell: Arc<Cell>,
    library: OsString,
    /// The parts of the library's generated file that the user wrote, each with the index of its cell.
    lines: Vec<(usize, CellLines)>,
}

impl CompiledCells {
    /// Returns where the user's lines are in `generated`, which has the cell's statements, the items of all cells, and
    /// evcxr's own code.
    pub(crate) fn add(&mut self, number: u64, cell: &Arc<Cell>, library: &Path, generated: &str) -> Vec<CellLines> {
        let library = library.file_name().unwrap_or_default().to_owned();
        let own = self.cells.len();
        self.cells.push(Compilation { number, cell: cell.clone(), library, lines: Vec::new() });
        let breaks = Vec::from_iter(generated.match_indices('\n').map(|(offset, _)| offset));
        let line_at = |offset: usize| breaks.partition_point(|at| *at < offset) as u32 + 1;

        let mut lines = Vec::new();
        for (index, run) in self.cells.iter().enumerate().rev() {
            for (item, offset) in run.cell.items.iter().filter_map(|item| Some((item, generated.find(&item.code)?))) {
                let generated = line_at(offset)..line_at(offset + item.code.len()) + 1;
                lines.push((index, CellLines { generated, cell: run.number, first_line: item.line }));
            }
        }
        // evcxr gives each statement a new line, so a statement begins on the line after its mark.
        let mut end = u32::MAX;
        for (offset, _) in generated.rmatch_indices(STATEMENT_MARK) {
            let start = line_at(offset) + 1;
            let statement = |first_line| (own, CellLines { generated: start..end, cell: number, first_line });
            lines.extend(statement_lines(&generated[offset..]).next().map(statement));
            end = start;
        }
        self.cells[own].lines.clone_from(&lines);
        lines.into_iter().map(|(_, lines)| lines).collect()
    }

    /// Each cell's functions, types and imports, in order.
    pub(crate) fn definitions(&self) -> Vec<String> {
        let texts = self.cells.iter().map(|run| run.cell.definitions());
        let mut all: Vec<String> = texts.filter(|text| !text.is_empty()).collect();
        all.dedup();
        all
    }

    /// The name and the text of each function, type and the like, the newest first.
    pub(crate) fn named_items(&self) -> impl Iterator<Item = (&str, &str)> {
        let items = self.cells.iter().rev().flat_map(|run| &run.cell.items);
        items.filter_map(|item| Some((item.name.as_deref()?, item.text.as_str())))
    }

    /// Points at where a failure was raised, and at the running cell's statement if that is elsewhere.
    pub(crate) fn quote_failure(&self, place: Option<&Place>, statement: Option<u32>) -> String {
        let raised = place.and_then(|place| self.locate(place));
        let mut text = match (raised, place) {
            (Some((run, line)), _) => quote_line("", run.number, &run.cell.text, line),
            (None, Some(place)) => format!(" --> {}:{}\n", place.file, place.line),
            (None, None) => String::new(),
        };
        if let Some((running, line)) = self.cells.last().zip(statement) {
            let next_statement = statement_lines(&running.cell.code).find(|&start| start > line).unwrap_or(u32::MAX);
            let is_in_statement =
                raised.is_some_and(|(run, at)| std::ptr::eq(run, running) && (line..next_statement).contains(&at));
            if !is_in_statement {
                let label = if text.is_empty() { "" } else { "called from " };
                text += &quote_line(label, running.number, &running.cell.text, line);
            }
        }
        text
    }

    /// The variables whose types `cell` changes, directly or through a field.
    ///
    /// evcxr notices only a change in the names of fields, and would read the old bytes as the new type.
    pub(crate) fn stale_variables<'a>(&self, cell: &'a Cell, variables: &BTreeMap<String, String>) -> Vec<String> {
        let items = self.cells.iter().flat_map(|run| &run.cell.items);
        let types: BTreeMap<&str, &str> =
            items.filter_map(|item| Some((item.type_name()?, item.text.as_str()))).collect();
        let redefined =
            |item: &'a Item| item.type_name().filter(|name| types.get(name).is_some_and(|old| *old != item.text));
        let mut changed: BTreeSet<&str> = cell.items.iter().filter_map(redefined).collect();
        while let Some((&name, _)) =
            types.iter().find(|(name, text)| !changed.contains(*name) && mentions(text, &changed))
        {
            changed.insert(name);
        }
        variables.iter().filter(|(_, type_name)| mentions(type_name, &changed)).map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn describe_place(&self, place: &Place) -> Option<String> {
        self.locate(place).map(|(run, line)| format!("cell {}, line {line}", run.number))
    }

    fn locate(&self, place: &Place) -> Option<(&Compilation, u32)> {
        let library = place.library.as_ref()?.file_name()?;
        let run = self.cells.iter().rfind(|run| run.library == library && place.file == GENERATED_FILE)?;
        run.lines.iter().find_map(|(index, lines)| Some((&self.cells[*index], lines.line_of(place.line)?)))
    }
}

fn statement_lines(code: &str) -> impl Iterator<Item = u32> {
    code.split(STATEMENT_MARK).skip(1).filter_map(|rest| rest.split(')').next()?.parse().ok())
}

fn mentions(code: &str, names: &BTreeSet<&str>) -> bool {
    code.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| names.contains(word))
}
