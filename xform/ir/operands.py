"""Chooses the types in which a product's operands reach the tensor cores."""

from collections.abc import Mapping

from xform.ir.contraction import Contraction, contraction, without_term_scales
from xform.ir.dtypes import FP8, HALVES, I10, INT8, integer_limits
from xform.ir.form import Form, Part
from xform.ir.kernel import Tensor
from xform.ir.nest import MatrixUse
from xform.ir.precision import comes_from_bytes, exact_types, integer_range


def exact_use(form: Form, part: Part, tensors: Mapping[str, Tensor], dtype: str | None = None) -> MatrixUse | None:
    """The narrowest types that round neither operand, or just `dtype`. Block scales move out if that takes it."""
    for scaled in (False, True):
        found = contraction(form, part, scaled)
        if isinstance(found, str) or (scaled and found.scale is None):
            continue
        if types := _types(found, tensors, dtype, integers=part.value.dtype == "i64"):
            rounds = types[0] in HALVES  # a cast costs those nothing, and says what the operand is
            return MatrixUse(types[0], second=types[1], casts=(rounds, rounds), scaled=scaled)
    return None


def rounding_use(form: Form, part: Part, tensors: Mapping[str, Tensor], dtype: str) -> MatrixUse:
    """Both operands as `dtype`. Scales stay out of an fp8 operand, whose range they would leave."""
    if use := exact_use(form, part, tensors, dtype):
        return use
    found = contraction(form, part, dtype in FP8)
    assert not isinstance(found, str)
    first, second = (dtype in HALVES or dtype not in exact_types(x, tensors) for x in (found.first, found.second))
    # In f16 a small scale would make the first operand underflow. In bf16 moving it can only save a rounding.
    unscaled, scales = without_term_scales(form, found)
    dequantises = bool(scales) and comes_from_bytes(found.second, tensors) and not comes_from_bytes(unscaled, tensors)
    dequantises &= dtype == "f16" or (dtype == "bf16" and dtype in exact_types(unscaled, tensors))
    return MatrixUse(
        dtype, second=dtype, casts=(first, second), scaled=found.scale is not None, dequantises=dequantises
    )


def product_of(form: Form, part: Part, tensors: Mapping[str, Tensor]) -> Contraction | str:
    """A part as a product that the tensor cores can run, with rounding if need be, or the reason why it is none."""
    use = exact_use(form, part, tensors)
    found = contraction(form, part, use is not None and use.scaled)
    if use is None and part.value.dtype == "i64" and not isinstance(found, str):
        return "it is computed in i64, and tensor cores sum only 8-bit integers, or floats in f32"
    return found


def _types(
    found: Contraction, tensors: Mapping[str, Tensor], dtype: str | None, integers: bool
) -> tuple[str, str] | None:
    operands = found.first, found.second
    first, second = (exact_types(operand, tensors) for operand in operands)
    families = [INT8, FP8] if any(comes_from_bytes(operand, tensors) for operand in operands) else []
    families = families[:1] if integers else [(dtype,)] if dtype else [*families, *((half,) for half in HALVES)]
    types = next(((a, b) for family in families for a in family for b in family if a in first and b in second), None)
    if types is None and integers and families:
        least, most = integer_limits(I10)
        ranges = (integer_range(operand, tensors) for operand in operands)
        return (I10, I10) if all(least <= low and high <= most for low, high in ranges) else None
    return types
