//! What is particular to a step on a GPU: its one wait, its timing, and its failures.

use std::cell::Cell;

use rankbook_cuda_on_host::{Counts, Fault, HostDevice, in_own_process};
use rankbook_events::Phase;

use super::*;
use crate::tests::models::{gpt, shades};

/// What rank 0 of two asks of the driver in an ordinary step in f16.
fn counts_of_a_step(setup: fn(&Params) -> Result<TrainerBuilder>) -> Option<Counts> {
    let host = HostDevice::find()?;
    let counts = on_gpus(2, move |_| {
        let params = Params::new(Precision::F16, 7);
        let trainer = setup(&params)?.loss_scale(LossScale::fixed(128.0)).snapshot_budget(0).build()?;
        trainer.run(4)?;
        Ok(host.count(|| assert!(!trainer.step().unwrap().skipped)))
    });
    counts.first().copied()
}

// If a change lowers these counts, write the new ones here and in docs/gpus.md.
#[test]
fn a_step_of_the_mlp_makes_so_many_calls_and_waits_once() {
    if let Some(counts) = counts_of_a_step(|params| digits_trainer(params, unspoiled)) {
        assert_eq!(counts, Counts { launches: 59, copies: 7, waits: 1, uploaded_bytes: 6320 });
    }
}

#[test]
fn a_step_of_the_gpt_makes_so_many_calls_and_waits_once() {
    let counts = counts_of_a_step(|params| {
        let model = gpt(params.builder())?;
        let builder = Trainer::builder(params).data(Loader::new(shades()?).global_batch(16));
        let loss = move |batch: &Batch| cross_entropy(&dropout(&model(&batch["x"])?, 0.1)?, &batch["y"]);
        Ok(builder.optimizer(AdamW::new(1e-2)).clip_norm(1.0).loss(loss))
    });
    if let Some(counts) = counts {
        assert_eq!(counts, Counts { launches: 228, copies: 22, waits: 1, uploaded_bytes: 1832 });
    }
}

#[test]
fn a_large_batch_from_the_middle_of_a_data_set_uploads_only_its_own_bytes_and_adds_no_wait() {
    const ROW_BYTES: u64 = 1 << 18;
    let Some(host) = HostDevice::find() else { return };
    on_gpus(1, move |_| {
        let data = Dataset::new([("x", Tensor::ones((40, ROW_BYTES as usize), DType::U8, &Device::Cpu)?)])?;
        let trainer = scalar_trainer(&Params::new(Precision::F32, 0), |w, _| Ok(w.clone()))?;
        let trainer = trainer.data(Loader::new(data.clone()).global_batch(1)).snapshot_budget(0).build()?;
        trainer.run(4)?;
        let step = host.count(|| drop(trainer.step().unwrap()));
        let evaluation = host.count(|| drop(trainer.evaluate(&data.split_at(37).1).unwrap()));
        assert_eq!([step.uploaded_bytes / ROW_BYTES, step.waits, evaluation.uploaded_bytes / ROW_BYTES], [1, 1, 3]);
        Ok(())
    });
}

#[test]
fn a_bad_label_or_id_gives_the_cpus_error_and_the_model_lives() {
    type Loss = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let cases: [(Loss, &str); 4] = [
        (
            cross_entropy,
            "cross_entropy: the label of row 1 is -1, but it must be from 0 and below 3, the number of classes",
        ),
        (|logits, labels| cross_entropy(logits, &(labels * labels)?.affine(3.0, 0.0)?), "the label of row 1 is 3, but"),
        (
            |table, ids| table.gather(&(ids * ids)?.affine(7.0, 0.0)?.unsqueeze(1)?, 1)?.sum_all(),
            "gather invalid index 7 with dim size 3",
        ),
        (
            |table, ids| {
                let builder =
                    VarBuilder::from_tensors([("weight".to_owned(), table.clone())].into(), DType::F32, &device());
                Embedding::new(3, 3, builder)?.forward(ids)?.sum_all()
            },
            "Embedding: the id at position 1 is -1, but it must be from 0 and below 3",
        ),
    ];
    for ((loss, expected), on_cuda) in cases.into_iter().flat_map(|case| [(case, false), (case, has_gpus(1))]) {
        start_ranks(1, 0, on_cuda, move |_| {
            let (params, is_bad) = (Params::new(Precision::F32, 0), Cell::new(true));
            let trainer = scalar_trainer(&params, move |w, batch| {
                let labels = if batch.step() == 2 && is_bad.take() { [0_i64, -1, -2] } else { [0; 3] };
                let logits = wavy(&[3, 3], 0)?.broadcast_mul(w)?;
                // A check that passes comes first, so the error must be of the right one.
                cross_entropy(&logits, &Tensor::new(&[2_u8; 3], &device())?)?
                    + loss(&logits, &Tensor::new(&labels, &device())?)?
            });
            let trainer = trainer?.build()?;
            trainer.step()?;
            let before = params.checksum()?;

            assert_refused(trainer.step(), expected);

            assert_eq!((trainer.steps(), params.checksum()?), (1, before));
            assert_eq!(trainer.step()?.step, 2);
            assert_refused(loss(&wavy(&[3, 3], 0)?, &Tensor::new(&[0_i64, -1, -2], &device())?), expected);
            Ok(())
        });
    }
}

