//! Puts a mended copy of candle into a build folder, where it stands in for the registry's in every crate.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::mends::MENDS;
use super::{BuildFolder, BuildProgress, RUNTIME_FILES, path_with_cargo};

const CRATES: [&str; 2] = ["candle-core", "candle-nn"];
const STAMP: &str = "stamp";

impl BuildFolder {
    /// It does nothing if the copy is up to date, since a new one is built again.
    pub(super) fn mend_candle(&self, report: &mut dyn FnMut(BuildProgress) -> bool) -> Result<()> {
        let (mended, staged) = (self.path().join("mended"), self.path().join("mending"));
        let mends: String = MENDS.iter().flat_map(|mend| [mend.file, mend.find, mend.put]).collect();
        let stamp = format!("{}\n{mends}", locked_release());
        if fs::read_to_string(mended.join(STAMP)).is_ok_and(|present| present == stamp) {
            return Ok(());
        }
        report(BuildProgress::Activity("downloading candle".to_owned()));
        let _ = fs::remove_dir_all(&staged);
        for (name, source) in CRATES.into_iter().zip(self.fetch_candle(&staged.join("fetch"))?) {
            ensure!(Command::new("cp").arg("-r").arg(&source).arg(staged.join(name)).status()?.success(), "cp failed");
            // cargo hides the warnings of a registry's crates, and shows those of a folder's.
            let root = staged.join(name).join("src/lib.rs");
            fs::write(&root, format!("#![allow(warnings)]\n{}", fs::read_to_string(&root)?))?;
            let manifest = staged.join(name).join("Cargo.toml");
            fs::write(&manifest, super::abridged::hide_private_dependencies(&fs::read_to_string(&manifest)?))?;
        }
        for mend in MENDS {
            let text = fs::read_to_string(staged.join(mend.file))?;
            let places = text.matches(mend.find).count();
            ensure!(
                places == 1 || places > 1 && mend.is_everywhere,
                "{} is not as published: {}",
                mend.file,
                mend.find
            );
            fs::write(staged.join(mend.file), text.replace(mend.find, &mend.put.replace("@@", mend.find)))?;
        }
        fs::remove_dir_all(staged.join("fetch"))?;
        fs::write(staged.join(STAMP), stamp)?;
        let _ = fs::remove_dir_all(&mended);
        Ok(fs::rename(staged, mended)?)
    }

    /// cargo downloads the crates for a package that needs nothing else, and says where they are.
    fn fetch_candle(&self, package: &Path) -> Result<Vec<PathBuf>> {
        let needs: String = CRATES.map(|name| format!("{name} = \"={}\"\n", locked_release())).concat();
        let manifest =
            "[workspace]\n[package]\nname = \"fetch\"\nedition = \"2024\"\n[lib]\npath = \"lib.rs\"\n[dependencies]\n";
        fs::create_dir_all(package)?;
        fs::write(package.join("Cargo.toml"), manifest.to_owned() + &needs)?;
        fs::write(package.join("Cargo.lock"), embedded("Cargo.lock"))?;
        let mut cargo = Command::new(&self.toolchain.cargo);
        cargo.args(["metadata", "--format-version=1", "--filter-platform", &self.toolchain.host]).current_dir(package);
        let output = cargo.env("RUSTC", &self.toolchain.rustc).env("PATH", path_with_cargo()).output()?;
        if !output.status.success() {
            bail!(
                "{}\nhelp: the first build needs the crates registry",
                String::from_utf8_lossy(&output.stderr).trim()
            );
        }
        let metadata: Value = serde_json::from_slice(&output.stdout)?;
        let folder_of = |name| {
            let package = metadata["packages"].as_array()?.iter().find(|package| package["name"] == name)?;
            Some(Path::new(package["manifest_path"].as_str()?).parent()?.to_owned())
        };
        CRATES.into_iter().map(folder_of).collect::<Option<_>>().context("cargo did not say where candle is")
    }
}

fn embedded(name: &str) -> &'static str {
    RUNTIME_FILES
        .iter()
        .find(|(known, _)| *known == name)
        .and_then(|(_, it)| str::from_utf8(it).ok())
        .unwrap_or_default()
}

fn locked_release() -> &'static str {
    let after_name = embedded("Cargo.lock").split("name = \"candle-core\"\nversion = \"").nth(1);
    after_name.and_then(|rest| rest.split('"').next()).unwrap_or_default()
}
