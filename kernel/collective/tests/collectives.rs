//! Every collective against plain arithmetic, with a thread for each rank.

use std::sync::{Arc, Barrier};

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankbook_collective::{Call, Communicator, Departure, Element, Error, Group, Op, Reduce, Result, shm};
use rankbook_events::Lane;

fn on_ranks<T: Send>(size: usize, job: impl Fn(&Communicator, usize) -> T + Sync) -> Vec<T> {
    let memory = shm::create_memory().unwrap();
    std::thread::scope(|scope| {
        let (memory, job) = (&memory, &job);
        let start = |rank| scope.spawn(move || job(&shm::connect(memory, rank, size).unwrap(), rank));
        let threads: Vec<_> = (0..size).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn call_in<T: bytemuck::Pod + Send>(
    comm: &Communicator,
    group: &Group,
    op: Op,
    element: Element,
    mut values: Vec<T>,
) -> Result<Vec<T>> {
    let length = if op == Op::AllGather { values.len() / group.size() } else { values.len() };
    comm.run(Lane::Model, group, &Call::new(op, element, &[length]), &mut values)?;
    Ok(values)
}

fn reduced<T: bytemuck::Pod + Send + Sync>(element: Element, reduce: Reduce, values: &[T]) -> T {
    let results = on_ranks(values.len(), |comm, rank| {
        call_in(comm, comm.world(), Op::AllReduce(reduce), element, vec![values[rank]]).unwrap()[0]
    });
    assert!(results.iter().all(|result| bytemuck::bytes_of(result) == bytemuck::bytes_of(&results[0])));
    results[0]
}

/// Values of very different sizes, so that a sum in another order has other bits.
fn input(rank: usize, length: usize) -> Vec<f32> {
    (0..length).map(|i| ((i * 31 + rank * 17) % 1009) as f32 * 0.37_f32.powi((rank + i) as i32 % 11) - 3.0).collect()
}

fn check_all_collectives(size: usize, block: usize) {
    let inputs: Vec<_> = (0..size).map(|rank| input(rank, block * size)).collect();
    let sum: Vec<f32> = (0..block * size).map(|i| inputs[1..].iter().fold(inputs[0][i], |sum, x| sum + x[i])).collect();
    on_ranks(size, |comm, rank| {
        let run = |op| call_in(comm, comm.world(), op, Element::F32, inputs[rank].clone()).unwrap();
        let block_of = |values: &[f32], index: usize| values[index * block..][..block].to_vec();
        assert!(run(Op::AllReduce(Reduce::Sum)) == sum);
        assert!(run(Op::Broadcast { root: size - 1 }) == inputs[size - 1]);
        assert!(run(Op::AllGather) == (0..size).flat_map(|from| block_of(&inputs[from], from)).collect::<Vec<_>>());
        assert!(block_of(&run(Op::ReduceScatter(Reduce::Sum)), rank) == block_of(&sum, rank));
        assert!(run(Op::AllToAll) == (0..size).flat_map(|from| block_of(&inputs[from], rank)).collect::<Vec<_>>());
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_size_on_any_number_of_ranks(size in 1_usize..=8, block in prop_oneof![0_usize..40, 1_000_usize..140_000]) {
        check_all_collectives(size, block);
    }
}

#[test]
fn sizes_at_the_edge_of_a_slot() {
    for (size, block) in [(2, 32_768), (2, 65_536), (2, 65_537), (3, 21_845), (3, 21_846), (5, 0), (32, 3)] {
        check_all_collectives(size, block);
    }
}

#[test]
fn half_precision_is_combined_in_f32_and_rounded_once() {
    let big = [f16::from_f32(60_000.0); 2];
    assert_eq!(reduced(Element::F16, Reduce::Mean, &big).to_f32(), 60_000.0);
    assert!(reduced(Element::F16, Reduce::Sum, &big).is_infinite());
    // In bf16 itself, 256 + 1 is 256.
    assert_eq!(reduced(Element::Bf16, Reduce::Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32)).to_f32(), 258.0);
}

#[test]
fn a_nan_on_any_rank_wins() {
    for reduce in [Reduce::Sum, Reduce::Mean, Reduce::Min, Reduce::Max, Reduce::Prod] {
        for values in [[f32::NAN, 1.0, 2.0], [1.0, f32::NAN, 2.0], [1.0, 2.0, f32::NAN]] {
            assert!(reduced(Element::F32, reduce, &values).is_nan(), "{reduce:?} of {values:?}");
        }
    }
    assert_eq!(reduced(Element::F64, Reduce::Min, &[2.0, -1.0, 3.0]), -1.0);
    assert_eq!(reduced(Element::F64, Reduce::Max, &[2.0, -1.0, 3.0]), 3.0);
    assert_eq!(reduced(Element::F64, Reduce::Prod, &[2.0, -1.0, 3.0]), -6.0);
}

#[test]
fn integers_wrap_but_their_mean_is_exact() {
    assert_eq!(reduced(Element::U8, Reduce::Sum, &[200_u8, 200]), 144);
    assert_eq!(reduced(Element::U8, Reduce::Mean, &[200_u8, 200]), 200);
    assert_eq!(reduced(Element::U32, Reduce::Mean, &[1_u32, 2]), 1);
    assert_eq!(reduced(Element::I32, Reduce::Mean, &[-1_i32, -2]), -1);
    assert_eq!(reduced(Element::I64, Reduce::Mean, &[i64::MAX, i64::MAX]), i64::MAX);
    assert_eq!(reduced(Element::I16, Reduce::Prod, &[256_i16, 257]), 256);
}

fn barrier(comm: &Communicator) -> Result<()> {
    comm.run(Lane::Model, comm.world(), &Call::barrier(), &mut Vec::<u8>::new()).map(drop)
}

#[test]
fn shapes_that_differ_fail_on_every_rank_and_mix_nothing() {
    on_ranks(3, |comm, rank| {
        let shape = if rank == 2 { [4, 3] } else { [3, 4] };
        let mut values = vec![rank as f32; 12];
        let call = Call::new(Op::AllReduce(Reduce::Sum), Element::F32, &shape);
        let error = comm.run(Lane::Model, comm.world(), &call, &mut values).unwrap_err();
        assert_eq!(
            error.to_string(),
            "the ranks disagree on a collective\n  ranks 0-1  all_reduce(Sum) f32 [3, 4]\n  \
             rank 2     all_reduce(Sum) f32 [4, 3]\nNo data was exchanged.\n\
             help: make the same calls in the same order on every rank, with one shape and type"
        );
        assert_eq!(values, [rank as f32; 12]);
        barrier(comm).unwrap();
    });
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

#[test]
fn groups_work_at_once_and_split_again() {
    on_ranks(6, |comm, rank| {
        let sum = |group: &Group| {
            call_in(comm, group, Op::AllReduce(Reduce::Sum), Element::I64, vec![rank as i64]).unwrap()[0]
        };
        let (parity, _) = comm.split(comm.world(), rank as i64 % 2).unwrap();
        let (pair, _) = comm.split(&parity, i64::from(rank >= 4)).unwrap();
        assert_eq!((parity.rank(), parity.size()), (rank / 2, 3));
        for _ in 0..200 {
            // Unequal numbers of calls, so that the groups drift apart between the world's calls.
            for _ in 0..=rank % 2 {
                assert_eq!(sum(&parity), [6, 9][rank % 2]);
            }
            assert_eq!(sum(&pair), [2, 4, 2, 4, 4, 5][rank]);
            assert_eq!(sum(comm.world()), 15);
        }
    });
}

#[test]
fn started_calls_do_not_interleave_with_the_other_lane() {
    on_ranks(2, |comm, rank| {
        let call = Call::new(Op::AllReduce(Reduce::Sum), Element::F32, &[100_000]);
        let start = |value: f32| comm.start(Lane::Buckets, comm.world(), call.clone(), vec![value; 100_000]);
        // Rank 0 starts its buckets before the barrier, and rank 1 after it.
        let early = (rank == 0).then(|| [start(1.0), start(10.0)]);
        barrier(comm).unwrap();
        let sums = early.unwrap_or_else(|| [start(2.0), start(20.0)]).map(|pending| pending.wait().unwrap());
        assert!(sums[0].0 == [3.0; 100_000] && sums[1].0 == [30.0; 100_000]);
        assert_eq!((sums[1].1.id.sequence, sums[1].1.bytes, sums[1].1.leader), (2, 400_000, rank == 0));
    });
}

#[test]
fn after_a_reset_no_call_pairs_with_an_abandoned_one() {
    let idle = Arc::new(Barrier::new(2));
    on_ranks(2, |comm, rank| {
        let sum = |value: f32| call_in(comm, comm.world(), Op::AllReduce(Reduce::Sum), Element::F32, vec![value]);
        if rank == 0 {
            comm.monitor().note_departure(1, Departure::Finished);
            assert_eq!(
                sum(100.0).unwrap_err().to_string(),
                "waited in all_reduce(Sum) f32 [1] for rank 1, which ended the cell without that call\n\
                 help: every rank must call all_reduce"
            );
            assert!(matches!(barrier(comm), Err(Error::Broken)));
        } else {
            drop(comm.start(Lane::Buckets, comm.world(), Call::barrier(), Vec::<u8>::new()));
        }
        assert!(comm.monitor().is_broken());
        idle.wait();
        comm.reset().unwrap();
        comm.monitor().begin_cell();
        idle.wait();
        assert_eq!(sum(1.0).unwrap(), [2.0]);
    });
}
