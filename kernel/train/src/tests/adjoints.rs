//! Gradients through collectives, and collectives on lists.

use candle_core::Var;
use rankbook_events::CollectiveOp;

use super::*;

/// Compares each rank's gradient with differences of the sum of all ranks' losses.
fn check(collective: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + Copy + 'static) {
    for ranks in [1, 3] {
        on_ranks(ranks, move |_| {
            let x = Var::from_tensor(&wavy(&[3, 2], rank())?.to_dtype(DType::F64)?)?;
            let loss = |x: &Tensor| {
                let y = collective(x)?;
                (y.sin()? * wavy(y.dims(), 5 + rank())?.to_dtype(DType::F64)?)?.sum_all()
            };
            let (found, mut expected) = (loss(&x)?.backward()?.remove(&x).unwrap(), Vec::new());
            for (owner, element) in (0..ranks).flat_map(|owner| (0..6).map(move |element| (owner, element))) {
                let [up, down] = [1e-6, -1e-6].map(|step| {
                    let nudge = (0..6).map(|index| if (rank(), index) == (owner, element) { step } else { 0.0 });
                    let moved = (x.detach() + Tensor::from_iter(nudge, &device())?.reshape((3, 2))?)?;
                    world().all_reduce(&loss(&moved)?, Reduce::Sum)?.to_scalar::<f64>()
                });
                expected.extend((owner == rank()).then_some(((up? - down?) / 2e-6) as f32));
            }
            assert_close(&values(&found), &expected, 1e-5);
            Ok(())
        });
    }
}

#[test]
fn every_collective_passes_a_finite_difference_check() {
    for reduce in [Reduce::Sum, Reduce::Mean, Reduce::Min, Reduce::Max, Reduce::Prod] {
        check(move |x| world().all_reduce(x, reduce));
    }
    for reduce in [Reduce::Sum, Reduce::Mean] {
        check(move |x| world().reduce_scatter(x, reduce));
    }
    check(|x| world().broadcast(x, world_size() - 1));
    check(|x| world().all_gather(&x.t()?));
    check(|x| world().all_to_all(x));
    check(|x| world().split(rank() % 2)?.all_gather(x));
    check(|x| Ok(world().all_reduce_many(&[Some(x.sqr()?), None, Some(x.t()?)], Reduce::Mean)?.remove(2).unwrap()));
    for gather in [Gather::new(), Gather::new().fused()] {
        check(move |x| Tensor::cat(&world().all_gather_with(&[x.clone(), x.narrow(0, 1, 1)?.sqr()?], gather)?, 0));
    }
}

#[test]
fn ties_share_zeros_are_safe_and_the_mean_form_divides() {
    on_ranks(3, |_| {
        let x = Var::new(&[[2_f32, 2.0, 0.0][rank()]], &device())?;
        let gradient = |y: Tensor| y.sum_all()?.backward().map(|all| values(all.get(&x).unwrap())[0]);
        assert_eq!(gradient(world().all_reduce(&x, Reduce::Max)?)?, [1.5, 1.5, 0.0][rank()]);
        assert_eq!(gradient(world().all_reduce(&x, Reduce::Prod)?)?, [0.0, 0.0, 12.0][rank()]);
        for gather in [Gather::new().mean(), Gather::new().fused().mean()] {
            assert_eq!(gradient(world().all_gather_with(&[x.as_tensor().clone()], gather)?.remove(0))?, 1.0);
        }
        assert_refused(gradient(world().reduce_scatter(&x.repeat(3)?, Reduce::Max)?), "by Max has no gradient");
        Ok(())
    });
}

#[test]
fn ranks_that_pass_a_constant_to_a_broadcast_still_send_their_gradients() {
    on_ranks(3, |_| {
        let loss = |w: &Tensor, _: &Batch| {
            world().broadcast(
                &if rank() == 1 {
                    w.clone()
                } else if rank() == 0 {
                    (w * 0.0)?
                } else {
                    w.zeros_like()?
                },
                1,
            )? * (rank() + 1) as f64
        };
        assert_eq!(scalar_trainer(&Params::new(Precision::F32, 0), loss)?.build()?.step()?.grad_norm, 2.0);
        Ok(())
    });
}

