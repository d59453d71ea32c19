//! For each patch of candle's, a test of the same name that fails without it. The right values are from arithmetic.
//! A test is in f64 where a fused layer would take the place of the patched code in f32.
//!
//! Those of the patches for CUDA are in `cuda/patches.rs`.

use candle_core::Var;
use candle_nn::{ops, rotary_emb};

use super::*;
use crate::core::{ForwardScope, with_backward};

fn check(test: fn() -> Result<()>) {
    on_ranks(1, move |_| test());
}

/// The gradient of the sum of `function` at `x`.
fn slope(x: Tensor, function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<f32>> {
    let x = Var::from_tensor(&x)?;
    let gradients = function(&x)?.to_dtype(DType::F32)?.sum_all()?.backward()?;
    Ok(values(gradients.get(&x).expect("x has no gradient")))
}

fn tensor(array: impl candle_core::NdArray) -> Result<Tensor> {
    Tensor::new(array, &device())
}

#[test]
fn every_patch_has_its_test() -> Result<()> {
    let tests = [include_str!("patches.rs"), include_str!("cuda/patches.rs")].concat();
    for folder in ["core", "nn"] {
        for file in std::fs::read_dir(format!("{}/../candle/{folder}/patches", env!("CARGO_MANIFEST_DIR")))? {
            let name = file?.path().file_stem().unwrap().display().to_string();
            assert!(tests.contains(&format!("#[test]\nfn {name}()")), "the patch {name} has no test");
        }
    }
    Ok(())
}

#[test]
fn hooks() {
    check(|| {
        assert!(candle_core::hooks::HOOKS.get().is_some());
        Ok(())
    });
}

#[test]
fn no_grad() {
    check(|| {
        assert!(inference(|| Var::new(1_f32, &device())?.sqr())?.sorted_nodes().is_empty());
        Ok(())
    });
}

#[test]
fn half_sums() {
    check(|| {
        let ones = Tensor::ones((4096, 2), DType::F16, &device())?;
        assert_eq!(values(&ones.sum(0)?), [4096.0; 2]);
        let hundreds = (ones * 100.0)?;
        let means = [hundreds.mean_all()?, hundreds.mean(0)?, hundreds.mean_keepdim(0)?];
        assert_eq!(means.map(|mean| values(&mean)[0]), [100.0; 3]);
        Ok(())
    });
}

#[test]
fn half_mask_value() {
    check(|| {
        let in_f16 = |value: f32| tensor(value)?.to_dtype(DType::F16).map(|half| values(&half)[0]);
        assert_eq!([in_f16(f32::MIN)?, in_f16(-1e30)?, in_f16(2.0)?], [-65504.0, f32::NEG_INFINITY, 2.0]);
        Ok(())
    });
}

#[test]
fn conv1d_strided_kernel() {
    check(|| {
        // Output channel c of row b has the gradient 1 + 2b + c, and the two rows hold 1 and 10.
        let x = tensor(&[[[1_f32]], [[10.0]]])?;
        let weights = tensor(&[[[1_f32], [2.0]], [[3.0], [4.0]]])?;
        let kernel = Tensor::ones((2, 1, 1), DType::F32, &device())?;
        assert_eq!(slope(kernel, |kernel| x.conv1d(kernel, 0, 1, 1, 1)? * &weights)?, [31.0, 42.0]);
        Ok(())
    });
}

#[test]
fn upsample_gradient() {
    check(|| {
        for order in [0, 1] {
            let both_uses = |x: &Tensor| {
                let mut uses = [x.upsample_nearest2d(2, 2)?.sum_all()?, (x * 5.0)?.sum_all()?];
                uses.rotate_left(order);
                &uses[0] + &uses[1]
            };
            assert_eq!(slope(tensor(&[[[[1_f32]]]])?, both_uses)?, [9.0]);
        }
        Ok(())
    });
}

#[test]
fn scatter_gradients() {
    check(|| {
        let (place, new, old) = (tensor(&[1_u32])?, tensor(&[9_f32])?, tensor(&[0_f32; 2])?);
        assert_eq!(slope(old.clone(), |x| x.scatter(&place, &new, 0))?, [1.0, 0.0]);
        assert_eq!(slope(old, |x| x.scatter_add(&place, &new, 0))?, [1.0, 1.0]);
        Ok(())
    });
}

#[test]
fn max_pool_gradient() {
    check(|| {
        assert_eq!(slope(tensor(&[[[[1_f64, 4.0], [2.0, 3.0]]]])?, |x| x.max_pool2d(2))?, [0.0, 1.0, 0.0, 0.0]);
        Ok(())
    });
}

#[test]
fn cpu_kernel_hook() {
    check(|| {
        let threes = Tensor::full(3_f32, (2, 2), &Device::Cpu)?.to_dtype(DType::BF16)?;
        assert_eq!(values(&threes.matmul(&threes)?), [18.0; 4]);
        Ok(())
    });
}

#[test]
fn gradient_hook() {
    check(|| {
        let zeros = Tensor::zeros(4096, DType::U32, &device())?;
        assert_eq!(slope(Tensor::ones(1, DType::F16, &device())?, |x| x.index_select(&zeros, 0))?, [4096.0]);

        assert_eq!(slope(tensor(&[0_f32, 1.0])?, Tensor::relu)?, [0.0, 1.0]);
        assert_eq!(slope(tensor(&[100_f32])?.to_dtype(DType::F16)?, Tensor::gelu)?, [1.0]);

        let (data, weight) = (tensor(&[[2_f32]])?, Var::new(&[[3_f32]], &device())?);
        let gradients = data.matmul(&weight)?.backward()?;
        assert!(gradients.get(&data).is_none() && values(gradients.get(&weight).unwrap()) == [2.0]);
        Ok(())
    });
}

#[test]
fn first_gradient() {
    check(|| {
        // Added to zeros, -0 would become 0.
        let sign_of_gradient = |x: &Tensor| {
            with_backward([x], x.detach(), |gradient| Ok([Some(gradient.recip()?.sign()?)]))? * tensor(&[-0_f32])?
        };
        assert_eq!(slope(tensor(&[1_f32])?, sign_of_gradient)?, [-1.0]);

        // Two variables still get gradients that share no storage.
        let [a, b] = [Var::new(&[0_f32], &device())?, Var::new(&[0_f32], &device())?];
        let gradients = (a.as_tensor() + b.as_tensor())?.backward()?;
        gradients.get(&a).unwrap().zero_set()?;
        assert_eq!(values(gradients.get(&b).unwrap()), [1.0]);
        Ok(())
    });
}

#[test]
fn dropout_hook() {
    check(|| {
        let ones = Tensor::ones(64, DType::F32, &device())?;
        let mask = |drop: fn(&Tensor) -> Result<Tensor>| {
            let _training = ForwardScope::enter(true, 7, Vec::new());
            drop(&ones).map(|mask| values(&mask))
        };
        assert_eq!(mask(|x| ops::dropout(x, 0.5))?, mask(|x| dropout(x, 0.5))?);
        Ok(())
    });
}

#[test]
fn softmax_gradient() {
    check(|| {
        assert_eq!(slope(tensor(&[3_f64, 3.0])?, |x| ops::softmax_last_dim(x)?.get(0))?, [0.25, -0.25]);
        Ok(())
    });
}

#[test]
fn norm_gradients() {
    check(|| {
        // Both norms leave (1, -1) as it is, and that is then the gradient of their weight.
        let (x, ones) = (tensor(&[[1_f64, -1.0]])?, tensor(&[1_f64; 2])?);
        assert_eq!(slope(ones.clone(), |weight| ops::rms_norm(&x, weight, 0.0))?, [1.0, -1.0]);
        assert_eq!(slope(ones.clone(), |weight| ops::layer_norm(&x, weight, &ones, 0.0))?, [1.0, -1.0]);
        Ok(())
    });
}

#[test]
fn rope_gradient() {
    check(|| {
        // A quarter turn takes (a, b) to (-b, a).
        let (cos, sin) = (tensor(&[[0_f32]])?, tensor(&[[1_f32]])?);
        for rope in [rotary_emb::rope, rotary_emb::rope_i, rotary_emb::rope_thd] {
            assert_eq!(slope(tensor(&[[[[5_f32, 7.0]]]])?, |x| rope(x, &cos, &sin))?, [1.0, -1.0]);
        }
        Ok(())
    });
}

#[test]
fn mixed_precision() {
    check(|| {
        let (half, wide) = (tensor(&[[2_f32]])?.to_dtype(DType::BF16)?, tensor(&[[1001.25_f32]])?);
        let difference = (&wide - &half)?;
        assert_eq!((difference.dtype(), values(&difference)), (DType::F32, vec![999.25]));
        let product = wide.matmul(&half)?;
        assert_eq!((product.dtype(), product.to_vec2::<f32>()?), (DType::BF16, vec![vec![2000.0]]));
        assert_eq!(values(&Tensor::cat(&[&half, &wide], 1)?), [2.0, 1001.25]);
        assert_eq!(slope(half, |x| x * &tensor(&[[3_f32]])?)?, [3.0]);
        Ok(())
    });
}

#[test]
fn nan_comparisons() {
    check(|| {
        for (dtype, place) in [DType::F32, DType::F16, DType::BF16].into_iter().flat_map(|it| [(it, 0), (it, 2)]) {
            let mut numbers = [1_f32, 2.0, 3.0, 4.0];
            numbers[place] = f32::NAN;
            let x = tensor(&numbers)?.to_dtype(dtype)?;
            for each in [x.relu()?, x.maximum(0.0)?, x.minimum(9.0)?, x.ones_like()?.maximum(&x)?, x.clamp(0.0, 1.0)?] {
                assert_eq!(Vec::from_iter(values(&each).iter().map(|it| it.is_nan())), numbers.map(f32::is_nan));
            }
            for whole in [x.max(0)?, x.min(0)?, x.max_all()?, x.reshape((1, 1, 2, 2))?.max_pool2d(2)?] {
                assert!(values(&whole)[0].is_nan(), "{dtype:?} {place}");
            }
        }
        Ok(())
    });
}

#[test]
fn zero_factor_gradient() {
    check(|| {
        assert_eq!(slope(tensor(&[3_f32])?, |x| x.sqr()? * 0.0)?, [0.0]);
        Ok(())
    });
}

#[test]
fn corner_gradients() {
    check(|| {
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            let x = tensor(&[-1_f32, 0.0, 0.5, 1.0, 2.0])?.to_dtype(dtype)?;
            assert_eq!(slope(x.clone(), Tensor::abs)?, [-1.0, 0.0, 1.0, 1.0, 1.0]);
            assert_eq!(slope(x.clone(), |x| x.clamp(0.0, 1.0))?, [0.0, 1.0, 1.0, 1.0, 0.0]);
            assert_eq!(slope(x.ones_like()?, |high| x.clamp(0.0, high))?, [0.0, 0.0, 0.0, 0.0, 1.0]);
        }
        Ok(())
    });
}

