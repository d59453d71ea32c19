//! Adds the calls of `rankbook::cell` to a cell's code, so that a rank can say where it failed and wait for the
//! others before it keeps any variable.

use std::ops::Range;

use ra_ap_syntax::ast::{self, HasName};
use ra_ap_syntax::{AstNode, Edition, SourceFile, SyntaxKind, SyntaxNode};
use rankbook_events::RankSet;

/// Begins the call that gives a statement's line.
pub(super) const STATEMENT_MARK: &str = "rankbook::cell::at(";
/// Begins that call for a statement inside `:on`.
const INNER_MARK: &str = "rankbook::cell::within(";
const TRY: &str = ".or_fail_cell()";
/// Comes before a `?` in a function or a closure.
const NOTE_ERROR: &str = ".before_try().note_error_line()";
/// A block often ends with a call of a layer, which has no `?`. Other calls may need the return type to be inferred.
const LAYER_CALLS: [&str; 2] = ["forward", "apply"];

/// Macros whose arguments are plain expressions, evaluated in place. A `?` in any other is left to evcxr.
const PLAIN_MACROS: [&str; 13] = [
    "assert",
    "assert_eq",
    "assert_ne",
    "dbg",
    "eprint",
    "eprintln",
    "format",
    "panic",
    "print",
    "println",
    "vec",
    "write",
    "writeln",
];

#[derive(Default)]
pub(crate) struct Cell {
    pub(crate) text: String,
    /// The rewritten text, which evcxr is given.
    pub(crate) code: String,
    /// The variables that the cell binds.
    pub(crate) bound: Vec<String>,
    pub(super) items: Vec<Item>,
    pub(crate) is_empty: bool,
    /// The line of a `return` that would leave the cell.
    pub(crate) returns_at: Option<usize>,
    /// The ranks that run it, if not all.
    pub(crate) on: Option<RankSet>,
    /// The edits are sorted by their position in `text`.
    edits: Vec<Edit>,
}

/// A function, type or the like. evcxr compiles it again with every later cell.
pub(super) struct Item {
    pub(super) text: String,
    /// The rewritten text.
    pub(super) code: String,
    pub(super) line: u32,
    pub(super) name: Option<String>,
    is_function: bool,
}

impl Item {
    /// Gives the item's name, if a variable's type can depend on it.
    pub(super) fn type_name(&self) -> Option<&str> {
        self.name.as_deref().filter(|_| !self.is_function)
    }
}

struct Edit {
    replaces: Range<usize>,
    text: String,
}

impl Cell {
    pub(crate) fn new(text: String) -> Self {
        Self::for_ranks(text, None)
    }

    pub(crate) fn for_ranks(text: String, on: Option<RankSet>) -> Self {
        let mut cell = Self { code: text.clone(), text, on, ..Self::default() };
        // Code that does not parse goes to rustc as it is, for the best message.
        let Some((body, prefix)) = parse_body("", &cell.text, "") else { return cell.restrict_to_ranks() };
        let nodes: Vec<SyntaxNode> = body.children().collect();
        cell.is_empty = nodes.is_empty();
        for node in &nodes {
            cell.add(node, prefix, Some(node) == nodes.last());
        }
        cell.code = cell.edited(0..cell.text.len(), 0);
        let mut cell = cell.restrict_to_ranks();
        cell.code.push_str("\nrankbook::cell::finish();");
        cell
    }

    /// Sorts the edits from the index `first` on, and applies them to this part of the text.
    fn edited(&mut self, part: Range<usize>, first: usize) -> String {
        self.edits[first..].sort_by_key(|edit| (edit.replaces.start, edit.replaces.end));
        let mut code = self.text[part.clone()].to_owned();
        for Edit { replaces, text } in self.edits[first..].iter().rev() {
            code.replace_range(replaces.start - part.start..replaces.end - part.start, text);
        }
        code
    }

    /// Under `:on` the code is a block, so whatever it binds or defines ends with it.
    fn restrict_to_ranks(mut self) -> Self {
        if let Some(ranks) = &self.on {
            let ranks = Vec::from_iter(ranks.iter());
            self.code = format!("{STATEMENT_MARK}1); if rankbook::cell::is_chosen(&{ranks:?}) {{ {}\n}}", self.code);
            (self.bound, self.items) = (Vec::new(), Vec::new());
        }
        self
    }

    /// Gives the code of the cell's functions, types and imports.
    pub(crate) fn definitions(&self) -> String {
        self.items.iter().map(|item| item.code.clone() + "\n").collect()
    }

