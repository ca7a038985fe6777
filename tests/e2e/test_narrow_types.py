"""The 8-bit types and the bit operators, and the products that use them."""

from pathlib import Path

import numpy as np
import pytest

import xform
from tests.support.auto import BEST_UNIT, Scheduled, kernel, sized
from tests.support.narrow import TYPES, check_conversions
from tests.support.tools import write
from tests.support.tools import xform as command
from xform.ir.dtypes import DTYPES

SCRIPTS = Path(__file__).parents[2] / "scripts"
E4M3 = TYPES["f8e4m3"]
SUM = "C[m, n] = sum(k, A[m, k] * B[n, k])"
TILES = ["tile C m=64 n=8 on=blocks", "tile C k=128", "stage A B at=C.k"]


@pytest.mark.parametrize("backend", ["numpy", "sim"])
def test_every_8_bit_value_converts_as_in_ml_dtypes(backend):
    check_conversions("gfx942", backend)


@pytest.mark.parametrize(
    ("value", "complaint"), [("X[i] & 1", "integers"), ("~(J[i] > 0)", "not"), ("J[i] << -1", "negative")]
)
def test_a_bit_operator_refuses_what_has_no_meaning(value, complaint):
    with pytest.raises(xform.XformError, match=complaint):
        xform.loads(kernel("(X: f32[N], J: i8[N]) -> (Y: i32[N])", f"Y[i] = {value}")).kernel("f")


def test_fp8_passes_through_npz_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("twice.xform", kernel("(X: f8e4m3[N]) -> (Y: f8e4m3[N])", "Y[i] = 2 * X[i]"))
    np.savez("in.npz", X=np.array([0.5, -3, 448]).astype(E4M3))
    assert command("run", "twice.xform", "--inputs", "in.npz", "--output", "out.npz", "--backend", "numpy").status == 0
    assert np.load("out.npz")["Y"].view(E4M3).tolist() == [1, -6, 448]


def test_fp8_tensors_of_pytorch():
    torch = pytest.importorskip("torch")
    f = xform.loads(kernel("(X: f8e4m3[N]) -> (Y: f8e5m2[N])", "Y[i] = 2 * X[i]")).compile(backend="numpy")
    y = f(torch.tensor([0.5, -3, 448]).to(torch.float8_e4m3fn))
    assert (y.dtype, y.float().tolist()) == (torch.float8_e5m2, [1, -6, 896])


def test_promotion_bounds_the_loss_of_an_fp8_sum():
    """Terms of one sign are the worst case, because the tensor cores cut off each one."""
    a, b = (np.random.default_rng(rows).uniform(0.5, 2, (rows, 4096)).astype(E4M3) for rows in (64, 8))
    exact = a.astype(float) @ b.astype(float).T

    def error(options):
        text = kernel("(A: f8e4m3[M, K], B: f8e4m3[N, K]) -> (C: f32[M, N])", SUM)
        scheduled = Scheduled(text, "M=64 N=8 K=4096", "sm_90", [*TILES, f"tensorize C warps=(4, 1) {options}"], False)
        return abs(scheduled.script.compile(target="sm_90", backend="sim")(a, b) / exact - 1).max()

    assert error("") < 2**-10 and error("promote=false") > 2**-7


@pytest.mark.parametrize(("target", "terms"), [("sm_80", 40_000), ("gfx90a", 600)])
def test_an_integer_sum_stays_exact_past_its_accumulator(target, terms):
    """NVIDIA's holds 31 bits. On AMD unsigned bytes go through f16, whose sums in f32 hold 24."""
    text = kernel("(A: u8[M, K], B: u8[N, K]) -> (C: i64[M, N])", SUM)
    steps = ["tile C m=16 n=16 on=blocks", *TILES[1:], "tensorize C warps=(1, 1)"]
    f = Scheduled(text, "M=2 N=3 K=1", target, steps, False).script.compile(target=target, backend="sim")
    a, b = np.full((2, terms), 255, np.uint8), np.full((3, terms), 255, np.uint8)
    assert f.counts(a, b)[BEST_UNIT[target]]
    assert (f(a, b) == 255 * 255 * terms).all()


def test_integers_less_their_zero_points_stay_exact_on_the_tensor_cores():
    """Each term is as large as it can be, and the sum is longer than f32 can hold."""
    text = kernel(
        "(A: u8[M, K], B: u8[N, K], Za: i8[M], Zb: i8[N]) -> (C: i64[M, N])",
        "C[m, n] = sum(k, (A[m, k] - Za[m]) * (B[n, k] - Zb[n]))",
    )
    f = xform.loads(text).compile(target="sm_80", backend="sim")
    arguments = *(np.full((rows, 400), 255, np.uint8) for rows in (20, 24)), *(np.full(n, -128, "i1") for n in (20, 24))
    assert f.counts(*arguments)["mma.sync"] and (f(*arguments) == 383 * 383 * 400).all()


