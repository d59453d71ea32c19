//! The Layers screen.

use rankbook_runs::fixture::Fixture;

use crate::Screen;

#[test]
fn a_dead_layer_stands_out_and_enter_charts_it() {
    let names = (0..4).flat_map(|layer| ["weight", "bias"].map(|kind| format!("layers.{layer}.{kind}")));
    let update =
        |step: u64, index: usize| if index == 3 && step > 150 { 0.0 } else { 0.1 / (step * (1 + index as u64)) as f64 };
    let mut screen =
        Screen::replay(&Fixture::healthy(2, 320).layers(names, move |step, index| [2.0, 0.5, update(step, index)]));

    screen.press("G6jj").shows("00000000").press("\n").shows("of layers.1.").matches_snapshots("layers");
}

#[test]
fn a_thousand_tensors_are_grouped_into_blocks_that_open() {
    let names = (0..1000).map(|index| format!("blocks.{}.part{}.weight", index / 10, index % 10));
    let mut screen =
        Screen::watch(&Fixture::healthy(1, 60).layers(names, |_, index| [1.0, 1.0, 1e-3 + index as f64 * 1e-6]));

    screen.press("6").shows(" of 100 ").shows("blocks.10 ").press("jj\n").shows("blocks.2.part9.weight");
    assert!(!screen.render(120, 30).contains("blocks.3"));
    screen.press("\x1b").shows("blocks.3 ");
}