    /// Maps a column of `code` back to a column of `text`. Both count characters from 1.
    pub(super) fn original_column(&self, line: usize, column: usize) -> usize {
        let start: usize = self.text.split_inclusive('\n').take(line - 1).map(str::len).sum();
        let line_text = self.text[start..].lines().next().unwrap_or_default();
        let mut added = 0;
        for edit in self.edits.iter().filter(|edit| (start..=start + line_text.len()).contains(&edit.replaces.start)) {
            let at = self.text[start..edit.replaces.start].chars().count() + 1;
            if column < at + added + edit.text.len() {
                return at.min(column - added);
            }
            added += edit.text.len() - edit.replaces.len();
        }
        column - added
    }

    fn add(&mut self, node: &SyntaxNode, prefix: usize, is_last: bool) {
        let span = span(node, prefix, 0);
        let line = self.text[..span.start].matches('\n').count() as u32 + 1;
        if ast::Item::can_cast(node.kind()) {
            let has_name = !matches!(node.kind(), SyntaxKind::STATIC | SyntaxKind::MACRO_DEF);
            let name = ast::AnyHasName::cast(node.clone()).filter(|_| has_name).and_then(|item| item.name());
            let name = name.map(|name| name.to_string());
            let is_function = node.kind() == SyntaxKind::FN;
            let first_edit = self.edits.len();
            self.rewrite_question_marks(node, prefix, 0, true);
            let code = self.edited(span.clone(), first_edit);
            self.items.push(Item { text: self.text[span].to_owned(), code, line, name, is_function });
            return;
        }
        if ast::Attr::can_cast(node.kind()) {
            return;
        }
        let pattern = ast::LetStmt::cast(node.clone()).and_then(|statement| statement.pat());
        let names = pattern.iter().flat_map(|pattern| pattern.syntax().descendants()).filter_map(ast::IdentPat::cast);
        self.bound.extend(names.filter_map(|name| Some(name.name()?.to_string())));

        let shows = is_last && ast::Expr::can_cast(node.kind());
        let mark = if self.on.is_some() { INNER_MARK } else { STATEMENT_MARK };
        let opening = format!("{mark}{line}); {}", if shows { "(&(" } else { "" });
        self.edits.push(Edit { replaces: span.start..span.start, text: opening });
        self.rewrite_question_marks(node, prefix, 0, false);
        if shows {
            self.edits.push(Edit { replaces: span.end..span.end, text: ")).evcxr_display();".to_owned() });
        }
    }

    /// `node` was parsed from the cell's text at the offset `origin`, with `prefix` bytes of wrapper before it. It
    /// `is_nested` if a `?` there leaves a function or a closure, and not the cell.
    fn rewrite_question_marks(&mut self, node: &SyntaxNode, prefix: usize, origin: usize, is_nested: bool) {
        // The added methods are not in scope in a module, and cannot be called in a `const fn`.
        if node.kind() == SyntaxKind::MODULE || ast::Fn::cast(node.clone()).is_some_and(|it| it.const_token().is_some())
        {
            return;
        }
        let is_nested = is_nested
            || ast::BlockExpr::cast(node.clone()).is_some_and(|block| block.async_token().is_some())
            || matches!(node.kind(), SyntaxKind::CLOSURE_EXPR | SyntaxKind::FN | SyntaxKind::IMPL);
        if node.kind() == SyntaxKind::RETURN_EXPR && !is_nested {
            self.returns_at.get_or_insert(self.text[..span(node, prefix, origin).start].matches('\n').count() + 1);
        }
        if node.kind() == SyntaxKind::TRY_EXPR {
            let at = span(node, prefix, origin).end - 1;
            let (replaces, text) = if is_nested { (at..at, NOTE_ERROR) } else { (at..at + 1, TRY) };
            self.edits.push(Edit { replaces, text: text.to_owned() });
        } else if is_nested && is_final_layer_call(node) {
            let end = span(node, prefix, origin).end;
            self.edits.push(Edit { replaces: end..end, text: NOTE_ERROR.to_owned() });
        }
        if let Some(call) = ast::MacroCall::cast(node.clone())
            && let Some(name) = call.path().and_then(|path| path.segment())
            && PLAIN_MACROS.contains(&name.to_string().as_str())
            && let Some(tokens) = call.token_tree()
        {
            let tokens = span(tokens.syntax(), prefix, origin);
            if let Some((arguments, prefix)) = parse_body("[", &self.text[tokens.start + 1..tokens.end - 1], "\n]") {
                self.rewrite_question_marks(&arguments, prefix, tokens.start + 1, is_nested);
            }
        }
        node.children().for_each(|child| self.rewrite_question_marks(&child, prefix, origin, is_nested));
    }
}

