//! One suite on every backend: threads on shared memory, processes under Open MPI and MPICH, and threads on cuda-on-host.

mod gpu;
mod launched;
mod suite;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankbook_collective::{Call, Element, Op, shm};
use rankbook_cuda::driver::CudaStream;
use rankbook_cuda_on_host::Fault;
use suite::Rank;

fn on_shared_memory(size: usize, job: impl Fn(&Rank<'_>) + Sync) {
    on_threads(size, |_| None, job);
}

fn on_threads(size: usize, gpu_of: fn(usize) -> Option<Arc<CudaStream>>, job: impl Fn(&Rank<'_>) + Sync) {
    let (memory, folder) = (shm::create_memory().unwrap(), tempfile::tempdir().unwrap());
    let run = |rank| {
        let (host, gpu) = (shm::connect(&memory, rank, size).unwrap(), gpu_of(rank));
        let comm = match &gpu {
            Some(stream) => rankbook_cuda::nccl::attach(host, stream.clone()).unwrap(),
            None => host,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| job(&Rank { comm: &comm, folder: folder.path(), gpu })));
        // The other ranks would wait for a failed one for ever. An exit loses what the test harness has captured.
        if let Err(panic) = outcome {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let _ = writeln!(std::io::stderr(), "rank {rank} of {size} failed: {}", message.unwrap_or_default());
            std::process::exit(1);
        }
    };
    std::thread::scope(|scope| (0..size).for_each(|rank| drop(scope.spawn(move || run(rank)))));
}

#[test]
fn shared_memory_conforms() {
    (1..=6).for_each(|size| on_shared_memory(size, |rank| rank.run_suite()));
    on_shared_memory(32, |rank| rank.every_collective(3));
}

/// It is one test, since two that ran at once would put two communicators on each GPU.
#[test]
fn nccl_conforms_and_goes_on_after_a_failure() {
    let Some(device) = rankbook_cuda_on_host::HostDevice::find() else { return };
    let gpus = rankbook_cuda::driver::CudaContext::device_count().unwrap();
    assert!(gpus >= 5, "this test needs CUDA_ON_HOST_GPUS=5 or more");
    (1..=5).for_each(|size| on_threads(size, gpu::stream_of, |rank| rank.run_suite()));
    on_threads(3, gpu::stream_of, |rank| {
        rank.an_asynchronous_error_is_reported(device, Fault::FailLater);
        rank.an_asynchronous_error_is_reported(device, Fault::FailAtOnce);
        rank.a_hang_is_shown_and_can_be_aborted(device);
        rank.the_watchdog_frees_a_thread_that_is_blocked_behind_a_lost_rank(device);
    });
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_size_on_any_number_of_ranks(size in 1_usize..=8, block in prop_oneof![0_usize..40, 1_000_usize..140_000]) {
        on_shared_memory(size, |rank| rank.every_collective(block));
    }
}

#[test]
fn bad_arguments_are_named_even_in_a_world_of_one() {
    let refusal = |op, shape: &[usize], size| Call::new(op, Element::F32, shape).check(size).unwrap_err().to_string();
    assert_eq!(
        refusal(Op::Broadcast { root: 1 }, &[2], 1),
        "broadcast: root is 1, but it must be below the number of ranks, 1"
    );
    assert!(refusal(Op::AllGather, &[], 1).starts_with("all_gather: the tensor is a scalar"));
    assert!(refusal(Op::AllToAll, &[5, 2], 2).starts_with("all_to_all: dimension 0 of the shape [5, 2] is 5"));
}