def test_the_denormals_of_e5m2_survive_on_gfx90a():
    text = kernel("(A: f8e5m2[M, K], B: f8e4m3[N, K]) -> (C: f32[M, N])", SUM)
    f = xform.loads(text).compile(target="gfx90a", backend="sim")
    a, b = np.full((32, 64), 2.0**-16).astype(TYPES["f8e5m2"]), np.ones((32, 64), E4M3)
    assert f.counts(a, b)["mfma"] and (f(a, b) == 2.0**-10).all()


def test_weights_in_two_planes_reach_the_tensor_cores():
    text = kernel(
        "(X: f16[M, K], Low: u8[N, K // 4], High: u8[N, K // 8]) -> (Y: f32[M, N])",
        "Y[m, n] = sum(k, X[m, k] * (Low[n, k // 4] >> 2 * (k % 4) & 3 | (High[n, k // 8] >> k % 8 & 1) << 2))",
    )
    scheduled = Scheduled(text, "M=9 N=40 K=128")
    assert scheduled.step("tensorize")
    scheduled.check("sim")


@pytest.mark.parametrize("half", ["f16", "bf16"])
def test_a_small_gradient_passes_through_quantised_weights_on_the_tensor_cores(half):
    text = kernel(
        f"(X: {half}[M, K], W: i8[N, K], S: f32[N]) -> (Y: {half}[M, N])", "Y[m, n] = sum(k, X[m, k] * W[n, k]) * S[n]"
    )
    back = xform.loads(f"{text}kernel back = grad(f, X)").compile("back", target="sm_80", backend="sim")
    rng, dtype = np.random.default_rng(0), np.dtype(DTYPES[half].numpy)
    w, s = rng.integers(-128, 128, (48, 64), np.int8), np.full(48, 1e-4, np.float32)
    arguments = np.zeros((32, 64), dtype), w, s, (rng.standard_normal((32, 48)) * 2e-3).astype(dtype)
    exact = arguments[-1].astype(float) * s @ w
    assert back.counts(*arguments)["mma.sync"]
    assert np.linalg.norm(back(*arguments).astype(float) - exact) < 8 * DTYPES[half].unit_roundoff * np.linalg.norm(
        exact
    )


@pytest.mark.parametrize("weight", ["W[n, k] - Zero[n]", "W[n, k] * Scale[n] + Scale[n]"])
def test_one_row_times_inexact_weights_gets_a_note_that_keeps_the_range_of_bf16(weight):
    text = kernel(
        "(X: bf16[M, K], W: u8[N, K], Zero: i8[N], Scale: f16[N]) -> (Y: bf16[M, N])",
        f"Y[m, n] = sum(k, X[m, k] * ({weight}))",
    )
    (note,) = xform.loads(text).compile(backend="numpy").slow_paths({"M": 1, "N": 64, "K": 64})
    assert "operands=bf16" in str(note)


def test_an_operand_whose_summed_axis_is_not_last_is_transposed_with_a_note():
    text = kernel("(A: i8[M, K], B: u8[K, N]) -> (C: i32[M, N])", "C[m, n] = sum(k, A[m, k] * B[k, n])")
    scheduled = Scheduled(text, "M=70 N=80 K=208", "sm_90")
    scheduled.check("sim")
    assert scheduled.counts()["wgmma"]
    assert any("transposed" in note for note in scheduled.plan.notes)


@pytest.mark.parametrize(
    ("name", "target", "sizes"),
    [
        ("matmul_fp8_blocks", "sm_90", {"M": 130, "N": 128, "K": 384}),
        ("matmul_int4", "sm_90", {"M": 13, "N": 72, "K": 2176}),
        ("attention_fp8", "sm_90", {"B": 1, "H": 1, "M": 70, "N": 144, "D": 64}),
        ("matmul_tf32", "gfx942", {"M": 40, "N": 24, "K": 36}),
    ],
)
def test_a_narrow_script_runs_in_the_simulator(name, target, sizes):
    words = [f"{size}={value}" for size, value in sizes.items()]
    script = name.removesuffix("_blocks")
    done = command("run", script, "--kernel", name, "--target", target, "--backend", "sim", "--size", *words)
    assert done.status == 0 and ": ok;" in done.out, done.out + done.err


def test_each_scaled_weight_may_be_rounded():
    text = kernel(
        "(X: f16[M, K], P: u8[N, K // 2], Scale: f16[N, K // 128]) -> (Y: f16[M, N])",
        "Y[m, n] = sum(k, X[m, k] * f16(((P[n, k // 2] >> 4 * (k % 2) & 15) - 8) * Scale[n, k // 128]))",
    )
    Scheduled(text, "M=5 N=40 K=512", "sm_80").check("sim")


