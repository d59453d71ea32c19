//! The prelude's names, signatures and documentation, read from the runtime's embedded sources.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use ra_ap_syntax::AstNode;
use ra_ap_syntax::ast::{self, HasVisibility};

use super::declarations::{self, Entry, name_of};
use crate::compiler::RUNTIME_FILES;

/// It has the private members of the prelude's types too, so that they can be hidden.
pub(super) static PRELUDE: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let folders = ["kernel/train/src/", "kernel/collective/src/call"];
    let sources = RUNTIME_FILES.iter().filter(|(name, _)| folders.iter().any(|folder| name.starts_with(folder)));
    let mut entries = Vec::new();
    let mut exported = BTreeSet::new();
    let mut public_types = BTreeSet::new();
    for (path, bytes) in sources {
        let file = declarations::parse(bytes);
        let preludes = file
            .children()
            .filter_map(ast::Module::cast)
            .filter(|module| name_of(module).as_deref() == Some("prelude"));
        let trees = preludes.flat_map(|module| module.syntax().descendants()).filter_map(ast::UseTree::cast);
        exported.extend(trees.filter_map(|tree| exported_name(&tree)));
        let structs = file.children().filter_map(ast::Struct::cast);
        let structs = structs.filter(|it| it.visibility().is_some_and(|it| it.to_string() == "pub"));
        let structs = Vec::from_iter(structs.filter_map(|it| name_of(&it)));
        // The prelude has the built-in optimizers through a glob.
        if path.contains("/optimizer/") {
            exported.extend(structs.clone());
        }
        public_types.extend(structs);
        let module = path.rsplit('/').next().and_then(|file| file.strip_suffix(".rs")).unwrap_or_default();
        entries.extend(declarations::entries(&file, module));
    }
    let is_known = |owner: &String| exported.contains(owner) || public_types.contains(owner);
    for entry in entries.iter_mut().filter(|it| it.is_public && exported.contains(&it.name) && it.kind != "method") {
        entry.owner.take_if(|owner| !owner.starts_with(char::is_uppercase) && !is_known(owner));
    }
    entries.retain(|entry| entry.owner.as_ref().is_none_or(is_known));
    let undescribed =
        exported.iter().filter(|name| !entries.iter().any(|entry| entry.owner.is_none() && entry.name == **name));
    let bare = |name: &String| {
        let kind = if name.starts_with(char::is_uppercase) { "class" } else { "module" };
        Entry::top_level(name, kind, format!("{name}, of the prelude"))
    };
    let undescribed: Vec<Entry> = undescribed.map(bare).collect();
    entries.into_iter().chain(undescribed).collect()
});

fn exported_name(tree: &ast::UseTree) -> Option<String> {
    let name =
        tree.path().filter(|_| tree.use_tree_list().is_none() && tree.star_token().is_none())?.segment()?.to_string();
    if name == "self" { Some(tree.parent_use_tree_list()?.parent_use_tree().path()?.to_string()) } else { Some(name) }
}
