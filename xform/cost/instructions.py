"""The arithmetic of an assignment, in instructions of one thread, summed over the threads."""

import math
from collections.abc import Mapping

from xform.ir.contraction import operands_and_scale
from xform.ir.expr import Cast, Const, Expr, IndexValue, Op, Read
from xform.ir.nest import Assign
from xform.ir.reducers import KEEP_LARGEST, SUM
from xform.ir.scan import Scan

# Ordinary instructions, and those of the special function unit, as the preludes spell each function. Others take one.
_FUNCTIONS = {
    **dict.fromkeys(("neg", "abs"), (0, 0)),
    "exp2": (1, 1),
    "rsqrt": (1, 1),
    "exp": (2, 1),
    "log": (2, 1),
    "sqrt": (6, 1),
    "div": (10, 1),
    **dict.fromkeys(("sigmoid", "silu"), (5, 2)),
    "tanh": (14, 2),
    "gelu_tanh": (9, 2),
    **dict.fromkeys(("erf", "gelu", "log1p", "expm1"), (18, 2)),
    **dict.fromkeys(("sin", "cos", "pow"), (24, 2)),
    **dict.fromkeys(("floordiv", "mod"), (20, 1)),
    "gated": (5, 0),
}
_SORTED_KEY = 80  # of a topk: about 40 for lists of 8, and 150 for lists of 64
_APPROXIMATED = {"tanh": (1, 1), "gelu_tanh": (6, 1)}
_WIDE = {"f64": 2, "i64": 2}  # how many of f32's instructions one is worth
_UNPACKED, _LOOKED_UP = 2, 4  # for each bit field that becomes a tensor core's operand: itself, or through a table
_FOLDED = 0.5  # a constant factor is as often as not a part of another instruction; a cast does two values at once


def arithmetic(assign: Assign, extents: Mapping[str, int], threads: int, approximate: bool) -> tuple[float, float]:
    """Ordinary and special instructions. A value that lacks some of the box's axes is computed once for them all."""
    ordinary = special = 0.0
    seen: dict[Expr, frozenset[str]] = {}

    def count(names: frozenset[str]) -> int:
        return max(math.prod(extents[name] for name in names), threads)

    def visit(node: Expr) -> frozenset[str]:
        """Counts a node once, and gives the axes along which it changes."""
        nonlocal ordinary, special
        if node in seen:
            return seen[node]
        if isinstance(node, Op) and is_masked(node):
            return visit(node.args[1]) | visit(node.args[2])  # loops are split, so most steps have no such mask
        names = frozenset(name for index in node.indices() for name in index.names if name in extents)
        seen[node] = names = names.union(*map(visit, node.children()))
        own, slow = _cost(node, approximate)
        ordinary += own * count(names) * _WIDE.get(node.dtype, 1)
        special += slow * count(names)
        return names

    value = assign.value
    fused = assign.combine == SUM and isinstance(value, Op) and value.name == "mul"
    for root in operands_and_scale(assign)[:2] if assign.matrix else value.children() if fused else (value,):
        if assign.matrix and has_integer_arithmetic(root):
            looks_up = any(read.subscript_reads() for read in root.reads())
            ordinary += (_LOOKED_UP if looks_up else _UNPACKED) * count(root.variables() & frozenset(extents))
        else:
            visit(root)
    if not assign.matrix and (assign.combine or isinstance(value, Const)):
        ordinary += count(frozenset(extents)) * _WIDE.get(value.dtype, 1)
    if assign.combine == KEEP_LARGEST:
        ordinary += count(frozenset(extents)) * _SORTED_KEY
    return ordinary, special


def has_integer_arithmetic(operand: Expr) -> bool:
    return any(isinstance(node, Op) and node.dtype == "i64" for node in operand.walk())


def is_masked(value: Expr) -> bool:
    return isinstance(value, Op) and value.name == "where" and not value.args[0].reads()


def _cost(node: Expr, approximate: bool) -> tuple[float, float]:
    match node:
        case Op("mul" | "div" | "pow", (_, by)) if not by.reads() and not isinstance(by, IndexValue):
            return _FOLDED, 0
        case Op(name):
            return _APPROXIMATED[name] if approximate and name in _APPROXIMATED else _FUNCTIONS.get(name, (1, 0))
        case Scan(gate=gate):
            return (4 if gate is None else 12), 0
        case Cast(value):
            return _FOLDED * (not isinstance(value, Read) or value.dtype == node.dtype), 0
    return 0, 0
