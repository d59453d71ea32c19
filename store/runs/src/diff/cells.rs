//! Finds the cells that only one of two runs has run. They are compared by their text, since their numbers may differ.

use std::collections::HashSet;

use crate::{NoteKind, Run};

pub(super) struct ChangedCell {
    pub(super) number: u64,
    /// The lines that no cell of the other run has, each with its number.
    pub(super) lines: Vec<(usize, String)>,
}

pub(super) fn changed(runs: [&Run; 2]) -> [Vec<ChangedCell>; 2] {
    let [a, b] = runs.map(|run| {
        Vec::from_iter(run.notes().filter_map(|note| match note.kind {
            NoteKind::Cell(number) | NoteKind::EarlierCell(number) => Some((number, note.text.trim_end())),
            _ => None,
        }))
    });
    [only_in(&a, &b), only_in(&b, &a)]
}

fn only_in(own: &[(u64, &str)], other: &[(u64, &str)]) -> Vec<ChangedCell> {
    let mut known = HashSet::<&str>::from_iter(other.iter().map(|(_, text)| *text));
    let known_lines = HashSet::<&str>::from_iter(known.iter().flat_map(|text| text.lines().map(str::trim)));
    let describe = |(number, text): &(u64, &str)| {
        let new =
            (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !known_lines.contains(line));
        ChangedCell { number: *number, lines: new.map(|(number, line)| (number, line.to_owned())).collect() }
    };
    own.iter().filter(|(_, text)| known.insert(text)).map(describe).collect()
}
