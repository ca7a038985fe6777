"""xform's real PTX, through its real launch code. The judge's command runs more orders and sizes than these."""

from pathlib import Path

import numpy as np
import pytest

from tests.fuzz import programs
from tests.support import steps
from tests.witness.card import CARDS, IN_ORDER, SHUFFLED, plugged_in
from tests.witness.forms import CALIBRATED, EXCUSED, uncalibrated
from tests.witness.judge import BUNDLED, cases, main
from xform.api.compiled import CompiledKernel
from xform.errors import XformError

SMALLER = {
    "attention_backward": {"M": 72, "N": 200},
    "conv_moments": {"N": 1, "H": 3},
    "attention_softcap_window": {"H": 1},
}
TUNED = [case for name in BUNDLED for case in cases(name, SMALLER.get(name))]


def assert_calibrated(forms):
    assert not uncalibrated(forms), "give it a case in calibrate.py; docs/witness.md says how"


def is_bf16(case):
    return case.test.types.get("T") == "bf16"


# In bf16 these differ from their other instances by the same instructions as matmul and attention do.
NOT_IN_BF16 = {case.test.kernel for case in TUNED if not is_bf16(case)} - {"matmul", "attention"}


@pytest.mark.parametrize("case", [c for c in TUNED if not (is_bf16(c) and c.test.kernel in NOT_IN_BF16)], ids=str)
def test_a_tuned_script_agrees_with_numpy(case):
    in_order = (case.target == "sm_90") != is_bf16(case)
    error, forms = case.run(IN_ORDER if in_order else SHUFFLED)
    assert error <= 1
    assert_calibrated(forms)


@pytest.mark.parametrize("target", CARDS)
def test_random_programs_agree_with_the_reference(target):
    launches = 0
    for seed in range(30_000, 30_003):
        case = programs.random_case(seed + 3 * list(CARDS).index(target), target)
        with plugged_in(target, SHUFFLED) as card:
            try:
                programs.check(case, "gpu")
            except XformError as error:
                assert programs.is_refusal(error), case.script
        launches += len(card.launches)
        assert_calibrated(card.forms)
    assert launches


@pytest.mark.parametrize(
    ("split", "loop", "tiles", "blocks"),
    [("", "C.k", "; persist C tiles=stream-k", 2), ("k=64 reduce=last", "C.k.2", "", 3 * 3)],
    ids=["stream-k", "reduce=last"],
)
def test_blocks_share_a_sum_in_any_order(split, loop, tiles, blocks):
    """The card holds two blocks, so stream-K cuts the third tile in two."""
    tiled = f"tile C m=64 n=32 on=blocks {split}; tile C k=16; stage A B at={loop}; tensorize C warps=(4, 1)"
    schedule = f"{tiled}; pipeline {loop} depth=2; specialize-warps C{tiles}"
    with plugged_in("sm_90", SHUFFLED) as card:
        steps.check(steps.MATMUL, schedule, {"M": 40, "N": 88, "K": 136}, backend="gpu")
    assert [launch.blocks for launch in card.launches] == [blocks]
    assert "atom.global.gpu.acq_rel.add.u32" in card.forms
    assert_calibrated(card.forms)


@pytest.mark.parametrize("target", CARDS)
@pytest.mark.parametrize("types", ["u8.u8", "u8.s8", "s8.u8"])
def test_unsigned_bytes_multiply_exactly(types, target):
    first, second = types.replace("s", "i").split(".")
    text = steps.kernel(
        f"(A: {first}[M, K], B: {second}[N, K]) -> (C: i32[M, N])", "C[m, n] = sum(k, A[m, k] * B[n, k])"
    )
    schedule = "tile C m=64 n=16 on=blocks; tile C k=32; stage A B at=C.k; tensorize C warps=(4, 1)"
    a, b = np.random.default_rng(0).integers(256, size=(2, 16, 32))
    given = {"A": a.astype(f"{first[0]}1"), "B": b.astype(f"{second[0]}1")}
    with plugged_in(target) as card:
        compiled = CompiledKernel(*steps.parsed(text, schedule), target, "gpu")
        np.testing.assert_array_equal(compiled(**given), given["A"].astype(int) @ given["B"].T)
    assert any(types in form and form.startswith("wgmma" if target == "sm_90" else "mma") for form in card.forms)
    assert_calibrated(card.forms)


def test_the_command_runs_the_steps_for_production_sizes(capsys):
    models = str(Path(__file__).with_name("models.xform"))
    words = ["--only", "^prefill auto sm_90 .*D=32", "--sizes", "B=1,H=2,G=1", "--tuned-for", "B=2,S=4096,H=32,G=8"]
    assert main([models, *words]) == 0
    assert "1 of 1 agree" in capsys.readouterr().out


def test_a_producer_gathers_a_convolution(capsys):
    models = str(Path(__file__).with_name("models.xform"))
    words = ["--only", "^conv auto sm_90", "--sizes", "N=1,H=3,W=8,C=64", "--tuned-for", "N=32,H=56,W=56,C=128,K=128"]
    assert main([models, *words]) == 0
    assert "1 of 1 agree" in capsys.readouterr().out


def test_an_instruction_that_triton_never_ran_is_reported():
    case = next(cases("softmax"))
    line = "// begin inline asm\n{ .reg .b32 spare; popc.b32 spare, 1; }\n// end inline asm\n\tret;"
    _, forms = case.run(IN_ORDER, edit=lambda text: text.replace("ret;", line))
    assert uncalibrated(forms) == ["popc.b32"]


def test_no_excuse_outlives_its_calibration():
    assert not CALIBRATED & EXCUSED.keys()
