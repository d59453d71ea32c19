//! Data, masks, labels and unused parameters mean what they mean in PyTorch. The right values are from arithmetic.

use super::*;

fn tensor(array: impl candle_core::NdArray) -> Result<Tensor> {
    Tensor::new(array, &device())
}

fn weight(trainer: &Trainer, name: &str) -> f32 {
    values(&trainer.params().get(name).unwrap())[0]
}

#[test]
fn a_column_keeps_its_values_in_half_precision() {
    on_ranks(2, |_| {
        for (precision, target) in [(Precision::Bf16, 1001.3_f32), (Precision::F16, 250_000.0)] {
            let params = Params::new(precision, 0);
            let model = Mlp::new(&[1, 1], params.builder())?;
            let rows = Dataset::new([("x", tensor(&[[0.5_f32]; 2])?), ("y", tensor(&[[target]; 2])?)])?;
            let trainer = Trainer::builder(&params).data(Loader::new(rows).global_batch(2)).optimizer(Sgd::new(0.1));
            let trainer = trainer.loss_scale(LossScale::fixed(1.0)).loss(move |batch| {
                assert_eq!(values(&batch["y"]), [target]);
                (model.forward(&batch["x"])? - &batch["y"])?.abs()?.mean_all()
            });
            let outcome = trainer.build()?.step()?;
            assert!(!outcome.skipped && (outcome.mean_loss - f64::from(target)).abs() < 2.0, "{outcome:?}");
        }
        Ok(())
    });
}

#[test]
fn a_copy_of_a_weight_that_would_never_change_fails_the_first_step() {
    on_ranks(2, |_| {
        for precision in [Precision::F32, Precision::F16] {
            let trainer = |make: fn(Tensor) -> Result<Tensor>| {
                let params = Params::new(precision, 0);
                let w = make(params.builder().get_with_hints((2, 3), "proj.weight", candle_nn::init::ONE)?)?;
                let data = Loader::new(counting(2)?).global_batch(2);
                Trainer::builder(&params).data(data).optimizer(Sgd::new(0.1)).loss(move |_| w.sqr()?.sum_all()).build()
            };
            assert_refused(trainer(|w| w.t()?.contiguous())?.step(), "computed from proj.weight before this step");
            assert_refused(trainer(|w| w * 2.0)?.step(), "computed from proj.weight before this step");
            // A view shares the weight's memory.
            let with_view = trainer(|w| w.t())?;
            let losses = (0..12).map(|_| Ok(with_view.step()?.loss)).collect::<Result<Vec<_>>>()?;
            assert!(losses[11] < losses[0] / 2.0, "{losses:?}");
        }
        Ok(())
    });
}

#[test]
fn a_loss_never_mixes_a_weight_from_before_an_update_with_one_from_after() {
    on_ranks(1, |_| {
        for old_comes_first in [true, false] {
            let params = Params::new(Precision::F32, 0);
            let w = params.builder().get((), "w")?;
            let trainer = Trainer::builder(&params).data(Loader::new(counting(2)?).global_batch(1));
            let trainer = trainer.optimizer_for("w", Sgd::new(0.1)).step_with(move |step| {
                let old = w.sqr()?;
                step.minimize("w", &w.sqr()?)?;
                step.minimize("w", &if old_comes_first { old + w.sqr()? } else { w.sqr()? + old }?).map(|()| w.clone())
            });
            assert_refused(trainer.build()?.step(), "which the step has updated since");
        }
        Ok(())
    });
}

#[test]
fn a_schedule_that_has_ended_is_an_error_unless_it_has_a_floor() {
    on_ranks(2, |_| {
        let trainer = |schedule| {
            scalar_trainer(&Params::new(Precision::F32, 0), |w, _| w.sqr())?
                .optimizer(Sgd::new(0.1))
                .schedule(schedule)
                .build()
        };
        let ended = trainer(Schedule::cosine(20))?;
        ended.run(20)?;
        assert_refused(ended.run(200), "the schedule has ended after its 20 updates");
        assert_eq!(ended.steps(), 20);
        trainer(Schedule::cosine(20).floor(0.1))?.run(30)
    });
}

