"""Which of the PTX that xform writes has run in a kernel of Triton's."""

import json
import re
from pathlib import Path

# Spellings that the interpreter treats alike: a pattern, and what stands for it.
_ALIKE = (
    (r"(?<=m64n)\d+|(?<=tensor\.)\d|(?<=m8n8\.x)\d", "N"),  # a wgmma's width, a box's rank, a count of matrices
    (r"\.nc\b|\.L2::\d+B|\.c[ag]\b", ""),  # cache hints
    (r"^((?:ld|st)(?:\.volatile)?\.\w+)(\.v\d)?\.[bu]\d+$", r"\1"),  # the width of a plain load or store
    (r"^(barrier\.cluster\.\w+)\.aligned$", r"\1"),
)
# xform's forms that no kernel of the calibration has, each with what vouches for it instead.
EXCUSED = {
    "cp.async.bulk.tensor.Nd.shared::cluster.global.mbarrier::complete_tx::bytes": (
        "Triton says shared::cta for the same load, and its multicast has this form"
    ),
    "prefetch.tensormap": "a hint that changes no result, which Triton cannot emit; its address must hold a map",
    "st.volatile.global": "a plain store that the compiler may not drop or delay; Triton has only the load",
    "bar.arrive": "bar.sync without the wait; ping-pong, which uses it, has run on an H200",
    **{
        form.format(types): "Triton writes s8 for any byte; test_layouts.py checks it against CuTe's layouts"
        for form in (
            "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.{}.s32",
            "wgmma.mma_async.sync.aligned.m64nNk32.s32.{}",
        )
        for types in ("u8.u8", "u8.s8", "s8.u8")
    },
    "tanh.approx.f32": "NumPy's exact function, lane by lane; Triton's tanh is libdevice's, which does not use it",
}


def _family(form):
    for pattern, replacement in _ALIKE:
        form = re.sub(pattern, replacement, form)
    return form


CALIBRATED = set(map(_family, json.loads(Path(__file__).with_name("calibrated.json").read_text())))


def uncalibrated(forms):
    return sorted(set(map(_family, forms)) - CALIBRATED - EXCUSED.keys())
