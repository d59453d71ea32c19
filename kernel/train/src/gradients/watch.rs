//! Keeps the first gradient of a backward pass that is not finite.

use std::cell::RefCell;
use std::collections::HashSet;

use candle_core::{DType, Tensor, TensorId};

use crate::Result;

struct Watch {
    nodes: HashSet<TensorId>,
    first: Option<(TensorId, Tensor)>,
}

thread_local! {
    static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

/// Also gives the first of the parameters' `nodes` whose gradient is not finite, with that gradient.
pub(crate) fn watching<T>(nodes: HashSet<TensorId>, pass: impl FnOnce() -> T) -> (T, Option<(TensorId, Tensor)>) {
    struct Uninstall;
    impl Drop for Uninstall {
        fn drop(&mut self) {
            WATCH.take();
        }
    }

    WATCH.set(Some(Watch { nodes, first: None }));
    let _even_on_panic = Uninstall;
    (pass(), WATCH.take().and_then(|watch| watch.first))
}

pub(super) fn see(node: TensorId, gradient: &Tensor) -> Result<()> {
    WATCH.with_borrow_mut(|watch| {
        if let Some(watch) = watch.as_mut().filter(|watch| watch.first.is_none() && watch.nodes.contains(&node))
            && !is_finite(gradient)?
        {
            watch.first = Some((node, gradient.detach()));
        }
        Ok(())
    })
}

/// It is tested where it lies. A number less itself is 0 unless it is not finite.
pub(crate) fn is_finite(tensor: &Tensor) -> Result<bool> {
    if !tensor.dtype().is_float() || tensor.elem_count() == 0 {
        return Ok(true);
    }
    let tensor = tensor.detach();
    Ok(tensor.sub(&tensor)?.to_dtype(DType::F32)?.sum_all()?.to_scalar::<f32>()? == 0.0)
}
