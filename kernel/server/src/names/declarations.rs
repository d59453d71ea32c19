//! Reads the functions, types and fields that a file of Rust declares.

use ra_ap_syntax::ast::{self, HasName, HasVisibility};
use ra_ap_syntax::{AstNode, Edition, SourceFile, SyntaxNode};

pub(crate) struct Entry {
    /// The type or module that this name belongs to.
    pub(super) owner: Option<String>,
    pub(crate) name: String,
    pub(crate) kind: &'static str,
    /// The signature, and after an empty line the documentation.
    pub(crate) about: String,
    pub(super) is_public: bool,
}

pub(super) const FIELD: &str = "instance";

impl Entry {
    pub(super) fn top_level(name: &str, kind: &'static str, about: String) -> Self {
        Self { owner: None, name: name.to_owned(), kind, about, is_public: true }
    }

    pub(super) fn belongs_to(&self, owner: &str) -> bool {
        self.owner.as_deref() == Some(owner)
    }

    /// Gives the name of the type that a function returns, from inside any `Result`.
    pub(super) fn returned_type(&self) -> Option<&str> {
        let signature = self.about.split("\n\n").next()?.split("where").next()?;
        let returned = type_name(signature.rsplit_once("->")?.1.trim().trim_start_matches("Result<"));
        if returned == "Self" { self.owner.as_deref() } else { Some(returned) }
    }
}

/// Gives the last name of a type's path, with no generic arguments.
pub(super) fn type_name(written: &str) -> &str {
    let path = written.split(['<', '>']).next().unwrap_or_default().trim_end();
    &path[super::word_start(path, path.len())..]
}

pub(super) fn parse(bytes: &[u8]) -> SyntaxNode {
    SourceFile::parse(&String::from_utf8_lossy(bytes), Edition::Edition2024).syntax_node()
}

/// The owner of each entry is its type, or else `module`.
pub(super) fn entries(file: &SyntaxNode, module: &str) -> Vec<Entry> {
    file.descendants().filter_map(|node| entry_of(&node, module)).collect()
}

fn entry_of(node: &SyntaxNode, module: &str) -> Option<Entry> {
    let is_public = ast::AnyHasVisibility::cast(node.clone())
        .and_then(|it| it.visibility())
        .is_some_and(|it| it.to_string() == "pub");
    let is_hidden = |attribute: ast::Attr| {
        ["#[unstable", "#[doc(hidden"].iter().any(|start| attribute.to_string().starts_with(start))
    };
    let is_public = is_public && !node.children().filter_map(ast::Attr::cast).any(is_hidden);
    let block = node.parent().and_then(|list| ast::Impl::cast(list.parent()?));
    let implemented =
        || Some(type_name(&block.as_ref().filter(|it| it.trait_().is_none())?.self_ty()?.to_string()).to_owned());
    let holder = || name_of(&ast::Struct::cast(node.parent()?.parent()?)?);
    let in_module = || ast::SourceFile::cast(node.parent()?).map(|_| module.to_owned());

    let (owner, name, kind, is_public) = if let Some(variant) = ast::Variant::cast(node.clone()) {
        (name_of(&variant.parent_enum())?, name_of(&variant)?, "property", true)
    } else if let Some(field) = ast::RecordField::cast(node.clone()) {
        (holder()?, name_of(&field)?, FIELD, is_public)
    } else if ast::TupleField::can_cast(node.kind()) {
        (holder()?, node.siblings(ra_ap_syntax::Direction::Prev).skip(1).count().to_string(), FIELD, is_public)
    } else if let Some(function) = ast::Fn::cast(node.clone()) {
        let kind = if function.param_list()?.self_param().is_some() { "method" } else { "function" };
        (implemented().or_else(in_module)?, name_of(&function)?, kind, is_public)
    } else if let Some(call) = ast::MacroCall::cast(node.clone()) {
        // candle declares most of a tensor's operations with macros such as `unary_op!(relu, Relu)`.
        (implemented()?, call.token_tree()?.to_string()[1..].split(',').next()?.to_owned(), "method", true)
    } else {
        let name = name_of(&ast::AnyHasName::cast(node.clone())?)?;
        let kind = if ast::Module::can_cast(node.kind()) { "module" } else { "class" };
        (implemented().or_else(in_module)?, name, kind, is_public)
    };
    let about = if is_public { describe(&node.to_string(), &name, kind) } else { String::new() };
    Some(Entry { owner: Some(owner), name, kind, about, is_public })
}

fn describe(text: &str, name: &str, kind: &str) -> String {
    let docs = text.lines().map_while(|line| line.trim().strip_prefix("///"));
    // An example's lines that rustdoc hides are not a part of a cell.
    let docs = docs.map(|line| line.strip_prefix(' ').unwrap_or(line)).filter(|line| !line.starts_with("# "));
    let code = Vec::from_iter(text.lines().skip_while(|line| line.trim().starts_with(['/', '#']))).join("\n");
    let heading = if kind == "class" { name } else { code.split(['{', ';']).next().unwrap_or_default().trim() };
    format!("{heading}\n\n{}", Vec::from_iter(docs).join("\n")).trim_end().to_owned()
}

pub(super) fn name_of(node: &impl HasName) -> Option<String> {
    node.name().map(|name| name.to_string())
}
