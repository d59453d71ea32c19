//! The thread-local state that layers read in a forward pass: the training mode, the random key and buffer updates.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use candle_core::hooks::{GRAD_ENABLED, share_storage};
use candle_core::{Tensor, TensorId};

use super::Context;
use crate::{Result, refuse};

#[derive(Default)]
struct ForwardContext {
    /// This is `None` outside a step, a hook, an evaluation and `inference`.
    is_training: Option<bool>,
    is_full_batch: bool,
    seed: u64,
    /// Together with `draws`, this determines the next random numbers.
    random_key: Vec<u64>,
    draws: u64,
    /// The new value of each buffer, by the id of its node. They are applied only if the step updates.
    staged: HashMap<TensorId, Tensor>,
    /// The counts of this step's means, which the means themselves hold only weakly.
    kept_alive: Vec<Arc<dyn Any + Send + Sync>>,
    /// The `labels` of a batch of text, which are not shifted against its ids.
    unshifted_labels: Option<Tensor>,
    /// Whether `:inspect` wants the graph of the first checkpointed block whose result is not finite.
    wants_failed_block: bool,
    /// That block's node in the graph, and its result with the block's own graph.
    failed_block: Option<(TensorId, Tensor)>,
}

thread_local! {
// A layer's `forward` takes only its input, so this is per thread, as PyTorch's grad mode and autocast are.
    static FORWARD_CONTEXT: RefCell<ForwardContext> = RefCell::default();
}

/// What a part of a forward pass needs to run again in the same way.
pub(crate) struct ForwardMode {
    is_training: Option<bool>,
    is_full_batch: bool,
    seed: u64,
    random_key: Vec<u64>,
    draws: u64,
}

pub(crate) fn mode() -> ForwardMode {
    FORWARD_CONTEXT.with_borrow(
        |&ForwardContext { is_training, is_full_batch, seed, ref random_key, draws, .. }| ForwardMode {
            is_training,
            is_full_batch,
            seed,
            random_key: random_key.clone(),
            draws,
        },
    )
}

/// Installs a forward context on this thread, and restores the previous one when it is dropped.
pub(crate) struct ForwardScope(ForwardContext);

impl ForwardScope {
    pub(crate) fn enter(is_training: bool, seed: u64, random_key: Vec<u64>) -> Self {
        Self(FORWARD_CONTEXT.replace(ForwardContext {
            is_training: Some(is_training),
            seed,
            random_key,
            ..ForwardContext::default()
        }))
    }

    /// Makes the same random numbers be drawn again. What the repeated pass stages is dropped with the scope.
    pub(crate) fn repeat(ForwardMode { is_training, is_full_batch, seed, random_key, draws }: &ForwardMode) -> Self {
        Self(FORWARD_CONTEXT.replace(ForwardContext {
            is_training: *is_training,
            is_full_batch: *is_full_batch,
            seed: *seed,
            random_key: random_key.clone(),
            draws: *draws,
            ..ForwardContext::default()
        }))
    }

    pub(crate) fn look_for_failed_block(&self) {
        FORWARD_CONTEXT.with_borrow_mut(|forward| forward.wants_failed_block = true);
    }

    pub(crate) fn set_full_batch(&self, is_full: bool) {
        FORWARD_CONTEXT.with_borrow_mut(|forward| forward.is_full_batch = is_full);
    }

    pub(crate) fn set_random_key(&self, random_key: Vec<u64>) {
        FORWARD_CONTEXT.with_borrow_mut(|forward| (forward.random_key, forward.draws) = (random_key, 0));
    }
}

impl Drop for ForwardScope {
    fn drop(&mut self) {
        FORWARD_CONTEXT.set(std::mem::take(&mut self.0));
    }
}

/// Sets whether this thread records a graph, like `torch.set_grad_enabled`. Dropping it restores the previous mode.
pub(crate) struct GradMode(bool);

impl GradMode {
    pub(crate) fn set(is_enabled: bool) -> Self {
        Self(GRAD_ENABLED.replace(is_enabled))
    }
}

impl Drop for GradMode {
    fn drop(&mut self) {
        GRAD_ENABLED.set(self.0);
    }
}