fn is_final_layer_call(node: &SyntaxNode) -> bool {
    let method = ast::MethodCallExpr::cast(node.clone()).and_then(|call| call.name_ref());
    let is_final = |parent: SyntaxNode| matches!(parent.kind(), SyntaxKind::STMT_LIST | SyntaxKind::CLOSURE_EXPR);
    method.is_some_and(|name| LAYER_CALLS.contains(&name.text())) && node.parent().is_some_and(is_final)
}

/// Undoes the edits in a message that quotes code, such as that of a failed `assert!`.
pub(crate) fn undo_rewrites(message: &str) -> String {
    message.replace(TRY, "?").replace(NOTE_ERROR, "")
}

/// Parses `text` as a function's body. It gives the statements, and the offset of `text` in what was parsed.
pub(crate) fn parse_body(open: &str, text: &str, close: &str) -> Option<(SyntaxNode, usize)> {
    let prefix = format!("async fn cell() {{{open}");
    let file = SourceFile::parse(&format!("{prefix}{text}{close}\n}}"), Edition::Edition2024).ok().ok()?;
    let body = file.syntax().descendants().find(|node| node.kind() == SyntaxKind::STMT_LIST)?;
    // A stray brace in the text could have closed the function early.
    (body.text_range().end() == file.syntax().text_range().end()).then_some((body, prefix.len()))
}

fn span(node: &SyntaxNode, prefix: usize, origin: usize) -> Range<usize> {
    let range = node.text_range();
    usize::from(range.start()) - prefix + origin..usize::from(range.end()) - prefix + origin
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str, expected: &str) {
        let code = Cell::new(text.to_owned()).code.replace(STATEMENT_MARK, "at(").replace(TRY, "¿");
        let code = code.replace(NOTE_ERROR, "†");
        assert_eq!(code.strip_suffix("\nrankbook::cell::finish();"), Some(expected));
    }

    #[test]
    fn a_question_mark_fails_the_cell_or_notes_its_line() {
        check("let a = f(g()?)?;\nlet b = || h()?;", "at(1); let a = f(g()¿)¿;\nat(2); let b = || h()†?;");
        check(
            "fn f() -> R { g()? }\nprintln!(\"{:?}?\", vec![g()?; 2]);",
            "fn f() -> R { g()†? }\nat(2); println!(\"{:?}?\", vec![g()¿; 2]);",
        );
        check("other!(g()?); std::dbg!(g()?);", "at(1); other!(g()?); at(1); std::dbg!(g()¿);");
    }

    #[test]
    fn an_item_is_rewritten_as_it_is_in_the_cell() {
        let text =
            "a?;\nfn f() -> R { l.forward(&m.forward(x)?) }\nmod m { fn f() { g()? } } const fn c() { a.apply() }";
        let cell = Cell::new(text.to_owned());
        assert!(cell.items.iter().all(|item| cell.code.contains(&item.code)));
        let codes = Vec::from_iter(cell.items.iter().map(|item| item.code.replace(NOTE_ERROR, "†")));
        assert_eq!(codes, ["fn f() -> R { l.forward(&m.forward(x)†?)† }", &cell.items[1].text, &cell.items[2].text]);
    }

    #[test]
    fn a_final_expression_is_shown() {
        check("a;b? // why", "at(1); a;at(1); (&(b¿)).evcxr_display(); // why");
        check("for _ in x {} f()??;", "at(1); for _ in x {} at(1); f()¿¿;");
    }

    #[test]
    fn code_that_does_not_parse_is_left_alone() {
        for text in ["let x = (1;", "} fn f() {", "println!("] {
            assert_eq!(Cell::new(text.to_owned()).code, text);
        }
    }

    #[test]
    fn columns_map_back() {
        let cell = Cell::new("\nlet é = f()?; wrong".to_owned());
        let column = |text: &str| text.lines().nth(1).unwrap().chars().position(|c| c == 'w').unwrap() + 1;
        assert_eq!(cell.original_column(2, column(&cell.code)), column(&cell.text));
        assert_eq!(cell.bound, ["é"]);
    }
}
