//! What is known of a `:dep` before anything is built: its source, whether it needs the network, and whether it would
//! change the runtime.
//!
//! A crate may turn on a feature of one that the runtime uses, or need a newer version of it. cargo then builds the
//! runtime again, and cells no longer fit the one that the ranks have loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, bail};
use regex::{Captures, Regex};

use super::BuildFolder;

/// Lists the `:dep` lines whose crates `rankbook prepare` has fetched.
const PREPARED: &str = "prepared";

impl BuildFolder {
    pub(super) fn note_prepared(&self, lines: &[String]) -> std::io::Result<()> {
        let new: String = lines.iter().filter(|line| !self.is_listed(line)).map(|line| format!("{line}\n")).collect();
        let mut file = fs::File::options().create(true).append(true).open(self.path().with_file_name(PREPARED))?;
        std::io::Write::write_all(&mut file, new.as_bytes())
    }

    /// cargo would ask the registry even about crates that it has, unless it is told not to.
    pub(super) fn is_prepared(&self, line: &str) -> bool {
        !self.is_preparing.load(SeqCst) && self.is_listed(line)
    }

    /// evcxr keeps its `:offline` in a file of cargo's, which it writes again only when it next compiles.
    pub(super) fn forget_offline(&self) {
        let _ = fs::remove_file(self.cell_dir().join(".cargo/config.toml"));
    }

    fn is_listed(&self, line: &str) -> bool {
        fs::read_to_string(self.path().with_file_name(PREPARED)).is_ok_and(|all| all.lines().any(|known| known == line))
    }

    /// A `:dep` on the reader of HDF5 gets the path of its embedded source. Any other code stays as it is.
    pub(super) fn with_own_crate(&self, code: &str) -> String {
        match code.strip_prefix(":dep").map(str::trim) {
            Some("rankbook-hdf5" | "rankbook_hdf5") => {
                let path = serde_json::Value::from(self.path().join("kernel/hdf5").to_string_lossy());
                format!(":dep rankbook-hdf5 = {{ path = {path} }}")
            }
            _ => code.to_owned(),
        }
    }

    /// Each list has `:dep` lines. evcxr writes its manifest afresh for each cell.
    pub(super) fn runtime_differs(&self, before: &[String], after: &[String]) -> Result<bool> {
        let lock_file = self.path().join("Cargo.lock");
        let locked = fs::read(&lock_file)?;
        let trees = self.runtime_tree(before).and_then(|before| Ok((before, self.runtime_tree(after)?)));
        fs::write(lock_file, locked)?;
        trees.map(|(before, after)| before != after)
    }

    /// The runtime's crates, each with its version and features.
    fn runtime_tree(&self, lines: &[String]) -> Result<BTreeSet<String>> {
        let crates =
            lines.iter().map(|line| manifest_entry(&self.with_own_crate(line))).collect::<Result<BTreeMap<_, _>>>()?;
        let entries: String = crates.iter().map(|(name, source)| format!("{name} = {source}\n")).collect();
        fs::write(self.cell_dir().join("Cargo.toml"), self.cell_manifest() + &entries)?;
        if lines.iter().any(|line| self.is_prepared(line)) {
            self.forget_offline();
        }
        let mut cargo = self.cargo("tree");
        cargo.args(lines.iter().all(|line| self.is_prepared(line)).then_some("--offline"));
        let output = cargo.args(["--edges=no-dev", "--prefix=depth", "--no-dedupe", "--format= {p} {f}"]).output()?;
        if !output.status.success() {
            bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
        }
        let tree = String::from_utf8_lossy(&output.stdout);
        let mut nodes = tree.lines().filter_map(|line| line.split_once(' '));
        let runtime = nodes.find(|(_, node)| node.starts_with("rankbook-runtime "));
        let below = nodes.take_while(|(depth, _)| *depth != "1");
        Ok(runtime.into_iter().chain(below).map(|(_, node)| node.to_owned()).collect())
    }
}

/// A crate's name and source, as evcxr reads them from a `:dep` line.
fn manifest_entry(line: &str) -> Result<(String, String)> {
    static PATH: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"path *= *"([^"/][^"]*)""#).expect("it is valid"));
    static NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"(?m)^name *= *"([^"]+)""#).expect("it is valid"));
    let absolute = |path: &str| {
        let path = std::path::absolute(path).unwrap_or_default();
        format!("path = {}", serde_json::Value::from(path.to_string_lossy()))
    };
    let wanted = line.trim_start_matches(":dep").trim();
    Ok(match wanted.split_once('=') {
        Some((name, source)) => {
            (name.trim().to_owned(), PATH.replace(source, |path: &Captures<'_>| absolute(&path[1])).into_owned())
        }
        None if wanted.starts_with(['.', '/']) => {
            let manifest = fs::read_to_string(format!("{wanted}/Cargo.toml")).unwrap_or_default();
            let name = NAME.captures(&manifest).with_context(|| format!("{wanted} has no Cargo.toml of a package"))?;
            (name[1].to_owned(), format!("{{ {} }}", absolute(wanted)))
        }
        None => (wanted.to_owned(), "\"*\"".to_owned()),
    })
}
