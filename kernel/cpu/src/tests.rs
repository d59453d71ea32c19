//! Each kernel against plain arithmetic in f64, with each set of instructions that this processor has.

use half::{bf16, f16};

use crate::elementwise::{self, Binary, Unary};
use crate::isa::MAX_LANES;
use crate::{Floats, Kind, Matrix, Source, Start, Target, math, matmul};

const KINDS: [Kind; 3] = [Kind::F32, Kind::F16, Kind::Bf16];

fn with_each_isa<T: PartialEq + std::fmt::Debug>(test: impl Fn() -> T) {
    let results = [4, 8, 16, usize::MAX].map(|lanes| {
        MAX_LANES.set(lanes);
        test()
    });
    assert!(results.iter().all(|result| *result == results[0]));
}

fn of_kind(kind: Kind, values: &[f32]) -> Floats {
    let mut floats = Floats::for_overwriting(kind, values.len());
    elementwise::convert(Source::F32(values), floats.target());
    floats
}

fn widened(floats: &Floats) -> Vec<f32> {
    let mut values = vec![0.0; floats.source().len()];
    elementwise::convert(floats.source(), Target::F32(&mut values));
    values
}

struct Seeded(u64);

impl Seeded {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    /// Whole numbers, so small that every type holds them and no sum of their products is rounded in f32.
    fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.below(9) as f32 - 4.0).collect()
    }
}

#[test]
fn a_product_is_exact_for_any_sizes_steps_types_and_start() {
    with_each_isa(|| {
        let mut random = Seeded(1);
        for case in 0..300 {
            let bounds = [[20, 20, 20], [110, 70, 9], [9, 600, 70], [14, 30, 600], [150, 280, 280], [70, 4200, 70]]
                [if case < 12 { 4 + case / 9 } else { case % 4 }];
            let [rows, depth, columns] =
                bounds.map(|bound| if case < 12 { bound - case % 9 } else { 1 + random.below(bound) });
            let is_all_bf16 = case / 4 % 2 == 0;
            let mut input = |rows: usize, columns: usize| {
                let steps =
                    if random.below(2) == 0 { (columns + random.below(3), 1) } else { (1, rows + random.below(3)) };
                let values = random.values((rows - 1) * steps.0 + (columns - 1) * steps.1 + 1);
                (of_kind(if is_all_bf16 { Kind::Bf16 } else { KINDS[random.below(3)] }, &values), values, steps)
            };
            let (a, b, step) = (input(rows, depth), input(depth, columns), columns + case % 2);
            let (before, row) = (random.values(rows * step), random.values(columns));
            let start = [Start::Zeros, Start::Row(&row), Start::Present][case % 3];
            let kind = if matches!(start, Start::Present) { Kind::F32 } else { KINDS[random.below(3)] };
            let mut expected = before.clone();
            for (i, j) in (0..rows).flat_map(|i| (0..columns).map(move |j| (i, j))) {
                let sum: f32 = (0..depth).map(|k| a.1[i * a.2.0 + k * a.2.1] * b.1[k * b.2.0 + j * b.2.1]).sum();
                expected[i * step + j] = sum + [0.0, row[j], before[i * step + j]][case % 3];
            }

            let mut found = of_kind(kind, &before);
            let left = Matrix { values: a.0.source(), rows, columns: depth, steps: a.2 };
            matmul(
                left,
                Matrix { values: b.0.source(), rows: depth, columns, steps: b.2 },
                start,
                found.target(),
                step,
            );

            assert!(widened(&found) == widened(&of_kind(kind, &expected)), "case {case}: {rows} × {depth} × {columns}");
        }
    });
}

#[test]
fn conversions_round_as_the_half_crate_does() {
    let mut values: Vec<f32> = (0..=u32::MAX).step_by(0x1000).map(f32::from_bits).collect();
    values.extend([f32::from_bits(0x7f80_0001), f32::MAX, 65_519.99, 1e-45]);
    with_each_isa(|| {
        let roundings: [fn(f32) -> f32; 2] = [|it| f16::from_f32(it).to_f32(), |it| bf16::from_f32(it).to_f32()];
        for (kind, round) in [Kind::F16, Kind::Bf16].into_iter().zip(roundings) {
            for (found, &value) in widened(&of_kind(kind, &values)).into_iter().zip(&values) {
                assert!(
                    found.to_bits() == round(value).to_bits() || found.is_nan() && value.is_nan(),
                    "{value} in {kind:?}"
                );
            }
        }
    });
}

#[test]
fn exp_and_gelu_are_as_close_as_they_claim_and_keep_a_nan() {
    for x in (0..80_000).map(|index| index as f32 / -1000.0) {
        assert!((f64::from(math::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
    }
    assert!(math::exp(f32::NAN).is_nan() && math::exp(f32::NEG_INFINITY) == 0.0);

    // The midpoint rule, from where the density is nothing.
    let density = |x: f64| (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
    let share = |x: f64| (0..20_000).map(|it| density(x - (f64::from(it) + 0.5) / 1000.0) / 1000.0).sum::<f64>();
    let x: Vec<f32> = (-70..70).map(|index| index as f32 / 10.0).chain([f32::NAN]).collect();
    with_each_isa(|| {
        let [mut values, mut slopes] = [(); 2].map(|()| vec![0.0; x.len()]);
        elementwise::unary(Unary::Gelu, Source::F32(&x), Target::F32(&mut values));
        elementwise::binary(
            Binary::Slope(Unary::Gelu),
            Source::F32(&x),
            Source::F32(&[2.0; 141]),
            Target::F32(&mut slopes),
        );
        assert!(values.pop().unwrap().is_nan() && slopes.pop().unwrap().is_nan());
        for ((x, value), slope) in x.iter().map(|&x| f64::from(x)).zip(&values).zip(&slopes) {
            assert!((f64::from(*value) - x * share(x)).abs() < 1e-6, "{x}");
            assert!((f64::from(*slope) - 2.0 * (share(x) + x * density(x))).abs() < 1e-6, "{x}");
        }
        (values, slopes)
    });
}

#[test]
fn a_nan_reaches_only_its_own_row_and_column_of_a_product() {
    let (size, step) = (37, 40);
    // Between the rows too, where nothing may be read.
    let value = |place: usize| if place % step >= size || place == 5 * step + 36 { f32::NAN } else { 1.0 };
    let values: Vec<f32> = (0..size * step).map(value).collect();
    with_each_isa(|| {
        for (kind, is_turned) in KINDS.into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
            let (floats, mut found) = (of_kind(kind, &values), vec![0.0; size * size]);
            let matrix = Matrix { values: floats.source(), rows: size, columns: size, steps: (step, 1) };
            let (a, spoilt) = if is_turned { (matrix.t(), 36) } else { (matrix, 5) };
            matmul(a, a.t(), Start::Zeros, Target::F32(&mut found), size);
            for (place, sum) in found.into_iter().enumerate() {
                let is_spoilt = place / size == spoilt || place % size == spoilt;
                assert!(if is_spoilt { sum.is_nan() } else { sum == size as f32 }, "{kind:?} at {place}");
            }
        }
    });
}
