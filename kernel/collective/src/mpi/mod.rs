//! Collectives among the processes of an MPI job, on any number of hosts.
//!
//! They are built on MPI's point-to-point messages, not on its collectives. Those cannot be abandoned when a rank
//! fails, lack f16 and bf16, and add up in an order of their own. These give the same bits as shared memory.

mod bindings;
mod exchange;
mod library;

use std::ops::Range;

use rankbook_events::Lane;
use rankbook_mpi_job::{Job, LIBRARY_VARIABLE, Launcher};

use crate::reduction::reduce_into;
use crate::{Backend, Call, Communicator, Error, Group, Monitor, Op, Reduce, Result};
use bindings::{Handle, Mpi};
use exchange::Exchange;
use library::{Abi, Constants, MpiLibrary};

/// A rank sends at most this much in one round, which bounds the size of its buffers.
const ROUND_BYTES: usize = 8 << 20;
/// Up to this many bytes to all ranks together, one round is faster than two rounds that move less.
const ONE_ROUND_BYTES: usize = 64 << 10;

/// Joins the job that the launcher started this process in. A process can do it once.
///
/// The world is the job's first `ranks` processes, or all of them if it has fewer.
pub fn connect(ranks: usize) -> Result<Communicator> {
    let job = Job::of_this_process().ok_or_else(|| Error::Backend("no launcher started this process".to_owned()))?;
    let library = MpiLibrary::load(job.launcher)?;
    match library.abi()? {
        Abi::OpenMpi(constants) => join(job, &library, constants, ranks),
        Abi::Mpich(constants) => join(job, &library, constants, ranks),
    }
}

fn join(job: Job, library: &MpiLibrary, constants: Constants<impl Handle>, ranks: usize) -> Result<Communicator> {
    let mpi = Mpi::init(library, constants)?;
    // A library that does not understand the launcher makes each process a world of one, with no error.
    if (mpi.rank, mpi.size) != (job.rank, job.size) {
        let Job { launcher, rank, size } = job;
        let cure = match launcher {
            Launcher::OpenMpi | Launcher::Hydra => "use the launcher that came with that library",
            Launcher::Pmi | Launcher::Slurm => "give srun --mpi=pmix for Open MPI or --mpi=pmi2 for MPICH",
        };
        return Err(Error::Backend(format!(
            "{} does not suit {launcher}, which made this process rank {rank} of {size}, while MPI says {} of {}\n\
             help: {cure}, or set {LIBRARY_VARIABLE} to the path of a library that suits",
            library.name.display(),
            mpi.rank,
            mpi.size
        )));
    }
    Communicator::new(mpi.rank, mpi.size.min(ranks), |lane| Ok(Box::new(MpiBackend { mpi, lane, tag: lane as u16 })))
}

struct MpiBackend<H> {
    mpi: Mpi<H>,
    lane: Lane,
    /// The tag changes at each reset, so that an abandoned message is never received.
    tag: u16,
}

impl<H: Handle> Backend for MpiBackend<H> {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn run(&mut self, group: &Group, call: &Call, bytes: &mut [u8], monitor: &Monitor) -> Result<()> {
        let exchange = Exchange { mpi: &self.mpi, lane: self.lane, tag: self.tag, group, call, monitor };
        exchange.compare_headers()?;
        if bytes.is_empty() {
            return exchange.round(|_| &[], |_| 0).map(drop);
        }
        let size = group.size();
        let block = bytes.len() / size;
        // Each round moves one stripe: the same range of offsets in every member's block.
        let step = (ROUND_BYTES / size).next_multiple_of(8);
        let mut stripes = (0..block)
            .step_by(step)
            .map(|at| move |member: usize| member * block + at..member * block + block.min(at + step));
        match call.op {
            Op::AllReduce(reduce) => {
                bytes.chunks_mut(ROUND_BYTES).try_for_each(|chunk| all_reduce(&exchange, reduce, chunk))
            }
            Op::Broadcast { root } => {
                bytes.chunks_mut(ROUND_BYTES).try_for_each(|chunk| broadcast(&exchange, root, chunk))
            }
            Op::AllGather => stripes.try_for_each(|part| all_gather(&exchange, bytes, part)),
            Op::ReduceScatter(reduce) => stripes.try_for_each(|part| reduce_scatter(&exchange, reduce, bytes, part)),
            Op::AllToAll => stripes.try_for_each(|part| {
                let received = exchange.round(|member| &bytes[part(member)], |member| part(member).len())?;
                received.others().for_each(|(member, theirs)| bytes[part(member)].copy_from_slice(theirs));
                Ok(())
            }),
            Op::Barrier => unreachable!("a barrier has no bytes"),
        }
    }

    fn reset(&mut self) -> Result<()> {
        // MPI promises tags up to 32,767.
        self.tag = (self.tag + 2) % 32_768;
        Ok(())
    }
}

/// Cuts `length` bytes into a range for each of `size` members. The cuts are at multiples of 8, so no element is split.
fn split_evenly(length: usize, size: usize) -> impl Fn(usize) -> Range<usize> + Copy {
    let piece = length.div_ceil(size).next_multiple_of(8);
    move |member| (member * piece).min(length)..((member + 1) * piece).min(length)
}

fn all_reduce(exchange: &Exchange<'_, impl Handle>, reduce: Reduce, bytes: &mut [u8]) -> Result<()> {
    let length = bytes.len();
    let size = exchange.group.size();
    if length * size <= ONE_ROUND_BYTES {
        return reduce_scatter(exchange, reduce, bytes, |_| 0..length);
    }
    reduce_scatter(exchange, reduce, bytes, split_evenly(length, size))?;
    all_gather(exchange, bytes, split_evenly(length, size))
}

/// A large array goes out in parts that the members then share, so that the root sends it twice and not N times.
fn broadcast(exchange: &Exchange<'_, impl Handle>, root: usize, bytes: &mut [u8]) -> Result<()> {
    let length = bytes.len();
    let rank = exchange.group.rank();
    let size = exchange.group.size();
    let is_whole = size == 2 || length * size <= ONE_ROUND_BYTES;
    let part = |member| if is_whole { 0..length } else { split_evenly(length, size)(member) };
    let received = exchange.round(
        |member| if rank == root { &bytes[part(member)] } else { &[] },
        |member| if member == root { part(rank).len() } else { 0 },
    )?;
    if let Some((_, theirs)) = received.others().find(|(member, _)| *member == root) {
        bytes[part(rank)].copy_from_slice(theirs);
    }
    if is_whole { Ok(()) } else { all_gather(exchange, bytes, part) }
}

fn reduce_scatter(
    exchange: &Exchange<'_, impl Handle>,
    reduce: Reduce,
    bytes: &mut [u8],
    part: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let own = part(exchange.group.rank());
    let received = exchange.round(|member| &bytes[part(member)], |_| own.len())?;
    let mut words = vec![0_u64; own.len().div_ceil(8)];
    let result = &mut bytemuck::cast_slice_mut(&mut words)[..own.len()];
    reduce_into(exchange.call.element, reduce, result, &received.with_own(&bytes[own.clone()]));
    bytes[own].copy_from_slice(result);
    Ok(())
}

fn all_gather(
    exchange: &Exchange<'_, impl Handle>,
    bytes: &mut [u8],
    part: impl Fn(usize) -> Range<usize>,
) -> Result<()> {
    let received = exchange.round(|_| &bytes[part(exchange.group.rank())], |member| part(member).len())?;
    received.others().for_each(|(member, theirs)| bytes[part(member)].copy_from_slice(theirs));
    Ok(())
}
