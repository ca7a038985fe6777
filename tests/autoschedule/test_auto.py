"""Which scheduler takes what, how graphs are cut, and what `auto` promises of any choice."""

import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest

import xform
from tests.support.auto import ATTENTION, CHAIN, MATMUL, TARGETS, Scheduled, kernel
from xform.autoschedule.registry import SCHEDULERS
from xform.targets import target_named

ROWS = "(X: f16[R, C]) -> (Y: f16[R, C])"
BLOCK = kernel(
    "(X: f16[M, K], Wq: f16[H, K, D], Wk: f16[H, K, D], Wv: f16[H, K, D], Wo: f16[H, D, K]) -> (Y: f16[M, K])",
    "Z[m, k] = f16((X[m, k] - mean(j, X[m, j])) * rsqrt(variance(j, X[m, j]) + 1e-5) / 8)",
    *(f"{name}[h, m, d] = f16(sum(k, Z[m, k] * W{name[0].lower()}[h, k, d]))" for name in ("Q", "Keys", "V")),
    "S[h, m, n] = sum(d, Q[h, m, d] * Keys[h, n, d]) / 8",
    "P[h, m, n] = softmax(n, S[h, m, n])",
    "O[h, m, e] = f16(sum(n, P[h, m, n] * V[h, n, e]))",
    "Y[m, k] = X[m, k] + sum((h, e), O[h, m, e] * Wo[h, e, k])",
)
TAKEN = {
    "attention": (ATTENTION, "B=1 H=4 G=2 M=70 N=90 D=32 E=16"),
    "contraction": (MATMUL, "M=70 N=72 K=40"),
    "normalisation": (kernel(ROWS, "M[r] = max(c, X[r, c])", "Y[r, c] = X[r, c] - M[r]"), "R=9 C=100"),
    "reduction": (
        kernel(
            "(X: f32[R, C]) -> (Low: f32[R], Range: f32[R])",
            "Low[r] = min(c, X[r, c])",
            "High[r] = max(c, X[r, c])",
            "Range[r] = High[r] - Low[r]",
        ),
        "R=3 C=5000",
    ),
    "resize": (
        kernel("(X: f32[R, C]) -> (Y: f32[R + 4, C])", "E[r, c] = exp(X[r, c])", "Y = pad(E, (2, 2), (0, 0))"),
        "R=70 C=90",
    ),
    "transpose": (kernel("(X: f32[R, R]) -> (Y: f32[R, R])", "Y[i, j] = X[i, j] + X[j, i]"), "R=70"),
    "pointwise": (
        kernel("(X: f32[N], a: f32) -> (Y: f32[N], Z: f16[N])", "Y[i] = a * X[i]", "Z[i] = tanh(X[i])"),
        "N=5000",
    ),
}


def test_the_registry_is_in_its_documented_order():
    page = (Path(__file__).parents[2] / "docs" / "auto.md").read_text()
    documented = re.findall(r"^\*\*([\w ]+)\*\* takes", page, re.MULTILINE)
    assert [scheduler.name for scheduler in SCHEDULERS] == [name.lower() for name in documented]


@pytest.mark.parametrize(("name", "target"), list(zip(TAKEN, itertools.cycle(TARGETS))))
def test_each_scheduler_takes_its_kind_after_the_earlier_ones_give_reasons(name, target):
    scheduled = Scheduled(*TAKEN[name], target)
    assert f"the {name} scheduler takes" in scheduled.notes
    earlier = list(TAKEN)[: list(TAKEN).index(name)]
    assert [other for other in TAKEN if f"not {other}: " in scheduled.notes] == earlier
    assert len(scheduled.launches) == 1
    scheduled.check()


@pytest.mark.parametrize("name", TAKEN)
def test_the_printed_steps_replay_to_the_same_code_and_leave_nothing(name):
    scheduled = Scheduled(*TAKEN[name], "sm_90")
    again = Scheduled(*TAKEN[name], "sm_90", scheduled.steps)
    assert again.steps == scheduled.steps
    assert "auto found nothing left to schedule" in again.notes
    assert again.source == scheduled.source