#[test]
fn read_hook() {
    check(|| {
        crate::recovery::journal::begin_cell(0, 0, None);
        let params = Params::new(Precision::F32, 0);
        let w = params.builder().get((), "w")?;
        scalar_trainer(&params, |w, _| w.affine(0.25, 0.0))?.build()?.run(2)?;
        assert!(!crate::recovery::versions::take_has_read());
        w.sqr()?;
        assert!(crate::recovery::versions::take_has_read());
        Ok(())
    });
}

#[test]
fn seeded_random() {
    check(|| {
        let draw = |seed| {
            crate::recovery::journal::begin_cell(0, seed, None);
            let drawn = [Tensor::rand(0_f32, 1.0, 4, &device())?, Tensor::randn(0_f32, 1.0, 4, &device())?];
            Tensor::cat(&drawn, 0).map(|all| values(&all))
        };
        assert_eq!(draw(1)?, draw(1)?);
        assert_ne!(draw(1)?, draw(2)?);
        Ok(())
    });
}

#[test]
fn batch_norm_statistics() {
    let saved = on_ranks(2, |_| {
        let (params, folder) = (Params::new(Precision::F16, 0), tempfile::tempdir()?);
        let norm = candle_nn::batch_norm(1, 1e-5, params.builder().pp("norm"))?;
        let rows = Dataset::new([("x", tensor(&[[1_f32], [3.0], [5.0], [7.0]])?)])?;
        let trainer = Trainer::builder(&params).data(Loader::new(rows).global_batch(4)).optimizer(Sgd::new(0.0));
        let trainer = trainer.loss_scale(LossScale::fixed(1.0));
        trainer.loss(move |batch| norm.forward_train(&batch["x"])?.sqr()?.mean_all()).build()?.run(30)?;
        let file = world().on_rank_zero(|| Ok(folder.path().join("model.safetensors")))?;
        params.save(&file)?;
        let stored = candle_core::safetensors::load(&file, &Device::Cpu)?;
        world().barrier()?;
        assert_eq!(values(&stored["norm.running_mean"]), values(&params.get("norm.running_mean")?));
        Ok(values(&stored["norm.running_mean"]))
    });
    assert_all_equal(&saved);
    // The mean over the ranks is 4, and each step goes a tenth of the way there.
    assert_close(&saved[0], &[4.0 * (1.0 - 0.9_f32.powi(30))], 1e-4);
}

