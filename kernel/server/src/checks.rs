//! The checks of `rankbook doctor`. No check changes the machine, and each error says how to fix the problem.

use anyhow::{Context, Result, anyhow, bail};
use rankbook_mpi_job::{LIBRARY_VARIABLE, Launcher};
use rankbook_runs::text::bytes;

use crate::compiler::{Toolchain, cache_dir, require_locks};
use crate::gpus::{self, Gpu, Toolkit};
use crate::programs::{find_program, output_of};

/// One build folder takes about this much space.
const CACHE_BYTES: u64 = 1 << 30;

pub fn toolchain() -> Result<String> {
    let toolchain = Toolchain::find(None)?;
    Ok(format!("{}, with its sources and a linker", output_of(&toolchain.rustc, &["--version"])?))
}

pub fn cache() -> Result<String> {
    let cache = std::path::absolute(cache_dir()?)?;
    let nearest = cache.ancestors().find(|folder| folder.exists()).unwrap_or(&cache);
    let help = "help: set RANKBOOK_CACHE to another folder";
    let volume = rustix::fs::statvfs(nearest)?;
    let free = volume.f_bavail * volume.f_frsize;
    if !nearest.is_dir() || rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).is_err() {
        bail!("cannot write into {}\n{help}", nearest.display());
    } else if volume.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC) {
        bail!("{} is mounted noexec, so no cell could be loaded from it\n{help}", nearest.display());
    } else if free < CACHE_BYTES {
        bail!("{} has only {} free, and a build needs 1 GiB\n{help}", cache.display(), bytes(free));
    }
    require_locks(nearest)?;
    Ok(format!("{}, with {} free", cache.display(), bytes(free)))
}

pub fn devices() -> Result<String> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let gpus = gpus::visible()
        .map_err(|why| anyhow!("NVIDIA's driver does not work: {why}\nhelp: see what nvidia-smi says"))?;
    let lines = gpus.iter().enumerate().map(|(ordinal, Gpu { name, capability, .. })| {
        format!("\ncuda:{ordinal}  {name}, of compute capability {}.{}", capability / 10, capability % 10)
    });
    let hidden = std::env::var("CUDA_VISIBLE_DEVICES").map(|list| format!(", with CUDA_VISIBLE_DEVICES={list:?}"));
    let count = if gpus.len() == 1 { "1 GPU".to_owned() } else { format!("{} GPUs", gpus.len()) };
    Ok(format!("{cores} CPU cores and {count}{}{}", hidden.unwrap_or_default(), lines.collect::<String>()))
}

/// Without GPUs, a failure of [`cuda`] or [`nccl`] does not matter on this host.
pub fn has_gpus() -> bool {
    gpus::visible().is_ok_and(|gpus| !gpus.is_empty())
}

pub fn cuda() -> Result<String> {
    let toolkit = Toolkit::find()?;
    gpus::visible().unwrap_or_default().iter().try_for_each(|gpu| toolkit.check_against(gpu))?;
    let (major, minor) = toolkit.release;
    Ok(format!("{}, of release {major}.{minor}, with its libraries", toolkit.nvcc.display()))
}

pub fn nccl() -> Result<String> {
    let library = Toolkit::find_nccl()?;
    let version @ [major, minor, patch] =
        gpus::nccl_version(&library).with_context(|| format!("cannot load {}", library.display()))?;
    if version < [2, 24, 0] {
        bail!("{} is NCCL {major}.{minor}.{patch}\nhelp: put NCCL 2.24 or newer on LD_LIBRARY_PATH", library.display());
    }
    Ok(format!("{}, of version {major}.{minor}.{patch}", library.display()))
}

/// Checks the first launcher on the PATH, and that a library that suits it can be loaded.
pub fn mpi() -> Result<String> {
    const HELP: &str = "help: only --launcher needs it; install Open MPI or MPICH on every host";
    let program = ["mpirun", "mpiexec", "srun"].into_iter().find_map(find_program);
    let program = program.with_context(|| format!("none of mpirun, mpiexec and srun is on the PATH\n{HELP}"))?;
    let said = output_of(&program, &["--version"])?;
    let first_line = said.lines().next().unwrap_or_default();
    let (launcher, name) = if said.contains("HYDRA") {
        let version = said.lines().find_map(|line| line.trim().strip_prefix("Version:"));
        (Launcher::Hydra, format!("MPICH {}", version.unwrap_or_default().trim()))
    } else if said.contains("Intel") {
        (Launcher::Hydra, first_line.to_owned())
    } else if said.contains("Open MPI") || said.contains("OpenRTE") {
        (Launcher::OpenMpi, first_line.to_owned())
    } else {
        (Launcher::Slurm, first_line.to_owned())
    };
    let installed = program.canonicalize().ok().filter(|_| launcher == Launcher::Hydra);
    let libraries = Vec::from_iter(launcher.libraries(installed.as_deref()).iter().map(|it| it.display().to_string()));
    let Some(library) = libraries.iter().find(|library| crate::unsafe_calls::can_load(library)) else {
        let tried = libraries.join(" or ");
        bail!("{name} needs {tried}, which cannot be loaded\n{HELP}, or set {LIBRARY_VARIABLE} to the library's path");
    };
    Ok(format!("{library}, and {name}"))
}
