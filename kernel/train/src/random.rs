//! Randomness that is a function of its key alone. candle cannot seed its own generator on the CPU.
//!
//! Invariant: a key gives the same numbers in every release, or runs would not repeat.

use std::hash::Hasher;

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use twox_hash::XxHash64;

/// `purpose` and `place` say what the numbers are for, such as a parameter's name or an epoch.
pub(crate) fn stream(seed: u64, purpose: &str, place: &[u64]) -> ChaCha8Rng {
    let mut hasher = XxHash64::with_seed(seed);
    place.iter().for_each(|number| hasher.write(&number.to_le_bytes()));
    hasher.write(purpose.as_bytes());
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    key[8..16].copy_from_slice(&hasher.finish().to_le_bytes());
    ChaCha8Rng::from_seed(key)
}

/// Fisher and Yates's shuffle, written out because `rand` may change its own between versions.
pub(crate) fn permutation(length: u32, generator: &mut ChaCha8Rng) -> Vec<u32> {
    let mut order: Vec<u32> = (0..length).collect();
    for last in (1..order.len()).rev() {
        let chosen = (u128::from(generator.next_u64()) * (last as u128 + 1)) >> 64;
        order.swap(last, chosen as usize);
    }
    order
}
