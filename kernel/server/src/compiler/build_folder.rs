//! The folder in which the runtime and the cells are built.
//!
//! The cache holds a pool of folders for each toolchain and target, and a kernel locks one for its life. A folder is a
//! cargo workspace of the embedded runtime and of `cell`, which is evcxr's crate.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail};

use super::{BuildProgress, Target, Toolchain};

pub(crate) const RUNTIME_FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/runtime_files.rs"));

/// evcxr builds with the dev profile. This file is nearer to the crate than the user's own cargo settings, so it wins.
const CARGO_CONFIG: &str = r#"[profile.dev]
opt-level = 3
debug = false
debug-assertions = false
overflow-checks = false
incremental = false
panic = "unwind"
strip = "debuginfo"

[profile.dev.package.ctx]
opt-level = 2
debug-assertions = true
overflow-checks = true
incremental = true
"#;

const WARM_MARKER_FILE: &str = "warm";

/// A locked folder whose runtime is up to date.
pub struct BuildFolder {
    path: PathBuf,
    pub(super) toolchain: Toolchain,
    target: Target,
    /// The path of the runtime library, as cargo reported it.
    library: PathBuf,
    /// While this is set, `:dep` lines that were prepared before are fetched again, since their needs may have changed.
    pub(super) is_preparing: AtomicBool,
    _lock: File,
}

/// What a rank process needs in order to start.
#[derive(Clone)]
pub(crate) struct Runtime {
    pub(crate) library: PathBuf,
    pub(crate) standard_library_dir: PathBuf,
    /// The folders in which CUDA's libraries were found.
    pub(crate) other_library_dirs: Vec<PathBuf>,
}

impl Runtime {
    /// Lists the files that a host needs beside its own system libraries.
    pub(crate) fn files(&self) -> impl Iterator<Item = PathBuf> {
        let beside = fs::read_dir(&self.standard_library_dir).into_iter().flatten().flatten();
        let is_standard = |name: &str| name.starts_with("libstd-") && name.ends_with(".so");
        let standard = beside.filter(move |file| file.file_name().to_str().is_some_and(is_standard));
        standard.map(|file| file.path()).chain([self.library.clone()])
    }
}

impl BuildFolder {
    /// Builds for this host's GPUs, or else its CPU, which takes minutes at first. `report` returns false to give up.
    pub fn prepare(report: &mut dyn FnMut(BuildProgress) -> bool) -> Result<Self> {
        Self::prepare_for(Target::for_this_host(), report)
    }

