//! Loads libraries, takes inherited descriptors and sets environment variables, which safe Rust cannot do.
#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, bail};

/// Loads the runtime library and hands this process over to it. It returns only with an error.
pub fn become_rank(runtime: &Path) -> anyhow::Result<()> {
    crate::signals::survive_preemption()?;
    // SAFETY: the kernel built this library from its own sources, and running its code is the purpose.
    let library =
        unsafe { libloading::Library::new(runtime) }.with_context(|| format!("cannot load {}", runtime.display()))?;
    let library = Box::leak(Box::new(library));
    // SAFETY: `RANK_ENTRY` documents this signature.
    let entry = unsafe { library.get::<extern "C" fn()>(rankbook_wire::RANK_ENTRY.as_bytes()) }?;
    entry();
    bail!("the rank has stopped")
}

pub(crate) fn can_load(system_library: &str) -> bool {
    // SAFETY: it is one of the system's own libraries, none of its functions is called, and it is never unloaded.
    unsafe { libloading::Library::new(system_library) }.map(std::mem::forget).is_ok()
}

/// Copies a descriptor that this process inherited, and that nothing in it closes.
pub(crate) fn copy_inherited_descriptor(number: u16) -> std::io::Result<OwnedFd> {
    std::fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
    // SAFETY: the descriptor has just been seen to be open, and it is borrowed only to be copied.
    unsafe { BorrowedFd::borrow_raw(number.into()) }.try_clone_to_owned()
}

pub(crate) fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    let threads = std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count);
    assert_eq!(threads, 1, "the environment can be changed only while there is one thread");
    // SAFETY: there is no other thread that could be reading the environment.
    unsafe { std::env::set_var(name, value) }
}
