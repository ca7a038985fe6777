"""Finds the two operands of a sum of products."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce

from xform.errors import XformError
from xform.ir import index as ix
from xform.ir.expr import Cast, Const, Expr, Op, Read, all_nonnegative, op
from xform.ir.form import Form, Part
from xform.ir.index import Index
from xform.ir.nest import Assign, MatrixUse
from xform.ir.reducers import SUM

Factor = tuple[str, Expr]  # mul or div, and by what
_SHORTEST_BLOCK = 16  # of terms that share a scale: the depth of one instruction
_WEIGHT_GAIN = 256.0  # without it, softmax weights below 2 ** -10 would vanish in e4m3


@dataclass(frozen=True)
class Contraction:
    first: Expr
    second: Expr
    outside: tuple[Factor, ...]  # these do not change along the sum
    rows: tuple[str, ...]  # the free axes that only the first operand has
    columns: tuple[str, ...]
    scale: Expr | None = None  # it changes only from one block of the sum to the next


def contraction(form: Form, part: Part, scaled: bool = False) -> Contraction | str:
    """A part as a matrix product, or the reason why it is none. `scaled` keeps block scales out of the operands."""
    if part.combine != SUM:
        return f"it is a {part.combine}, not a sum" if part.combine else "it has no sum"
    if part.value.dtype not in ("f32", "i64"):
        return f"it is computed in {part.value.dtype}, and tensor cores sum in f32"
    summed = set(_summed(form, part))
    factors = _factors(part.value, "mul")
    inside = [(factor, axes - summed) for factor in factors if (axes := form.axes_of(factor[1])) & summed]
    scales = _block_scales(form, summed, [factor for factor, _ in inside]) if scaled else []
    inside = [(factor, axes) for factor, axes in inside if factor not in scales]
    if len(inside) < 2:
        return "its terms are not products of two factors that both change along the sum"
    pairs = [(a, b) for _, a in inside for _, b in inside if a - b and b - a]
    if not pairs:
        return (
            "each factor needs a free axis that the other lacks, to be the rows and the columns "
            "(split-axis can make one from grouped heads)"
        )
    left, right = max(pairs, key=lambda pair: len(pair[0] | pair[1]))
    # A factor with only shared axes joins the side that is computed anyway.
    on_right = [not axes <= left for _, axes in inside]
    first, second = ([f for (f, _), side in zip(inside, on_right, strict=True) if side == wanted] for wanted in (0, 1))
    right = right.union(*(axes for (_, axes), side in zip(inside, on_right, strict=True) if side))
    if not left - right:
        return "one factor depends on both the rows and the columns"
    if part.score is not None and not any(form.parts_in(value) & form.running for _, value in first):
        first, second, left, right = second, first, right, left
    rows, columns = (tuple(name for name in form.every_axis if name in side) for side in (left - right, right - left))
    outside = tuple(factor for factor in factors if not form.axes_of(factor[1]) & summed)
    return Contraction(_product(first), _product(second), outside, rows, columns, _product(scales) if scales else None)


def operands_and_scale(assign: Assign) -> tuple[Expr, Expr, Expr | None]:
    """Of an assignment that is marked for the tensor cores."""
    first, second = assign.value.children()
    if assign.matrix and assign.matrix.scaled:
        a, b = first.children()
        return a, b, second
    return first, second, None


def _block_scales(form: Form, summed: set[str], factors: list[Factor]) -> list[Factor]:
    """Those that stay the same over long runs of a summed axis, along which two others change."""
    for axis in reversed([axis for name, axis in form.every_axis.items() if name in summed]):
        scales = [factor for factor in factors if axis.name not in form.axes_of(factor[1].rewrite(_without_blocks))]
        if len(factors) - len(scales) >= 2 and axis.extent.interval[1] >= _SHORTEST_BLOCK:
            return scales
    return []


def changes_by_blocks(value: Expr, axes: Collection[str]) -> bool:
    """Whether it stays the same over long runs of these axes."""
    return value.rewrite(_without_blocks).variables().isdisjoint(axes)


def _without_blocks(node: Expr) -> Expr:
    """With 0 for each quotient by a block's length."""

    def dropped(atom: ix.Atom) -> Index | None:
        if atom.kind != "div":
            return None
        length = atom.args[1].value
        return ix.const(0) if length is None or (length >= _SHORTEST_BLOCK and length % 8 == 0) else None

    return node.with_indices(tuple(index.rebuild(dropped) for index in node.indices()))


