"""The effects of the instruction wrappers that a thread program calls. docs/intrinsics.md gives their signatures."""

from dataclasses import dataclass

from xform.ir.dtypes import DTYPES, FP8, HALVES
from xform.ir.reducers import REDUCERS
from xform.targets import TARGETS


@dataclass(frozen=True)
class Intrinsic:
    kind: str = ""  # its class among AMD's scheduling masks, on every target; none if it is not counted
    operand: int | None = None  # the argument that names the memory it reaches, or an MMA's accumulator
    typed_by: int = 0  # the argument whose elements it moves
    item_bytes: int | None = None  # of what its width counts, if that is not those elements
    branches: bool = False  # unless its condition is known; a load chooses its address instead
    wants_all_registers: bool = False  # its kernel should not trade registers for occupancy


_MMA = Intrinsic("mfma", 0, item_bytes=0, wants_all_registers=True)
_ROWS = [row for target in TARGETS.values() for row in target.matrix_instructions]

INTRINSICS = {
    "xf_load": Intrinsic("vmem_read", 2),
    "xf_store": Intrinsic("vmem_write", 2, branches=True),
    "xf_load_shared": Intrinsic("ds_read", 2),
    "xf_store_shared": Intrinsic("ds_write", 2, branches=True),
    "xf_read": Intrinsic("vmem_read", 0),
    "xf_receive": Intrinsic("vmem_read", 0, branches=True),
    "xf_post": Intrinsic("vmem_write", 0, branches=True),
    "xf_read_shared": Intrinsic("ds_read", 0),
    "xf_ldmatrix": Intrinsic("ds_read", 2, item_bytes=4),
    "xf_ldmatrix_words": Intrinsic("ds_read", 2, item_bytes=4),
    "xf_stmatrix": Intrinsic("ds_write", 2, item_bytes=4),
    "xf_copy_async": Intrinsic("vmem_read", 2, typed_by=2),
    "xf_tma_load": Intrinsic("vmem_read", 0, item_bytes=0),
    "xf_tma_multicast": Intrinsic("vmem_read", 0, item_bytes=0),
    "xf_tma_store": Intrinsic("vmem_write", 0, item_bytes=0),
    "xf_ticket": Intrinsic("vmem_write", 0, branches=True),
    "xf_shuffle_xor": Intrinsic("shuffle"),
    "xf_regroup_bytes": Intrinsic("shuffle"),
    **dict.fromkeys(("xf_pair", "xf_pick", "xf_and_or", "xf_byte_fields", "xf_f16x2_to_bf16x2"), Intrinsic("valu")),
    **{f"xf_fma_{half}x2": Intrinsic("valu") for half in HALVES},
    **{f"xf_{dtype}_to_f16x2": Intrinsic("valu") for dtype in FP8},
    "xf_grow_registers": Intrinsic(wants_all_registers=True),
    "xf_shrink_registers": Intrinsic(wants_all_registers=True),
    **{f"xf_{verb}_{dtype}": Intrinsic("valu") for verb in ("to", "from", "pack") for dtype in DTYPES},
    **{name: Intrinsic("vmem_write", 0, branches=True) for r in REDUCERS.values() if (name := r.combiner.atomic)},
    **{row.wrapper + form: _MMA for row in _ROWS for form in (("_ss", "_rs") if row.asynchronous else ("",))},
}


def intrinsic(name: str) -> Intrinsic:
    """A wrapper that the table lacks has no effect that a pass needs to know of."""
    return INTRINSICS.get(name) or Intrinsic()
