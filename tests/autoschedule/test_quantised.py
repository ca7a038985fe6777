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
