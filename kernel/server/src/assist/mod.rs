//! Completes and describes what is at the cursor.
//!
//! rust-analyzer is slow to start and cannot be asked while a cell runs, so a list of known names is the fallback.

mod completeness;

pub(crate) use completeness::{Completeness, completeness};

use crate::cell_output::{MimeBundle, plain_text};
use crate::compiler::{AnalyzerQuery, AnalyzerReply, Completion};
use crate::names::{Names, is_in_word, open_call, word_start};
use crate::session::commands;
use crate::source::without_commands;

/// The methods that notebooks call most, in the order in which they are offered.
const COMMON: &str = "new builder run evaluate run_until step steps predict forward data optimizer loss build name schedule \
    checkpoints global_batch shuffle split_at log params save load freeze get dims to_dtype reshape matmul sum mean mean_all \
    to_scalar to_vec1 all_reduce all_gather broadcast barrier len";

/// Sends a query to rust-analyzer. It gives `None` if rust-analyzer cannot be asked.
pub(crate) type Analyzer<'a> = &'a mut dyn FnMut(AnalyzerQuery) -> Option<AnalyzerReply>;

/// Gives the completions, and the byte offset from which each replaces the text up to `cursor`.
pub(crate) fn complete(text: &str, cursor: usize, names: &Names, analyzer: Analyzer<'_>) -> (usize, Vec<Completion>) {
    // Commands are blanked, because evcxr would carry out a `:dep` that it saw.
    let code = without_commands(text);
    let (start, mut found) = if let Some(line) = command_line_until(text, &code, cursor) {
        let word = line.rsplit(' ').next().unwrap_or_default();
        let matching = commands::choices(line, word).into_iter().filter(|choice| choice.starts_with(word));
        (cursor - word.len(), matching.map(|text| Completion { text: text.to_owned(), kind: "magic" }).collect())
    } else {
        let start = word_start(&code, cursor);
        let (before, begun) = (&code[..start], &code[start..cursor]);
        let is_member = before.trim_end().ends_with(['.', ':']);
        // All the members are asked for, since only together do they show whose they are.
        let query = if is_member {
            AnalyzerQuery::Complete(format!("{before}{}", &code[cursor..]), start)
        } else {
            AnalyzerQuery::Complete(code.clone(), cursor)
        };
        let mut found = match analyzer(query) {
            Some(AnalyzerReply::Completions(found)) if !found.is_empty() => found,
            _ => names.after(before).map(|entry| Completion { text: entry.name.clone(), kind: entry.kind }).collect(),
        };
        if is_member {
            names.hide_private(before, &mut found);
        }
        found.retain(|it| it.text.starts_with(begun));
        (start, found)
    };
    // The common names come first, and those of blanket traits, such as `try_into`, come last.
    let place = |name: &str| COMMON.split_whitespace().position(|common| common == name).unwrap_or(usize::MAX);
    found.sort_by_cached_key(|it| {
        (place(&it.text), it.kind == "function" && !names.is_declared(&it.text), it.text.clone())
    });
    found.dedup_by(|a, b| a.text == b.text);
    (start, found)
}

/// Describes the name at the cursor, or else the function whose brackets it is in.
pub(crate) fn inspect(text: &str, cursor: usize, names: &Names, analyzer: Analyzer<'_>) -> Option<MimeBundle> {
    let code = without_commands(text);
    if let Some(line) = command_line_until(text, &code, cursor) {
        return commands::help_for(text[cursor - line.len()..].split_whitespace().next()?).map(plain_text);
    }
    let word_end = code[cursor..].find(|c| !is_in_word(c)).map_or(code.len(), |length| cursor + length);
    let is_name = code[word_start(&code, word_end)..word_end].starts_with(|c: char| !c.is_numeric());
    let end = if is_name { word_end } else { open_call(&code[..cursor])? };
    let start = word_start(&code, end);
    // evcxr finds a method only before a bracket.
    let bracket = if code[..start].trim_end().ends_with('.') { "(" } else { "" };
    match analyzer(AnalyzerQuery::Describe(format!("{}{bracket}", &code[..end]))) {
        Some(AnalyzerReply::Description(bundle)) => Some(bundle),
        _ => names
            .after(&code[..start])
            .find(|entry| entry.name == code[start..end])
            .map(|entry| plain_text(&entry.about)),
    }
}

fn command_line_until<'a>(text: &'a str, code: &str, cursor: usize) -> Option<&'a str> {
    let line = text[..cursor].rsplit('\n').next()?.trim_start();
    (line.as_bytes() != &code.as_bytes()[cursor - line.len()..cursor]).then_some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names() -> Names {
        let variables = [("trainer", "rankbook::prelude::Trainer"), ("état", "i32")];
        let variables = variables.map(|(name, of)| (name.to_owned(), of.to_owned()));
        Names::new(variables.into(), [("twice", "fn twice(x: u8) -> u8 { x * 2 }")].into_iter(), Vec::new())
    }

    #[test]
    fn known_names_complete_with_no_analyzer() {
        for (text, start, expected) in [
            (":re", 0, &[":recover", ":restart", ":resume", ":rewind"][..]),
            ("// é\n :ranks 2 --backend n", 26, &["nccl"]),
            (":ranks 2 --l", 9, &["--launcher"]),
            (":step\nlet a = t", 14, &["trainer", "twice"]),
            ("ét", 0, &["état"]),
            ("trainer.ste", 8, &["step", "steps"]),
            ("Precision::F", 11, &["F16", "F32"]),
            ("datasets::d", 10, &["digits"]),
            ("world().all_g", 8, &["all_gather", "all_gather_with"]),
            ("Checkp", 0, &["Checkpointed", "Checkpoints"]),
            ("overflow_o", 0, &[]),
            ("trainer.cor", 8, &[]),
            ("Trainer::builder(&params).name(\"a\")\n.optimizer_f", 37, &["optimizer_for"]),
            ("unknown().ru", 10, &[]),
        ] {
            let (from, found) = complete(text, text.len(), &names(), &mut |_| None);
            let texts: Vec<_> = found.iter().map(|found| &*found.text).collect();
            assert_eq!((from, texts), (start, expected.into()), "{text}");
        }
    }

    #[test]
    fn known_names_are_described_with_no_analyzer() {
        for (before, after, expected) in [
            (":st", "ep 3", ":step [N]        take N steps"),
            ("ét", "at + 1", "état: i32"),
            ("twice((1), ", "", "fn twice(x: u8) -> u8"),
            ("trainer.run(30", "0)", "pub fn run(&self, steps: u64) -> Result<()>\n\nTakes `steps` more steps"),
        ] {
            let bundle = inspect(&format!("{before}{after}"), before.len(), &names(), &mut |_| None).unwrap();
            assert!(bundle["text/plain"].starts_with(expected), "{bundle:?}");
        }
        assert_eq!(inspect("1 + ", 4, &names(), &mut |_| None), None);
    }
}
