//! Completion and documentation, from the rust-analyzer inside evcxr.

use std::panic::{AssertUnwindSafe, catch_unwind};

use evcxr::CommandContext;

use crate::cell_output::MimeBundle;

pub(crate) enum AnalyzerQuery {
    /// Holds Rust with no commands, and the cursor's byte offset.
    Complete(String, usize),
    /// Holds Rust that ends in the name to describe.
    Describe(String),
}

pub(crate) enum AnalyzerReply {
    /// Each completion replaces the word before the cursor.
    Completions(Vec<Completion>),
    Description(MimeBundle),
}

pub(crate) struct Completion {
    pub(crate) text: String,
    /// One of JupyterLab's completion types, such as `function`.
    pub(crate) kind: &'static str,
}

/// Half-written code can make evcxr panic, which must not cost the notebook its variables.
pub(super) fn answer(evcxr: &mut CommandContext, query: AnalyzerQuery) -> Option<AnalyzerReply> {
    catch_unwind(AssertUnwindSafe(|| match query {
        AnalyzerQuery::Complete(code, cursor) => {
            let found = evcxr.completions(&code, cursor).ok()?;
            // A snippet would put made-up arguments into the cell, and evcxr's own names are not for users.
            let names = found.completions.into_iter().map(|completion| Completion {
                text: completion.code.chars().take_while(|c| c.is_alphanumeric() || "_#!".contains(*c)).collect(),
                kind: completion.kind,
            });
            let is_wanted = |name: &Completion| {
                !name.text.is_empty() && !name.text.starts_with("evcxr_") && name.text != "or_fail_cell"
            };
            Some(AnalyzerReply::Completions(names.filter(is_wanted).collect()))
        }
        AnalyzerQuery::Describe(code) => {
            let (text, html) = evcxr.hover_at(&code, code.len()).ok()?;
            let bundle = [("text/plain".to_owned(), text.trim().to_owned()), ("text/html".to_owned(), html)];
            (text != "No documentation found").then(|| AnalyzerReply::Description(bundle.into()))
        }
    }))
    .ok()?
}
