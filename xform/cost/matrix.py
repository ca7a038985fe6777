"""What one product asks of the tensor cores, and of the shared memory that feeds them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from xform.cost.instructions import has_integer_arithmetic
from xform.integers import round_up
from xform.ir.contraction import operands_and_scale
from xform.ir.dtypes import DTYPES, TF32
from xform.ir.nest import Assign
from xform.targets import Target

_FRAGMENT_BYTES = 16  # that one instruction loads for each lane


@dataclass(frozen=True)
class MatrixWork:
    multiply_adds: float  # with the padding, and as many 16-bit ones as would take the same time
    shared_bytes: float
    instructions: float
    asynchronous: bool


def matrix_work(
    assign: Assign, box: Mapping[str, int], shared: Collection[str], threads: int, target: Target
) -> MatrixWork:
    use = assign.matrix
    assert use
    factors = operands_and_scale(assign)[:2]
    first, second = (factor.variables() & box.keys() for factor in factors)
    stored = [bool(reads) and all(r.tensor in shared for r in reads) for reads in (f.reads() for f in factors)]
    depth = {axis.name for axis in assign.reduced}
    m, n, k = (math.prod(box[name] for name in side) for side in (first - second, second - first, depth))
    batch = math.prod(box.values()) / (m * n * k)
    types = ["f32" if dtype == TF32 else dtype for dtype in use.types]
    rows = target.instructions_for(*types) or target.instructions_for("f16")
    rows = [row for row in rows if use.instruction in (None, row.name)] or rows
    warps = use.warps or (threads // target.lanes, 1)
    # Lowering gives the instruction's rows to the longer side, or to unpacked weights, which must be in registers.
    unpacked = (
        rows[0].asynchronous and has_integer_arithmetic(factors[1]) and warps[1] % rows[0].warps == 0 and n >= rows[0].m
    )
    if (m <= rows[0].m // 2 < n or unpacked) and (not use.warps or warps[0] == 1):
        m, n, warps, stored = n, m, (max(warps), 1), stored[::-1]
    row = next((row for row in rows if warps[0] % row.warps == 0), rows[0])
    m, n, k = round_up(m, row.m * warps[0] // row.warps), round_up(n, row.n * warps[1]), round_up(k, row.k)
    item = DTYPES[row.operands[0]].bytes
    # Each asynchronous instruction reads both its operands. Otherwise each warp loads its rows and columns once.
    lines = m * warps[1] * stored[0] + n * (m // row.m if row.asynchronous else warps[0]) * stored[1]
    read = batch * lines * k * item
    issued = batch * m * n * k / (row.m * row.n * row.k) * target.lanes + read / _FRAGMENT_BYTES
    return MatrixWork(batch * m * n * k * item / 2, read, 0 if row.asynchronous else issued, row.asynchronous)
