"""The matrix instructions, one row each. A product is accumulator[m, n] += first[m, k] * second[n, k]."""

from dataclasses import dataclass, replace

from xform.targets.layout import Digit

Order = tuple[tuple[str, int | None], ...]  # leading pieces of a fragment's slot number, by role


@dataclass(frozen=True)
class MatrixInstruction:
    name: str
    wrapper: str
    m: int
    n: int
    k: int
    rows: tuple[Digit, ...]  # m, in the accumulator and the first operand
    columns: tuple[Digit, ...]  # n, in the accumulator
    depth: tuple[Digit, ...]  # k, in both operands
    second_columns: tuple[Digit, ...]  # n, in the second operand
    accumulator_order: Order
    first_order: Order
    cycles: int
    warps: int = 1  # that execute it together
    widest: int | None = None  # n may be any multiple of itself up to this
    asynchronous: bool = False  # and reads its second operand, perhaps both, from shared memory
    swapped: bool = False  # the hardware's A is our second operand


_PAIR, _QUAD, _GROUPS = Digit(2), Digit(4, 1), Digit(8, 4)

MMA = MatrixInstruction(
    "m16n8k16",
    "xf_mma_m16n8k16",
    16,
    8,
    16,
    rows=(_GROUPS, _PAIR),
    columns=(_PAIR, _QUAD),
    depth=(_PAIR, _QUAD, _PAIR),
    second_columns=(_GROUPS,),
    accumulator_order=(("n", 2), ("m", 2), ("n", None)),
    first_order=(("k", 2), ("m", 2), ("k", None)),
    cycles=8,
)
WGMMA = replace(
    MMA, name="wgmma", wrapper="xf_wgmma", m=64, rows=(*MMA.rows, Digit(4, 32)), cycles=4, warps=4, widest=256,
    asynchronous=True,
)  # fmt: skip


def _mfma(side: int, k: int, cycles: int) -> MatrixInstruction:
    """Transposed, so that an accumulator has the first operand's layout and adjacent columns share a lane."""
    depth = (Digit(4), Digit(64 // side, side))
    return MatrixInstruction(
        f"{side}x{side}x{k}",
        f"xf_mfma_{side}x{side}x{k}",
        side,
        side,
        k,
        rows=(Digit(side, 1),),
        columns=(*depth, Digit(side // k)),
        depth=depth,
        second_columns=(Digit(side, 1),),
        accumulator_order=(("n", None),),
        first_order=(("k", None),),
        cycles=cycles,
        swapped=True,
    )


# Best first.
MATRIX_INSTRUCTIONS: dict[str, tuple[MatrixInstruction, ...]] = {
    "sm_80": (MMA,),
    "sm_90": (WGMMA, MMA),
    "gfx90a": (_mfma(32, 8, 64), _mfma(16, 16, 32)),
    "gfx942": (_mfma(32, 8, 32), _mfma(16, 16, 16)),
}
