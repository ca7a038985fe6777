"""The narrow instructions in both vendors' machine code, and what the loops spend around them."""

import re

import pytest

import xform
from benchmarks import unpacking
from xform.targets import TARGETS
from xform.toolchain.assembly import assemble
from xform.toolchain.compilers import why_no_compiler

SQUARE = dict.fromkeys("MNK", 8192)


def assembled(name, target):
    if reason := why_no_compiler(TARGETS[target]):
        pytest.skip(reason)
    compiled = xform.load(name).compile(name, target=target, backend="numpy")
    (code,) = assemble(compiled.plan(SQUARE), compiled.source_for(SQUARE)).values()
    assert (code.spilled_bytes, code.stack_bytes, code.warnings) == (0, 0, ())
    return code


@pytest.mark.parametrize(
    ("name", "target", "instruction"),
    [
        ("matmul_int8", "sm_90", r"IGMMA\.64x256x32\.S8\.S8"),
        ("matmul_tf32", "sm_90", r"HGMMA\.64x256x8\.F32\.TF32"),
        ("matmul_int8", "sm_80", r"IMMA\.16832\.S8\.S8"),
        ("matmul_tf32", "sm_80", r"HMMA\.1688\.F32\.TF32"),
        ("matmul_int8", "gfx90a", r"v_mfma_i32_32x32x8_?i8"),
        ("matmul_int8", "gfx942", r"v_mfma_i32_32x32x16_i8"),
        ("matmul_tf32", "gfx942", r"v_mfma_f32_32x32x4_xf32"),
    ],
)
def test_the_narrow_instruction_is_there(name, target, instruction):
    assert re.search(instruction, assembled(name, target).text)


def test_fp8_takes_at_most_15_percent_more_instructions_than_f16_for_the_same_bytes():
    """Each wgmma takes 32 bytes of each row of the tile. The fp8 loop around the inner one promotes the sums."""
    half, fp8 = assembled("matmul", "sm_90").main_loop, assembled("matmul_fp8", "sm_90")
    inner, outer = sorted((loop for loop in fp8.loops if loop.opcodes["QGMMA"]), key=len)[:2]
    assert "QGMMA.64x192x32.F32.E4M3.E4M3" in fp8.text and outer.opcodes["FADD"] >= 96
    in_an_interval = len(outer) + len(inner) * (1024 // 32 / inner.opcodes["QGMMA"] - 1)
    assert in_an_interval / (1024 * (128 + 192)) <= 1.15 * len(half) / (32 * half.opcodes["HGMMA"] * (128 + 256))


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        *(("matmul_int4", target, dtype) for target in ("sm_90", "sm_80") for dtype in ("f16", "bf16")),
        *((name, "sm_90", "f16") for name in unpacking.FORMATS),
    ],
)
def test_a_4_bit_weight_takes_at_most_two_and_a_half_instructions(name, target, dtype):
    if reason := why_no_compiler(TARGETS[target]):
        pytest.skip(reason)
    code = unpacking.assembled(name, target, dtype)
    assert unpacking.instructions_a_weight(code) <= 2.5
    assert (code.spilled_bytes, code.stack_bytes) == (0, 0)
