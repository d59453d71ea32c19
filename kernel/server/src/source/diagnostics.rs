//! Messages that point into a cell, in the manner of rustc's.

use std::collections::BTreeMap;
use std::fmt::Write;

use evcxr::CompilationError;

use super::{Cell, undo_rewrites};

pub(super) fn quote_line(label: &str, number: u64, text: &str, line: u32) -> String {
    let quoted = text.lines().nth(line.saturating_sub(1) as usize).unwrap_or_default();
    format!(" --> {label}cell {number}, line {line}\n{line:>3} | {quoted}\n")
}

/// `gone` says why each variable of an earlier cell no longer exists.
pub(crate) fn render_compile_errors(
    errors: &[CompilationError],
    number: u64,
    cell: &Cell,
    gone: &BTreeMap<String, String>,
) -> String {
    let errors = errors.iter().filter(|error| error.level() != "warning");
    let mut rendered = Vec::from_iter(errors.map(|error| render(error, number, cell, gone)));
    rendered.dedup();
    undo_rewrites(rendered.join("\n").trim_end())
}

fn render(error: &CompilationError, number: u64, cell: &Cell, gone: &BTreeMap<String, String>) -> String {
    let mut text =
        format!("error{}: {}\n", error.code().map(|code| format!("[{code}]")).unwrap_or_default(), error.message());
    let mut labels: Vec<_> = error.spanned_messages().iter().filter_map(|label| Some((label.span?, label))).collect();
    labels.sort_by_key(|(span, label)| (!label.is_primary, span.start_line));
    let last_line = cell.text.trim_end().lines().count().max(1);
    let mut quoted = None;
    for (span, label) in labels {
        // A span past the end is in the statement that the kernel adds.
        let line = span.start_line.min(last_line);
        let source = cell.text.lines().nth(line - 1).unwrap_or_default();
        let column = |at: usize, column: usize| {
            if at == line { cell.original_column(line, column) } else { source.chars().count() + 1 }
        };
        let (start, end) = (column(span.start_line, span.start_column), column(span.end_line, span.end_column));
        if quoted.replace(line) != Some(line) {
            text += &quote_line("", number, &cell.text, line as u32);
        }
        let indent: String = source.chars().take(start - 1).map(|c| if c == '\t' { c } else { ' ' }).collect();
        let marks = if label.is_primary { "^" } else { "-" }.repeat(end.saturating_sub(start).max(1));
        let said = if label.label.starts_with("error: ") { "" } else { &label.label };
        let _ = writeln!(text, "{}", format!("    | {indent}{marks} {said}").trim_end());
    }
    if quoted.is_none()
        && error.is_from_user_code()
        && let Some(code) = error.json["spans"][0]["text"][0]["text"].as_str()
    {
        let _ = writeln!(text, " --> in code from an earlier cell\n    | {code}");
    }
    // rustc would suggest a similar name or an import, which misleads.
    let unknown =
        error.message().split('`').nth(1).filter(|_| matches!(error.code(), Some("E0423" | "E0425"))).map(String::from);
    if let Some(why) = unknown.and_then(|name| gone.get(&name)) {
        return text + &format!("help: {why}\n");
    }
    let children = error.json["children"].as_array().into_iter().flatten();
    let notes = children.filter(|child| child["level"] == "note" && child["spans"][0].is_null());
    // These two are about running rustc by hand.
    let is_useful = |note: &&str| !note.starts_with("the full name for the type") && !note.contains("`--verbose`");
    for note in notes.filter_map(|note| note["message"].as_str()).filter(is_useful) {
        let _ = writeln!(text, "note: {note}");
    }
    for help in error.help().into_iter().chain(error.evcxr_extra_hint().map(String::from)) {
        let _ = writeln!(text, "help: {}", help.replace("\n\n", ": ").trim_end_matches([':', ' ', '(']));
    }
    if error.code() == Some("E0618") {
        text += "help: a variable of an earlier cell may hide the function; rankbook::prelude::NAME still reaches it\n";
    }
    if text.contains("cannot infer type of the type parameter `E` declared on the enum `Result`") {
        text += "help: if this is in a closure, give it a return type, as in `|| -> Result<_> { .. }`\n";
    }
    if error.message().contains("found `:`") {
        text += "help: a command such as :step must come before the cell's first line of Rust\n";
    }
    text
}
