"""Integers that need far fewer than the 64 bits in which they are computed."""

from xform.ir.dtypes import integer_limits
from xform.ir.expr import Expr
from xform.ir.kernel import Tensor
from xform.ir.precision import integer_range
from xform.lower.ir.launch import LaunchIR


def tensors_in(ir: LaunchIR, value: Expr) -> dict[str, Tensor]:
    names = {read.tensor for read in value.reads()} & ir.buffers.keys()
    return {name: Tensor(name, ir.buffers[name].dtype, ir.buffers[name].shape) for name in names}


def fits(ir: LaunchIR, value: Expr, dtype: str) -> bool:
    """Whether it is an integer, all of whose values an integer type holds."""
    if value.dtype != "i64":
        return False
    (low, high), (least, most) = integer_range(value, tensors_in(ir, value)), integer_limits(dtype)
    return least <= low and high <= most
