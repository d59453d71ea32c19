//! A test double of NVIDIA's driver, NCCL and NVML, which runs on the CPU. Its source is in `cpp`.
//!
//! It proves the order of calls and of streams, recovery, and the kernels' arithmetic. It cannot prove that the real
//! libraries behave as their manuals say.
#![allow(unsafe_code)]

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cpp");
/// Each library under the name that rankbook looks for, and its sources. The later ones need the first.
const LIBRARIES: [(&str, &[&str]); 3] = [
    ("libcuda.so", &["driver.cpp", "launch.cpp"]),
    ("libnccl.so", &["nccl.cpp"]),
    ("libnvidia-ml.so.1", &["nvml.cpp"]),
];

pub enum Fault {
    /// It never ends, and NCCL reports an error.
    Fail = 1,
    /// It never ends.
    Hang = 2,
}

pub struct Double {
    nccl: Library,
}

impl Double {
    /// Spoils this thread's next NCCL call.
    pub fn plant(&self, fault: Fault) {
        // SAFETY: this is the function's type in nccl.cpp.
        unsafe { self.nccl.get::<extern "C" fn(i32)>(b"doublePlantFault") }.unwrap()(fault as i32);
    }
}

/// Puts the double in the place of the real libraries, in this process. `None` means that the test is skipped.
pub fn load() -> Option<&'static Double> {
    static LOADED: OnceLock<Option<Double>> = OnceLock::new();
    let open = || {
        let folder = folder()?;
        // Whoever opens one of these names later is given the library that is already loaded.
        // SAFETY: they run nothing with preconditions as they load, and are never unloaded.
        let [driver, nccl, nvml] = LIBRARIES
            .map(|(name, _)| unsafe { Library::open(Some(folder.join(name)), RTLD_NOW | RTLD_GLOBAL) }.unwrap());
        std::mem::forget((driver, nvml));
        Some(Double { nccl })
    };
    LOADED.get_or_init(open).as_ref()
}

/// The folder of the libraries, which are compiled if need be. `None` means that the test is skipped.
pub fn folder() -> Option<PathBuf> {
    if !Command::new("c++").arg("--version").output().is_ok_and(|output| output.status.success()) {
        assert!(std::env::var_os("RANKBOOK_NO_SKIPS").is_none(), "CI needs a C++ compiler");
        // Written past the test harness, which would hide it.
        std::io::stderr().write_all(b"SKIPPED: a test needs `c++`, to build the double of CUDA\n").unwrap();
        return None;
    }
    let mut hasher = DefaultHasher::new();
    let sources = LIBRARIES.iter().flat_map(|(_, sources)| *sources).chain(&["double.h", "../../src/kernels.cu"]);
    sources.for_each(|name| fs::read(Path::new(SOURCES).join(name)).unwrap().hash(&mut hasher));
    let folder = std::env::current_exe().unwrap().with_file_name(format!("cuda-double-{:016x}", hasher.finish()));
    fs::create_dir_all(folder.join("mail")).unwrap();
    let turn = fs::File::create(folder.join("lock")).unwrap();
    turn.lock().unwrap();
    if !folder.join("libcuda.so.1").exists() {
        LIBRARIES.into_iter().for_each(|(name, sources)| compile(&folder, name, sources));
        std::os::unix::fs::symlink("libcuda.so", folder.join("libcuda.so.1")).unwrap();
    }
    Some(folder)
}

fn compile(folder: &Path, name: &str, sources: &[&str]) {
    let mut compiler = Command::new("c++");
    // As nvcc is told, no multiplication is fused with an addition.
    compiler.args(["-std=c++17", "-O2", "-ffp-contract=off", "-Wall", "-shared", "-fPIC", "-pthread"]);
    compiler.arg(format!("-DMAIL_FOLDER={:?}", folder.join("mail"))).arg(format!("-Wl,-soname,{name}"));
    let output = compiler.args(sources).arg("-o").arg(folder.join(name)).current_dir(SOURCES).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
