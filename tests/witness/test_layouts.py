"""Products that Triton cannot emit, with operands placed as NVIDIA's published layouts say.

A layout is a shape and its strides, as in CuTe. Those of registers are from CuTe's MMA_Traits, and those of shared
memory from the PTX manual's table of canonical layouts.
"""

import math

import numpy as np
import pytest

from tests.witness.interpreter import Kernel, Memory
from tests.witness.interpreter.table import TYPES

# From a thread and then one of its values to a place in the matrix, counted down the columns. B is N by K.
MMA_A, MMA_B = ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)), ((4, 8, 4, 2), (32, 1, 8, 128))
MMA_D = (4, 8, 2, 2), (32, 1, 16, 8)
WGMMA_A = (4, 8, 4, 4, 2, 2), (256, 1, 16, 64, 8, 1024)
WGMMA_D = (4, 8, 4, 2, 2, 2), (128, 1, 16, 64, 8, 512)  # 16 columns; an A of 16-bit elements lies the same way
LEADING, STRIDE = 128, 512  # bytes; they differ, so that a confusion of the two shows
BYTE_TYPES = ["s8.s8", "u8.u8", "u8.s8", "s8.u8"]  # Triton vouches for the first, and so for this file's reading

# A thread owns 64 bytes: 16 of A, 16 of B and 32 of the result.
PROGRAM = """
.target sm_90a
.extern .shared .align 128 .b8 tile[];
.entry product(.param .u64 rows) {
  .reg .b32 t, a<4>, b<4>, d<8>;
  .reg .b64 own, place, described;
  mov.u32 t, %tid.x;
  ld.param.u64 own, [rows];
  mad.wide.u32 own, t, 64, own;
  ld.global.v4.b32 {a0, a1, a2, a3}, [own];
  ld.global.v4.b32 {b0, b1, b2, b3}, [own+16];
  BODY
  st.global.v4.b32 [own+32], {d0, d1, d2, d3};
  st.global.v4.b32 [own+48], {d4, d5, d6, d7};
  ret;
}
"""
SHARE_B = f"""
  mad.wide.u32 place, t, 16, tile;
  st.shared.v4.b32 [place], {{b0, b1, b2, b3}};
  fence.proxy.async.shared::cta;
  bar.sync 0;
  shr.u64 described, tile, 4;
  or.b64 described, described, {LEADING // 16 << 16 | STRIDE // 16 << 32};
  wgmma.fence.sync.aligned;
"""


def places(shape, strides):
    return np.dot(strides, np.unravel_index(np.arange(math.prod(shape)), shape, order="F"))


def dealt(matrix, layout, threads):
    """A row of values for each thread."""
    return np.ascontiguousarray(matrix.ravel("F")[places(*layout)].reshape(-1, threads).T)


def operands(types, m, n, k):
    """Bytes take their whole range, so that the sign matters. Halves stay small enough to sum exactly."""
    rng = np.random.default_rng(0)
    return [
        rng.integers(256, size=(rows, k)).astype(TYPES[kind])
        for kind, rows in zip(types.split("."), (m, n), strict=True)
    ]


def run(body, a, b):
    memory = Memory(0xFF)
    rows = memory.empty((len(a), 64), np.uint8)
    rows[:, :16], rows[:, 16 : 16 + b[0].nbytes] = a.view(np.uint8), b.view(np.uint8)
    kernel = Kernel(PROGRAM.replace("BODY", body), "product")
    kernel.launch(memory, (1,), len(a), [np.uint64(memory.address(rows)).tobytes()], 16 * len(a))
    return rows[:, 32:]


def wgmma(form, a, a_layout, b, b_layout, flags=""):
    image = np.zeros(2048 // b.itemsize, b.dtype)
    image[places(*b_layout)] = b.ravel("F")
    product = (
        f"wgmma.mma_async.sync.aligned.{form} {{d0, d1, d2, d3, d4, d5, d6, d7}}, {{a0, a1, a2, a3}}, described, 0"
    )
    body = f"{SHARE_B} {product}{flags}; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    return run(body, dealt(a, a_layout, 128), image.reshape(128, -1))


@pytest.mark.parametrize("types", BYTE_TYPES)
def test_mma_gives_each_operand_its_own_sign(types):
    a, b = operands(types, 16, 8, 32)
    form = f"mma.sync.aligned.m16n8k32.row.col.satfinite.s32.{types}.s32"
    body = form + " {d0, d1, d2, d3}, {a0, a1, a2, a3}, {b0, b1}, {0, 0, 0, 0};"
    got = run(body, dealt(a, MMA_A, 32), dealt(b, MMA_B, 32))
    np.testing.assert_array_equal(got.view(np.int32)[:, :4], dealt(a.astype(int) @ b.T, MMA_D, 32))


@pytest.mark.parametrize("types", BYTE_TYPES)
def test_wgmma_gives_each_operand_its_own_sign(types):
    a, b = operands(types, 64, 16, 32)
    got = wgmma(f"m64n16k32.s32.{types}", a, WGMMA_A, b, ((8, 2, 16, 2), (16, STRIDE, 1, LEADING)))
    np.testing.assert_array_equal(got.view(np.int32), dealt(a.astype(int) @ b.T, WGMMA_D, 128))


def test_wgmma_steps_along_both_axes_of_an_unswizzled_mn_major_operand():
    """Triton leaves B unswizzled only when it is eight columns wide."""
    a, b = operands("f16.f16", 64, 16, 16)
    got = wgmma("m64n16k16.f32.f16.f16", a, WGMMA_D, b, ((8, 2, 8, 2), (1, STRIDE // 2, 8, LEADING // 2)), ", 1, 1, 1")
    np.testing.assert_array_equal(got.view(np.float32), dealt(a.astype(float) @ b.T, WGMMA_D, 128))