    pub(super) fn prepare_for(target: Target, report: &mut dyn FnMut(BuildProgress) -> bool) -> Result<Self> {
        let toolchain =
            Toolchain::find(Some(&mut |activity| _ = report(BuildProgress::Activity(activity.to_owned()))))?;
        let cpu_pool = cache_dir()?.join(&toolchain.key);
        let pool = cache_dir()?.join(toolchain.key.clone() + &target.pool_suffix());
        let unusable = || {
            format!("cannot build in {}\nhelp: set RANKBOOK_CACHE to a folder with 1 GiB free\ncause", pool.display())
        };
        let pool = fs::create_dir_all(&pool).and_then(|()| pool.canonicalize()).with_context(unusable)?;

        // The pool's folders hold the text of cells, so other users must not read them.
        rankbook_runs::make_private(&pool).with_context(unusable)?;

        require_locks(&pool)?;

        // Kernels prepare one at a time, so that a second kernel copies the first one's build and does not repeat it.
        let pool_lock = File::create(pool.join("preparing.lock")).with_context(unusable)?;
        if matches!(pool_lock.try_lock(), Err(TryLockError::WouldBlock)) {
            report(BuildProgress::Activity("waiting for another kernel to prepare the runtime".to_owned()));
            pool_lock.lock().with_context(unusable)?;
        }
        let (path, lock) = lock_free_folder(&pool).with_context(unusable)?;
        let is_preparing = AtomicBool::new(false);
        let mut folder = Self { path, toolchain, target, library: PathBuf::new(), is_preparing, _lock: lock };
        folder.copy_warm_folder([&pool, &cpu_pool], report);
        folder.write_sources(&pool).with_context(unusable)?;
        let built = folder.build_runtime(report)?;
        remove_old_cells(&built.cell.with_file_name("")).with_context(unusable)?;
        folder.library = built.runtime;
        fs::write(folder.path.join(WARM_MARKER_FILE), "").with_context(unusable)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn cell_dir(&self) -> PathBuf {
        self.path.join("cell")
    }

    /// Gives the manifest line by which a cell depends on the runtime.
    pub(super) fn dependency(&self) -> String {
        let path = toml::Value::from(self.path.join("kernel/runtime").display().to_string());
        format!("rankbook = {{ package = \"rankbook-runtime\", path = {path}, features = {} }}", self.target.features())
    }

    pub(super) fn cell_manifest(&self) -> String {
        let package = "[package]\nname = \"ctx\"\nversion = \"1.0.0\"\nedition = \"2024\"";
        format!("{package}\n\n[dependencies]\n{}\n", self.dependency())
    }

    pub(super) fn runtime(&self) -> Runtime {
        Runtime {
            library: self.library.clone(),
            standard_library_dir: self.toolchain.library_dir.clone(),
            other_library_dirs: self.target.library_folders(),
        }
    }

    /// cargo compares file times, so a copy that keeps them needs no build. If there is no copy, cargo builds afresh.
    ///
    /// A build for CUDA can start from one for the CPU, since most of their crates are the same.
    fn copy_warm_folder(&self, pools: [&Path; 2], report: &mut dyn FnMut(BuildProgress) -> bool) {
        let siblings = pools.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
        let Some(warm) =
            siblings.filter(|_| !self.path.exists()).find(|sibling| sibling.join(WARM_MARKER_FILE).exists())
        else {
            return;
        };
        report(BuildProgress::Activity("copying an earlier build of the runtime".to_owned()));
        let staged = pools[0].join("copying");
        let _ = fs::remove_dir_all(&staged);
        // `cp` fails if the other kernel removes a file meanwhile. That is harmless, as only a cell's files go.
        let copied =
            Command::new("cp").arg("-a").arg(&warm).arg(&staged).stderr(Stdio::piped()).env("LC_ALL", "C").output();
        if copied.is_ok_and(|output| {
            String::from_utf8_lossy(&output.stderr).lines().all(|line| line.ends_with("No such file or directory"))
        }) {
            let _ = fs::rename(&staged, &self.path);
        }
        let _ = fs::remove_dir_all(&staged);
    }

    /// Writes only what differs, so that cargo rebuilds only that.
    fn write_sources(&self, pool: &Path) -> std::io::Result<()> {
        self.forget_offline();
        let cell_manifest = self.cell_manifest();
        let config = CARGO_CONFIG.to_owned() + super::analyzer_sources::CARGO_CONFIG + &self.target.set_up(pool)?;
        let own =
            [(".cargo/config.toml", config.as_str()), ("cell/Cargo.toml", &cell_manifest), ("cell/src/lib.rs", "")];
        for (name, contents) in RUNTIME_FILES.iter().copied().chain(own.map(|(name, text)| (name, text.as_bytes()))) {
            let path = self.path.join(name);
            if !fs::read(&path).is_ok_and(|present| present == contents) {
                fs::create_dir_all(path.parent().unwrap_or(&self.path))?;
                fs::write(&path, contents)?;
            }
        }
        ["kernel", "store"].into_iter().try_for_each(|folder| self.remove_older_sources(&self.path.join(folder)))
    }

    /// Removes other releases' files, because their `group.rs` would clash with this release's `group/mod.rs`.
    fn remove_older_sources(&self, folder: &Path) -> std::io::Result<()> {
        fs::read_dir(folder)?.try_for_each(|entry| match entry?.path() {
            // candle's build script keeps that folder up to date itself.
            path if path.ends_with("patched") => Ok(()),
            path if path.is_dir() => self.remove_older_sources(&path),
            path if RUNTIME_FILES.iter().any(|(name, _)| self.path.join(name) == path) => Ok(()),
            path => fs::remove_file(path),
        })
    }
}

/// evcxr leaves each cell's library in the folder of its own crate's library.
fn remove_old_cells(folder: &Path) -> std::io::Result<()> {
    let files = fs::read_dir(folder)?.flatten();
    files
        .filter(|file| file.file_name().as_encoded_bytes().starts_with(b"libcode_"))
        .try_for_each(|old_cell| fs::remove_file(old_cell.path()))
}

pub(crate) fn cache_dir() -> Result<PathBuf> {
    let cache = crate::programs::path_variable("RANKBOOK_CACHE").or_else(|| Some(dirs::cache_dir()?.join("rankbook")));
    cache.context("there is no home folder to build in\nhelp: set RANKBOOK_CACHE")
}

/// Fails if the folder's file system has no locks. Only a lock keeps the kernels of two hosts out of one build folder.
pub(crate) fn require_locks(folder: &Path) -> Result<()> {
    match tempfile::tempfile_in(folder).map(|probe| probe.try_lock()) {
        Ok(Err(TryLockError::Error(error))) => bail!(
            "cannot build in {}, since its file system has no locks: {error}\n\
             help: set RANKBOOK_CACHE to a folder on another, such as a local disk; the store needs no locks",
            folder.display()
        ),
        _ => Ok(()),
    }
}

fn lock_free_folder(pool: &Path) -> std::io::Result<(PathBuf, File)> {
    let mut number = 0;
    loop {
        let lock = File::create(pool.join(format!("{number}.lock")))?;
        match lock.try_lock() {
            Ok(()) => return Ok((pool.join(number.to_string()), lock)),
            Err(TryLockError::WouldBlock) => number += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}
