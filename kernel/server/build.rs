//! Embeds the sources and the lock file of the rank runtime, so that an installed binary needs no checkout.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use toml::{Table, Value};

const RUNTIME_CRATES: [&str; 11] = [
    "store/events",
    "store/table",
    "kernel/wire",
    "kernel/mpi-job",
    "kernel/collective",
    "kernel/cpu",
    "kernel/cuda",
    "kernel/train",
    "kernel/runtime",
    "kernel/hdf5",
    "kernel/lm",
];

/// Their source is made from the published crates as they are built.
const CANDLE_CRATES: [&str; 2] = ["kernel/candle/core", "kernel/candle/nn"];

const OTHER_FILES: [&str; 6] = [
    "kernel/train/data",
    "kernel/cuda/build.rs",
    "kernel/candle/build.rs",
    "kernel/candle/core/hooks.rs",
    "kernel/candle/core/patches",
    "kernel/candle/nn/patches",
];

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut files = vec![("Cargo.lock".to_owned(), root.join("Cargo.lock"))];

    for folder in RUNTIME_CRATES.into_iter().chain(CANDLE_CRATES).chain([""]) {
        let name = Path::new(folder).join("Cargo.toml").display().to_string();
        println!("cargo::rerun-if-changed={}", root.join(&name).display());
        let manifest = fs::read_to_string(root.join(&name))?.parse().map_err(io::Error::other)?;
        let manifest = if folder.is_empty() { workspace_manifest(manifest) } else { crate_manifest(folder, manifest) };
        let copy = out.join(name.replace('/', "-"));
        fs::write(&copy, manifest.to_string())?;
        files.push((name, copy));
    }
    println!("cargo::rerun-if-changed={}", root.join("Cargo.lock").display());
    for folder in RUNTIME_CRATES.map(|name| format!("{name}/src")).into_iter().chain(OTHER_FILES.map(String::from)) {
        println!("cargo::rerun-if-changed={}", root.join(&folder).display());
        list(&root, folder, &mut files)?;
    }

    files.sort();
    let mut code = "&[\n".to_owned();
    for (name, path) in files {
        let _ = writeln!(code, "({name:?}, include_bytes!({path:?})),");
    }
    fs::write(out.join("runtime_files.rs"), code + "]\n")
}

fn workspace_manifest(mut manifest: Table) -> Table {
    manifest.retain(|key, _| key == "workspace" || key == "patch");
    // As members, the runtime and the optional crates stay in the lock file whatever evcxr writes into the cell's manifest.
    let workspace = subtable(&mut manifest, "workspace");
    workspace.insert("members".to_owned(), vec!["cell", "kernel/runtime", "kernel/hdf5", "kernel/lm"].into());
    workspace.insert("exclude".to_owned(), vec!["kernel/candle"].into());
    manifest
}

/// Hides a crate's private dependencies from rust-analyzer, as `src/compiler/analyzer_sources.rs` explains.
fn crate_manifest(folder: &str, mut manifest: Table) -> Table {
    manifest.remove("dev-dependencies");
    manifest.remove("bench");
    let is_shown = |(name, _): &(String, Value)| match name.as_str() {
        "rankbook-table" => false,
        // candle's interface has their types.
        "half" | "safetensors" => CANDLE_CRATES.contains(&folder),
        name => name.starts_with("rankbook-") || name.starts_with("candle"),
    };
    let dependencies = subtable(&mut manifest, "dependencies");
    let hidden: Table;
    (*dependencies, hidden) = std::mem::take(dependencies).into_iter().partition(is_shown);
    ["target", "cfg(not(analysis))", "dependencies"].into_iter().fold(&mut manifest, subtable).extend(hidden);
    manifest
}

fn subtable<'a>(table: &'a mut Table, key: &str) -> &'a mut Table {
    table.entry(key).or_insert(Table::new().into()).as_table_mut().expect("cargo has checked the manifest")
}

fn list(root: &Path, name: String, files: &mut Vec<(String, PathBuf)>) -> io::Result<()> {
    let path = root.join(&name);
    if path.is_file() {
        files.push((name, path));
    } else if !name.ends_with("/tests") {
        for entry in fs::read_dir(path)? {
            list(root, format!("{name}/{}", entry?.file_name().display()), files)?;
        }
    }
    Ok(())
}
