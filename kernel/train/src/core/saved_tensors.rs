//! Decides which values the graph keeps for the backward pass, as `save_for_backward` does in PyTorch.
//!
//! candle's operations hold their inputs. Where no gradient needs an input's values, the operation holds the same node
//! without them, and so the memory is freed as soon as the model lets go of it.

use std::cell::Cell;

use candle_core::Tensor;
use candle_core::hooks::{PARAMETER_OP, inputs, op_of, requires_grad, share_storage, without_values};
use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};

use super::custom_backward::CUSTOM_BACKWARD_OP;
use super::fused;

/// The names of candle-nn's rotary embeddings, whose gradients need only the angles.
const ROPE_OPS: [&str; 3] = ["rotary-emb", "rotary-emb-int", "rotary-emb-thd"];

thread_local! {
    static KEEPS_ALL: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with a graph that keeps every value, so that the debugger can read them.
pub(crate) fn keeping_all<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            KEEPS_ALL.set(self.0);
        }
    }
    let _even_on_panic = Restore(KEEPS_ALL.replace(true));
    work()
}

/// Implements candle's hook for each new operation. It must agree with the gradients of `stock_gradients` and candle.
pub(crate) fn drop_unneeded(op: &mut Op) {
    if KEEPS_ALL.get() {
        return;
    }
    match op {
        Op::Binary(a, b, BinaryOp::Add | BinaryOp::Sub) | Op::WhereCond(_, a, b) => {
            [a, b].into_iter().for_each(drop_values)
        }
        Op::Binary(a, b, BinaryOp::Mul | BinaryOp::Div) | Op::Matmul(a, b) if !requires_grad(b) => drop_values(a),
        Op::Binary(a, b, BinaryOp::Mul) | Op::Matmul(a, b) if !requires_grad(a) => drop_values(b),
        Op::Cat(all, _) => all.iter_mut().for_each(drop_values),
        Op::CustomOp3(a, b, c, custom) if custom.name() == CUSTOM_BACKWARD_OP => {
            [a, b, c].into_iter().for_each(drop_values)
        }
        Op::CustomOp3(x, _, _, custom) if ROPE_OPS.contains(&custom.name()) => drop_values(x),
        Op::Unary(x, UnaryOp::Relu | UnaryOp::Neg | UnaryOp::Exp | UnaryOp::Tanh | UnaryOp::Sqrt)
        | Op::Reduce(x, ReduceOp::Sum, _)
        | Op::Affine { arg: x, .. }
        | Op::Cmp(x, _)
        | Op::ToDType(x)
        | Op::Copy(x)
        | Op::Broadcast(x)
        | Op::Narrow(x, ..)
        | Op::Reshape(x)
        | Op::Transpose(x, ..)
        | Op::Permute(x, _)
        | Op::IndexSelect(x, ..)
        | Op::Gather(x, ..) => drop_values(x),
        _ => {}
    }
}

fn drop_values(input: &mut Tensor) {
    if !needs_own_values(input) && !is_view_of_weights(input) {
        *input = without_values(input);
    }
}

/// Returns whether the backward function of the operation that made `node` may read its result.
fn needs_own_values(node: &Tensor) -> bool {
    match op_of(node) {
        Some(Op::Unary(_, UnaryOp::Silu)) => !fused::applies_to(&[node]),
        Some(Op::CustomOp3(.., custom)) => custom.name() != CUSTOM_BACKWARD_OP && !ROPE_OPS.contains(&custom.name()),
        Some(
            Op::Unary(_, UnaryOp::Relu | UnaryOp::Exp | UnaryOp::Tanh | UnaryOp::Sqrt)
            | Op::Binary(_, _, BinaryOp::Maximum | BinaryOp::Minimum)
            | Op::Reduce(_, ReduceOp::Max | ReduceOp::Min, _)
            | Op::MaxPool2D { .. }
            | Op::Elu(..)
            | Op::CustomOp1(..)
            | Op::CustomOp2(..),
        ) => true,
        _ => false,
    }
}

/// Keeping such a view costs nothing, and its storage shows that it follows the weights' updates.
pub(super) fn is_view_of_weights(node: &Tensor) -> bool {
    match op_of(node) {
        Some(Op::CustomOp1(_, custom)) => custom.name().starts_with(PARAMETER_OP),
        Some(Op::Broadcast(_) | Op::Narrow(..) | Op::Reshape(_) | Op::Transpose(..) | Op::Permute(..)) => {
            inputs(node).first().is_some_and(|base| share_storage(base, node) && is_view_of_weights(base))
        }
        _ => node.is_variable(),
    }
}
