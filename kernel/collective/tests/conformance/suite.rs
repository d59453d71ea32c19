//! What every backend must do, on any number of ranks. Expected values come from plain arithmetic.

use std::path::Path;

use half::{bf16, f16};
use rankbook_collective::{Buffer, Call, Communicator, Departure, Element, Error, Group, Memory, Op, Reduce, Result};
use rankbook_events::Lane;

/// One rank of a job. `folder` is shared by all of them.
pub struct Rank<'a> {
    pub comm: &'a Communicator,
    pub folder: &'a Path,
}

impl Rank<'_> {
    pub fn run_suite(&self) {
        // Empty, odd, and about the sizes at which a backend changes its method.
        for block in [0, 1, 3, 1001, 21_845, 21_846, 32_768, 65_536, 65_537, 1_100_003] {
            self.every_collective(block);
        }
        self.groups_work_at_once_and_split_again();
        if self.size() > 1 {
            self.half_precision_is_combined_in_f32_and_rounded_once();
            self.a_nan_on_any_rank_wins();
            self.integers_wrap_but_their_mean_is_exact();
            self.shapes_that_differ_fail_on_every_rank_and_mix_nothing();
            self.started_calls_do_not_interleave_with_the_other_lane();
            self.a_rank_that_skips_a_call_is_named_and_no_later_call_pairs_with_it();
            self.a_rank_that_fails_in_the_middle_of_its_buckets_releases_the_others();
        }
        self.meet("end");
    }

    fn rank(&self) -> usize {
        self.comm.world().rank()
    }

    fn size(&self) -> usize {
        self.comm.world().size()
    }

    fn is_last(&self) -> bool {
        self.rank() + 1 == self.size()
    }

    /// A barrier that does not use the backend, as the kernel's between two cells does not.
    fn meet(&self, name: &str) {
        let file = |rank: usize| self.folder.join(format!("{name} {rank}"));
        std::fs::write(file(self.rank()), "").unwrap();
        while !(0..self.size()).all(|rank| file(rank).exists()) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    }

    fn regroup(&self, name: &str) {
        self.meet(&format!("{name} idle"));
        self.comm.reset().unwrap();
        self.comm.monitor().begin_cell();
        self.meet(&format!("{name} reset"));
    }

    fn call<T: bytemuck::Pod + Send>(
        &self,
        group: &Group,
        op: Op,
        element: Element,
        mut values: Vec<T>,
    ) -> Result<Vec<T>> {
        let length = if op == Op::AllGather { values.len() / group.size() } else { values.len() };
        self.comm.run(Lane::Model, group, &Call::new(op, element, &[length]), &mut values)?;
        Ok(values)
    }

    fn barrier(&self) -> Result<()> {
        self.comm.run(Lane::Model, self.comm.world(), &Call::barrier(), &mut Vec::<u8>::new()).map(drop)
    }

    /// Rank r gives `values[r]`, and any further ranks give the last of them.
    fn reduced<T: bytemuck::Pod + Send>(&self, element: Element, reduce: Reduce, values: &[T]) -> T {
        self.call(self.comm.world(), Op::AllReduce(reduce), element, vec![values[self.rank().min(values.len() - 1)]])
            .unwrap()[0]
    }

    pub fn every_collective(&self, block: usize) {
        let (rank, size) = (self.rank(), self.size());
        // Values of very different sizes, so that a sum in another order has other bits.
        let sizes: [f32; 8] = std::array::from_fn(|power| 0.21_f32.powi(power as i32));
        let value = |rank: usize, i: usize| ((i * 31 + rank * 17) % 1009) as f32 * sizes[(rank + i) % 8] - 3.0;
        let sum = |i: usize| (1..size).fold(value(0, i), |sum, rank| sum + value(rank, i));
        let whole = |element: &dyn Fn(usize) -> f32| (0..block * size).map(element).collect::<Vec<_>>();
        let run = |op| self.call(self.comm.world(), op, Element::F32, whole(&|i| value(rank, i))).unwrap();
        let (sums, own) = (whole(&sum), rank * block..(rank + 1) * block);

        assert!(run(Op::AllReduce(Reduce::Sum)) == sums, "{block}");
        assert!(run(Op::Broadcast { root: size - 1 }) == whole(&|i| value(size - 1, i)), "{block}");
        assert!(run(Op::AllGather) == whole(&|i| value(i / block, i)), "{block}");
        assert!(run(Op::ReduceScatter(Reduce::Sum))[own.clone()] == sums[own], "{block}");
        assert!(run(Op::AllToAll) == whole(&|i| value(i / block, rank * block + i % block)), "{block}");
    }

    fn half_precision_is_combined_in_f32_and_rounded_once(&self) {
        let big = [f16::from_f32(60_000.0)];
        assert_eq!(self.reduced(Element::F16, Reduce::Mean, &big).to_f32(), 60_000.0);
        assert!(self.reduced(Element::F16, Reduce::Sum, &big).is_infinite());
        // In bf16 itself, 256 + 1 is 256.
        let sum = self.reduced(Element::Bf16, Reduce::Sum, &[256.0, 1.0].map(bf16::from_f32));
        assert_eq!(sum, bf16::from_f32(255.0 + self.size() as f32));
    }

    fn a_nan_on_any_rank_wins(&self) {
        for reduce in [Reduce::Sum, Reduce::Mean, Reduce::Min, Reduce::Max, Reduce::Prod] {
            for guilty in 0..self.size() {
                assert!(
                    self.reduced(Element::F32, reduce, &[if self.rank() == guilty { f32::NAN } else { 1.0 }]).is_nan()
                );
            }
        }
        let results = [Reduce::Min, Reduce::Max, Reduce::Prod]
            .map(|reduce| self.reduced(Element::F64, reduce, &[2.0, -3.0, 1.0]));
        assert_eq!(results, [-3.0, 2.0, -6.0]);
    }

    fn integers_wrap_but_their_mean_is_exact(&self) {
        assert_eq!(self.reduced(Element::U8, Reduce::Sum, &[200_u8, 200, 0]), 144);
        assert_eq!(self.reduced(Element::U8, Reduce::Mean, &[200_u8]), 200);
        assert_eq!(self.reduced(Element::U32, Reduce::Mean, &[1_u32, 2]), 1);
        assert_eq!(self.reduced(Element::I32, Reduce::Mean, &[-1_i32, -2]), -1);
        assert_eq!(self.reduced(Element::I64, Reduce::Mean, &[i64::MAX]), i64::MAX);
        assert_eq!(self.reduced(Element::I16, Reduce::Prod, &[256_i16, 257, 1]), 256);
    }

    fn shapes_that_differ_fail_on_every_rank_and_mix_nothing(&self) {
        let mut values = vec![self.rank() as f32; 12];
        let call = Call::new(Op::AllReduce(Reduce::Sum), Element::F32, if self.is_last() { &[4, 3] } else { &[3, 4] });
        let error = self.comm.run(Lane::Model, self.comm.world(), &call, &mut values).unwrap_err();
        if self.size() == 3 {
            assert_eq!(
                error.to_string(),
                "the ranks disagree on a collective\n  ranks 0-1  all_reduce(Sum) f32 [3, 4]\n  \
                 rank 2     all_reduce(Sum) f32 [4, 3]\nNo data was exchanged.\n\
                 help: make the same calls in the same order on every rank, with one shape and type"
            );
        }
        assert!(matches!(error, Error::Mismatch { .. }) && values == [self.rank() as f32; 12]);
        self.barrier().unwrap();
    }

    fn groups_work_at_once_and_split_again(&self) {
        let rank = self.rank();
        let sum = |group: &Group| {
            self.call(group, Op::AllReduce(Reduce::Sum), Element::I64, vec![rank as i64]).unwrap()[0] as usize
        };
        let sum_where = |joins: &dyn Fn(usize) -> bool| (0..self.size()).filter(|&other| joins(other)).sum::<usize>();
        let (parity, _) = self.comm.split(self.comm.world(), rank as i64 % 2).unwrap();
        let (pair, _) = self.comm.split(&parity, rank as i64 / 4).unwrap();
        assert_eq!((parity.rank(), pair.rank()), (rank / 2, rank % 4 / 2));
        for _ in 0..50 {
            // Unequal numbers of calls, so that the groups drift apart between the world's calls.
            for _ in 0..=rank % 2 {
                assert_eq!(sum(&parity), sum_where(&|other| other % 2 == rank % 2));
            }
            assert_eq!(sum(&pair), sum_where(&|other| other % 2 == rank % 2 && other / 4 == rank / 4));
            assert_eq!(sum(self.comm.world()), sum_where(&|_| true));
        }
    }

    fn start_bucket<B: Buffer + 'static>(&self, buffer: B) -> rankbook_collective::Pending<B> {
        self.comm.start(
            Lane::Buckets,
            self.comm.world(),
            Call::new(Op::AllReduce(Reduce::Sum), Element::F32, &[100_000]),
            buffer,
        )
    }

    fn started_calls_do_not_interleave_with_the_other_lane(&self) {
        let start = || [1_f32, 10.0].map(|value| self.start_bucket(vec![value; 100_000]));
        // Rank 0 starts its buckets before the barrier, and the others after it.
        let early = (self.rank() == 0).then(start);
        self.barrier().unwrap();
        let [(first, _), (second, timing)] = early.unwrap_or_else(start).map(|pending| pending.wait().unwrap());
        assert!(first == [self.size() as f32; 100_000] && second == [10.0 * self.size() as f32; 100_000]);
        assert_eq!((timing.id.sequence, timing.bytes, timing.leader), (2, 400_000, self.rank() == 0));
    }

    fn a_rank_that_skips_a_call_is_named_and_no_later_call_pairs_with_it(&self) {
        let (last, sum) = (self.size() - 1, |value: f32| {
            self.call(self.comm.world(), Op::AllReduce(Reduce::Sum), Element::F32, vec![value])
        });
        if !self.is_last() {
            self.comm.monitor().note_departure(last, Departure::Finished);
            let expected = format!(
                "waited in all_reduce(Sum) f32 [1] for rank {last}, which ended the cell without that call\n\
                 help: every rank must call all_reduce"
            );
            assert_eq!(sum(100.0).unwrap_err().to_string(), expected);
            assert!(matches!(self.barrier(), Err(Error::Broken)));
        }
        self.regroup("skip");
        assert_eq!(sum(1.0).unwrap(), [self.size() as f32]);
    }

    fn a_rank_that_fails_in_the_middle_of_its_buckets_releases_the_others(&self) {
        /// Says when its call has begun.
        struct Announcing(Vec<f32>, std::sync::mpsc::Sender<()>);
        impl Buffer for Announcing {
            fn lend(&mut self, user: &mut dyn FnMut(Memory<'_>) -> Result<()>) -> Result<()> {
                self.1.send(()).unwrap();
                self.0.lend(user)
            }
        }

        self.start_bucket(vec![1_f32; 100_000]).wait().unwrap();
        if self.is_last() {
            // The others find this rank's part of the second bucket waiting for them, though it has given up.
            let (announce, begun) = std::sync::mpsc::channel();
            let abandoned = self.start_bucket(Announcing(vec![7.0; 100_000], announce));
            begun.recv().unwrap();
            drop(abandoned);
            self.meet("failed");
        } else {
            self.meet("failed");
            self.comm.monitor().note_departure(self.size() - 1, Departure::Failed);
            let outcome =
                [(); 2].map(|()| self.start_bucket(vec![5_f32; 100_000])).map(|pending| pending.wait().map(drop));
            assert!(matches!(outcome[0], Err(Error::PeerLeft { departure: Departure::Failed, .. })), "{outcome:?}");
        }
        assert!(self.comm.monitor().is_broken());
        self.regroup("failure");
        assert!(self.start_bucket(vec![2_f32; 100_000]).wait().unwrap().0 == [2.0 * self.size() as f32; 100_000]);
    }
}
