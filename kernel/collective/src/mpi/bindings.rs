//! Bindings to the few functions of MPI that are needed. It is loaded at run time, so that no build needs MPI.
//!
//! `H` is the type of a handle in the library's ABI.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use super::library::{Constants, MpiLibrary};
use crate::{Error, Result};

/// Both ABIs give `MPI_THREAD_MULTIPLE` this value.
const THREAD_MULTIPLE: c_int = 3;

pub(super) trait Handle: Copy + Default + Send + 'static {}
impl<H: Copy + Default + Send + 'static> Handle for H {}

type TransferFn<H> = unsafe extern "C" fn(*mut u8, c_int, H, c_int, c_int, H, *mut H) -> c_int;
type RequestFn<H> = unsafe extern "C" fn(*mut H) -> c_int;

#[derive(Clone, Copy)]
pub(super) struct Mpi<H> {
    pub(super) rank: usize,
    pub(super) size: usize,
    constants: Constants<H>,
    isend: TransferFn<H>,
    irecv: TransferFn<H>,
    test: unsafe extern "C" fn(*mut H, *mut c_int, *mut c_void) -> c_int,
    cancel: RequestFn<H>,
    free: RequestFn<H>,
}

fn check(function: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::Backend(format!("{function} failed with MPI's error {code}"))) }
}

impl<H: Handle> Mpi<H> {
    /// Joins the job that started this process. A process can do that only once. The constants are the library's own.
    pub(super) fn init(library: &MpiLibrary, constants: Constants<H>) -> Result<Self> {
        type CountFn<H> = unsafe extern "C" fn(H, *mut c_int) -> c_int;
        type InitFn = unsafe extern "C" fn(*mut c_void, *mut c_void, c_int, *mut c_int) -> c_int;
        let (mut provided, mut rank, mut size) = (0, 0, 0);
        let Constants { world, errors_return, .. } = constants;
        // SAFETY: the types are those of the library's mpi.h, and each pointer is null where MPI allows that or else
        // to a live integer.
        unsafe {
            let init: InitFn = library.symbol("MPI_Init_thread")?;
            check("MPI_Init_thread", init(null_mut(), null_mut(), THREAD_MULTIPLE, &mut provided))?;
            if provided < THREAD_MULTIPLE {
                let name = library.name.display();
                return Err(Error::Backend(format!("{name} lacks MPI_THREAD_MULTIPLE\nhelp: use a build that has it")));
            }
            // By default an MPI error ends the process, which would lose the model.
            let set_handler: unsafe extern "C" fn(H, H) -> c_int = library.symbol("MPI_Comm_set_errhandler")?;
            check("MPI_Comm_set_errhandler", set_handler(world, errors_return))?;
            check("MPI_Comm_rank", library.symbol::<CountFn<H>>("MPI_Comm_rank")?(world, &mut rank))?;
            check("MPI_Comm_size", library.symbol::<CountFn<H>>("MPI_Comm_size")?(world, &mut size))?;
            Ok(Self {
                rank: rank as usize,
                size: size as usize,
                constants,
                isend: library.symbol("MPI_Isend")?,
                irecv: library.symbol("MPI_Irecv")?,
                test: library.symbol("MPI_Test")?,
                cancel: library.symbol("MPI_Cancel")?,
                free: library.symbol("MPI_Request_free")?,
            })
        }
    }

    pub(super) fn send(&self, rank: usize, tag: u16, bytes: &[u8]) -> Result<Message<'_, H>> {
        self.start(self.isend, rank, tag, bytes.len(), |buffer| buffer.copy_from_slice(bytes))
    }

    pub(super) fn receive(&self, rank: usize, tag: u16, length: usize) -> Result<Message<'_, H>> {
        let mut message = self.start(self.irecv, rank, tag, length, |_| {})?;
        message.is_incoming = true;
        Ok(message)
    }

    fn start(
        &self,
        transfer: TransferFn<H>,
        rank: usize,
        tag: u16,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<Message<'_, H>> {
        let count = c_int::try_from(length)
            .map_err(|_| Error::Backend(format!("{length} bytes is too much for one message")))?;
        let mut words = vec![0_u64; length.div_ceil(8)];
        let mut request = H::default();
        let Constants { world, byte, .. } = self.constants;
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..length]);
        // SAFETY: the buffer holds `count` bytes, and `Message` neither touches nor frees it until MPI is done with it.
        let code =
            unsafe { transfer(words.as_mut_ptr().cast(), count, byte, rank as c_int, tag.into(), world, &mut request) };
        check("starting a transfer", code)?;
        Ok(Message { mpi: self, words, length, request: Some(request), is_incoming: false })
    }
}

/// A send or a receive. It owns its buffer, so that it can be abandoned while MPI still uses that.
pub(super) struct Message<'a, H: Handle> {
    mpi: &'a Mpi<H>,
    /// The buffer is made of u64, so that it is aligned for any element type.
    words: Vec<u64>,
    length: usize,
    /// The request is `None` once MPI is done with the buffer.
    request: Option<H>,
    is_incoming: bool,
}

impl<H: Handle> Message<'_, H> {
    pub(super) fn is_done(&mut self) -> Result<bool> {
        let Some(request) = &mut self.request else { return Ok(true) };
        let mut done = 0;
        let status = without_provenance_mut(self.mpi.constants.status_ignore);
        // SAFETY: the request is active, and the status is `MPI_STATUS_IGNORE`.
        let code = unsafe { (self.mpi.test)(request, &mut done, status) };
        if done != 0 {
            self.request = None;
        }
        check("MPI_Test", code).map(|()| done != 0)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        assert!(self.request.is_none(), "MPI may still be writing this buffer");
        &bytemuck::cast_slice(&self.words)[..self.length]
    }
}

impl<H: Handle> Drop for Message<'_, H> {
    fn drop(&mut self) {
        let Some(mut request) = self.request else { return };
        // SAFETY: the request is active. MPI may use the buffer even after this, so that is leaked below.
        unsafe {
            if self.is_incoming {
                (self.mpi.cancel)(&mut request);
            }
            (self.mpi.free)(&mut request);
        }
        std::mem::forget(std::mem::take(&mut self.words));
    }
}
