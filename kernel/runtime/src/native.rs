//! Calls other compiled code: the allocator, the process group, and the libraries of cells.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::Path;

/// Keeps glibc from returning freed memory to the system, since each step frees what the next one needs.
pub(crate) fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, i32::MAX)] {
        // SAFETY: it only sets a number, and no other thread has been started.
        unsafe { libc::mallopt(setting, value) };
    }
}

pub(crate) fn release_freed_memory() {
    // SAFETY: it touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Ends the rank and the processes that its cells started. It skips exit handlers, which could race with a cell.
pub(crate) fn exit_at_once() -> ! {
    let _ = rustix::process::kill_current_process_group(rustix::process::Signal::KILL);
    std::process::abort()
}

/// The variables that cells hand to one another. Only evcxr's generated code looks inside.
pub(crate) struct Variables(*mut c_void);

impl Variables {
    pub(crate) fn new() -> Self {
        Self(std::ptr::null_mut())
    }

    pub(crate) fn run_cell(&mut self, library: &Path, function: &str) -> Result<(), String> {
        let explain = |error: libloading::Error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            format!("cannot load the compiled cell: {cause}")
        };
        // SAFETY: the kernel compiled this library against this runtime, and running its code is the purpose.
        let library = unsafe { libloading::Library::new(library) }.map_err(explain)?;
        // Variables and closures point into the library, so it is never unloaded.
        let library = Box::leak(Box::new(library));
        // SAFETY: evcxr gives every cell's function this signature. It takes null or what the last one returned.
        let cell = unsafe { library.get::<extern "C" fn(*mut c_void) -> *mut c_void>(function.as_bytes()) }
            .map_err(explain)?;
        self.0 = cell(self.0);
        Ok(())
    }
}
