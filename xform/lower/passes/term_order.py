"""The order in which a product of packed weights takes its terms.

A sum may take them in any order that both operands agree on. In mma.sync's own, each of four lanes wants a quarter of
every word of weights. Here a lane takes whole words instead, and the matching run of the other operand.
"""

from dataclasses import dataclass, replace

from xform.ir.dtypes import FP8, INTEGERS, WORD_BYTES
from xform.ir.expr import Cast, Expr, Read
from xform.ir.nest import Assign
from xform.lower.ir.launch import LaunchIR
from xform.targets.instructions import MatrixInstruction
from xform.targets.layout import Mode

FEW_COLUMNS = 32  # of a warp; with more, the instructions themselves take longer than the unpacking
_NARROW_WGMMA = 16  # columns; up to here, mma.sync adds fewer instructions than whole words save
_LONGEST_RUN = 8  # a 16-byte read of the other operand


@dataclass(frozen=True)
class TermOrder:
    instruction: MatrixInstruction
    run: int = 1  # adjacent terms that a lane should hold, if more than the instruction gives it
    interleaved: bool = False  # a register pairs two terms that lie half a run apart


def term_order(ir: LaunchIR, assign: Assign, usual: MatrixInstruction, k: str, rows: int, columns: int) -> TermOrder:
    """For a warp's rows and columns of a product whose result feeds no other."""
    factors, use, instruction = assign.value.children(), assign.matrix, usual
    first, second = (terms_in_a_word(ir, factor, k) for factor in factors)
    assert use
    # A second operand that is computed is better done once, in shared memory, than by each warp.
    is_plain = all(isinstance(node, Cast | Read) for node in factors[1].walk())
    if first and usual.asynchronous and columns <= _NARROW_WGMMA and is_plain and not use.instruction:
        instruction = next(filter(is_reorderable, ir.target.instructions_for(*use.types)), usual)
    if not first or not is_reorderable(instruction):
        return TermOrder(usual)
    by_words = replace(instruction, depth=(Mode(4), Mode(4, 1)))
    if second:
        return TermOrder(by_words, min(first, second, _LONGEST_RUN))
    along_rows = all(k not in at.names for read in factors[1].reads() for at in read.subscripts[:-1])
    if columns > FEW_COLUMNS or not along_rows:
        return TermOrder(usual)
    # Two nibbles that lie 16 bits apart need only a mask, but then each pair of the other operand takes a permutation.
    return TermOrder(_with_columns_apart(by_words), min(first, _LONGEST_RUN), first == 8 and rows >= 2 * columns)


def is_reorderable(instruction: MatrixInstruction) -> bool:
    """wgmma reads its second operand in memory's order, and an MFMA's lanes have long runs anyway."""
    return "f16" in instruction.operands and not instruction.asynchronous and not instruction.swapped


def terms_in_a_word(ir: LaunchIR, factor: Expr, k: str) -> int | None:
    """Of a factor that is unpacked from memory, where neighbours along the sum share 32 bits."""
    counts = (_terms_in_a_word(ir, read, k) for read in factor.reads() if ir.dtype(read) in (*INTEGERS, *FP8))
    return min((count for count in counts if count in (4, 8, 16, 32)), default=None)


def _terms_in_a_word(ir: LaunchIR, read: Read, k: str) -> int:
    moving = [at for at in read.subscripts if k in at.names]
    if len(moving) != 1:
        return 0
    divisors = [atom.args[1].value or 0 for atom in moving[0].atoms() if atom.kind == "div" and k in atom.names]
    elements = WORD_BYTES // ir.item_bytes(read) if k in read.subscripts[-1].names else 1
    return elements * max(divisors, default=1)


def _with_columns_apart(instruction: MatrixInstruction) -> MatrixInstruction:
    """Lanes that are served together read adjacent rows, whose runs the usual swizzle puts in the same banks.

    Numbering the instruction's eight columns with their bits reversed keeps them apart.
    """
    return replace(
        instruction, b_columns=(Mode(2, 16), Mode(2, 8), Mode(2, 4)), columns=(Mode(2, 2), Mode(2, 1), Mode(2))
    )