/// The result is linear in the input and in the weight, so a gradient times a direction is the result for that direction.
#[test]
fn a_transposed_convolution_has_the_right_gradients() {
    on_ranks(1, |_| {
        for (size, padding, output_padding, stride) in [(4, 1, 0, 2), (3, 1, 1, 2), (3, 0, 0, 1), (2, 0, 2, 3)] {
            let score = |x: &Tensor, w: &Tensor| {
                let y = x.conv_transpose2d(w, padding, output_padding, stride, 1)?;
                (wavy(y.dims(), 5)? * y)?.sum_all()
            };
            let operands =
                |seed| Ok::<_, candle_core::Error>([wavy(&[2, 3, 4, 5], seed)?, wavy(&[3, 2, size, size], seed + 1)?]);
            let [x, w] = operands(0)?.map(|it| candle_core::Var::from_tensor(&it).unwrap());
            let ([dx, dw], gradients) = (operands(2)?, score(&x, &w)?.backward()?);
            for (of, direction, expected) in [(&x, &dx, score(&dx, &w)?), (&w, &dw, score(&x, &dw)?)] {
                let found = (gradients.get(of).unwrap() * direction)?.sum_all()?;
                assert_close(&values(&found), &values(&expected), 1e-3);
            }
        }
        Ok(())
    });
}

#[test]
fn dropout_on_another_thread_is_an_error() {
    on_ranks(1, |_| {
        let loss = |w: &Tensor, _: &Batch| {
            let context = Context::current();
            let on_thread = || {
                context.install_for_thread();
                dropout(w, 0.5)
            };
            std::thread::scope(|scope| scope.spawn(on_thread).join().unwrap())
        };
        assert_refused(scalar_trainer(&Params::new(Precision::F32, 0), loss)?.build()?.step(), "on another thread");
        Ok(())
    });
}

#[test]
fn a_mask_of_integers_hides_and_one_of_floats_is_added() {
    on_ranks(1, |_| {
        for dtype in [DType::F32, DType::F16] {
            let zeros = Tensor::zeros((1, 1, 3, 1), dtype, &device())?;
            let given = tensor(&[1_f32, 10.0, 100.0])?.reshape((1, 1, 3, 1))?.to_dtype(dtype)?;
            let attend = |mask: Tensor| attention(&zeros, &zeros, &given, Some(&mask)).map(|out| values(&out));
            let (no, causal) = (f32::NEG_INFINITY, tensor(&[[1_u8, 0, 0], [1, 1, 0], [1, 1, 1]])?);
            assert_close(&attend(causal.clone())?, &[1.0, 5.5, 37.0], 1e-3);
            assert_close(&attend(tensor(&[[0.0, no, no], [0.0, 0.0, no], [0.0; 3]])?)?, &[1.0, 5.5, 37.0], 1e-3);
            assert_close(&attend(tensor(&[0.0, 3_f32.ln(), no])?)?, &[7.75; 3], 1e-3);
            assert_close(&attend(tensor(&[0_f32; 3])?)?, &[37.0; 3], 1e-3);
            assert_close(&attend(tensor(&[[no; 3], [0.0; 3], [no; 3]])?)?, &[0.0, 37.0, 0.0], 1e-3);
            assert_close(&attend(tensor(&[[0_u8; 3], [1; 3], [0; 3]])?)?, &[0.0, 37.0, 0.0], 1e-3);
            assert_refused(attend(causal.to_dtype(dtype)?), "floats that are all 0 or 1");
        }
        Ok(())
    });
}

