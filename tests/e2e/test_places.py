"""`argmax`, `argmin`, `topk` and `prod` against NumPy and Python's stable sort."""

import numpy as np
import pytest

import xform
from tests.e2e.test_scans import compiled
from xform.backends.numpy.values import NUMPY_TYPES
from xform.errors import XformError

SEARCHES = """kernel f(X: {0}[R, C], K: size) -> (Most: i64[R], Least: i32[R], Top: {0}[R, K], Place: i32[R, K]) {{
  Most[r] = argmax(c, X[r, c])
  Least[r] = argmin(c, X[r, c])
  Top, Place = topk(X, K)
}}"""
SPLIT = "tile Most c=64 on=blocks; tile Least c=48; tile Top_Place i0=2 i1=100 on=blocks; tile Top_Place i1=30"


def rows_with_ties(dtype, length=300):
    x = np.random.default_rng(0).integers(-4, 5, (6, length)).astype(NUMPY_TYPES[dtype])
    if x.dtype.kind in "fV":
        x[1, [200, 70, 250]] = np.nan, -np.nan, np.inf
        x[2], x[3], x[3, 1::3], x[4] = -np.inf, -0.0, 0.0, np.inf
        x[5] = 1 + np.arange(length) % 7 * 2.0**-52  # apart only in f64
    elif dtype != "bool":
        limits = np.iinfo(x.dtype)
        x[1, 100:], x[2], x[3], x[3, 150] = limits.max, limits.min, limits.max - 1, limits.max
    return x


def check_searches(f, x, count):
    most, least, top, place = f(x, count)
    wide = x.astype("f8") if x.dtype.kind in "fV" else x
    assert np.array_equal(most, wide.argmax(1)) and np.array_equal(least, wide.argmin(1))
    for row, found in zip(wide.tolist(), place.tolist(), strict=True):
        assert found == sorted(range(len(row)), key=lambda c: (0, 0) if row[c] != row[c] else (1, -row[c]))[:count]
    wanted, top = np.take_along_axis(wide, place, 1), top.astype(wide.dtype)
    np.testing.assert_array_equal(top, wanted)
    assert np.array_equal(np.signbit(top[top == 0] * 1.0), np.signbit(wanted[top == 0] * 1.0))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64", "i8", "i32", "i64", "bool"])
@pytest.mark.parametrize("steps", ["", SPLIT])
def test_nan_is_largest_and_the_first_of_equals_wins(dtype, steps):
    check_searches(compiled(SEARCHES.format(dtype), steps), rows_with_ties(dtype), 64 if steps else 5)


@pytest.mark.parametrize(
    ("dtype", "steps", "count", "route"),
    [("f32", "auto", 50, "sim:sm_90"), ("f64", SPLIT, 5, "sim:gfx942"), ("i64", "auto", 1, "sim:sm_80")],
)
def test_emitted_searches(dtype, steps, count, route):
    check_searches(compiled(SEARCHES.format(dtype), steps, route), rows_with_ties(dtype), count)


def test_several_indices_give_a_row_major_place():
    f = compiled("kernel f(X: f32[M, N]) -> (I: i64) { I = argmin((j, i), X[i, j]) }", "tile I i=2 j=3 on=blocks")
    x = np.random.default_rng(0).integers(0, 9, (7, 8)).astype("f4")
    assert f(x) == x.T.argmin()


@pytest.mark.parametrize("search", ["Top, Place = topk(S, 4)", "Place[m, j < 4] = argmax(n, S[m, n]) + 0 * j"])
@pytest.mark.parametrize("columns", [64, 3000])
def test_a_search_after_a_product_stores_no_scores(search, columns):
    statements = f"S[m, n] = sum(k, X[m, k] * W[n, k])\n{search}"
    f = compiled(f"kernel f(X: f16[M, K], W: f16[N, K]) -> (Place: i32[M, 4]) {{\n{statements}\n}}", "auto")
    x, w = (np.random.default_rng(rows).integers(-3, 4, (rows, 64)).astype("f2") for rows in (70, columns))
    order = np.argsort(-(x.astype("f8") @ w.T), 1, kind="stable")
    assert np.array_equal(f(x, w), order[:, :4] if "topk" in search else order[:, [0] * 4])
    assert "S" not in [buffer.name for buffer in f.plan(f.sizes(x, w)).buffers]
    assert "xf_mma" in f.source(x, w)


