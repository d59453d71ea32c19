//! The suite under real launchers, each of which starts this program again as its ranks.

use std::ffi::OsString;
use std::io::Write;
use std::process::Command;

use rankbook_collective::mpi;
use rankbook_mpi_job::LIBRARY_VARIABLE;

use crate::suite::Rank;

/// Set for this program when a launcher starts it as a rank.
const RANKS_FOLDER: &str = "CONFORMANCE_FOLDER";

struct Launcher {
    program: OsString,
    options: &'static [&'static str],
}

impl Launcher {
    fn open_mpi() -> Option<Self> {
        let options = &[
            "--allow-run-as-root",
            "--oversubscribe",
            "--timeout",
            "600",
            "--mca",
            "orte_allowed_exit_without_sync",
            "1",
        ];
        Self { program: "mpirun".into(), options }.if_it_says("Open MPI", "Open MPI's mpirun")
    }

    fn mpich() -> Option<Self> {
        let program = std::env::var_os("RANKBOOK_TEST_MPICH").unwrap_or("mpiexec.hydra".into());
        Self { program, options: &[] }.if_it_says("HYDRA", "MPICH's mpiexec.hydra or RANKBOOK_TEST_MPICH")
    }

    /// `None` means that the test is skipped, which in CI is a failure.
    fn if_it_says(self, word: &str, what: &str) -> Option<Self> {
        let version = self.command().arg("--version").output();
        if version.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains(word)) {
            return Some(self);
        }
        assert!(std::env::var_os("RANKBOOK_NO_SKIPS").is_none(), "CI needs {what}, ip and unshare");
        // The notice is written past the test harness, which would hide it.
        let notice = format!("SKIPPED: an MPI test needs {what}, ip, and user namespaces\n");
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
        None
    }

    /// A launcher listens on every interface, so it gets a network of its own.
    fn command(&self) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh"]);
        command.arg(&self.program).args(self.options).env("MPIEXEC_TIMEOUT", "600");
        command
    }

    /// Runs the suite, and returns the job's output if any rank failed. An empty `library` leaves the choice open.
    fn run_suite(&self, size: usize, library: &str) -> Result<(), String> {
        let folder = tempfile::tempdir().unwrap();
        let mut command = self.command();
        command.args(["-np", &size.to_string()]).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "launched::open_mpi_conforms", "--nocapture"]);
        let output = command.env(RANKS_FOLDER, folder.path()).env(LIBRARY_VARIABLE, library).output().unwrap();
        // The status says nothing, since Hydra kills the other ranks once one has exited without finalizing.
        if (0..size).all(|rank| folder.path().join(format!("end {rank}")).exists()) {
            return Ok(());
        }
        Err(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
    }

    fn conforms(&self) {
        for size in 1..=5 {
            self.run_suite(size, "").unwrap_or_else(|said| panic!("on {size} ranks:\n{said}"));
        }
    }
}

/// The ranks of every test in this file begin here.
#[test]
fn open_mpi_conforms() {
    if let Some(folder) = std::env::var_os(RANKS_FOLDER) {
        let comm = mpi::connect(usize::MAX).unwrap_or_else(|error| panic!("{error}"));
        return Rank { comm: &comm, folder: folder.as_ref(), gpu: None }.run_suite();
    }
    let Some(mpirun) = Launcher::open_mpi() else { return };
    mpirun.conforms();
}

#[test]
fn mpich_conforms() {
    let Some(mpiexec) = Launcher::mpich() else { return };
    mpiexec.conforms();
}

#[test]
fn a_library_that_does_not_suit_the_launcher_is_named_with_the_cure() {
    let (Some(_), Some(mpiexec)) = (Launcher::open_mpi(), Launcher::mpich()) else { return };
    for (library, cause) in [
        ("libmpi.so.40", "libmpi.so.40 does not suit the mpiexec of MPICH or Intel MPI, which made this process rank"),
        ("libabsent.so", "cannot load an MPI library for the mpiexec of MPICH or Intel MPI\n  libabsent.so: "),
        ("libm.so.6", "libm.so.6 has neither Open MPI's ABI nor MPICH's"),
    ] {
        let said = mpiexec.run_suite(2, library).unwrap_err();
        assert!(said.contains(cause) && said.contains("set RANKBOOK_MPI_LIBRARY to"), "{said}");
    }
}
