//! Finds the Rust toolchain, and names each missing part with its cure.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

pub(crate) struct Toolchain {
    pub(super) cargo: PathBuf,
    pub(crate) rustc: PathBuf,
    pub(super) host: String,
    /// Differs between any two compilers, whose libraries never mix.
    pub(super) key: String,
    /// Where the shared standard library is.
    pub(super) library_dir: PathBuf,
    pub(super) library_sources: PathBuf,
    stamp: Option<Stamp>,
}

/// A file's inode and time of change.
type Stamp = (u64, i64, i64);

fn stamp_of(file: &Path) -> Option<Stamp> {
    use std::os::unix::fs::MetadataExt;

    file.metadata().ok().map(|file| (file.ino(), file.mtime(), file.mtime_nsec()))
}

/// `PATH`, with rustup's folder added if cargo is not on it. Jupyter is often started without a login shell.
pub(crate) fn path_with_cargo() -> OsString {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let home = std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cargo")));
    let fallback = home.filter(|_| find_in(&path, "cargo").is_none()).map(|home| home.join("bin"));
    std::env::join_paths(std::env::split_paths(&path).chain(fallback)).unwrap_or(path)
}

pub(crate) fn find_program(program: &str) -> Option<PathBuf> {
    find_in(&path_with_cargo(), program)
}

fn find_in(path: &OsStr, program: &str) -> Option<PathBuf> {
    std::env::split_paths(path).map(|folder| folder.join(program)).find(|candidate| candidate.is_file())
}

impl Toolchain {
    /// Looks where evcxr will look. With `announce`, a missing rust-src is installed after it has been told.
    pub(crate) fn find(announce: Option<&mut dyn FnMut(&str)>) -> Result<Self> {
        let rustup = find_program("rustup");
        let tool = |name: &str| {
            let chosen = rustup.as_ref().and_then(|rustup| output_of(rustup, &["which", name]).ok());
            chosen.map(PathBuf::from).or_else(|| find_program(name)).with_context(|| {
                format!(
                    "{name} is not on the PATH, and rankbook needs it to compile cells\n\
                     help: install Rust from https://rustup.rs, or start Jupyter from a shell in which `{name}` works"
                )
            })
        };
        let (cargo, rustc) = (tool("cargo")?, tool("rustc")?);
        let version =
            output_of(&rustc, &["-vV"]).context("rustc does not work\nhelp: run `rustup default stable`\ncause")?;
        let field = |name: &str| {
            version
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .with_context(|| format!("`rustc -vV` gives no {name}"))
        };
        let (host, release) = (field("host: ")?, field("release: ")?);
        check_release(release)?;
        if find_program("cc").is_none() {
            bail!(
                "there is no `cc` on the PATH, and rustc needs it to link cells\n\
                 help: install a C compiler, as with `apt install build-essential` or `dnf install gcc`"
            );
        }
        let sysroot = PathBuf::from(output_of(&rustc, &["--print", "sysroot"])?);
        let library_sources = ensure_sources(&sysroot, rustup.as_deref(), announce)?;
        let key = format!("rust-{release}-{:.9}-{host}", field("commit-hash: ")?);
        let library_dir = output_of(&rustc, &["--print", "target-libdir"])?.into();
        Ok(Self { stamp: stamp_of(&rustc), cargo, rustc, host: host.to_owned(), key, library_dir, library_sources })
    }

    /// `rustup update` puts another compiler at the same path.
    pub(super) fn is_unchanged(&self) -> bool {
        stamp_of(&self.rustc) == self.stamp
    }
}

fn check_release(release: &str) -> Result<()> {
    let needed = env!("CARGO_PKG_RUST_VERSION");
    let numbers =
        |version: &str| version.split('.').take(2).map(|number| number.parse().unwrap_or(0)).collect::<Vec<u32>>();
    if numbers(release) < numbers(needed) {
        bail!("rustc is version {release}, but rankbook needs {needed} or newer\nhelp: run `rustup update stable`");
    }
    Ok(())
}

/// `RUST_SRC_PATH` as it was at the first call, which the kernel makes before it sets its own.
pub(crate) fn users_library_sources() -> Option<PathBuf> {
    static GIVEN: std::sync::OnceLock<Option<PathBuf>> = std::sync::OnceLock::new();
    GIVEN.get_or_init(|| std::path::absolute(std::env::var_os("RUST_SRC_PATH")?).ok()).clone()
}

/// The types of a cell's variables are inferred from the standard library's source.
fn ensure_sources(sysroot: &Path, rustup: Option<&Path>, announce: Option<&mut dyn FnMut(&str)>) -> Result<PathBuf> {
    let library = users_library_sources().filter(|path| path.join("core").is_dir());
    let library = library.unwrap_or_else(|| sysroot.join("lib/rustlib/src/rust/library"));
    let mut attempt = String::new();
    if let Some((rustup, announce)) = rustup.zip(announce).filter(|_| !library.join("core").is_dir()) {
        announce("adding Rust's rust-src component with rustup");
        attempt = output_of(rustup, &["component", "add", "rust-src"])
            .err()
            .map(|error| format!("\ncause: {error:#}"))
            .unwrap_or_default();
    }
    if !library.join("core").is_dir() {
        bail!(
            "Rust's rust-src component is missing, and rankbook needs it to infer the types of variables\n\
             help: run `rustup component add rust-src`, or install your system's rust-src package{attempt}"
        );
    }
    Ok(library)
}

pub(crate) fn output_of(program: &Path, arguments: &[&str]) -> Result<String> {
    let command = format!("{} {}", program.display(), arguments.join(" "));
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run `{command}`"))?;
    if !output.status.success() {
        bail!("`{command}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