@pytest.mark.parametrize("name", TAKEN)
def test_unknown_and_empty_sizes_are_no_obstacle(name):
    text, sizes = TAKEN[name]
    assert xform.loads(text).compile(backend="numpy").history().plain_steps
    Scheduled(text, " ".join([sizes.split("=")[0] + "=0", *sizes.split()[1:]])).check("numpy")


def test_a_transformer_block_is_cut_into_four_launches():
    scheduled = Scheduled(BLOCK, "M=70 K=64 H=2 D=32")
    assert scheduled.launches == ["Z", "Q", "O", "Y"]
    assert "no scheduler takes Z, Q, Keys" in scheduled.notes
    scheduled.check()


def test_a_cut_falls_on_the_narrow_tensor():
    scheduled = Scheduled(CHAIN, "M=70 K=64 N=72 E=264")
    assert "C would be computed again for each tile of Y's columns" in scheduled.notes
    assert [(b.name, b.dtype) for b in scheduled.nest.buffers if b.name in "CH"] == [("H", "f16")]
    scheduled.check()


def test_groups_that_would_need_each_other_stay_apart():
    text = kernel(
        "(A: f16[N, N]) -> (Y: f32[N, N])",
        "C[i, j] = sum(k, A[i, k] * A[k, j])",
        "Total = sum((i, j), C[i, j] ** 2)",
        "Y[i, j] = C[i, j] / sqrt(Total)",
    )
    scheduled = Scheduled(text, "N=300")
    assert scheduled.launches == ["C", "Y"]
    scheduled.check()


def test_few_long_rows_are_reduced_by_many_blocks():
    text = kernel("(X: f32[N]) -> (Y: f32[N])", "T = sum(i, X[i] ** 2)", "Y[i] = X[i] * rsqrt(T)")
    assert len(Scheduled(text, "N=1000").launches) == 1
    long = Scheduled(text, "N=300000")
    assert long.launches == ["T", "Y"] and "reduce=last" in long.step("tile T")
    long.check()


def test_a_gathered_producer_is_not_computed_by_every_block():
    text = kernel(
        "(X: f32[V, D], I: i32[R]) -> (E: f32[V, D], Y: f32[R, D])", "E[v, d] = exp(X[v, d])", "Y[r, d] = E[I[r], d]"
    )
    scheduled = Scheduled(text, "V=8 D=16 R=50")
    assert scheduled.launches == ["E", "Y"]
    scheduled.check()


def test_a_long_chain_of_elementwise_statements_is_one_launch():
    lines = [f"T{n + 1}[i] = tanh(T{n}[i]) + T{n}[i] / 4" for n in range(40)]
    scheduled = Scheduled(kernel("(T0: f32[N]) -> (T40: f32[N])", *lines), "N=100")
    assert len(scheduled.launches) == 1
    scheduled.check()


MATMUL_STEPS = ["tile C m=96 n=64 on=blocks", "tile C k=48", "stage A at=C.k", "tensorize C", "pipeline C.k depth=2"]
ATTENTION_STEPS = [
    "convert-to-online-attention O",
    "tile O b=1 h=1 m=64 on=blocks",
    "tile O n=48",
    "fuse S T at=O.n",
    "stage K at=O.n",
    "tensorize S",
]
HALF_WRITTEN = [
    *((*TAKEN["contraction"], MATMUL_STEPS[:count]) for count in range(1, 6)),
    *((*TAKEN["contraction"], [step]) for step in ("tile C k=16", "tile C m=32 n=32", "tensorize C warps=(2, 1)")),
    *((*TAKEN["attention"], ATTENTION_STEPS[:count]) for count in (1, 2, 4, 6)),
    (ATTENTION, "B=1 H=2 G=2 M=1 N=700 D=32 E=32", [ATTENTION_STEPS[0], "tile O b=1 h=1 n=256 on=blocks"]),
]