@pytest.mark.parametrize(
    ("stored", "weight", "half"),
    [
        ("u8[N, K // 2]", "(P[n, k // 2] >> 4 * (k % 2) & 15) - 8", "f16"),
        ("i32[N, K // 8]", "(P[n, k // 8] >> 4 * (k % 8) & 15) - (Z[n, k // 64] & 127)", "bf16"),
        ("i8[N, K]", "P[n, k]", "bf16"),
    ],
)
def test_a_lane_takes_whole_words_of_weights(stored, weight, half):
    """The terms change their order, which must not change an exact sum, nor bring bank conflicts to the reads."""
    text = kernel(
        f"(X: {half}[M, K], P: {stored}, Z: u8[N, K // 64]) -> (Y: f32[M, N])",
        f"Y[m, n] = sum(k, X[m, k] * ({weight}))",
    )
    steps = ["tile Y m=16 n=128 on=blocks", "tile Y k=256", "stage X P at=Y.k", "tensorize Y warps=(1, 4)"]
    scheduled, rng = Scheduled(text, "M=13 N=136 K=576", "sm_90", steps, False), np.random.default_rng(0)
    x, p, z = scheduled.problem.arguments.values()
    x = rng.integers(-8, 8, x.shape).astype(x.dtype)
    p, z = (rng.integers(-(2**31), 2**31, each.shape).astype(each.dtype) for each in (p, z))
    n, k = np.ogrid[:136, :576]
    exact = x.astype(float) @ eval(weight, {"P": p.astype(int), "Z": z.astype(int), "n": n, "k": k}).T
    f = scheduled.script.compile(target="sm_90", backend="sim")
    counts = f.counts(x, p, z)
    assert (f(x, p, z) == exact).all()
    assert counts["mma.sync"] and counts["wavefronts"] and not counts["bank_conflicts"]


@pytest.mark.parametrize("terms", ["X[b, m, k] * {}", "{} * X[b, m, k]"])
def test_the_packed_weights_of_a_chosen_expert_are_copied_as_they_lie(terms):
    weight = "((P[Expert[b], n, k // 2] >> 4 * (k % 2) & 15) - 8) * Scale[Expert[b], n, k // 128]"
    text = kernel(
        "(X: f16[B, M, K], Expert: i32[B], P: u8[2, N, K // 2], Scale: f16[2, N, K // 128]) -> (Y: f16[B, M, N])",
        f"Y[b, m, n] = sum(k, {terms.format(weight)})",
    )
    scheduled = Scheduled(text, "B=2 M=5 N=72 K=640", "sm_90")
    scheduled.check("sim")
    assert scheduled.step("specialize-warps") and not any("P:shared" in note for note in scheduled.plan.notes)


def test_auto_rounds_no_operand_to_a_narrower_type():
    scheduled = Scheduled(kernel("(A: f32[M, K], B: f8e4m3[N, K]) -> (C: f32[M, N])", SUM), "M=64 N=64 K=64", "sm_90")
    assert not scheduled.step("tensorize")


@pytest.mark.parametrize(
    ("name", "sizes", "asking"),
    [
        ("matmul_tf32", "M=8192 N=8192 K=8192", "tensorize C operands=tf32"),
        ("matmul_tf32", "M=8192 N=8192 K=8192", "tensorize C operands=tf32 warps=(8, 1)"),
        ("attention_fp8", "B=2 H=16 M=8192 N=8192 D=128", "tensorize O operands=f8e4m3"),
    ],
)
def test_auto_reaches_the_tuned_code_once_the_rounding_is_asked_for(name, sizes, asking):
    script = xform.loads(f"{(SCRIPTS / f'{name}.xform').read_text()}schedule asks for {name} {{\n{asking}\nauto\n}}")
    asked, tuned = (
        script.compile(name, each, "sm_90", "numpy").source_for(sized(sizes)) for each in ("asks", "hopper")
    )
    assert asked == tuned


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_every_shared_exponent_is_an_exact_power_of_2(target):
    text = kernel("(E: u8[N]) -> (Y: f32[N])", "Y[n] = 2.0 ** (E[n] - 150)")
    compiled, exponents = xform.loads(text).compile(target=target, backend="sim"), np.arange(256, dtype=np.uint8)
    assert np.array_equal(compiled(exponents), np.ldexp(1.0, np.arange(256) - 150).astype(np.float32))


def test_bytes_for_fp8_are_told_to_be_viewed():
    compiled = xform.loads(kernel("(X: f8e4m3[N]) -> (Y: f32[N])", "Y[n] = X[n]")).compile(backend="numpy")
    with pytest.raises(xform.XformError, match=r"\.view them as float8_e4m3fn"):
        compiled(np.zeros(4, np.uint8))
    assert compiled(np.full(4, 0x38, np.uint8).view(E4M3)).tolist() == [1] * 4