/// Makes the second step's last NCCL call fail. Each rank returns its steps, and its weights before and after.
fn fail_the_update(
    setup: fn(TrainerBuilder) -> TrainerBuilder,
    fault: Fault,
    sound_calls: i32,
) -> Vec<(u64, [Vec<f32>; 2])> {
    let Some(host) = HostDevice::find() else { return Vec::new() };
    on_gpus(2, move |_| {
        let params = Params::new(Precision::F32, 0);
        let trainer = setup(scalar_trainer(&params, |w, batch| w * batch["x"].sum_all()?)?).build()?;
        trainer.step()?;
        let before = values(&params.get("w")?);
        host.plant(fault, sound_calls);
        assert!(trainer.step().is_err());
        Ok((trainer.steps(), [before, values(&params.get("w")?)]))
    })
}

#[test]
fn a_broadcast_of_sharded_updates_that_fails_on_the_device_fails_its_own_step() {
    for fault in [Fault::FailLater, Fault::FailAtOnce] {
        let ranks = fail_the_update(TrainerBuilder::shard_updates, fault, 1);
        // The gradients are 0.5 and 2.5. The owner has the whole step, and the other rank has its old weight.
        let expected = [(2, [vec![0.5], vec![-2.0]]), (2, [vec![0.5], vec![0.5]])];
        assert!(ranks.is_empty() || ranks == expected, "{fault:?}: {ranks:?}");
    }
}

#[test]
fn an_adasum_of_updates_that_fails_on_the_device_leaves_no_step() {
    for fault in [Fault::FailLater, Fault::FailAtOnce] {
        // The updates are exchanged, their products are summed, and the results are gathered.
        for (steps, [before, after]) in fail_the_update(|it| it.reducer(Reducer::AdaSumDelta), fault, 2) {
            assert_eq!((steps, after), (1, before), "{fault:?}");
        }
    }
}

#[test]
fn a_bucket_and_a_collective_in_the_backward_pass_may_be_ready_in_either_order() {
    on_gpus(2, |_| {
        let params = Params::new(Precision::F32, 0);
        let get = |name| params.builder().get_with_hints(300_000, name, candle_nn::init::ONE);
        let (first, second, third) = (get("first")?, get("second")?, get("third")?);
        let loss = move |batch: &Batch| {
            let mut terms = [world().all_reduce(&first, Reduce::Mean)?.mean_all()?, (&second + &third)?.mean_all()?];
            terms.rotate_left(if batch.step() > 1 { rank() } else { 0 });
            &terms[0] + &terms[1]
        };
        let builder = Trainer::builder(&params).data(Loader::new(counting(2)?).global_batch(2));
        builder.optimizer(Sgd::new(30_000.0)).fusion(Fusion::Size(1)).loss(loss).build()?.run(3)?;
        assert_close(&values(&params.get("first")?)[..1], &[0.7], 1e-5);
        Ok(())
    });
}

#[test]
fn a_phase_has_the_time_that_the_device_spends_in_it() {
    let Some(host) = HostDevice::find() else { return };
    on_gpus(2, move |tape| {
        let trainer = scalar_trainer(&Params::new(Precision::F32, 0), move |w, _| {
            host.delay(device().as_cuda_device()?.cuda_stream().cu_stream(), 1_000_000);
            Ok(w.clone())
        });
        trainer?.build()?.run(3)?;
        let steps = tape.pick(|event| if let Event::Step(step) = event { Some(step.phases.wall) } else { None });
        let in_delays = |phase: Phase| Vec::from_iter(steps.iter().map(|step| (step[phase as usize] / 1e6).round()));
        assert_eq!([Phase::Forward, Phase::Backward, Phase::Blocked].map(in_delays), [[1.0; 3], [0.0; 3], [0.0; 3]]);
        Ok(())
    });
}

#[test]
fn candles_own_random_numbers_differ_between_ranks() {
    let draws = on_gpus(2, |_| {
        Ok([Tensor::rand(0_f32, 1.0, 5, &device())?, Tensor::randn(0_f32, 1.0, 5, &device())?].map(|it| values(&it)))
    });
    assert!(draws.is_empty() || draws[0][0] != draws[1][0] && draws[0][1] != draws[1][1], "{draws:?}");
}

#[test]
fn candles_draws_follow_the_seed_in_training() {
    randomness::assert_all_differ(&on_gpus(2, randomness::repeatable_draws));
}

#[test]
fn the_pool_keeps_freed_memory() {
    on_a_gpu(|| {
        assert_eq!(crate::core::gpu::Gpu::of(&device())?.pool.as_ref().unwrap().release_threshold().unwrap(), u64::MAX);
        Ok(())
    });
}

#[test]
fn bf16_on_an_old_gpu_is_refused_where_it_is_asked_for() {
    let ask = || {
        on_a_gpu(|| {
            [Precision::F16, Precision::Bf16].into_iter().for_each(|it| drop(Params::new(it, 0)));
            Ok(())
        })
    };
    if let Some(output) = HostDevice::find().and_then(|_| in_own_process(&[("CUDA_ON_HOST_CAPABILITY", "75")], ask)) {
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(said.contains("8.0 or more, but the oldest here has 7.5\nhelp: use Precision::F16"), "{said}");
    }
}
