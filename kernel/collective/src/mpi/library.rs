//! Loads the MPI library that suits the launcher, and tells which of the two ABIs it has.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use rankbook_mpi_job::{LIBRARY_VARIABLE, Launcher, running_hydra};

use crate::{Error, Result};

/// In Open MPI every handle is a pointer. It is kept as an integer, so that it is `Send`.
pub(super) type OpenMpiHandle = usize;
pub(super) type MpichHandle = std::ffi::c_int;

/// The constants of mpi.h that differ between the ABIs. No `MPI_Status` is ever passed, so its layout does not matter.
#[derive(Clone, Copy)]
pub(super) struct Constants<H> {
    pub(super) world: H,
    pub(super) byte: H,
    pub(super) errors_return: H,
    /// The address that stands for `MPI_STATUS_IGNORE`.
    pub(super) status_ignore: usize,
}

const MPICH: Constants<MpichHandle> =
    Constants { world: 0x4400_0000, byte: 0x4c00_010d, errors_return: 0x5400_0001, status_ignore: 1 };

pub(super) enum Abi {
    OpenMpi(Constants<OpenMpiHandle>),
    Mpich(Constants<MpichHandle>),
}

pub(super) struct MpiLibrary {
    pub(super) name: PathBuf,
    /// The library is never unloaded.
    library: &'static Library,
}

impl MpiLibrary {
    pub(super) fn load(launcher: Launcher) -> Result<Self> {
        let mut failures = String::new();
        for name in launcher.libraries(running_hydra().as_deref()) {
            match open(&name) {
                Ok(library) => return Ok(Self { name, library: Box::leak(Box::new(library)) }),
                Err(error) => failures += &format!("  {}\n", cause(&error)),
            }
        }
        Err(Error::Backend(format!(
            "cannot load an MPI library for {launcher}\n{failures}\
             help: on every host put its folder on LD_LIBRARY_PATH, or set {LIBRARY_VARIABLE} to its path"
        )))
    }

    /// Tells the ABI from the library's contents. Its name cannot tell, since Open MPI 1.10 was `libmpi.so.12` too.
    pub(super) fn abi(&self) -> Result<Abi> {
        // SAFETY: an address is only kept as a number.
        let address = |name| unsafe { self.symbol::<usize>(name) };
        if let Ok(world) = address("ompi_mpi_comm_world") {
            let (byte, errors_return) = (address("ompi_mpi_byte")?, address("ompi_mpi_errors_return")?);
            return Ok(Abi::OpenMpi(Constants { world, byte, errors_return, status_ignore: 0 }));
        }
        // MPICH's mpi.h defines MPI_DUP_FN as this function, so every library of that ABI has it.
        if address("MPIR_Dup_fn").is_ok() {
            return Ok(Abi::Mpich(MPICH));
        }
        Err(Error::Backend(format!(
            "{} has neither Open MPI's ABI nor MPICH's\nhelp: set {LIBRARY_VARIABLE} to a library that has one of them",
            self.name.display()
        )))
    }

    /// # Safety
    ///
    /// `T` must be the type of a pointer to that symbol.
    pub(super) unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.library.get::<T>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|error| Error::Backend(format!("cannot use MPI: {}", cause(&error))))
    }
}

fn open(name: &Path) -> std::result::Result<Library, libloading::Error> {
    // SAFETY: loading MPI runs nothing that has preconditions. Its plug-ins need its symbols to be global.
    unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }
}

fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or(error.to_string(), ToString::to_string)
}