#[test]
fn norms_of_two_types() {
    check(|| {
        let (x, one) = (tensor(&[[3_f32, -3.0]])?, tensor(&[1_f32, 1.0])?.to_dtype(DType::F16)?);
        assert_close(&values(&ops::rms_norm(&x, &one, 0.0)?), &[1.0, -1.0], 1e-3);
        assert_close(&values(&ops::layer_norm(&x, &one, &one, 0.0)?), &[2.0, 0.0], 1e-3);
        let angle = |value: f32| tensor(&[[value]])?.to_dtype(DType::F16);
        assert_eq!(values(&rotary_emb::rope(&x.reshape((1, 1, 1, 2))?, &angle(0.0)?, &angle(1.0)?)?), [3.0, 3.0]);
        Ok(())
    });
}

#[test]
fn frozen_weights() {
    check(|| {
        let params = Params::new(Precision::F32, 0);
        let view = params.builder().get((2, 2), "w")?.t()?;
        params.freeze("w")?;
        assert!(view.sum_all()?.sorted_nodes().is_empty());
        Ok(())
    });
}

#[test]
fn partial_backward() {
    check(|| {
        let x = Var::new(3_f32, &device())?;
        let middle = x.sqr()?;
        let gradients = candle_core::hooks::backward_until((&middle * 5.0)?, std::slice::from_ref(&middle))?;
        assert_eq!((gradients.get(&middle).map(values), gradients.get(&x).map(values)), (Some(vec![5.0]), None));
        Ok(())
    });
}