@pytest.mark.parametrize(("text", "sizes", "steps"), HALF_WRITTEN, ids=[steps[-1] for *_, steps in HALF_WRITTEN])
def test_written_steps_stay_and_the_rest_is_filled_in(text, sizes, steps):
    before, after = (Scheduled(text, sizes, "sm_90", steps, auto).history.program for auto in (False, True))
    for name, statement in before.statements.items():
        for loop in statement.loops:
            assert (loop.size, loop.blocks) == (after.loop(loop.name).size, after.loop(loop.name).blocks)
        for label, use in statement.matrix:
            completed = dict(after.statements[name].matrix)[label]
            assert completed == replace(use, warps=use.warps or completed.warps)
    assert set(before.stages) <= set(after.stages)
    assert {stage.tensor for stage in after.stages} == {parameter.name for parameter in after.kernel.parameters}
    assert all(after.statements[name].matrix for name in "CSO" if name in after.statements)
    assert any(loop.marks.depth > 1 for statement in after.statements.values() for loop in statement.loops)
    Scheduled(text, sizes, "sm_90", steps).check()


def test_a_launch_that_the_script_gave_to_the_epilogue_stays_there():
    text = MATMUL.replace("(C: f16", "(Y: f16").replace("}", "  Y[m, n] = relu(C[m, n])\n}")
    scheduled = Scheduled(text, "M=70 N=72 K=40", steps=["tile Y m=64 n=32 on=blocks"])
    assert scheduled.launches == ["Y"]
    assert scheduled.step("tensorize C")
    scheduled.check()


SCORES = "O[m, e] = sum(n, softmax(n, sum(d, Q[m, d] * K[n, d]) / 4) * {}V[n, e])"


@pytest.mark.parametrize(
    ("keys", "values", "weight", "wanted"),
    [
        ("f16", "f16", "", {"O:1": "f16", "O": "f16"}),
        ("bf16", "f16", "", {"O:1": "bf16", "O": "f16"}),
        ("f16", "f32", "", {"O:1": "f16"}),
        ("f32", "f16", "", {}),
        ("f16", "f16", "exp(n) * ", {"O:1": "f16"}),
    ],
)
def test_only_attention_weights_are_rounded_and_only_to_the_values_type(keys, values, weight, wanted):
    signature = f"(Q: {keys}[M, D], K: {keys}[N, D], V: {values}[N, D]) -> (O: f32[M, D])"
    scheduled = Scheduled(kernel(signature, SCORES.format(weight)), "M=20 N=30 D=16")
    assert {label: use.dtype for label, use in scheduled.history.program.statements["O"].matrix} == wanted
    scheduled.check()


@pytest.mark.parametrize("types", [("f32", "f32"), ("f16", "f32"), ("f16", "bf16"), ("f64", "f64"), ("i32", "i32")])
def test_a_product_of_wide_or_mixed_types_stays_off_the_tensor_cores(types):
    text = MATMUL.replace("A: f16", f"A: {types[0]}").replace("f16[K", f"{types[1]}[K").replace("C: f16", "C: f32")
    scheduled = Scheduled(text, "M=70 N=72 K=40")
    assert scheduled.step("stage A B")
    assert not scheduled.step("tensorize")
    scheduled.check()


def test_tiles_shrink_until_shared_memory_suffices():
    text = MATMUL.replace("f16", "f64").replace("B: f64[K, N]", "B: f64[K, N], S: f64[K, N], T: f64[M, K]")
    wide = Scheduled(text.replace("B[k, n]", "B[k, n] * S[k, n] * T[m, k]"), "M=4096 N=4096 K=4096", "gfx90a")
    assert wide.step("stage") and wide.plan.launches[0].shared_bytes <= 64 * 1024
    small_card = replace(target_named("sm_80"), shared_bytes=24 * 1024)
    cramped = xform.loads(ATTENTION).compile(target=small_card, backend="numpy")
    (launch,) = cramped.plan({"B": 4, "H": 16, "G": 16, "M": 4096, "N": 4096, "D": 128, "E": 128}).launches
    assert 0 < launch.shared_bytes <= 24 * 1024
