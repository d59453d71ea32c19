//! Bars, plots and tables, and the limits on output.

use crate::failures::training;
use crate::support::{assert_has, shared_kernel};

#[test]
fn a_cell_has_one_bar_and_one_plot_however_often_it_calls_run() {
    let mut kernel = training(2);

    let ran = kernel.ok("for _ in 0..500 { trainer.run(2)?; }");

    let [bar, plot] = &ran.displays[..] else { panic!("{ran:#?}") };
    assert_has(bar["text/plain"].as_str().unwrap(), "step 1,005/1,005  1,005 updates  loss ");
    assert_has(plot["text/plain"].as_str().unwrap(), " over steps 1-1,005, scale 65536, 0 skipped");
    assert!(["rank 0", "rank 1", "2^16"].iter().all(|label| plot["image/svg+xml"].as_str().unwrap().contains(label)));
    assert!(ran.updates > 0);
}

#[test]
fn a_run_that_is_busy_but_not_learning_shows_it() {
    let mut kernel = shared_kernel(2);
    let stuck = crate::support::example_trainer().replace(".build()", ".loss_scale(LossScale::fixed(1e9)).build()");
    let shown = kernel.ok(&(stuck + "trainer.run(20)?;")).displayed();
    assert!(shown.contains("step 20/20  0 updates") && shown.contains("20 skipped"), "{shown}");
}

#[test]
fn tensors_and_steps_are_tables_by_rank() {
    let mut kernel = training(3);

    let ran = kernel.ok("Tensor::new(&[[1_f32, 2.0], [3.0, if rank() == 1 { f32::NAN } else { 6.0 }]], &device())?");

    let expected = "\
ranks  tensor        min   mean    max  not finite  values
0, 2   f32 [2, 2]  1.000  3.000  6.000           0  [[1., 2.],
                                                     [3., 6.]]
1      f32 [2, 2]  1.000  2.000  3.000           1  [[ 1.,  2.],
                                                     [ 3., NaN]]";
    assert_eq!(ran.value.unwrap(), expected);
    assert_eq!(ran.value_html.unwrap().matches("<tr>").count(), 3);
    let hidden =
        "let mut values = vec![0_u8; 100_000]; values[50_000 + rank() % 2] = 1; Tensor::new(values, &device())?";
    assert_has(&kernel.value(hidden), "\n1      u8 [100000]");
    assert_has(&kernel.value("Tensor::zeros(0, DType::F16, &device())?"), "0-2    f16 [0]");
    assert_has(kernel.ok(":step").displays[0]["text/html"].as_str().unwrap(), ">rank 2 loss</th>");
}

#[test]
fn a_flood_of_output_is_cut_and_says_so_and_is_not_kept() {
    let mut kernel = shared_kernel(2);
    let flood = |mib: usize| {
        format!(
            "let line = format!(\"{{}}\\n\", rank()).repeat(1 << 19); for _ in 0..{mib} {{ print!(\"{{line}}\"); }}"
        )
    };
    kernel.ok(&flood(2));
    let before = kernel.resident_kib();

    let ran = kernel.ok(&flood(256));

    assert!(ran.stdout.starts_with("[rank 0] 0\n") && ran.stdout.len() < 2 << 20);
    assert_eq!(ran.stderr, "The cell's output is too long, so the rest is left out. Write long output to a file.\n");
    assert!(kernel.resident_kib() < before + (128 << 10), "it has kept a good part of the 512 MiB");
}