#[test]
fn the_mini_step_gather_sends_once_a_step_and_forgets_a_step_that_failed() {
    on_ranks(2, |tape| {
        let train = |mini: Option<MiniStepGather>| {
            let (params, mut passes) = (Params::new(Precision::F32, 0), 0);
            let loss = move |w: &Tensor, batch: &Batch| {
                passes += 1;
                let own = w.unsqueeze(0)?;
                let all = mini.as_ref().map_or_else(|| world().all_gather(&own), |mini| mini.forward(&own))?;
                if passes == 5 {
                    candle_core::bail!("planted")
                } else {
                    (all.broadcast_mul(&batch["x"])?.sum_all()? / 64.0)? * (rank() + 1) as f64
                }
            };
            let trainer = scalar_trainer(&params, loss)?.accumulate(3).build()?;
            assert_refused(trainer.run(2), "planted");
            trainer.run(2).and_then(|()| params.checksum())
        };
        let mini = train(Some(MiniStepGather::new(&world(), 3, Gather::new())?))?;
        assert_eq!(calls(tape, CollectiveOp::ReduceScatter).len(), 3);
        assert_eq!(mini, train(None)?);
        Ok(())
    });
}

#[test]
fn the_mini_step_gather_gives_the_plain_gradient_for_any_passes_and_counts() {
    on_ranks(2, |_| {
        let train = |passes: Option<u64>, counts: [f64; 3]| {
            let mini = passes.map(|passes| MiniStepGather::new(&world(), passes, Gather::new())).transpose()?;
            let (params, mut counts) = (Params::new(Precision::F32, 0), counts.into_iter().cycle());
            let loss = move |w: &Tensor, batch: &Batch| {
                let own = w.unsqueeze(0)?;
                let all = mini.as_ref().map_or_else(|| world().all_gather(&own), |mini| mini.forward(&own))?;
                with_count(&(all.broadcast_mul(&batch["x"])?.sum_all()? / 64.0)?, counts.next().unwrap())
            };
            scalar_trainer(&params, loss)?.accumulate(3).build()?.run(2)?;
            params.get("w")?.to_scalar::<f32>()
        };
        for counts in [[1.0; 3], [1.0, 5.0, 2.0], [4.0, 0.0, 1.0]] {
            let plain = train(None, counts)?;
            for passes in 1..=5 {
                let found = train(Some(passes), counts)?;
                assert!((found - plain).abs() < 1e-6, "{passes} passes, {counts:?}: {found} is not {plain}");
            }
        }
        assert_refused(train(Some(3), [1.0, 1.0, 0.0]), "use all_gather in its place");
        Ok(())
    });
}

#[test]
fn packing_changes_the_calls_and_not_the_result() {
    on_ranks(2, |tape| {
        // Calls are recorded only while there is a run.
        let _run = digits_trainer(&Params::new(Precision::F32, 0), unspoiled)?.build()?;
        let (float, byte) = (Tensor::new(&[[1_f32, rank() as f32]], &device())?, Tensor::new(200_u8, &device())?);
        let list = [Some(float.clone()), Some(float.t()?), None, Some(byte), Some(float.narrow(0, 0, 0)?), Some(float)];
        let by_id = Packing::ById(vec![1, 0, 0, 0, 1, 1]);
        for (packing, count) in [(Packing::Off, 5), (Packing::Auto, 3), (by_id, 3)] {
            let before = calls(tape, CollectiveOp::AllReduce).len();
            let result = world().packing(packing).all_reduce_many(&list, Reduce::Mean)?;
            // One more compares the lists.
            assert_eq!(calls(tape, CollectiveOp::AllReduce).len() - before, count + 1);
            let found: Vec<_> =
                result.iter().map(|it| it.as_ref().map(|it| (it.dims().to_vec(), values(it)))).collect();
            let row = Some((vec![1, 2], vec![1.0, 0.5]));
            let rest =
                [Some((vec![2, 1], vec![1.0, 0.5])), None, Some((vec![], vec![200.0])), Some((vec![0, 2], vec![]))];
            assert_eq!(found, [&[row.clone()][..], &rest, &[row]].concat());
        }
        assert_eq!(values(world().broadcast_many(&list, 1)?[5].as_ref().unwrap()), [1.0, 1.0]);
        assert_eq!(calls(tape, CollectiveOp::Broadcast).len(), 2);
        assert!(world().all_reduce_many(&[], Reduce::Sum)?.is_empty());

        let mut uneven = list.clone();
        uneven[3].take_if(|_| rank() == 1);
        assert_refused(
            world().all_reduce_many(&uneven, Reduce::Sum),
            "entry 3 of the list is u8 [], in call 1 on rank 0 and absent on rank 1",
        );
        assert_refused(world().broadcast_many(&[], 2), "root is 2");
        Ok(())
    });
}
