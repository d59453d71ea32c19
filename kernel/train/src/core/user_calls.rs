//! Remembers which line has called an operation: for `:inspect`, and for a broadcast that looks like a mistake.

use std::cell::RefCell;
use std::panic::Location;

use candle_core::Tensor;
use candle_core::hooks::{IS_TRACED, requires_grad};

use super::graph::{creation_order, next_creation_order};
use super::saved_tensors::is_view_of_weights;

const MAX_BROADCASTS: usize = 8;

type Caller = &'static Location<'static>;

/// An operation on a tensor of the shape `[rows, 1]` and one of the shape `[rows]`, of which just one has a gradient.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct PairwiseBroadcast {
    pub(crate) name: &'static str,
    pub(crate) rows: usize,
    pub(crate) caller: Caller,
}

thread_local! {
    /// Each traced call, with a creation order that is below that of its result.
    static CALLS: RefCell<Vec<(usize, &'static str, Caller)>> = const { RefCell::new(Vec::new()) };
    static BROADCASTS: RefCell<Vec<PairwiseBroadcast>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work`, during which `caller_of` knows the callers of its element-wise operations.
pub(crate) fn tracing<T>(work: impl FnOnce() -> T) -> T {
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            IS_TRACED.set(false);
            CALLS.take();
        }
    }
    let _even_on_panic = Stop;
    IS_TRACED.set(true);
    work()
}

pub(crate) fn note_call(name: &'static str, caller: Caller) {
    let order = next_creation_order();
    CALLS.with_borrow_mut(|calls| calls.push((order, name, caller)));
}

/// Finds the call that has made `node`, which is the result of the operation `name`.
pub(crate) fn caller_of(node: &Tensor, name: &str) -> Option<Caller> {
    let made = creation_order(node.id());
    let last = CALLS.with_borrow(|calls| calls.iter().rfind(|(order, ..)| *order < made).copied());
    last.filter(|(_, called, _)| called.ends_with(name)).map(|(.., caller)| caller)
}

pub(crate) fn note_broadcast(name: &'static str, operands: [&Tensor; 2], caller: Caller) {
    let (([rows, 1], [length]) | ([length], [rows, 1])) = (operands[0].dims(), operands[1].dims()) else { return };
    let is_arithmetic = ["add", "sub", "mul", "div"].iter().any(|operation| name.ends_with(operation));
    // Two predictions are compared pairwise on purpose, as in a ranking loss, and a weight is no prediction.
    let trained = Vec::from_iter(operands.into_iter().filter(|operand| requires_grad(operand)));
    if rows == length && *rows > 1 && is_arithmetic && matches!(trained[..], [only] if !is_view_of_weights(only)) {
        let found = PairwiseBroadcast { name, rows: *rows, caller };
        BROADCASTS.with_borrow_mut(|all| {
            if all.len() < MAX_BROADCASTS && !all.contains(&found) {
                all.push(found);
            }
        });
    }
}

pub(crate) fn take_broadcasts() -> Vec<PairwiseBroadcast> {
    BROADCASTS.take()
}
