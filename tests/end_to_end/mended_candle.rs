//! What cells get from the candle that the kernel has mended. The right values are from arithmetic.

use crate::support::shared_kernel;

#[test]
fn its_sums_gradients_and_dropout_are_right() {
    let mut kernel = shared_kernel(2);
    kernel.ok("use candle_core::Var;
        fn flat(x: &Tensor) -> Vec<f32> { x.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap() }
        fn slope(x: Tensor, f: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Vec<f32>> {
            let x = Var::from_tensor(&x)?;
            Ok(flat(f(&x)?.to_dtype(DType::F32)?.sum_all()?.backward()?.get(&x).unwrap()))
        }
        let half = Tensor::ones((4096, 1), DType::F16, &device())?;");
    let checks = [
        ("flat(&half.sum(0)?)", "[4096.0]"),
        ("[flat(&(&half * 100.0)?.mean_all()?), flat(&(&half * 100.0)?.mean(0)?)]", "[[100.0], [100.0]]"),
        ("slope(half.get(0)?, |x| x.index_select(&Tensor::zeros(4096, DType::U32, &device())?, 0))?", "[4096.0]"),
        ("slope(half.get(0)?, |x| (x * 100.0)?.gelu())?", "[100.0]"),
        ("slope(Tensor::new(&[[[[1_f32, 4.], [2., 3.]]]], &device())?, |x| x.max_pool2d(2))?", "[0.0, 1.0, 0.0, 0.0]"),
        ("slope(Tensor::new(&[0_f32, 1.], &device())?, |x| x.relu())?", "[0.0, 1.0]"),
        ("slope(Tensor::new(&[3_f32, 3.], &device())?, |x| candle_nn::ops::softmax_last_dim(x)?.get(0))?", "[0.25, -0.25]"),
        ("flat(&Tensor::new(f32::MIN, &device())?.to_dtype(DType::F16)?)", "[-65504.0]"),
        ("inference(|| Var::new(1_f32, &device())?.sqr())?.sorted_nodes().len()", "0"),
        // Output channel c of row b has the gradient 1 + 2b + c, and the two rows hold 1 and 10.
        (
            "{ let (x, weights) = (Tensor::new(&[[[1_f32]], [[10.]]], &device())?, Tensor::new(&[[[1_f32], [2.]], [[3.], [4.]]], &device())?);
               slope(Tensor::ones((2, 1, 1), DType::F32, &device())?, |w| x.conv1d(w, 0, 1, 1, 1)? * &weights)? }",
            "[31.0, 42.0]",
        ),
        (
            "[false, true].map(|swaps| slope(Tensor::ones((1, 1, 1), DType::F32, &device()).unwrap(), |x| {
                let mut uses = [x.upsample_nearest1d(2)?.sum_all()?, (x * 5.0)?.sum_all()?];
                uses.rotate_left(swaps.into());
                &uses[0] + &uses[1]
            }).unwrap())",
            "[[7.0], [7.0]]",
        ),
        (
            "{ let (at, new) = (Tensor::new(&[1_u32], &device())?, Tensor::new(&[9_f32], &device())?);
               let old = Tensor::zeros(2, DType::F32, &device())?;
               [slope(old.clone(), |x| x.scatter(&at, &new, 0))?, slope(old, |x| x.scatter_add(&at, &new, 0))?] }",
            "[[1.0, 0.0], [1.0, 1.0]]",
        ),
        (
            "{ let [a, b] = [Var::new(&[0_f32], &device())?, Var::new(&[0_f32], &device())?];
               let gradients = (a.as_tensor() + b.as_tensor())?.backward()?;
               world().all_reduce_in_place(gradients.get(&a).unwrap(), Reduce::Sum)?;
               [a, b].map(|it| flat(gradients.get(&it).unwrap())) }",
            "[[2.0], [1.0]]",
        ),
        // A quarter turn takes (a, b) to (-b, a).
        (
            "{ let (cos, sin) = (Tensor::new(&[[0_f32]], &device())?, Tensor::new(&[[1_f32]], &device())?);
               let (x, rope) = (Tensor::new(&[[[[5_f32, 7.]]]], &device())?, candle_nn::rotary_emb::rope);
               [rope, candle_nn::rotary_emb::rope_i, candle_nn::rotary_emb::rope_thd].map(|f| slope(x.clone(), |x| f(x, &cos, &sin)).unwrap()) }",
            "[[1.0, -1.0], [1.0, -1.0], [1.0, -1.0]]",
        ),
    ];
    let prints: String = checks.iter().map(|(code, _)| format!("println!(\"{{:?}}\", {code});\n")).collect();
    assert_eq!(Vec::from_iter(kernel.ok(&prints).stdout.lines()), checks.map(|(_, expected)| expected));

    // The ranks' own generators would differ, and so label the output.
    let dropped = kernel.value("flat(&candle_nn::ops::dropout(&half, 0.5)?).iter().take(64).sum::<f32>()");
    assert!((32.0..96.0).contains(&dropped.parse::<f32>().unwrap()));
}
