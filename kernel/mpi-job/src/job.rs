//! Reads a process's place in its job from the environment.

/// These describe one job. A kernel that was itself started by a launcher must not hand them to another job.
pub const JOB_VARIABLES: [&str; 7] =
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE", "PMI_FD", "PMIX_RANK", "MPI_LOCALNRANKS"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    OpenMpi,
    /// The mpiexec of MPICH and of Intel MPI.
    Hydra,
    /// Another launcher that speaks PMI, such as `srun --mpi=pmi2`.
    Pmi,
    /// srun with PMIx, or with no plug-in for MPI.
    Slurm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Job {
    pub launcher: Launcher,
    pub rank: usize,
    pub size: usize,
}

impl Job {
    /// Returns `None` if no known launcher started this process.
    pub fn of_this_process() -> Option<Self> {
        Self::read(|name| std::env::var(name).ok()?.parse().ok())
    }

    fn read(number: impl Fn(&str) -> Option<usize>) -> Option<Self> {
        let pmi = if number("MPI_LOCALNRANKS").is_some() { Launcher::Hydra } else { Launcher::Pmi };
        // Slurm comes last. The other launchers start their daemons through it, so its numbers may be a daemon's.
        let launchers = [
            (Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            (pmi, "PMI_RANK", "PMI_SIZE"),
            (Launcher::Slurm, "SLURM_PROCID", "SLURM_NTASKS"),
        ];
        launchers
            .into_iter()
            .find_map(|(launcher, rank, size)| Some(Self { launcher, rank: number(rank)?, size: number(size)? }))
    }
}

impl std::fmt::Display for Launcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::OpenMpi => "Open MPI's mpirun",
            Self::Hydra => "the mpiexec of MPICH or Intel MPI",
            Self::Pmi => "a PMI launcher",
            Self::Slurm => "srun",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_gives_the_rank() {
        let in_slurm = |own: &[(&str, usize)]| {
            let all = [own, &[("SLURM_PROCID", 0), ("SLURM_NTASKS", 2)]].concat();
            let job = Job::read(|name| all.iter().find(|(known, _)| *known == name).map(|(_, value)| *value));
            job.map(|job| (job.launcher, job.rank, job.size)).unwrap()
        };
        assert_eq!(in_slurm(&[]), (Launcher::Slurm, 0, 2));
        assert_eq!(in_slurm(&[("PMI_RANK", 1), ("PMI_SIZE", 2)]), (Launcher::Pmi, 1, 2));
        assert_eq!(in_slurm(&[("PMI_RANK", 3), ("PMI_SIZE", 8), ("MPI_LOCALNRANKS", 4)]), (Launcher::Hydra, 3, 8));
        let open_mpi = [("OMPI_COMM_WORLD_RANK", 3), ("OMPI_COMM_WORLD_SIZE", 8), ("PMI_RANK", 0), ("PMI_SIZE", 2)];
        assert_eq!(in_slurm(&open_mpi), (Launcher::OpenMpi, 3, 8));
        assert_eq!(Job::read(|_| None), None);
    }
}
