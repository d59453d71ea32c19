//! The names that a notebook had after its last cell, beside those of the prelude, of candle and of the standard library.

mod declarations;
mod prelude;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Once, OnceLock};

use crate::compiler::Completion;
use declarations::{Entry, FIELD, type_name};
use prelude::PRELUDE;

/// A list of completions is taken to be of a type if it has this share of that type's members, in percent.
const MATCHING_PERCENT: usize = 70;

#[derive(Default)]
pub(crate) struct Names {
    /// Maps each variable to its type.
    types: BTreeMap<String, String>,
    entries: Vec<Entry>,
    /// The files that declare other crates' types. There are none until the runtime has been built.
    library_files: Vec<PathBuf>,
}

impl Names {
    /// `items` has the names and the texts of functions and types.
    pub(crate) fn new<'a>(
        types: BTreeMap<String, String>,
        items: impl Iterator<Item = (&'a str, &'a str)>,
        library_files: Vec<PathBuf>,
    ) -> Self {
        let variables = types.iter().map(|(name, of)| Entry::top_level(name, "instance", format!("{name}: {of}")));
        let items = items.map(|(name, text)| {
            Entry::top_level(
                name,
                if name.starts_with(char::is_uppercase) { "class" } else { "function" },
                text.to_owned(),
            )
        });
        // JupyterLab waits only a second for completions, so the sources are read ahead of the first request.
        static READ_AHEAD: Once = Once::new();
        if !library_files.is_empty() {
            let files = library_files.clone();
            READ_AHEAD.call_once(|| drop(std::thread::spawn(move || PRELUDE.len() + libraries(&files).len())));
        }
        Self { entries: variables.chain(items).collect(), types, library_files }
    }

    fn all(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().chain(PRELUDE.iter()).chain(libraries(&self.library_files))
    }

    /// Gives the public names that can follow `code`.
    pub(crate) fn after<'a>(&'a self, code: &str) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let code = code.trim_end();
        let receiver = code.strip_suffix('.').filter(|rest| !rest.ends_with('.'));
        let owner = match receiver {
            Some(receiver) => Some(self.type_of(receiver).unwrap_or("_")),
            None => code.strip_suffix("::").map(last_word),
        };
        let (owner, has_receiver) = (owner.map(String::from), receiver.is_some());
        self.all().filter(move |entry| {
            let is_usable = if has_receiver {
                [FIELD, "method"].contains(&entry.kind)
            } else {
                entry.kind != FIELD || owner.is_none()
            };
            entry.is_public && entry.owner == owner && is_usable
        })
    }

    /// Works out the type of the expression that `code` ends with, if that is a variable or a chain of calls.
    fn type_of(&self, code: &str) -> Option<&str> {
        let code = code.trim_end().trim_end_matches('?');
        if let Some(call) = code.strip_suffix(')') {
            let function = &call[..open_call(call)?];
            let (before, name) = function.split_at(word_start(function, function.len()));
            return self.after(before).find(|entry| entry.name == name)?.returned_type();
        } else if code.ends_with("\"]") {
            return Some("Tensor");
        }
        let name = last_word(code);
        self.types.get(name).map(|of| type_name(of)).or((name == "batch").then_some("Batch"))
    }

    /// Takes what a cell cannot use out of everything that rust-analyzer offers after `code`.
    ///
    /// evcxr has it offer private members too. It does not say whose they are, so the type is recognised by its members.
    pub(crate) fn hide_private(&self, code: &str, offered: &mut Vec<Completion>) {
        let names = BTreeSet::from_iter(offered.iter().map(|it| it.text.as_str()));
        let path = code.trim_end().strip_suffix("::").map(last_word);
        let mut members = BTreeMap::<&str, Vec<&Entry>>::new();
        for entry in self.all().filter(|entry| path.is_some() || [FIELD, "method"].contains(&entry.kind)) {
            entry.owner.iter().for_each(|owner| members.entry(owner).or_default().push(entry));
        }
        members.retain(|owner, all| {
            let found = Vec::from_iter(all.iter().filter(|entry| names.contains(entry.name.as_str())));
            let has_field = |entry: &&&Entry| entry.kind == FIELD;
            let has_its_fields = found.iter().any(has_field) || !all.iter().any(|entry| has_field(&entry));
            path.map_or(
                found.len() > 1 && has_its_fields && found.len() * 100 >= all.len() * MATCHING_PERCENT,
                |path| path == *owner,
            )
        });
        let is_module = path.is_some_and(|path| !path.starts_with(char::is_uppercase)) && !members.is_empty();
        offered.retain(|it| {
            let is_same = |entry: &&&Entry| {
                entry.name == it.text && (path.is_some() || (entry.kind == FIELD) == (it.kind == FIELD))
            };
            let mut same = members.values().flatten().filter(is_same).peekable();
            // A module also offers what it imports.
            same.peek().is_none() && !is_module || same.any(|entry| entry.is_public)
        });
    }

    pub(crate) fn is_declared(&self, name: &str) -> bool {
        self.all().any(|entry| entry.is_public && entry.name == name)
    }

    /// Describes a type of the prelude, with a line for each of its functions.
    pub(crate) fn describe_type(&self, name: &str) -> Option<String> {
        let mut text =
            PRELUDE.iter().find(|it| it.owner.is_none() && it.name == name && it.kind == "class")?.about.clone() + "\n";
        for member in self.all().filter(|entry| entry.is_public && entry.belongs_to(name)) {
            let mut paragraphs =
                member.about.split("\n\n").map(|part| Vec::from_iter(part.split_whitespace()).join(" "));
            let signature = paragraphs.next().filter(|it| it.starts_with("pub ")).unwrap_or(member.name.clone());
            text += &format!("\n{}\n", signature.trim_start_matches("pub "));
            text.extend(paragraphs.next().map(|summary| format!("    {summary}\n")));
        }
        Some(text)
    }
}

fn libraries(files: &[PathBuf]) -> &'static [Entry] {
    static ENTRIES: OnceLock<Vec<Entry>> = OnceLock::new();
    let read = |path| declarations::entries(&declarations::parse(&std::fs::read(path).unwrap_or_default()), "");
    if files.is_empty() { &[] } else { ENTRIES.get_or_init(|| files.iter().flat_map(read).collect()) }
}

fn last_word(code: &str) -> &str {
    &code[word_start(code, code.len())..]
}

pub(crate) fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

pub(crate) fn word_start(code: &str, end: usize) -> usize {
    code[..end].trim_end_matches(is_in_word).len()
}

/// Finds the innermost parenthesis that is still open.
pub(crate) fn open_call(code: &str) -> Option<usize> {
    let mut depth = 0;
    code.rfind(|c| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth < 0
    })
}
