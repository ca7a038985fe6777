"""What `auto` makes of the quantised products that checkpoints and serving engines use."""

import pytest

from tests.support.auto import Scheduled, kernel

CUBE, DECODING = "M=4096 N=4096 K=4096", "M=16 N=14336 K=4096"
QUANTISING = kernel(
    "(X: bf16[M, K], W: bf16[N, K], s: f32) -> (Y: bf16[M, N])",
    "A[m, k] = f8e4m3(X[m, k] / s)",
    "B[n, k] = f8e4m3(W[n, k] / s)",
    "Y[m, n] = sum(k, A[m, k] * B[n, k]) * s * s",
)
NF4 = kernel(
    "(X: f16[M, K], P: u8[N, K // 2], L: f16[16], S: f32[N, K // 64]) -> (Y: f32[M, N])",
    "W[n, k < K] = L[P[n, k // 2] >> 4 * (1 - k % 2) & 15]",
    "Y[m, n] = sum(k, X[m, k] * W[n, k] * S[n, k // 64])",
)
ROW_TABLES = kernel(
    "(X: f16[M, K], P: i32[N, K // 8], L: f16[N, 12]) -> (Y: f32[M, N])",
    "Y[m, n] = sum(k, X[m, k] * L[n, P[n, k // 8] >> 4 * (k % 8) & 15])",
)
Q4_0 = kernel(
    "(X: f16[M, K], P: u8[N, K // 32, 16], S: f16[N, K // 32]) -> (Y: f32[M, N])",
    "W[n, k < K] = ((P[n, k // 32, k % 16] >> 4 * (k % 32 // 16) & 15) - 8) * S[n, k // 32]",
    "Y[m, n] = sum(k, X[m, k] * W[n, k])",
)


@pytest.mark.parametrize(("sizes", "launches"), [(CUBE, "ABY"), (DECODING, "AY"), ("M=100 N=100 K=4096", "Y")])
def test_an_operand_is_quantised_apart_only_if_several_tiles_read_it(sizes, launches):
    assert Scheduled(QUANTISING, sizes, "sm_90").launches == list(launches)


def test_fields_of_words_are_unpacked_in_the_product_even_as_bytes():
    text = kernel(
        "(X: i8[M, K], P: i32[N, K // 8]) -> (Y: i32[M, N])",
        "W[n, k < K] = i8(P[n, k // 8] >> 4 * (k % 8) & 15)",
        "Y[m, n] = sum(k, X[m, k] * W[n, k])",
    )
    assert Scheduled(text, CUBE).launches == ["Y"]


def test_codes_pass_through_the_pipeline_and_their_table_is_copied_once():
    scheduled = Scheduled(NF4, CUBE, "sm_90")
    assert "stage L at=Y.n" in scheduled.steps and scheduled.step("stage X P")
    assert "xf_wgmma_rs" in scheduled.source


def test_tables_that_change_along_the_sum_are_copied_at_each_step():
    text = kernel(
        "(X: f16[M, K], P: u8[N, K // 2], L: f16[N, K // 32, 16]) -> (Y: f32[M, N])",
        "Y[m, n] = sum(k, X[m, k] * L[n, k // 32, P[n, k // 2] >> 4 * (k % 2) & 15])",
    )
    scheduled = Scheduled(text, CUBE)
    assert "stage L at=Y.k" in scheduled.steps and scheduled.step("tensorize")
    Scheduled(text, "M=20 N=70 K=160").check("sim")


@pytest.mark.parametrize(("shape", "rows"), [("M, N", "m, n"), ("M", "(m + 1) % M"), ("N, N", "n, n")])
def test_tables_that_are_larger_than_their_picks_are_not_copied_whole(shape, rows):
    text = kernel(f"(P: i32[M, N], L: f32[{shape}, 16]) -> (Y: f32[M, N])", f"Y[m, n] = L[{rows}, P[m, n]]")
    steps = ["tile Y m=64 n=64 on=blocks", "stage L at=Y.n"]
    assert Scheduled(text, "M=4096 N=4096", steps=steps, auto=False).plan.launches[0].shared_bytes <= 64 * 64 * 4