/// Runs `work` with no graph, so that it keeps no activations. Dropout is off, and batch norm uses its running
/// statistics.
///
/// ```
/// # use rankbook_train::prelude::*;
/// let params = Params::new(Precision::F32, 7);
/// let model = Mlp::new(&[4, 2], params.builder())?;
/// assert_eq!(inference(|| model.forward(&rand_normal((1, 4))?))?.dims(), [1, 2]);
/// # Result::<()>::Ok(())
/// ```
pub fn inference<T>(work: impl FnOnce() -> T) -> T {
    struct Mode(Option<bool>);
    impl Drop for Mode {
        fn drop(&mut self) {
            FORWARD_CONTEXT.with_borrow_mut(|forward| forward.is_training = self.0);
        }
    }

    let _before = Mode(FORWARD_CONTEXT.with_borrow_mut(|forward| forward.is_training.replace(false)));
    let _graph = GradMode::set(false);
    work()
}

pub(crate) fn is_training() -> bool {
    FORWARD_CONTEXT.with_borrow(|forward| forward.is_training == Some(true))
}

/// Like [`is_training`], for an `operation` that a user may call from any thread. It fails if another thread is taking
/// a step, because this thread cannot know whether its call is part of that step.
pub(crate) fn try_is_training(operation: &str) -> Result<bool> {
    let is_training = FORWARD_CONTEXT.with_borrow(|forward| forward.is_training);
    if is_training.is_none() && Context::current().position.lock().step.is_some() {
        refuse!(
            "{operation} was called during a step, but on another thread than the step's, where it has neither the \
             step's mode nor its random numbers\n\
             help: call it on the thread that runs the loss, or inside inference(..) if it is no part of training"
        );
    }
    Ok(is_training == Some(true))
}

/// Returns whether every rank has the same rows. Assuming that they differ is always safe.
pub(crate) fn is_full_batch() -> bool {
    FORWARD_CONTEXT.with_borrow(|forward| forward.is_full_batch)
}

/// Counts a draw of random numbers, and returns the seed and the key for it.
pub(super) fn next_random_key(operation: &str) -> Result<(u64, Vec<u64>)> {
    try_is_training(operation)?;
    Ok(FORWARD_CONTEXT.with_borrow_mut(|forward| {
        forward.draws += 1;
        (forward.seed, [&forward.random_key[..], &[forward.draws]].concat())
    }))
}

/// Returns whether this thread is in a step, a hook, an evaluation or a loader's transform.
pub(super) fn has_random_key() -> bool {
    FORWARD_CONTEXT.with_borrow(|forward| !forward.random_key.is_empty())
}

/// Returns the number of random draws: since the last batch during a step, and by all cells otherwise.
pub fn draws() -> u64 {
    FORWARD_CONTEXT.with_borrow(|forward| forward.draws)
}

/// Sets the number of draws. The kernel gives all ranks the same before each cell, so that they draw the same numbers.
pub fn set_draws(draws: u64) {
    FORWARD_CONTEXT.with_borrow_mut(|forward| forward.draws = draws);
}

/// Keeps a value until the step or the evaluated batch ends. Outside those it is dropped.
pub(crate) fn keep_alive(value: Arc<dyn Any + Send + Sync>) {
    if has_random_key() {
        FORWARD_CONTEXT.with_borrow_mut(|forward| forward.kept_alive.push(value));
    }
}

pub(crate) fn note_unshifted_labels(labels: &Tensor) {
    FORWARD_CONTEXT.with_borrow_mut(|forward| forward.unshifted_labels = Some(labels.clone()));
}

/// Returns whether these are all the labels of a batch of text, in whatever shape.
pub(crate) fn are_unshifted_labels(labels: &Tensor) -> bool {
    let is_all_of = |all: &Tensor| share_storage(all, labels) && all.elem_count() == labels.elem_count();
    FORWARD_CONTEXT.with_borrow(|forward| forward.unshifted_labels.as_ref().is_some_and(is_all_of))
}

pub(crate) fn wants_failed_block() -> bool {
    FORWARD_CONTEXT.with_borrow(|forward| forward.wants_failed_block && forward.failed_block.is_none())
}

pub(crate) fn keep_failed_block(node: TensorId, result: Tensor) {
    FORWARD_CONTEXT.with_borrow_mut(|forward| forward.failed_block = Some((node, result)));
}

pub(crate) fn take_failed_block() -> Option<(TensorId, Tensor)> {
    FORWARD_CONTEXT.with_borrow_mut(|forward| forward.failed_block.take())
}

pub(crate) fn staged(buffer: &Tensor) -> Option<Tensor> {
    FORWARD_CONTEXT.with_borrow(|forward| forward.staged.get(&buffer.id()).cloned())
}

/// Stages a new value for a buffer. The buffer takes it only if the step updates the weights.
pub(crate) fn stage(buffer: &Tensor, value: Tensor) {
    FORWARD_CONTEXT.with_borrow_mut(|forward| forward.staged.insert(buffer.id(), value));
}