@pytest.mark.parametrize("steps", ["", "tile P c=4 on=blocks", "tile P c=4"])
def test_products(steps):
    kernel = "kernel f(X: {0}[R, C]) -> (P: {0}[R]) {{ P[r] = prod(c, 2 * where(c < 3, X[r, c], 1)) }}"
    x = np.arange(-14, 16).reshape(3, 10)
    for dtype in ("i64", "f32"):
        f, typed = compiled(kernel.format(dtype), steps), x.astype(NUMPY_TYPES[dtype])
        assert np.array_equal(f(typed), x[:, :3].prod(1) * 2**10)
        assert np.array_equal(f(typed[:, :0]), [1, 1, 1])


@pytest.mark.parametrize(
    ("shape", "count", "message"),
    [
        ((2, 0), 0, "argmax over c must not be empty"),
        ((2, 3), 4, "less the number that topk keeps"),
        ((2, 99), 65, "topk keeps at most 64"),
        ((1, 2**31 + 1), 1, r"argmax takes at most 2\*\*31 terms"),
    ],
)
def test_sizes_with_no_answer_are_refused(shape, count, message):
    with pytest.raises(XformError, match=message):
        compiled(SEARCHES.format("f32"), "")(np.broadcast_to(np.float32(0), shape), count)


def test_no_rows_and_no_ranks():
    f = compiled(SEARCHES.format("f32"), "auto")
    assert f(np.zeros((0, 9), "f4"), 3)[2].shape == (0, 3) and f(np.zeros((2, 9), "f4"), 0)[3].shape == (2, 0)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("V, I = sum(i, X[i])", "only topk defines several tensors"),
        ("V, I, J = topk(X, 2)", "topk gives two tensors"),
        ("V, V = topk(X, 2)", "different names"),
        ("I, V = topk(X, 2)", "declare it i32 or i64"),
        ("V, X = topk(X, 2)", "X is an input"),
        ("V, I = topk(X * 2, 2)", "a statement of its own"),
        ("V, I = topk(X, 3)", "different extents"),
        ("V = topk(X, 2)", "topk gives two tensors"),
        ("V[j] = 2 * topk(X, 2)", "two names on the left"),
    ],
)
def test_malformed_searches_are_refused(statement, message):
    with pytest.raises(XformError, match=message):
        xform.loads(f"kernel f(X: f32[N]) -> (V: f32[2], I: i32[2]) {{ {statement} }}")


@pytest.mark.parametrize(
    "steps",
    [
        "tile Top_Place rank=2",
        "tile Top_Place rank=128; tile Top_Place i1=16 rank=48",
        "split-axis Top_Place axis=rank into=(a, b) size=2",
    ],
)
def test_the_ranks_stay_together(steps):
    with pytest.raises(XformError, match="rank .*cannot be"):
        compiled(SEARCHES.format("f32"), steps)


def test_only_a_single_place_is_found_across_tiles_that_straddle_rows():
    kernel = "kernel f(X: f32[R, C]) -> (Place: i32[{}]) {{\n  T[i, j] = 2 * X[i, j]\n  {}\n}}"
    steps = "merge-axes T axes=(i, j) into=u; tile T u=32 on=blocks; fuse {} at=T.u"
    x = np.random.default_rng(0).integers(-4, 5, (10, 15)).astype("f4")
    most = compiled(kernel.format("R", "Place[r] = argmax(c, T[r, c])"), steps.format("Place"))
    assert np.array_equal(most(x), x.argmax(1))
    with pytest.raises(XformError, match="Top_Place would have to regroup the tiles of T"):
        compiled(kernel.format("R, 2", "Top, Place = topk(T, 2)"), steps.format("Top_Place"))
