"""Passes over scalar expressions."""

import math
from dataclasses import replace

from xform.ir.expr import Cast, Const, Expr, Op, as_guards, op
from xform.lower.analysis.scales import folded, scaled
from xform.lower.ir.launch import LaunchIR
from xform.lower.ir.ops import Work, expand, rewrite_works


def simplify(ir: LaunchIR) -> LaunchIR:
    """Fold constants, and drop tests that the sizes settle.

    Small powers become products, whole powers of 2 become exp2, and a division inside a smooth function becomes a
    multiplication.

    Before:
        Y[64 * Y.i + i] = tanh(X[64 * Y.i + i] ** 2.0 / sqrt(4.0))
    After:
        Y[64 * Y.i + i] = tanh(X[64 * Y.i + i] * X[64 * Y.i + i] * 0.5)
    """
    body = expand(ir.body, lambda op: [_settled_by_sizes(op) if isinstance(op, Work) else op])
    return replace(ir, body=rewrite_works(body, lambda node: _power_of_two(folded(node))))


def approximate(ir: LaunchIR) -> LaunchIR:
    """Use the hardware's tanh in a launch that the script marked `approximate`.

    `gelu_tanh` is spelled out around that instruction. A target that lacks it gets a note.

    Before:
        Y[64 * Y.i + i] = tanh(
    After:
        Y[64 * Y.i + i] = fast_tanh(
    """
    if not ir.launch.marks.approximate:
        return ir
    if ir.target.fast_tanh:
        return replace(ir, body=rewrite_works(ir.body, _approximated))
    return ir.noting(f"approximate {ir.launch.name} has no effect: {ir.target.name} has no tanh instruction")


def _power_of_two(node: Expr) -> Expr:
    """`2.0 ** n` without a general power. exp2 is exact for integers, but would flush a denormal."""
    match node:
        case Op("pow", (Const(2), Cast(exponent, "f32") as x), "f32") if exponent.dtype == "i64":
            tiny = op("lt", x, Const(-126.0, "f32"))
            power = op("exp2", op("add", x, op("where", tiny, Const(24.0, "f32"), Const(0.0, "f32"))))
            return op("mul", power, op("where", tiny, Const(2.0**-24, "f32"), Const(1.0, "f32")))
    return node


def _settled_by_sizes(work: Work) -> Work:
    """Drop tests such as whether a sum has terms. One on an axis stays, because the box may yet be padded."""
    axes = {axis.name for axis in work.assign.axes}

    def rule(node: Expr) -> Expr:
        match node:
            case Op("where", (condition, x, Const(0))) if not condition.variables() & axes:
                guards, exact = as_guards(condition)
                return x if exact and all(guard.interval[0] >= 0 for guard in guards) else node
        return node

    return work.rewrite(rule)


def _approximated(node: Expr) -> Expr:
    match node:
        case Op("tanh", (x,), "f32"):
            return op("fast_tanh", x)
        case Op("gelu_tanh", (x,), "f32"):
            root, half = math.sqrt(2 / math.pi), scaled(x, 0.5)
            slope = op("fma", op("mul", x, x), Const(0.044715 * root, "f32"), Const(root, "f32"))
            return op("fma", half, op("fast_tanh", op("mul", x, slope)), half)
    return node