#[test]
fn lora_hook() {
    check(|| {
        let params = Params::new(Precision::F32, 0).lora(Lora::new(1, ["a"]).alpha(3.0))?;
        let weight = params.builder().get((2, 1), "a.weight")?;
        params.find("a.lora_A.weight")?.set(&Tensor::new(&[2_f32], &device())?)?;
        params.find("a.lora_B.weight")?.set(&Tensor::new(&[1_f32, 10.0], &device())?)?;
        let strided = Tensor::ones((2, 2, 1), DType::F32, &device())?.transpose(0, 1)?;
        assert_eq!(values(&strided.broadcast_matmul(&weight.t()?)?), [6.0, 60.0].repeat(4));
        Ok(())
    });
}

#[test]
fn shared_result() {
    check(|| {
        let (x, value) = (Var::new(3_f32, &device())?, Tensor::new(4_f32, &device())?);
        let y = with_backward([&x], value.clone(), |_| Ok([None]))?;
        assert!(y.track_op() && candle_core::hooks::share_storage(&y, &value));
        Ok(())
    });
}

#[test]
fn tags() {
    use candle_core::hooks::{tagged, tags};
    check(|| {
        let tag = Arc::new(7);
        let x = tagged(Var::new(3_f32, &device())?.as_tensor(), Arc::downgrade(&tag) as _);
        let stacked = Tensor::stack(&[(&x * 2.0)?.detach(), (&x + x.ones_like()?)?], 0)?.sum_all()?;
        assert_eq!([&stacked, &wavy(&[2], 0)?.broadcast_mul(&x)?].map(|it| tags(it).count()), [1, 0]);
        drop(tag);
        assert_eq!(tags(&stacked).count(), 0);
        Ok(())
    });
}

