//! Runs cargo in a build folder, and reads its progress.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use cargo_metadata::Message;

use super::BuildFolder;
use crate::programs::path_with_cargo;

pub enum BuildProgress {
    /// Something of unknown length is going on.
    Activity(String),
    Crates {
        done: u64,
        total: u64,
        /// The crates that are being compiled now.
        names: String,
    },
}

impl std::fmt::Display for BuildProgress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Activity(ref activity) => f.write_str(activity),
            Self::Crates { done, total, ref names } => {
                write!(
                    f,
                    "{} {done}/{total}  building the rank runtime, once{names}",
                    crate::cell_output::bar(done, total)
                )
            }
        }
    }
}

/// The paths of the built files. They come from cargo's messages, because they differ between its versions.
pub(super) struct Artifacts {
    pub(super) runtime: PathBuf,
    pub(super) cell: PathBuf,
}

impl BuildFolder {
    pub(super) fn cargo(&self, subcommand: &str) -> Command {
        let mut cargo = Command::new(&self.toolchain.cargo);
        cargo.args([subcommand, "--target", &self.toolchain.host]).current_dir(self.cell_dir());
        cargo.env("CARGO_TARGET_DIR", "target").env("CARGO_BUILD_BUILD_DIR", "target").env("CARGO_TERM_COLOR", "never");
        cargo.env("RUSTC", &self.toolchain.rustc).env("RUSTFLAGS", "-Cprefer-dynamic").env("PATH", path_with_cargo());
        cargo
    }

    /// Runs cargo as evcxr will, so that evcxr finds everything built. evcxr itself would show no progress.
    pub(super) fn build_runtime(&self, report: &mut dyn FnMut(BuildProgress) -> bool) -> Result<Artifacts> {
        let progress = [("CARGO_TERM_PROGRESS_WHEN", "always"), ("CARGO_TERM_PROGRESS_WIDTH", "80")];
        let mut cargo = self.cargo("build");
        cargo.arg("--message-format=json-render-diagnostics").envs(progress);
        cargo.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut cargo = cargo.spawn().context("cannot run cargo")?;

        let stdout = cargo.stdout.take().context("cargo has no standard output")?;
        let messages = std::thread::spawn(move || std::io::read_to_string(stdout));

        let mut log = Vec::new();
        let mut building = false;
        let mut last_total = 0;
        let stderr = BufReader::new(cargo.stderr.take().context("cargo has no standard error")?);
        let pieces = stderr.split(b'\r').map_while(Result::ok);
        let pieces = pieces.map(|piece| String::from_utf8_lossy(&piece).replace("\x1b[K", ""));
        for line in pieces.flat_map(|piece| Vec::from_iter(piece.lines().map(String::from))) {
            let progress = match line.split_whitespace().collect::<Vec<_>>().as_slice() {
                ["Building", ..] => crates_built(&line).filter(|_| building).map(|(done, total)| {
                    last_total = total;
                    let names =
                        line.split_once(&format!("/{total}")).map_or("", |(_, names)| names.trim_end()).to_owned();
                    BuildProgress::Crates { done, total, names }
                }),
                ["Compiling", name, ..] => {
                    building |= *name != "ctx";
                    None
                }
                ["Downloading", "crates", ..] => {
                    Some(BuildProgress::Activity("downloading the runtime's crates".to_owned()))
                }
                [] | ["Downloading" | "Downloaded" | "Fetch", ..] => None,
                _ => {
                    log.push(line);
                    None
                }
            };
            if progress.is_some_and(|progress| !report(progress)) {
                cargo.kill()?;
                break;
            }
        }
        if !cargo.wait()?.success() {
            bail!(
                "cargo could not build the rank runtime in {}\n{}\n\
                 help: the first build needs the crates registry and 1 GiB of disk; it goes on from here when \
                 you try again",
                self.path().display(),
                log[log.len().saturating_sub(30)..].join("\n")
            );
        }
        if last_total > 0 {
            report(BuildProgress::Crates { done: last_total, total: last_total, names: String::new() });
        }
        let messages = messages.join().expect("reading does not panic")?;
        Ok(Artifacts { runtime: artifact(&messages, "rankbook_runtime")?, cell: artifact(&messages, "ctx")? })
    }
}

/// Finds the first file that was built for a crate, in cargo's JSON messages.
fn artifact(messages: &str, name: &str) -> Result<PathBuf> {
    let file = Message::parse_stream(messages.as_bytes()).find_map(|message| match message {
        Ok(Message::CompilerArtifact(built)) if built.target.name == name => Some(built.filenames.first()?.into()),
        _ => None,
    });
    file.with_context(|| format!("cargo did not say where it has put {name}"))
}

/// Reads cargo's `Building [==>   ] 45/180: names`.
fn crates_built(line: &str) -> Option<(u64, u64)> {
    let (done, total) = line.split_once("] ")?.1.split([':', ' ']).next()?.split_once('/')?;
    Some((done.parse().ok()?, total.parse().ok()?))
}
