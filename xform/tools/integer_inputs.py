"""The range of a test's random integers, which follows from what the kernel does with them."""

from xform.ir.dtypes import INT8, integer_limits
from xform.ir.expr import Cast, Const, Expr, Op, Read
from xform.ir.kernel import Kernel, Parameter

_SMALL = (0, 7)  # they may be lengths or subscripts
_UNPACKING = ("shift_left", "shift_right", "bit_and")
_SPREAD = 3  # of a scale's exponent; with more, the largest scale would hide the others' terms


def random_range(kernel: Kernel, parameter: Parameter) -> tuple[int, int]:
    """The least and the greatest value."""
    if parameter.dtype == "bool":
        return 0, 1
    name, (least, most) = parameter.name, integer_limits(parameter.dtype)
    nodes = [node for definition in kernel.definitions for part in definition.expressions for node in part.walk()]
    if parameter.dtype not in INT8:
        users = (node for node in nodes for child in node.children() if _reads(child, name))
        in_bit_operators = sum(isinstance(user, Op) and user.name in _UNPACKING for user in users)
        only_unpacked = in_bit_operators == sum(_reads(node, name) for node in nodes)
        return (least, most) if only_unpacked and any(_takes_a_field(node, name) for node in nodes) else _SMALL
    for node in nodes:
        if isinstance(node, Op) and node.name in ("exp2", "pow") and (bias := _bias(node.args[-1], name)) is not None:
            return min(max(bias - _SPREAD, least), most), max(min(bias + _SPREAD, most), least)
    return least, most


def _takes_a_field(node: Expr, name: str) -> bool:
    """Whether it unpacks one of several values from a word. A plain shift may only find a position's page."""
    match node:
        case Op("bit_and" | "mod", (Op("shift_right", (word, _)), _)):
            return _reads(word, name)
        case Op("shift_right", (Op("shift_left", (word, _)), _)):
            return _reads(word, name)
    return False


def _reads(value: Expr, name: str) -> bool:
    return isinstance(value, Read) and value.tensor == name


def _bias(exponent: Expr, name: str) -> int | None:
    """The value of this tensor that makes the exponent 0, as 127 does in the scales of the MX formats."""
    match exponent:
        case Cast(inner, _):
            return _bias(inner, name)
        case Op("sub", (inner, Const(bias))) | Op("sub", (Const(bias), inner)) if _bias(inner, name) == 0:
            return int(bias) if abs(bias) < 1 << 16 else None
    return 0 if _reads(exponent, name) else None
