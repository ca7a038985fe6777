"""Unscheduled products and attention reach the tensor cores, with the tuned schedules."""

import itertools

import pytest

import xform
from tests.support.auto import ATTENTION, BEST_UNIT, CHAIN, MATMUL, TARGETS, Scheduled, kernel, sized
from xform.syntax import format_step

GATE = "(X: f16[M, K], A: f16[K, N], B: f16[K, N]) -> (Y: f16[M, N])"
HEADS = "B=1 H=2 G=1 M=70 N=90"
ONE_LAUNCH = {
    "transposed batch with an epilogue": (
        kernel(
            "(A: bf16[G, K, M], B: bf16[G, N, K], Bias: f32[N]) -> (Y: bf16[G, N, M])",
            "C[g, m, n] = sum(k, B[g, n, k] * A[g, k, m])",
            "Y[g, n, m] = relu(C[g, m, n] + Bias[n])",
        ),
        "G=2 M=72 N=40 K=72",
    ),
    "inline softmax, keys first, another axis order": (
        kernel(
            "(Q: f16[M, H, D], K: f16[N, H, D], V: f16[H, E, N]) -> (O: f16[M, H, E])",
            "O[m, h, e] = sum(n, V[h, e, n] * softmax(n, sum(d, K[n, h, d] * Q[m, h, d]) / 8))",
        ),
        "H=2 M=70 N=88 D=32 E=32",
    ),
    "chained": (CHAIN, "M=70 K=32 N=136 E=48"),
    "gated": (
        kernel(
            GATE,
            "G[m, n] = sum(k, X[m, k] * A[k, n])",
            "U[m, n] = sum(k, X[m, k] * B[k, n])",
            "Y[m, n] = gelu(G[m, n]) * U[m, n]",
        ),
        "M=70 N=72 K=72",
    ),
    "convolution": (
        kernel(
            "(X: f16[N, C, H, W], F: f16[O, C, 3, 3]) -> (Y: f16[N, O, H, W])",
            "Z = pad(X, (0, 0), (0, 0), (1, 1), (1, 1))",
            "Y[n, o, h, w] = sum((c, r, s), Z[n, c, h + r, w + s] * F[o, c, r, s])",
        ),
        "N=2 C=16 H=5 W=6 O=24",
    ),
    "bias, mask, cap and logsumexp": (
        kernel(
            "(Q: f16[M, D], K: f16[N, D], V: f16[N, D], Bias: f16[M, N], Keep: bool[N]) -> (O: f16[M, D], L: f32[M])",
            "S[m, n] = where(Keep[n], 5 * tanh(sum(d, Q[m, d] * K[n, d]) / 20) + Bias[m, n], -inf)",
            "O[m, e] = sum(n, softmax(n, S[m, n]) * V[n, e])",
            "L[m] = logsumexp(n, S[m, n])",
        ),
        "M=70 N=90 D=32",
    ),
    "odd head": (ATTENTION, f"{HEADS} D=33 E=7"),
    "huge head": (ATTENTION, f"{HEADS} D=576 E=512"),
    "softmax of a narrow product": (
        kernel(GATE, "S[m, n] = sum(k, X[m, k] * A[k, n]) / 8", "Y[m, n] = softmax(n, S[m, n])"),
        "M=70 N=40 K=72",
    ),
    "largest score": (
        kernel("(A: f16[M, K], B: f16[N, K]) -> (Y: f32[M])", "Y[m] = max(n, sum(k, A[m, k] * B[n, k]))"),
        "M=70 N=200 K=32",
    ),
    "sums of different lengths": (
        kernel(
            "(A: f16[M, K], B: f16[K, N], X: f16[M, J], W: f16[J, N]) -> (Y: f16[M, N])",
            "C[m, n] = sum(k, A[m, k] * B[k, n])",
            "D[m, n] = sum(j, X[m, j] * W[j, n])",
            "Y[m, n] = C[m, n] + D[m, n]",
        ),
        "M=70 N=72 K=72 J=16",
    ),
}


@pytest.mark.parametrize(("name", "target"), list(zip(ONE_LAUNCH, itertools.cycle(("sm_80", "sm_90", "gfx942")))))
def test_one_launch_on_the_best_tensor_cores(name, target):
    scheduled = Scheduled(*ONE_LAUNCH[name], target)
    scheduled.check("sim")
    counts = scheduled.counts()
    # A mask that is read from memory has a small launch of its own, which finds the tiles to skip.
    tables = [launch for launch in scheduled.plan.launches if "_range_" in launch.name]
    assert counts["launches"] - len(tables) == 1 and len(tables) <= ("mask" in name)
    assert counts[BEST_UNIT[target]] > 0
    notes = [note for note in scheduled.plan.notes if not note.startswith("O:range")]
    assert not [note for note in notes if "spills" in note or "changes layout" in note]


def test_a_gate_loads_its_shared_operand_once():
    scheduled = Scheduled(*ONE_LAUNCH["gated"])
    assert {"fuse U at=G.k", "stage X A B at=G.k"} <= set(scheduled.steps)


