//! Initial values, from the distribution that a layer asks for.

use candle_core::Shape;
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use rand::Rng;
use rand_distr::StandardNormal;

use crate::random;

pub(super) fn values(seed: u64, name: &str, shape: &Shape, hint: Init) -> Vec<f32> {
    let mut generator = random::stream(seed, name, &[]);
    let draws = 0..shape.elem_count();
    match hint {
        Init::Const(value) => vec![value as f32; draws.len()],
        Init::Uniform { lo, up } => draws.map(|_| (lo + (up - lo) * generator.random::<f64>()) as f32).collect(),
        Init::Randn { mean, stdev } => {
            draws.map(|_| (mean + stdev * generator.sample::<f64, _>(StandardNormal)) as f32).collect()
        }
        Init::Kaiming { dist, fan, non_linearity } => {
            let stdev = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            let plain = match dist {
                NormalOrUniform::Normal => Init::Randn { mean: 0.0, stdev },
                NormalOrUniform::Uniform => Init::Uniform { lo: -3_f64.sqrt() * stdev, up: 3_f64.sqrt() * stdev },
            };
            values(seed, name, shape, plain)
        }
    }
}