@pytest.mark.parametrize("text", [NF4, Q4_0], ids=["nf4", "q4_0"])
def test_decoding_4_bit_weights_is_modelled_faster_than_f16(text):
    plain = kernel("(X: f16[M, K], W: f16[N, K]) -> (Y: f32[M, N])", "Y[m, n] = sum(k, X[m, k] * W[n, k])")
    packed, whole = (Scheduled(each, DECODING) for each in (text, plain))
    assert packed.compiled.estimate(packed.sizes).milliseconds < whole.compiled.estimate(whole.sizes).milliseconds


@pytest.mark.parametrize(
    ("text", "sizes", "target"),
    [
        (NF4, "M=70 N=72 K=192", "sm_90"),
        (ROW_TABLES, "M=3 N=70 K=520", "sm_80"),
        (Q4_0, "M=5 N=70 K=544", "gfx942"),
    ],
    ids=["nf4", "row tables", "q4_0"],
)
def test_ragged_sizes_in_the_simulator(text, sizes, target):
    Scheduled(text, sizes, target).check("sim")


def quantiser(rows, columns):
    return kernel(
        f"(X: bf16[M, N]) -> (Y: f8e4m3[M, N], S: f32[M // {rows}, N // {columns}])",
        f"S[i, j] = max((m < {rows}, n < {columns}), abs(X[{rows} * i + m, {columns} * j + n])) / 448",
        f"Y[m, n] = X[m, n] / S[m // {rows}, n // {columns}]",
    )


@pytest.mark.parametrize(("rows", "columns"), [(1, 128), (128, 128), (1, 32)])
def test_blocks_get_their_scales_and_are_rounded_in_one_launch(rows, columns):
    scheduled = Scheduled(quantiser(rows, columns), f"M=128 N={5 * columns}", "sm_90")
    assert scheduled.launches == ["Y"] and "n=128 on=blocks" in scheduled.steps[0]
    scheduled.check("sim")


@pytest.mark.parametrize(("tile", "launches"), [(64, "Y"), (16, "SY"), (48, "SY")])
def test_fused_scales_are_stored_only_by_tiles_of_whole_blocks(tile, launches):
    steps = [f"tile Y m=2 n={tile} on=blocks", "fuse S at=Y.n"]
    scheduled = Scheduled(quantiser(1, 32), "M=3 N=160", steps=steps, auto=False)
    assert scheduled.launches == list(launches)
    scheduled.check()


def test_scales_that_no_tile_reaches_keep_their_launch():
    text = kernel("(X: f32[N], Z: f32[N]) -> (Y: f32[N], S: f32[N])", "S[j] = Z[j] + 1", "Y[n] = X[n] / S[n // 32]")
    scheduled = Scheduled(text, "N=100", steps=["tile Y n=64 on=blocks", "fuse S at=Y.n"], auto=False)
    assert scheduled.launches == ["S", "Y"]
    scheduled.check()


@pytest.mark.parametrize("value", ["max(m, max(n, abs(X[m, n])))", "mean(n, sqrt(sum(m, X[m, n] ** 2)))"])
def test_a_nested_reduction_of_a_whole_tensor_fills_the_card(value):
    nested, flat = (kernel("(X: bf16[M, N]) -> (Y: f32[])", f"Y[] = {v}") for v in (value, "max((m, n), X[m, n])"))
    ours, least = (Scheduled(text, "M=4096 N=4096", "sm_90") for text in (nested, flat))
    assert ours.compiled.estimate(ours.sizes).milliseconds < 2 * least.compiled.estimate(least.sizes).milliseconds
    Scheduled(nested, "M=301 N=299").check()
