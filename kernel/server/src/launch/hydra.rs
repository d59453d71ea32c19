//! Takes leave of Hydra, the launcher of MPICH and Intel MPI.
//!
//! Hydra kills a whole job when a process's PMI socket closes before that has finalized MPI, which a rank never does.
//! The rank inherits the socket from its agent, which keeps it open too. So a rank's death does not end the job.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rankbook_mpi_job::Launcher;

const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Finalizes in the rank's place when it is dropped, so that the other agents live to remove their folders.
pub(super) struct HydraSocket(UnixStream);

impl HydraSocket {
    pub(super) fn inherited(launcher: Launcher) -> Option<Self> {
        let number = std::env::var("PMI_FD").ok().filter(|_| launcher == Launcher::Hydra)?.parse().ok()?;
        crate::unsafe_calls::copy_inherited_descriptor(number).ok().map(|socket| Self(socket.into()))
    }

    fn finalize(&mut self) -> io::Result<()> {
        self.0.set_read_timeout(Some(REPLY_TIMEOUT))?;
        self.0.write_all(b"cmd=finalize\n")?;
        BufReader::new(&self.0).read_line(&mut String::new()).map(drop)
    }
}

impl Drop for HydraSocket {
    fn drop(&mut self) {
        let _ = self.finalize();
    }
}
