//! What the kernel's program cannot do in safe Rust.
#![allow(unsafe_code)]

use std::path::Path;

use anyhow::{Context, bail};

/// Loads the runtime library and hands this process over to it. It returns only with an error.
pub fn become_rank(runtime: &Path) -> anyhow::Result<()> {
    crate::signals::outlast_preemption()?;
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

/// evcxr and rust-analyzer take their settings and find their tools through the environment.
pub(crate) fn prepare_environment(private_dir: &Path) {
    let threads = std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count);
    assert_eq!(threads, 1, "the environment can be changed only while there is one thread");
    crate::compiler::users_library_sources();
    let path = crate::compiler::path_with_cargo();
    let cache = std::env::var_os("RANKBOOK_CACHE").and_then(|cache| std::path::absolute(cache).ok());
    // SAFETY: there is no other thread that could be reading the environment.
    unsafe {
        std::env::set_var("EVCXR_CONFIG_DIR", private_dir);
        std::env::set_var("RUST_SRC_PATH", crate::compiler::library_in(private_dir));
        std::env::set_var("PATH", path);
        cache.into_iter().for_each(|cache| std::env::set_var("RANKBOOK_CACHE", cache));
    }
}
