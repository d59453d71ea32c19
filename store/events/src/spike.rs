//! The rule for a loss spike, which the `bad-batch` finding and the trainer's debugger share.
//!
//! A loss is a spike if it exceeds the median of the last [`WINDOW`] steps by more than both [`MIN_JUMP`] and
//! [`DEVIATIONS`] median absolute deviations.

/// The least rise that is a spike. A run whose first finite loss is larger in magnitude uses that magnitude instead.
pub const MIN_JUMP: f32 = 1.0;
/// The number of earlier steps that a loss is compared with. At least half of them must have been taken.
pub const WINDOW: usize = 20;
/// The number of median absolute deviations that a spike must exceed, so that a noisy loss raises no alarm.
pub const DEVIATIONS: f32 = 10.0;

/// A model has fitted its rows once this many losses in a row are below this share of the first one.
pub const FITTED_STEPS: u64 = 10;
pub const FITTED_SHARE: f32 = 1e-4;
/// A spike within this many steps after that is put down to the optimizer, if the loss was already rising before it.
pub const FITTED_WINDOW: u64 = 500;
/// The loss was already rising if one of the last `FITTED_STEPS` was above this share of the first one.
pub const RISING_SHARE: f32 = 1e-3;
