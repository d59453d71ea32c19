//! A cell's parameters: the names that a `let` or a `const` binds at its top level.

use std::ops::Range;

use ra_ap_syntax::ast::{self, HasArgList, HasName, LiteralKind};
use ra_ap_syntax::{AstNode, Edition, SourceFile};

use super::without_commands;

const OPENING: &str = "fn cell() {";

pub fn names(cell: &str) -> Vec<String> {
    find(cell).into_iter().map(|binding| binding.name).collect()
}

/// Gives the cell with another value for the first binding of `name`. The binding's type, if it has one, stays.
///
/// In place of a string, the value needs no quotes. In place of a number it needs no suffix, and no point.
pub fn set(cell: &str, name: &str, value: &str) -> Option<String> {
    let Binding { mut place, mut literal, converted, .. } = find(cell).into_iter().find(|it| it.name == name)?;
    // Any other value that has a quote is a whole expression, with its own conversion.
    let is_string = !value.contains('"') || value.starts_with('"') && value.ends_with('"');
    if let Some(string) = converted.filter(|_| is_string) {
        (place, literal) = (place_of(&string), Some(string.kind()));
    }
    let is_integer = value.replace('_', "").parse::<i128>().is_ok();
    let is_number = value.replace('_', "").parse::<f64>().is_ok_and(f64::is_finite);
    let value = match literal {
        Some(LiteralKind::String(_)) if !value.starts_with('"') => format!("{value:?}"),
        Some(LiteralKind::IntNumber(old)) if is_number => format!("{value}{}", old.suffix().unwrap_or("")),
        Some(LiteralKind::FloatNumber(old)) if is_number => {
            format!("{value}{}{}", if is_integer { ".0" } else { "" }, old.suffix().unwrap_or(""))
        }
        _ => value.to_owned(),
    };
    Some([&cell[..place.start], &value, &cell[place.end..]].concat())
}

struct Binding {
    name: String,
    /// The byte range of the binding's value.
    place: Range<usize>,
    /// The value's kind if it is a literal, with or without a minus sign.
    literal: Option<LiteralKind>,
    converted: Option<ast::Literal>,
}

fn find(cell: &str) -> Vec<Binding> {
    let file =
        SourceFile::parse(&format!("{OPENING}{}\n}}", without_commands(cell)), Edition::Edition2024).syntax_node();
    let statements = file.descendants().find_map(ast::StmtList::cast).into_iter().flat_map(|list| list.statements());
    let binding = |statement| {
        let (name, value) = match statement {
            ast::Stmt::LetStmt(it) => (ast::IdentPat::cast(it.pat()?.syntax().clone())?.name()?, it.initializer()?),
            ast::Stmt::Item(ast::Item::Const(it)) => (it.name()?, it.body()?),
            _ => return None,
        };
        let (place, converted) = (place_of(&value), converted_string(&value));
        let unsigned = if let ast::Expr::PrefixExpr(signed) = &value { signed.expr()? } else { value };
        let literal = ast::Literal::cast(unsigned.syntax().clone()).map(|literal| literal.kind());
        (place.end <= cell.len()).then(|| Binding { name: name.text().to_string(), place, literal, converted })
    };
    statements.filter_map(binding).collect()
}

/// Returns the node's byte range in the cell.
fn place_of(node: &impl AstNode) -> Range<usize> {
    let place = Range::<usize>::from(node.syntax().text_range());
    place.start - OPENING.len()..place.end - OPENING.len()
}

/// Returns the string of a value such as `"a".to_owned()` or `PathBuf::from("a")`.
fn converted_string(value: &ast::Expr) -> Option<ast::Literal> {
    let inner = match value {
        ast::Expr::MethodCallExpr(call) if ["to_owned", "to_string", "into"].contains(&call.name_ref()?.text()) => {
            call.receiver()?
        }
        ast::Expr::CallExpr(call) if call.expr()?.to_string().ends_with("::from") => call.arg_list()?.args().next()?,
        _ => return None,
    };
    ast::Literal::cast(inner.syntax().clone()).filter(|literal| matches!(literal.kind(), LiteralKind::String(_)))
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

    #[test]
    fn a_literal_keeps_its_type() {
        for (old, given, new) in [
            ("2000u64", "100_000", "100_000u64"),
            ("3e-3f32", "0.01", "0.01f32"),
            ("-1_000.0", "5", "5.0"),
            ("1f32", "-2", "-2f32"),
            ("7u8", "u8::MAX", "u8::MAX"),
            ("r\"a\"", "b", "\"b\""),
            (r#""a".to_owned()"#, "org/b-2", r#""org/b-2".to_owned()"#),
            (r#""a".into()"#, r#""b""#, r#""b".into()"#),
            (r#"PathBuf::from("a")"#, "/b", r#"PathBuf::from("/b")"#),
            (r#""a".to_owned()"#, r#""b".to_string()"#, r#""b".to_string()"#),
            (r#""a".len()"#, "3", "3"),
            ("[1, 2]", "[3]", "[3]"),
        ] {
            assert_eq!(set(&format!("let x = {old};"), "x", given), Some(format!("let x = {new};")));
        }
    }
}