def on_tensor_cores(form: Form, label: str, use: MatrixUse) -> Form:
    part = next((part for part in form.parts if part.label == label), None)
    found = contraction(form, part, use.scaled) if part else "it is no longer a part of its own"
    if part is None or isinstance(found, str):
        raise XformError(f"{label} is tensorized, and could not stay so: {found}")
    first, second, outside = found.first, found.second, list(found.outside)
    if use.dequantises:
        first, scales = without_term_scales(form, found)
        second = _product([("mul", second), *scales])
    if use.dtype == "f8e4m3" and _is_weights(form, part, first):
        first = op("mul", first, Const(_WEIGHT_GAIN, "f32"))
        outside.append(("mul", Const(1 / _WEIGHT_GAIN, "f32")))
    scaled = _product([("mul", part.read), *outside])
    if scaled.dtype == "f32" and not all(
        isinstance(by, Const) and 0 < abs(by.value) < math.inf for _, by in found.outside
    ):
        # An empty sum is 0 even where the factor is not finite, as 1 / K is not.
        lasts = (form.every_axis[name].extent - 1 for name in _summed(form, part))
        if has_terms := [last for last in lasts if not ix.nonnegative(last)]:
            scaled = op("where", all_nonnegative(has_terms), scaled, Const(0.0, scaled.dtype))
    operands = zip((first, second), use.types, use.casts, strict=True)
    value = op(
        "mul", *(x if not cast or (isinstance(x, Cast) and x.to == to) else Cast(x, to) for x, to, cast in operands)
    )
    marked = replace(part, value=value if found.scale is None else op("mul", value, found.scale), matrix=use)
    rest = form.map(lambda value: value.rewrite(lambda node: scaled if node == part.read else node))
    return replace(rest, parts=tuple(marked if other.name == part.name else other for other in rest.parts))


def without_term_scales(form: Form, found: Contraction) -> tuple[Expr, list[Factor]]:
    """The first operand without those of its factors that all its rows share, and those factors."""
    factors = _factors(found.first, "mul")
    scales = [factor for factor in factors if form.axes_of(factor[1]).isdisjoint(found.rows)]
    return _product([factor for factor in factors if factor not in scales]), scales


def is_mask(value: Expr) -> bool:
    return isinstance(value, Cast) and value.value.dtype == "bool"


def _is_weights(form: Form, part: Part, value: Expr) -> bool:
    """Whether it is the exponentials of an online softmax, which are at most 1, or those times masks."""
    value, *others = [factor for how, factor in _factors(value, "mul") if how == "div" or not is_mask(factor)] or [
        value
    ]
    source = form.by_name.get(value.tensor) if isinstance(value, Read) and part.score is not None else None
    return not others and source is not None and isinstance(source.value, Op) and source.value.name == "exp2"


def _summed(form: Form, part: Part) -> tuple[str, ...]:
    return tuple(axis.name for axis in form.reduced) if part.state else part.own


def _factors(value: Expr, how: str) -> list[Factor]:
    match value:
        case Op("mul", (a, b)) if how == "mul":
            return _factors(a, how) + _factors(b, how)
        case Op("div", (a, b)) if how == "mul":
            return [*_factors(a, how), ("div", b)]
        case Op("neg", (a,)):
            return [*_factors(a, how), ("mul", Const(-1 if value.dtype == "i64" else -1.0, value.dtype))]
        case Cast(Op("mul", (a, b), "i64"), "f32") if how == "mul" and a.reads() and b.reads():
            return _factors(Cast(a, "f32"), how) + _factors(Cast(b, "f32"), how)
    return [(how, value)]


def _product(factors: list[Factor]) -> Expr:
    (how, first), *rest = sorted(factors, key=lambda factor: factor[0] == "div")
    start = first if how == "mul" else op("div", Const(1.0, first.dtype), first)
    return reduce(lambda product, factor: op(factor[0], product, factor[1]), rest, start)
