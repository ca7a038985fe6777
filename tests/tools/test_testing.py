"""xform test, its tolerances, and the pytest plugin."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.tools import (
    DOUBLE,
    KERNEL,
    MATMUL,
    STEPS,
    TEST,
    in_a_process,
    needs_sim,
    scheduled,
    with_a_card,
    write,
    xform,
)
from xform import loads
from xform.backends.numpy.values import rounded
from xform.emit import source
from xform.interpreter import STEPS as REGISTRY
from xform.ir.expr import Const, op
from xform.tools.compare import agree, compare
from xform.tools.problem import Problem

pytestmark = pytest.mark.usefixtures("scratch")
NUMPY = ("--backend", "numpy")


def results(*words):
    done = xform("test", *words, "--json")
    return done.status, json.loads(done.out, parse_constant=pytest.fail)["results"]


def test_every_schedule_runs_on_each_of_its_targets():
    write("in/a.xform", MATMUL + "schedule amd for matmul on gfx90a, gfx942 { tile C k=8 }")
    write("in/deep/b.xform", DOUBLE + "test double(N=3)\ntest double(N=0)")
    write("in/library.xform", KERNEL)
    status, found = results("in", *NUMPY)
    runs = [(each["kernel"], each["schedule"]) for each in found]
    assert status == 0 and runs == [("matmul", "s"), *[("matmul", "amd")] * 2, *[("double", "auto")] * 2]
    assert [each["target"] for each in found[1:3]] == ["gfx90a", "gfx942"]
    assert [each["schedule"] for each in results("in/a.xform", "--target", "gfx942", *NUMPY)[1]] == ["s", "amd"]
    assert [each["sizes"] for each in results("in", "--kernel", "double", "--size", "N=7", *NUMPY)[1]] == [{"N": 7}] * 2


@pytest.mark.parametrize("broken", range(len(STEPS)))
def test_the_first_wrong_step_is_named(monkeypatch, broken):
    step = REGISTRY[STEPS[broken].split()[0]]

    def off_by_a_half(request):
        program = step.apply(request)
        if request.call.position.line != 7 + broken:
            return program
        statement = program.statements["C"]
        product = statement.value.with_children((op("mul", *statement.value.body.children()),))
        return program.with_statements(replace(statement, value=op("add", product, Const(0.5, "f32"))))

    monkeypatch.setitem(REGISTRY, step.name, replace(step, apply=off_by_a_half))
    done = xform("test", write("m.xform", MATMUL), *NUMPY)
    assert (
        done.status == 1 and f"first differs after step {broken + 1}: {STEPS[broken]} (line {7 + broken})" in done.out
    )


@needs_sim
@pytest.mark.parametrize(
    ("old", "new", "says"), [("2.0f", "3.0f", "worst element"), ("xf_block()", "xf_block() + 1", "NaN")]
)
def test_lowering_is_blamed_when_the_nest_is_right(monkeypatch, old, new, says):
    emit = source.emit

    def miscompiled(plan):
        text = emit(plan)
        at = text.rindex("XF_KERNEL(")
        return text[:at] + text[at:].replace(old, new) if plan.launches[0].blocks.evaluate({"N": 64}) > 1 else text

    monkeypatch.setattr(source, "emit", miscompiled)
    write("d.xform", scheduled("tile Y i=16 on=blocks", kernel=DOUBLE) + "test double(N=64)")
    status, (found,) = results("d.xform", "--backend", "sim")
    assert status == 1 and found["blame"] == {"culprit": "lowering", "number": 1, "step": "tile Y i=16 on=blocks"}
    assert "lowering is at fault" in found["message"] and says in found["message"]


def test_where_mismatches_lie_and_nan_disagreements():
    changes = "c[32:, 4:8] += 1; c[35, 5] += 9; c[33, 20] = float('nan')"
    write("tests/ref.py", f"def f(a, b): print('noise'); c = a @ b; {changes}; return c")
    write("tests/m.xform", MATMUL.rstrip() + ' reference="ref.py:f"')
    status, (found,) = results("tests", *NUMPY)
    (output,) = found["outputs"]
    assert status == 1 and found["blame"]["culprit"] == "kernel" and output["mismatches"] == 33
    assert output["worst"]["index"] == [35, 5] and output["where"] == {"m": "32..39 (of 40)", "n": "4..7, 20 (of 48)"}
    assert (output["missing_nans"], output["unexpected_nans"], output["first_nan"]["expected"]) == (1, 0, "nan")
    text = xform("test", "tests", *NUMPY).out
    assert all(
        part in text for part in ("FAIL", "worst element: C[35, 5]", "m = 32..39", "NaN disagreements", "1 failed")
    )


def test_references_get_floats_as_f64_and_inputs_are_seeded():
    kernel = "kernel k(X: f16[N], I: i32[N], s: f32, W: size) -> (Y: f32[N], J: i64[N]) {\n"
    kernel += " Y[i] = X[i] * s + W\n J[i] = I[i] + 1\n}\n"
    write("helper.py", "ONE = 1")
    checks = "assert (x.dtype, i.dtype, s, w) == ('f8', 'i4', 0.5, 3) and set(i) == set(range(8))"
    write(
        "ref.py",
        f"from helper import ONE\ndef f(x, i, s, w):\n {checks}\n print(x[0])\n x *= s\n return x + w, i + ONE",
    )
    write("k.xform", kernel + "".join(f'test k(N=200, s=0.5, W=3) reference="ref.py:f" seed={n}\n' for n in (1, 1, 2)))
    done = xform("test", "k.xform", *NUMPY)
    first, same, other = done.err.split()
    assert done.status == 0 and first == same != other


def test_inputs_and_outputs_from_files():
    x = np.array([1, np.inf, np.nan], "f4")
    np.savez("io.npz", X=x, Y=2 * x)
    np.savez("wrong.npz", Y=-2 * x)
    write("d.xform", DOUBLE + "".join(f'test double inputs="io.npz" expect="{n}.npz"\n' for n in ("io", "wrong")))
    status, (right, wrong) = results("d.xform", *NUMPY)
    assert (status, right["status"], wrong["outputs"][0]["mismatches"]) == (1, "passed", 2)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ('reference="ref.py"', 'written "file.py:function"'),
        ('reference="none.py:f"', "no such file"),
        ('reference="ref.py:rasies"', "did you mean 'raises'"),
        ('reference="ref.py:raises"', "ZeroDivisionError on line 1"),
        ('reference="ref.py:short"', "Y has shape (4,), but ref.py:short gives (1,)"),
        ('reference="ref.py:two"', "gives 2 output"),
        ('reference="ref.py:nothing"', "NoneType"),
        ('reference="syntax.py:f"', "SyntaxError"),
        ('expect="none.npz"', "cannot read"),
    ],
)
def test_a_fault_in_a_test_is_located_and_stops_no_other(options, says):
    write("ref.py", "def raises(x): 1 / 0\ndef short(x): return x[:1]\ndef two(x): return x, x\ndef nothing(x): pass")
    write("syntax.py", "def f(")
    done = xform("test", write("d.xform", f"{DOUBLE}test double(N=4) {options}\ntest double(N=4)"), *NUMPY)
    assert done.status == 2 and "d.xform:4:1: " in done.out and says in done.out and "1 passed" in done.out


def test_nothing_to_test_is_not_a_pass():
    assert "no tests in" in xform("test", write("bare.xform", KERNEL)).err
    write("m.xform", MATMUL)
    assert all(xform("test", "m.xform", *words).status == 2 for words in (["--kernel", "x"], ["--schedule", "x"]))
    write("broken.xform", "kernel (")
    done = xform("test", ".", *NUMPY)
    assert done.status == 2 and "broken.xform:1:" in done.err and "1 passed" in done.out


def test_the_sweep_tries_tile_edges_and_depths():
    write("m.xform", scheduled(*STEPS[:-1], "pipeline C.k depth=3") + TEST)
    status, found = results("m.xform", "--sweep", *NUMPY)
    tried = {name: {each["sizes"][name] for each in found} for name in "MNK"}
    assert status == 0 and tried["M"] & tried["N"] >= {1, 31, 32, 33, 64, 65}
    assert tried["K"] >= {1, 15, 16, 17, 32, 33, 47, 48, 49, 64, 65}


def test_the_sweep_solves_for_a_size_inside_an_extent():
    kernel = "kernel k(X: f32[N]) -> (Y: f32[N - 2]) {\n Y[i] = X[i + 2]\n}\n"
    _, found = results(write("k.xform", scheduled("tile Y i=8", kernel=kernel) + "test k(N=5)"), "--sweep", *NUMPY)
    assert {each["sizes"]["N"] for each in found} >= {3, 9, 10, 11}


def judged(text, sizes, changed=lambda arguments: None):
    """Whether the result passes when the kernel gets changed arguments, and the reference the true ones."""
    script = loads(text + f"\ntest k({sizes})")
    compiled = script.compile(backend="numpy")
    problem = Problem(compiled.kernel, script.file.tests[0], Path())
    arguments = {name: array.copy() for name, array in problem.arguments.items()}
    changed(arguments)
    return agree(compare(problem, compiled.nest(problem.sizes), problem.results(lambda *_: compiled(**arguments))))


def product(inputs, output, *steps):
    kernel = f"kernel k(A: {inputs}[M, K], X: {inputs}[K, N]) -> (C: {output}[M, N])"
    kernel += " {\n C[m, n] = sum(k, A[m, k] * X[k, n])\n}"
    return scheduled("tile C m=16 n=16 on=blocks", "tile C k=512", *steps, kernel=kernel)


def attention(half):
    kernel = f"""kernel k(Q: {half}[M, D], K: {half}[N, D], X: {half}[N, D]) -> (O: {half}[M, D]) {{
      S[m, n] = where(n <= m * 64, sum(d, Q[m, d] * K[n, d]) / sqrt(D), -inf)
      P[m, n] = softmax(n, S[m, n])
      O[m, e] = sum(n, P[m, n] * X[n, e])
    }}"""
    steps = (
        "convert-to-online-attention O",
        "tile O n=256",
        "fuse S at=O.n",
        "decompose O",
        f"tensorize O operands={half}",
    )
    return scheduled(*steps, kernel=kernel)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        *((product(dtype, dtype), "M=16, N=16, K=8192") for dtype in ("f16", "bf16", "f32", "f64")),
        *((product("f32", "f32", f"tensorize C operands={half}"), "M=16, N=16, K=4096") for half in ("f16", "bf16")),
        *((attention(half), "M=64, N=4096, D=32") for half in ("f16", "bf16")),
        ("kernel k(X: f16[N]) -> (Y: f16) {\n Y = sum(i, abs(X[i]))\n}", "N=2048"),
        ("kernel k(X: f32[N]) -> (Y: f32) {\n Y = mean(i, X[i] ** 2)\n}", "N=16384"),
    ],
)
def test_default_tolerances_pass_rounding_and_fail_one_dropped_tile(text, sizes):
    assert judged(text, sizes)
    assert not judged(text, sizes, lambda arguments: arguments["X"][1024:1040].fill(0))


@pytest.mark.parametrize("field", ["P[k // 8] >> 4 * (k % 8) & 15", "P[k // 8] << 60 - 4 * (k % 8) >> 60"])
def test_every_field_of_a_random_word_is_tested(field):
    text = f"kernel k(P: i32[N]) -> (Y: i32[8 * N]) {{\n Y[k] = {field}\n}}"
    assert judged(text, "N=20")
    assert not judged(text, "N=20", lambda arguments: np.bitwise_and(arguments["P"], 0x7FFFFFFF, out=arguments["P"]))


def test_a_random_word_that_is_also_a_subscript_stays_small():
    text = "kernel k(P: i32[N], X: f32[8]) -> (Y: f32[N]) {\n Y[n] = X[P[n]] * (P[n] >> 1 & 1)\n}"
    assert not judged(text, "N=50", lambda arguments: arguments["X"].fill(0))


@pytest.mark.parametrize("scale", ["exp2(E[k] - 127)", "2.0 ** (E[k] - 127)"])
def test_random_exponents_let_every_term_count(scale):
    text = f"kernel k(X: f32[K], E: u8[K]) -> (Y: f32) {{\n Y = sum(k, abs(X[k]) * {scale})\n}}"
    assert judged(text, "K=16")
    assert not any(judged(text, "K=16", lambda arguments, at=at: arguments["E"].put(at, 0)) for at in range(16))


def test_one_output_that_cancels_still_passes_its_rounding():
    text = product("f32", "f32", "tensorize C operands=bf16")
    assert all(judged(text, f"M=1, N=1, K=64) seed=({seed}") for seed in range(40))


def test_sums_that_cancel_for_every_input_pass_their_rounding():
    text = "kernel k(X: f32[N]) -> (Y: f32) {\n A = sum(n, X[n])\n B = sum(n, X[n])\n Y = A - B\n}"
    script = loads(f"{text}\ntest k(N=50)")
    compiled = script.compile(backend="numpy")
    problem = Problem(compiled.kernel, script.file.tests[0], Path())
    total, nest = problem.arguments["X"].sum(), compiled.nest(problem.sizes)
    assert agree(compare(problem, nest, {"Y": np.array(np.spacing(total))}))
    assert not agree(compare(problem, nest, {"Y": np.array(total * 1e-5)}))


def test_rounding_that_the_schedule_did_not_ask_for_fails():
    def narrowed(arguments):
        arguments["X"][...] = rounded(arguments["X"], "f16")

    assert not judged(product("f32", "f32"), "M=16, N=16, K=512", narrowed)


def test_given_tolerances_replace_the_defaults():
    write("m.xform", f"{KERNEL}{TEST} rtol=1e-6\n{TEST} rtol=0 atol=0\n{TEST} rtol=0 atol=1")
    assert [each["status"] for each in results("m.xform", *NUMPY)[1]] == ["failed", "failed", "passed"]


def test_on_a_gpu_other_targets_are_skipped():
    write("d.xform", scheduled("tile Y i=64 on=blocks", kernel=DOUBLE, on="on sm_80, gfx942 ") + "test double(N=1024)")
    done = in_a_process("test", "d.xform", "--backend", "gpu", env=with_a_card())
    assert done.status == 0 and "cannot run gfx942" in done.out and "1 passed, 0 failed, 1 skipped" in done.out


def test_pytest_collects_scripts():
    write("good.xform", MATMUL)
    write("ref.py", "def f(x): return x")
    write("wrong.xform", DOUBLE + 'test double(N=4) reference="ref.py:f"')
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "--xform-backend=numpy",
        "--xform-target=sm_80",
        "-p",
        "no:hypothesispytest",
    ]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert "good.xform::matmul[s-sm_80-M=40-N=48-K=56] PASSED" in out
    assert "1 failed, 1 passed" in out and "worst element: Y[" in out


@pytest.mark.parametrize("module", ["factor", "parts.factor"])
def test_references_in_two_folders_import_their_own_neighbours(module):
    for factor in "23":
        write(f"by{factor}/{module.replace('.', '/')}.py", f"c = {factor}")
        write(f"by{factor}/ref.py", f"from {module} import c\ndef f(x): return c * x")
        write(f"by{factor}/a.xform", DOUBLE.replace("2 *", f"{factor} *") + 'test double(N=4) reference="ref.py:f"')
    assert "2 passed, 0 failed" in xform("test", ".", "--backend", "numpy").out
