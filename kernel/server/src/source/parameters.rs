//! A cell's parameters: the names that a `let` or a `const` binds at its top level.

use std::ops::Range;

use ra_ap_syntax::ast::{self, HasName};
use ra_ap_syntax::{AstNode, Edition, SourceFile};

use super::marked_lines;

const OPENING: &str = "fn cell() {";

pub fn names(cell: &str) -> Vec<String> {
    find(cell).into_iter().map(|(name, _)| name).collect()
}

/// The cell with another value for the first binding of `name`. Its type, if it has one, stays.
///
/// In place of a string, the value needs no quotes. In place of a float, it needs no point.
pub fn set(cell: &str, name: &str, value: &str) -> Option<String> {
    let (_, place) = find(cell).into_iter().find(|(known, _)| known == name)?;
    let old = &cell[place.clone()];
    let value = if old.starts_with('"') && old.ends_with('"') && !value.starts_with('"') {
        format!("{value:?}")
    } else if old.parse::<f64>().is_ok() && old.parse::<i128>().is_err() && value.parse::<i128>().is_ok() {
        format!("{value}.0")
    } else {
        value.to_owned()
    };
    Some([&cell[..place.start], &value, &cell[place.end..]].concat())
}

/// Each name, with the place of its value.
fn find(cell: &str) -> Vec<(String, Range<usize>)> {
    let blanked =
        marked_lines(cell).map(|(line, is_command)| if is_command { " ".repeat(line.len()) } else { line.to_owned() });
    let file =
        SourceFile::parse(&format!("{OPENING}{}\n}}", blanked.collect::<String>()), Edition::Edition2024).syntax_node();
    let statements = file.descendants().find_map(ast::StmtList::cast).into_iter().flat_map(|list| list.statements());
    let binding = |statement| {
        let (name, value) = match statement {
            ast::Stmt::LetStmt(it) => (ast::IdentPat::cast(it.pat()?.syntax().clone())?.name()?, it.initializer()?),
            ast::Stmt::Item(ast::Item::Const(it)) => (it.name()?, it.body()?),
            _ => return None,
        };
        let place = Range::<usize>::from(value.syntax().text_range());
        Some((name.text().to_string(), place.start - OPENING.len()..place.end - OPENING.len()))
            .filter(|(_, it)| it.end <= cell.len())
    };
    statements.filter_map(binding).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_value_of_a_top_level_binding_changes() {
        let cell = ":ranks 2 // é\nfn f() { let lr = 1; }\nlet mut lr: f64 = 3e-3; // let steps = 1;\nconst DIR: &str = \"a;b\";\nlet (a, b) = (1, 2);";
        assert_eq!(names(cell), ["lr", "DIR"]);
        assert_eq!(set(cell, "lr", "1").unwrap(), cell.replace("3e-3", "1.0"));
        assert_eq!(set(cell, "DIR", r"c\d").unwrap(), cell.replace("a;b", r"c\\d"));
        assert_eq!(set(cell, "DIR", "\"x\"").unwrap(), cell.replace("a;b", "x"));
        assert_eq!(set(cell, "steps", "2"), None);
    }
}
