//! What a test can ask of the CUDA device that `scripts/cuda-on-host` makes. The device's own source is in `cpp`.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::Write;
use std::process::{Command, Output};
use std::sync::OnceLock;

use libloading::Library;

/// What goes wrong with an NCCL call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The call never ends, and NCCL reports an error after the call has been queued.
    FailLater = 1,
    /// The call never ends, and NCCL reports an error while the call is being queued.
    FailAtOnce = 2,
    /// The call never ends, and NCCL reports nothing.
    Hang = 3,
}

/// What one thread has asked of the driver.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// Kernels, memsets, matrix products and NCCL calls.
    pub launches: u64,
    /// Memory copies in any direction.
    pub copies: u64,
    /// How often the thread queued work and then waited for the device.
    pub waits: u64,
    pub uploaded_bytes: u64,
}

/// What all GPUs have done with their memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryUse {
    /// Each array of each operation counts once. A kernel's arrays count to the ends of their allocations.
    pub moved_bytes: u64,
    pub peak_bytes: u64,
}

/// A handle on the emulated driver. It is reached through the emulated NCCL, which links it.
pub struct HostDevice(Library);

impl HostDevice {
    /// Returns `None` outside `scripts/cuda-on-host`, after it has said that the test is skipped.
    pub fn find() -> Option<&'static Self> {
        static FOUND: OnceLock<HostDevice> = OnceLock::new();
        if std::env::var_os("CUDA_ON_HOST").is_none() {
            say_skipped("scripts/cuda-on-host, under which scripts/test runs it");
            return None;
        }
        // SAFETY: the library runs nothing with preconditions as it loads, and is never unloaded.
        Some(FOUND.get_or_init(|| Self(unsafe { Library::new("libnccl.so.2") }.unwrap())))
    }

    /// Makes one of this thread's NCCL calls go wrong, after `sound_calls` that work.
    pub fn plant(&self, fault: Fault, sound_calls: i32) {
        // SAFETY: this is the function's type in nccl.cpp.
        unsafe { self.0.get::<extern "C" fn(i32, i32)>(b"cudaOnHostPlantFault") }.unwrap()(fault as i32, sound_calls);
    }

    /// Queues work that takes this long by the device's events, and no time at all by the host's clock.
    pub fn delay<Stream>(&self, stream: *mut Stream, milliseconds: i32) {
        // SAFETY: this is the function's type in stream.cpp.
        let delay = unsafe { self.0.get::<extern "C" fn(*mut c_void, i32)>(b"cudaOnHostDelay") }.unwrap();
        delay(stream.cast(), milliseconds);
    }

    /// Returns the use of memory since the last call.
    pub fn take_memory_use(&self) -> MemoryUse {
        // SAFETY: this is the function's type in memory.cpp.
        let take = unsafe { self.0.get::<extern "C" fn(&mut MemoryUse)>(b"cudaOnHostTakeMemoryUse") }.unwrap();
        let mut found = MemoryUse::default();
        take(&mut found);
        found
    }

    /// Counts what `work` asks of the driver on this thread.
    pub fn count(&self, work: impl FnOnce()) -> Counts {
        // SAFETY: this is the function's type in stream.cpp.
        let read = unsafe { self.0.get::<extern "C" fn(&mut Counts)>(b"cudaOnHostCounts") }.unwrap();
        let (mut before, mut after) = Default::default();
        read(&mut before);
        work();
        read(&mut after);
        Counts {
            launches: after.launches - before.launches,
            copies: after.copies - before.copies,
            waits: after.waits - before.waits,
            uploaded_bytes: after.uploaded_bytes - before.uploaded_bytes,
        }
    }
}

/// Says that a test is skipped. In CI, which sets `RANKBOOK_NO_SKIPS`, it fails the test instead.
pub fn say_skipped(needed: &str) {
    assert!(std::env::var_os("RANKBOOK_NO_SKIPS").is_none(), "CI needs {needed}");
    // This bypasses the test harness, which would capture the output of `eprintln!`.
    std::io::stderr().write_all(format!("SKIPPED: a test needs {needed}\n").as_bytes()).unwrap();
}

/// Runs the current test again in a child process with these variables. The child runs `work`, and returns `None`.
pub fn in_own_process(variables: &[(&str, &str)], work: impl FnOnce()) -> Option<Output> {
    const MARK: &str = "RANKBOOK_TEST_IN_OWN_PROCESS";
    if std::env::var_os(MARK).is_some() {
        work();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    Some(command.env(MARK, "1").envs(variables.iter().copied()).output().unwrap())
}
