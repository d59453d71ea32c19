//! Lists the libraries that can join a launcher's job.

use std::path::{Path, PathBuf};

use crate::Launcher;

/// This variable names the library to load, in place of those that suit the launcher.
pub const LIBRARY_VARIABLE: &str = "RANKBOOK_MPI_LIBRARY";

/// Open MPI's library has this name from version 3 to version 5.
const OPEN_MPI: &str = "libmpi.so.40";
/// MPICH, Intel MPI and Cray MPICH share this name, with their ABI.
const MPICH: &str = "libmpi.so.12";
const DEBIAN_MPICH: &str = "libmpich.so.12";

impl Launcher {
    /// Lists the libraries to try, in order. `hydra` is the path of one of Hydra's programs, if that is the launcher.
    ///
    /// Hydra's own installation is searched since some, such as conda's, are not on the loader's path.
    pub fn libraries(self, hydra: Option<&Path>) -> Vec<PathBuf> {
        if let Some(chosen) = std::env::var_os(LIBRARY_VARIABLE).filter(|name| !name.is_empty()) {
            return vec![chosen.into()];
        }
        let prefix = hydra.and_then(|program| program.parent()?.parent());
        let installed = ["lib", "lib64", "lib/release"].map(|folder| Some(prefix?.join(folder).join(MPICH)));
        let installed = installed.into_iter().flatten().filter(|library| library.exists());
        let mpich = [MPICH.into()].into_iter().chain(installed).chain([DEBIAN_MPICH.into()]);
        // Either kind can be built for either of Slurm's plug-ins, so the usual one only comes first.
        match self {
            Self::OpenMpi => vec![OPEN_MPI.into()],
            Self::Hydra => mpich.collect(),
            Self::Pmi => mpich.chain([OPEN_MPI.into()]).collect(),
            Self::Slurm => [OPEN_MPI.into()].into_iter().chain(mpich).collect(),
        }
    }
}

/// Returns the path of Hydra's proxy, if that is among this process's ancestors.
pub fn running_hydra() -> Option<PathBuf> {
    let parent_of = |process: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent_of)
        .filter_map(|process| std::fs::read_link(format!("/proc/{process}/exe")).ok())
        .find(|program| program.ends_with("hydra_pmi_proxy"))
}
