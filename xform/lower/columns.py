"""Which columns of a product each lane takes."""

from xform.targets.instructions import MatrixInstruction
from xform.targets.layout import Digit


def column_digits(row: MatrixInstruction, repeats: int) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
    """Of the accumulator and the second operand, for a warp that repeats the instruction along its columns.

    An MFMA leaves runs of four columns in a lane. Dealing out the second operand in another order makes them runs
    of eight: 16 bytes to store, or the depth that one 16-byte read of the next product's other operand covers.
    """
    if not row.swapped or (row.columns[2].size == 1 and repeats % 2):
        return (*row.columns, Digit(repeats)), (*row.second_columns, Digit(repeats))
    run, lanes, groups = row.columns
    accumulator = (run, Digit(2), lanes, Digit(groups.size * repeats // 2))
    if groups.size == 1:
        return accumulator, (Digit(4, 1), Digit(2), Digit(lanes.size, 4), Digit(repeats // 2))
    return accumulator, (Digit(4, 1), Digit(2, 8), Digit(2, 4), Digit(2, 16), Digit(repeats))
