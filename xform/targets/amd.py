"""AMD's targets and their MFMA instructions."""

from dataclasses import replace

from xform.ir.dtypes import HALVES
from xform.targets.cards import MI250X, MI300X
from xform.targets.instructions import MatrixInstruction
from xform.targets.layout import Mode
from xform.targets.target import RESOURCES, Resource, Target


def _mfma(side: int, k: int, cycles: int, operand: str | None = None) -> MatrixInstruction:
    """Transposed, so that an accumulator has the first operand's layout and adjacent columns share a lane."""
    lanes, suffix = Mode(64 // side, side), {"i8": "_i8", "f32": "_tf32"}.get(operand or "", "")
    return MatrixInstruction(
        f"{side}x{side}x{k}",
        f"xf_mfma_{side}x{side}x{k}{suffix}",
        side,
        side,
        k,
        rows=(Mode(side, 1),),
        columns=(Mode(4), lanes, Mode(side // 4 // lanes.size)),
        depth=(Mode(k // lanes.size), lanes),
        b_columns=(Mode(side, 1),),
        accumulator_order=(("n", None),),
        a_order=(("k", None),),
        cycles=cycles,
        operands=(operand,) if operand else HALVES,
        accumulator="i32" if operand == "i8" else "f32",
        swapped=True,
    )


def _both_shapes(k: int, cycles: int, operand: str | None = None) -> tuple[MatrixInstruction, ...]:
    """The smaller is twice as deep, and takes half as long."""
    return _mfma(32, k, cycles, operand), _mfma(16, 2 * k, cycles // 2, operand)


GFX90A = Target(
    "gfx90a",
    "amd",
    "gfx90a",
    MI250X,
    sms=104,
    lanes=64,
    shared_bytes=64 * 1024,
    registers=512,
    register_file=131072,
    # It has no TF32 form, so those products take its f32 instructions.
    matrix_instructions=(*_both_shapes(8, 64), *_both_shapes(8, 64, "i8"), *_both_shapes(2, 64, "f32")),
    resources=RESOURCES | {"valu": Resource(1, 4)},
    flushes_operands=True,
    scalar_registers=True,
    sched_hints=True,
)
GFX942 = replace(
    GFX90A,
    name="gfx942",
    architecture="gfx942",
    card=MI300X,
    sms=304,
    flushes_operands=False,
    # Its own fp8 is another encoding, with no -0 and another bias and range, so ours goes through f16.
    matrix_instructions=(*_both_shapes(8, 32), *_both_shapes(16, 32, "i8"), *_both_shapes(4, 32, "f32")),
)