def test_queries_that_are_packed_with_the_keys_are_copied_once():
    text = kernel(
        "(X: f16[M, 3, D]) -> (O: f16[M, D])",
        "O[m, e] = sum(n, softmax(n, sum(d, X[m, 0, d] * X[n, 1, d]) / 8) * X[n, 2, e])",
    )
    scheduled = Scheduled(text, "M=130 D=32")
    (launch,) = scheduled.nest.launches
    assert sum(buffer.space == "shared" for buffer in launch.buffers) == 1
    scheduled.check("sim")


def test_decoding_merges_the_heads_of_a_group_and_splits_the_keys():
    scheduled = Scheduled(ATTENTION, "B=1 H=8 G=2 M=2 N=2100 D=16 E=16")
    assert scheduled.step("merge-axes") == "merge-axes O S axes=(inner, m) into=rows"
    assert scheduled.launches == ["O", "O:merge"]
    scheduled.check()


def test_a_cache_that_grows_is_not_compiled_for_again():
    compiled = xform.loads(ATTENTION).compile(target="sm_80", backend="numpy")
    sizes = sized("B=4 H=32 G=8 M=1 D=64 E=64")
    assert len({compiled.source_for(sizes | {"N": keys}) for keys in (30001, 30002, 30100)}) == 1


def test_only_a_deep_product_with_few_tiles_is_split():
    assert Scheduled(MATMUL, "M=20 N=24 K=500").launches == ["C"]
    deep = Scheduled(MATMUL, "M=20 N=24 K=2304")
    assert deep.step("tile C k=512") and deep.launches[0] == "C"
    deep.check()


def test_a_product_that_is_always_empty_still_has_sums():
    text = kernel(
        "(X: f16[B, 0, K], W: f16[N, K]) -> (Y: f16[B, 0, N], Total: f32[B])",
        "Y[b, s, n] = sum(k, X[b, s, k] * W[n, k])",
        "Flat = reshape(Y, (B, 0 * N))",
        "Total[b] = sum(i, Flat[b, i])",
    )
    Scheduled(text, "B=5 K=64 N=72").check()


def test_short_rows_of_a_batch_are_merged():
    text = kernel("(X: f16[B, S, K], W: f16[N, K]) -> (Y: f16[B, S, N])", "Y[b, s, n] = sum(k, X[b, s, k] * W[n, k])")
    assert not Scheduled(text, "B=5 S=256 K=64 N=72").step("merge-axes")
    short = Scheduled(text, "B=5 S=3 K=64 N=72")
    assert short.step("merge-axes Y axes=(b, s)")
    short.check()


TUNED = [
    *(("matmul", "M=8192 N=8192 K=8192", target) for target in TARGETS),
    *(("attention", "B=4 H=16 M=4096 N=4096 D=128", target) for target in ("sm_80", "sm_90", "gfx942")),
    ("attention_causal", "B=4 H=16 M=4096 N=4096 D=128", "sm_90"),
    ("attention_softcap_window", "B=2 H=32 G=8 M=8192 N=8192 D=128 W=1024", "sm_90"),
    ("matmul_bias_gelu", "M=8192 N=4096 K=1024", "sm_90"),
    ("matmul_moments", "G=16 M=320 N=4096 K=320", "sm_90"),
    *(("matmul_int8", "M=8192 N=8192 K=8192", target) for target in ("sm_80", "sm_90", "gfx942")),
    *(("matmul_fp8", "M=8192 N=8192 K=8192", target) for target in ("sm_80", "sm_90")),
    ("rmsnorm_fp8", "R=16384 C=4096", "sm_90"),
    ("matmul_fp8:matmul_fp8_blocks", "M=8192 N=8192 K=8192", "sm_90"),
    *(("matmul_int4", "M=16 N=14336 K=4096", target) for target in ("sm_80", "sm_90", "gfx942")),
    ("swiglu", "M=4096 N=4096 K=4096", "sm_90"),
    ("rope", "B=2 H=32 S=8192 D=128", "sm_90"),
    ("softmax", "R=16384 C=8192", "sm_90"),
    ("layernorm", "R=32768 C=4096", "sm_90"),
    ("cross_entropy", "T=8192 V=32000", "sm_90"),
]


@pytest.mark.parametrize(("name", "sizes", "target"), TUNED)
def test_auto_takes_the_steps_of_the_tuned_script(name, sizes, target):
    """If a script is tuned further, change xform/autoschedule/table.py with it."""

    def steps(schedule):
        script, _, chosen = name.partition(":")
        history = xform.load(script).compile(chosen or script, schedule, target, "numpy").history(sized(sizes))
        texts = (format_step(step) for step in history.plain_steps if step.name not in ("fuse", "approximate"))
        texts = (text.replace("operands=T", "operands=f16") for text in texts)
        return sorted(text.replace("reverse=O.", "reverse=").replace(" policy=ck-v3", "") for text in texts)

    assert steps("auto") == steps(None)
