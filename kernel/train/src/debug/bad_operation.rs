//! Names the operation that has made a node, its line, and the input for which it has no finite value or slope.

use candle_core::Tensor;
use candle_core::hooks::{has_values, op_of};
use candle_core::op::{BinaryOp, Op, UnaryOp};
use rankbook_events::{Hazard, Operation};

use super::bad_value::values_on_host;
use crate::Result;
use crate::core::graph::creation_order;
use crate::core::{Context, profiler, user_calls};

/// Describes the operation whose result `node` is not finite. It returns `None` for a layer that is not candle's own.
pub(super) fn of_value(node: &Tensor) -> Result<Option<Operation>> {
    let hazard = match op_of(node) {
        None | Some(Op::CustomOp1(..) | Op::CustomOp2(..) | Op::CustomOp3(..)) => return Ok(None),
        Some(Op::Unary(x, UnaryOp::Log)) => range_of(x)?.and_then(|[least, greatest]| match least {
            ..0.0 => Some(Hazard::Negative),
            0.0 if greatest > 0.0 && greatest <= 1.0 => Some(Hazard::ZeroProbability),
            0.0 => Some(Hazard::Zero),
            _ => None,
        }),
        Some(Op::Unary(x, UnaryOp::Sqrt)) => is_negative(x)?.then_some(Hazard::Negative),
        Some(Op::Powf(x, power)) if power.fract() != 0.0 && is_negative(x)? => Some(Hazard::Negative),
        Some(Op::Powf(x, ..0.0) | Op::Unary(x, UnaryOp::Recip) | Op::Binary(_, x, BinaryOp::Div)) => {
            has_zero(x)?.then_some(Hazard::Zero)
        }
        Some(Op::Unary(x, UnaryOp::Exp)) => range_of(x)?.map(|_| Hazard::LargeExponent),
        Some(_) => None,
    };
    Ok(describe(node, hazard))
}

/// Finds the first operation of a finite forward pass whose slope is infinite, which is a root of 0.
pub(super) fn with_infinite_slope(loss: &Tensor) -> Result<Option<Operation>> {
    let mut nodes = loss.sorted_nodes();
    nodes.sort_by_key(|node| creation_order(node.id()));
    for node in nodes {
        if let Some(Op::Unary(x, UnaryOp::Sqrt) | Op::Powf(x, ..1.0)) = op_of(node)
            && has_zero(x)?
        {
            return Ok(describe(node, Some(Hazard::Zero)));
        }
    }
    Ok(None)
}

fn describe(node: &Tensor, hazard: Option<Hazard>) -> Option<Operation> {
    let name = profiler::name_of(op_of(node)?);
    let line = user_calls::caller_of(node, &name).and_then(|it| Context::current().recorder.describe_line(it));
    Some(Operation { name, line, hazard })
}

fn values_of(input: &Tensor) -> Result<Vec<f32>> {
    if has_values(input) { values_on_host(input) } else { Ok(Vec::new()) }
}

/// Returns the least and the greatest value, if all are finite.
fn range_of(input: &Tensor) -> Result<Option<[f32; 2]>> {
    let values = values_of(input)?;
    let range = values.iter().map(|value| [*value; 2]).reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])]);
    Ok(range.filter(|_| values.iter().all(|value| value.is_finite())))
}

fn is_negative(input: &Tensor) -> Result<bool> {
    Ok(range_of(input)?.is_some_and(|[least, _]| least < 0.0))
}

fn has_zero(input: &Tensor) -> Result<bool> {
    Ok(values_of(input)?.contains(&0.0))
}