#[test]
fn unsaved_values() {
    check(|| {
        let x = Var::new(&[2_f32], &device())?;
        let doubled = (x.as_tensor() * 2.0)?;
        let shifted = (&doubled + 1.0)?;
        let (loss, storage) = (shifted.sqr()?, [doubled, shifted].map(|it| it.weak_storage()));
        assert_eq!(storage.map(|it| it.strong_count()), [0, 1]);
        assert_eq!(loss.backward()?.get(&x).map(values), Some(vec![20.0]));
        Ok(())
    });
}

#[test]
fn released_graph() {
    check(|| {
        let params = Params::new(Precision::F32, 0);
        let trainer = scalar_trainer(&params, |w, _| {
            let activation = Arc::new(std::sync::OnceLock::<candle_core::hooks::WeakStorage>::new());
            let watched = activation.clone();
            // The slope is 1 only if the activation is gone by the time that the pass comes here.
            let x = with_backward([w], w.detach(), move |gradient| {
                Ok([Some(gradient.affine(0.0, 1.0 + watched.get().unwrap().strong_count() as f64)?)])
            })?;
            let exponential = x.affine(1.0, 0.0)?.exp()?;
            activation.set(exponential.weak_storage()).unwrap();
            exponential.sqr()
        });
        assert_eq!(trainer?.build()?.step()?.grad_norm, 1.0);
        Ok(())
    });
}

#[test]
fn strided_cpu_kernels() {
    check(|| {
        // Added one at a time in f32, the ones would be lost beside 2^24.
        let terms =
            Tensor::from_iter([16_777_216_f32].into_iter().chain([0.0; 1023]).chain([1.0; 2048]), &Device::Cpu)?;
        let columns = Tensor::stack(&[&terms, &terms], 1)?;
        assert_eq!(values(&columns.narrow(1, 0, 1)?.sum(0)?), [16_779_264.0]);
        Ok(())
    });
}

#[test]
fn windowed_layers() {
    check(|| {
        let threes = Tensor::full(3_f32, (1, 1, 2, 2), &Device::Cpu)?.to_dtype(DType::BF16)?;
        assert_eq!(values(&threes.conv2d(&threes, 0, 1, 1, 1)?), [36.0]);
        let row = tensor(&[[[[1_f32, 4.0, 2.0]]]])?;
        assert_eq!(slope(row.clone(), |x| x.max_pool2d_with_stride((1, 2), (1, 1)))?, [0.0, 2.0, 0.0]);
        assert_eq!(slope(row, |x| x.avg_pool2d_with_stride((1, 2), (1, 1)))?, [0.5, 1.0, 0.5]);
        Ok(())
    });
}

#[test]
fn stock_layers() {
    check(|| {
        let (x, ones) = (Var::new(&[[1_f32, -1.0]], &device())?, tensor(&[1_f32; 2])?);
        let linear = candle_nn::Linear::new(tensor(&[[1_f32; 2]; 2])?, Some(ones.clone()));
        for y in [linear.forward(&x)?, ops::rms_norm(&x, &ones, 0.0)?, ops::log_softmax(&x, 1)?] {
            assert_eq!(y.sorted_nodes().len(), 2);
        }
        Ok(())
    });
}

#[test]
fn user_calls() {
    check(|| {
        let (x, divisor) = (Var::ones((2, 3), DType::F64, &device())?, Tensor::ones(3, DType::F64, &device())?);
        crate::core::user_calls::tracing(|| {
            let line_of = |node: &Tensor, name| crate::core::user_calls::caller_of(node, name).map(|it| it.line());
            assert_eq!(line_of(&x.log()?, "log"), Some(line!()));
            assert_eq!(line_of(&x.broadcast_div(&divisor)?, "div"), Some(line!()));
            assert_eq!(line_of(&(x.as_tensor() / x.as_tensor())?, "div"), Some(line!()));
            Ok(())
        })
    });
}
