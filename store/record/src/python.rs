//! The Python package. The program carries it, so the job's own environment needs nothing but PyTorch.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

macro_rules! files {
    ($($name:literal,)*) => { &[$(($name, include_str!(concat!("../python/", $name))),)*] };
}

const FILES: &[(&str, &str)] = files![
    "sitecustomize.py",
    "rankbook/__init__.py",
    "rankbook/_recorder/__init__.py",
    "rankbook/_recorder/collectives.py",
    "rankbook/_recorder/gradients.py",
    "rankbook/_recorder/guard.py",
    "rankbook/_recorder/hooks.py",
    "rankbook/_recorder/layers.py",
    "rankbook/_recorder/link.py",
    "rankbook/_recorder/memory.py",
    "rankbook/_recorder/model.py",
    "rankbook/_recorder/readback.py",
    "rankbook/_recorder/recorder.py",
    "rankbook/_recorder/reporter.py",
    "rankbook/_recorder/step.py",
    "rankbook/_recorder/timeline.py",
];

pub(crate) fn write_package(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder.join("python/rankbook/_recorder"))?;
    FILES.iter().try_for_each(|(name, text)| fs::write(folder.join("python").join(name), text))
}

pub(crate) fn add_to_environment(folder: &Path, command: &mut Command) {
    let mut path = folder.join("python").into_os_string();
    if let Some(others) = env::var_os("PYTHONPATH").filter(|others| !others.is_empty()) {
        path.extend([":".as_ref(), others.as_os_str()]);
    }
    command.env("PYTHONPATH", path).env("RANKBOOK_RECORD_FOLDER", folder);
    // Without this PyTorch does not time NCCL's calls.
    if env::var_os("TORCH_NCCL_ENABLE_TIMING").is_none() {
        command.env("TORCH_NCCL_ENABLE_TIMING", "1");
    }
}
