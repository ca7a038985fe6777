"""Which narrow types hold a value exactly, and which values stay near the range of f16."""

import math
from collections.abc import Collection, Mapping

from xform.ir.dtypes import DTYPES, FP8, HALVES, INT8, INTEGERS, integer_limits
from xform.ir.expr import Cast, Const, Expr, IndexValue, Op, Read
from xform.ir.kernel import Kernel, Tensor

_NARROW = frozenset(HALVES + FP8 + INT8)
_UNBOUNDED = (-math.inf, math.inf)


def exact_types(value: Expr, tensors: Mapping[str, Tensor]) -> frozenset[str]:
    """The types of 8 and 16 bits that hold every value of an expression."""
    if value.dtype == "bool":
        return _NARROW
    match value:
        case Const(number):
            return frozenset(dtype for dtype in _NARROW if holds(dtype, number))
        case Cast(inner, "f32" | "i64") if inner.dtype in ("bool", "i64") or inner.dtype == value.dtype:
            return exact_types(inner, tensors)
        case _ if value.dtype == "i64":
            low, high = integer_range(value, tensors)
            halves = (half for half in HALVES if max(-low, high) <= 2 ** DTYPES[half].precision)
            return frozenset([*halves, *(dtype for dtype in INT8 if holds(dtype, low) and holds(dtype, high))])
        case Read(tensor) if tensor in tensors:
            return _with_wider(tensors[tensor].dtype)
        case Cast(_, to):
            return _with_wider(to)
        case Op("where", (_, *choices)) | Op("neg" | "abs" | "relu" | "maximum" | "minimum", (*choices,)):
            common = _NARROW.intersection(*(exact_types(choice, tensors) for choice in choices))
            return common - set(INT8) if value.name in ("neg", "abs") else common
    return frozenset()


def _with_wider(dtype: str) -> frozenset[str]:
    return frozenset([dtype, *HALVES]) if dtype in FP8 else _NARROW & {dtype}


def exact_halves(value: Expr, tensors: Mapping[str, Tensor]) -> frozenset[str]:
    return exact_types(value, tensors) & set(HALVES)


def comes_from_bytes(value: Expr, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it reads an 8-bit tensor, or casts to such a type."""
    stored = (tensors[read.tensor].dtype for read in value.reads() if read.tensor in tensors)
    cast = (node.to for node in value.walk() if isinstance(node, Cast))
    return any(dtype in FP8 + INT8 for dtype in (*stored, *cast))


def narrow_type(value: Expr, tensors: Mapping[str, Tensor]) -> str | None:
    """The narrow type that a value comes from and has kept, if there is one."""
    exact = exact_types(value, tensors)
    if comes_from_bytes(value, tensors):
        # Storing an e5m2 that was computed would saturate an infinity.
        kinds = INT8 if value.dtype == "i64" else FP8 if isinstance(value, Cast | Read) else ("f8e4m3",)
        if found := next((dtype for dtype in kinds if dtype in exact), None):
            return found
    halves = exact & set(HALVES)
    return next(iter(halves)) if value.dtype == "f32" and len(halves) == 1 and value.reads() else None


def integer_range(value: Expr, tensors: Mapping[str, Tensor]) -> tuple[float, float]:
    """Bounds on an integer, from the types that it reads and the bits that it keeps."""
    match value:
        case Const(number):
            return number, number
        case _ if value.dtype == "bool":
            return 0, 1
        case Read(tensor) if tensor in tensors and tensors[tensor].dtype in INTEGERS:
            return integer_limits(tensors[tensor].dtype)
        case Cast(inner, to):
            least, most = integer_limits(to)
            low, high = integer_range(inner, tensors) if inner.dtype in ("i64", "bool") else _UNBOUNDED
            return min(max(low, least), most), max(min(high, most), least)
        case IndexValue(index):
            return index.interval
        case Op(name, args):
            return _combined(name, [integer_range(arg, tensors) for arg in args])
    return _UNBOUNDED


def _combined(name: str, ranges: list[tuple[float, float]]) -> tuple[float, float]:
    (a, b), (c, d) = ranges[0 if name != "where" else 1], ranges[-1]
    if max(map(abs, (a, b, c, d))) >= 2**31 and name in ("add", "sub", "mul", "neg", "abs"):
        return _UNBOUNDED  # it may wrap around
    match name:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "neg":
            return -b, -a
        case "abs" | "relu":
            return 0, max(-a, b, 0)
        case "where":
            return min(a, c), max(b, d)
        case "maximum" | "minimum":
            return (max(a, c), max(b, d)) if name == "maximum" else (min(a, c), min(b, d))
        case "bit_and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in ranges if low >= 0)
        case "bit_or" | "bit_xor" if a >= 0 and c >= 0 and max(b, d) < math.inf:
            return 0, 2 ** int(max(b, d)).bit_length() - 1
        case "shift_left" if a >= 0 and c >= 0 and max(b, 2 ** min(d, 31)) < 2**31:
            return a * 2**c, b * 2**d
        case "mod" if c > 0:
            return 0, d - 1
        case "shift_right" | "floordiv" if c >= (name == "floordiv") and max(-a, b) < math.inf:
            divisor = 2 ** min(c, 64) if name == "shift_right" else c
            return min(a // divisor, 0), max(b // divisor, 0)
    return _UNBOUNDED


def holds(dtype: str, number: float) -> bool:
    """Whether a narrow type has this number, apart from its denormals."""
    if dtype in INT8:
        least, most = integer_limits(dtype)
        return least <= number <= most and number == int(number)
    if number == 0 or not math.isfinite(number):
        return number == 0 or dtype in HALVES
    row, (fraction, exponent) = DTYPES[dtype], math.frexp(number)
    return row.exponents[0] <= exponent and abs(number) <= row.largest and (fraction * 2**row.precision).is_integer()


def moderate_tensors(kernel: Kernel) -> frozenset[str]:
    names = {tensor.name for tensor in kernel.tensors if tensor.dtype == "f16"}
    for definition in kernel.definitions:
        if definition.update is None and is_moderate(definition.value, names):
            names.add(definition.name)
    return frozenset(names)


def is_moderate(value: Expr, tensors: Collection[str]) -> bool:
    """Whether it only adds up f16 values, and so lies far from where f32 overflows."""
    match value:
        case Op("add" | "sub" | "neg", args):
            return all(is_moderate(arg, tensors) for arg in args)
        case Read(tensor):
            return tensor in tensors
    return isinstance(value, Cast) and value.to == "f16"