#[test]
fn losses_and_metrics_check_their_shapes_and_labels() {
    on_ranks(1, |_| {
        let (wide, tall) = (wavy(&[2, 3], 0)?, Tensor::ones((3, 2), DType::F32, &device())?);
        assert_refused(binary_cross_entropy(&wide, &tall), "[2, 3] and the labels [3, 2]");

        assert_refused(
            binary_cross_entropy(&tensor(&[-5_f32, 5.0])?, &tensor(&[1_i64, -1])?),
            "label 1 is not between",
        );
        assert_refused(accuracy(&tensor(&[[5_f32], [5.0]])?, &tensor(&[0_u32, 0])?), "each row has one logit");
        assert!(values(&accuracy(&tensor(&[[f32::NAN, 0.0]])?, &tensor(&[0_u32])?)?)[0].is_nan());

        let logits = tensor(&[[0_f32, 1.0], [1.0, 0.0], [9.0, 0.0], [0.0, 9.0]])?;
        let labels = tensor(&[1_i64, 0, -100, -100])?;
        assert_eq!(values(&accuracy(&logits, &labels)?), [1.0]);
        assert_close(&values(&cross_entropy(&logits, &labels)?), &[(-1_f32).exp().ln_1p()], 1e-6);
        for function in [accuracy, cross_entropy] {
            assert_refused(function(&logits, &tensor(&[1_i64, 0, -1, 0])?), "the label of row 2 is -1,");
            assert_refused(function(&logits, &tensor(&[1_i64, 1 << 32, 0, 0])?), "the label of row 1 is 4294967296,");
            assert_refused(function(&logits, &tensor(&[1_i64, 0])?), "[4, 2]");
        }
        Ok(())
    });
}

#[test]
fn evaluate_counts_only_the_labels_that_are_not_ignored() {
    for ranks in [1, 2] {
        on_ranks(ranks, |_| {
            let logits = tensor(&[[0_f32, 1.0]; 6])?;
            let rows = Dataset::new([("x", logits), ("y", tensor(&[1_i64, -100, -100, -100, 0, 1])?)])?;
            let trainer = scalar_trainer(&Params::new(Precision::F32, 0), |w, batch| {
                batch.log("accuracy", &accuracy(&batch["x"], &batch["y"])?);
                cross_entropy(&batch["x"].broadcast_mul(w)?, &batch["y"])
            });
            let found = trainer?.data(Loader::new(rows.clone()).global_batch(2)).build()?.evaluate(&rows)?;
            let loss = (-1_f32).exp().ln_1p() + 1.0 / 3.0;
            assert_close(&[found["accuracy"] as f32, found["loss"] as f32], &[2.0 / 3.0, loss], 1e-6);
            Ok(())
        });
    }
}

#[test]
fn a_parameter_that_no_rank_has_used_is_not_updated() {
    for shards in [false, true] {
        on_ranks(2, move |_| {
            let params = Params::new(Precision::F32, 0);
            let head = params.builder().get_with_hints((), "head", candle_nn::init::ONE)?;
            let loss = move |w: &Tensor, batch: &Batch| if batch.step() == 1 { w + &head } else { w.affine(1.0, 0.0) };
            let builder = scalar_trainer(&params, loss)?.optional("head").optimizer(Sgd::new(0.01).momentum(0.9));
            let trainer = if shards { builder.shard_updates() } else { builder }.build()?;
            trainer.run(30)?;
            assert_eq!(weight(&trainer, "head"), 0.99);
            Ok(())
        });
    }
}

#[test]
fn a_term_whose_weight_starts_at_zero_trains_once_it_grows() {
    on_ranks(2, |_| {
        let params = Params::new(Precision::F32, 0);
        let prior = params.builder().get_with_hints((), "prior", candle_nn::init::ONE)?;
        let loss = move |w: &Tensor, batch: &Batch| w + (&prior * (0.25 * (batch.step() - 1) as f64))?;
        let trainer = scalar_trainer(&params, loss)?.build()?;
        trainer.run(3)?;
        assert_eq!(weight(&trainer, "prior"), 1.0 - 0.25 - 0.5);
        Ok(())
    });
}

#[test]
fn one_rule_holds_for_the_names_of_runs_and_series() {
    on_ranks(1, |_| {
        for name in ["latest", "", &"x".repeat(5000)] {
            let builder = scalar_trainer(&Params::new(Precision::F32, 0), |w, _| w.sqr())?;
            assert_refused(builder.name(name).build(), "a run's name must have 1 to 200 bytes");
        }
        let logging = |names: Vec<String>| {
            let loss = move |w: &Tensor, batch: &Batch| {
                names.iter().for_each(|name| batch.log(name, w));
                w.sqr()
            };
            scalar_trainer(&Params::new(Precision::F32, 0), loss)?.build()?.step()
        };
        assert_refused(logging(vec!["x".repeat(5000)]), "has 5000 bytes");
        assert_refused(logging((0..5001).map(|number| format!("s{number}")).collect()), "5000");
        Ok(())
    });
}
