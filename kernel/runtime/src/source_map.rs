//! Maps a caller's location in a compiled cell back to the line that the user wrote.

use std::collections::BTreeMap;
use std::panic::Location;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rankbook_wire::{CellLines, GENERATED_FILE, Place};

/// The lines of each loaded cell, by the file name of its library.
static LINES: Mutex<BTreeMap<PathBuf, Vec<CellLines>>> = Mutex::new(BTreeMap::new());

pub(crate) fn add(library: &Path, lines: Vec<CellLines>) {
    LINES.lock().insert(library.file_name().unwrap_or_default().into(), lines);
}

/// Returns `None` for a line of rankbook or of candle.
pub(crate) fn describe(location: &Location<'_>) -> Option<String> {
    let Place { library, file, line } = place(location);
    if file != GENERATED_FILE {
        return (!file.starts_with("kernel/")).then(|| format!("{file}:{line}"));
    }
    let describe = |lines: &CellLines| Some(format!("cell {}, line {}", lines.cell, lines.line_of(line)?));
    LINES.lock().get(&library?)?.iter().find_map(describe)
}

pub(crate) fn place(location: &Location<'_>) -> Place {
    Place {
        library: library_holding(location.file().as_ptr().addr()),
        file: location.file().to_owned(),
        line: location.line(),
    }
}

/// Returns only the file name: the folder differs between remote ranks, whose equal failures must compare equal.
fn library_holding(address: usize) -> Option<PathBuf> {
    std::fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|mapping| {
        let (start, end) = mapping.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&address).then_some(PathBuf::from(mapping.rsplit_once('/')?.1))
    })
}
