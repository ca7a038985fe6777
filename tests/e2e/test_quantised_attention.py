"""Attention on a quantised cache, whose scales must not make the weights underflow."""

import numpy as np
import pytest

import xform
from tests.support.auto import BEST_UNIT, Scheduled, kernel
from tests.support.narrow import TYPES
from xform.ir.nest import assigns

SCORES = "S[m, n] = sum(d, Q[m, d] * K[n, d]) / sqrt(D)"


def with_factor(dtype):
    return kernel(
        f"(Q: f8e4m3[M, D], K: f8e4m3[N, D], V: f8e4m3[N, D], F: {dtype}[N]) -> (O: f32[M, D])",
        SCORES,
        "O[m, e] = sum(n, softmax(n, S[m, n]) * V[n, e] * F[n])",
    )


def relative_error(scheduled, factor):
    rng, rows = np.random.default_rng(0), (20, len(factor), len(factor))
    q, k, v = (
        (rng.standard_normal((n, 32)) * size).astype(TYPES["f8e4m3"]) for n, size in zip(rows, (1, 1, 100), strict=True)
    )
    weights = np.exp(q.astype(float) @ k.astype(float).T / 32**0.5)
    exact = weights / weights.sum(1, keepdims=True) * factor @ v.astype(float)
    f = scheduled.script.compile(target=scheduled.target, backend="sim")
    assert f.counts(q, k, v, factor)[BEST_UNIT[scheduled.target]] and not f.slow_paths(scheduled.sizes)
    return np.linalg.norm(f(q, k, v, factor) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(("target", "steps"), [("sm_90", []), ("gfx90a", ["tensorize S O operands=f16"])])
def test_a_small_scale_for_each_value_keeps_its_accuracy(target, steps):
    scales = np.linspace(2e-5, 1e-4, 200, dtype=np.float32)
    assert relative_error(Scheduled(with_factor("f32"), "M=20 N=200 D=32", target, steps), scales) < 0.005


@pytest.mark.parametrize("before", [[], ["convert-to-online-attention O"]])
def test_such_scales_are_not_rounded_to_fp8(before):
    with pytest.raises(xform.XformError, match=r"times F\[n\] would leave the range of f8e4m3; use operands=bf16"):
        Scheduled(with_factor("f32"), "M=20 N=200 D=32", "sm_90", [*before, "tensorize O operands=f8e4m3"])


def test_masked_weights_in_fp8_keep_their_gain():
    scheduled = Scheduled(with_factor("bool"), "M=20 N=208 D=32", "sm_90", ["tensorize O operands=f8e4m3"])
    assert "256" in str(next(a.value for a in assigns(scheduled.nest.launches[0].body) if a.name == "O" and a.matrix))
    assert relative_error(scheduled, np.arange(208) % 3 > 0) < 0.04


def test_the_features_that_share_a_byte_are_not_taken_for_grouped_heads():
    text = kernel(
        "(Q: f16[M, D], K: f16[N, D], V: u8[N, D // 2]) -> (O: f16[M, D])",
        SCORES,
        "O[m, e < D] = sum(n, softmax(n, S[m, n]) * ((V[n, e // 2] >> 4 * (e % 2) & 15) - 8))",
    )
    scheduled = Scheduled(text, "M=4 N=100 D=64")
    assert not scheduled.step("split-axis")
    scheduled.check()
