"""Adapts the table's tiles, which are for 16-bit operands, to products of other types and to unpacked weights."""

import math
from dataclasses import replace

from xform.autoschedule import table
from xform.autoschedule.group import Group
from xform.autoschedule.products import Product, is_aligned, products_of
from xform.autoschedule.table import Tiling
from xform.ir.dtypes import FP8, INT8, TF32, WORD_BYTES
from xform.ir.expr import Read
from xform.ir.index import Index
from xform.resolve.lookups import is_lookup

_ACCUMULATORS = 96  # in a thread that has as many again for a partial sum
_SCALED_ACCUMULATORS = 64  # and the scales too
_UNPACKED_ROWS = 64  # of weights, that a warp has registers for
SCALED_STEP = 128  # the usual block of terms; each shorter step would be scaled on its own


def streamed(group: Group, product: Product) -> list[Read]:
    """The operands, with the codes in place of each table that they are looked up in."""
    looked_up = tables(group, product)
    return [each for read in product.operands for each in (read.subscript_reads() if read in looked_up else [read])]


def tables(group: Group, product: Product) -> list[Read]:
    inputs, tensors = group.inputs(product.operands if product.dtype else ()), group.program.source.tensors
    return [read for read in inputs if is_lookup(read, tensors[read.tensor].shape) and _is_shared(read, product)]


def _is_shared(table: Read, product: Product) -> bool:
    """Whether several codes pick from each of its rows."""
    axes = table.subscripts[-1].names & {*product.rows, *product.columns, *product.summed}
    return bool(axes - {at.name for at in table.subscripts})


def for_operands(group: Group, product: Product, rows: list[Tiling], terms: int) -> list[Tiling]:
    if product.dtype == TF32:
        return [replace(row, step=row.step // 2) for row in rows]
    native = product.use and group.target.instructions_for(*product.use.types)
    if product.dtype in FP8 + INT8:
        rows = [replace(row, step=row.step * 2) for row in rows]  # the same bytes
    interval = native[0].longest_sum if native and product.use and product.use.promoted else None
    if product.scale is not None or (product.part.value.dtype == "i64" and not native):
        rows = [_scaled(group, product, row) for row in map(_with_more_warps, rows) if _has_room(group, product, row)]
    elif interval and terms > interval:
        rows = [row for row in rows if accumulators(group, row) <= _ACCUMULATORS]
        rows = [replace(row, interval=interval, unroll=4) for row in rows]
    return [_weights_as_rows(row) for row in rows] if product.unpacked is product.second else rows


def _has_room(group: Group, product: Product, row: Tiling) -> bool:
    """For a partial sum beside the total, which takes two registers if it is an integer."""
    crowded = product.part.value.dtype == "i64" and (product.scale is not None or not row.warp_specialised)
    return accumulators(group, row) <= _SCALED_ACCUMULATORS // (2 if crowded else 1)


def _scaled(group: Group, product: Product, row: Tiling) -> Tiling:
    """Scales are staged where they can be: each that a thread loads holds an address and a predicate throughout."""
    # A warp that loads its own operands spills if a step has many blocks of terms.
    halved = not row.warp_specialised and fills_words(group, product.scales, SCALED_STEP // 2)
    step = SCALED_STEP // 2 if halved else max(row.step, SCALED_STEP)
    cluster = 2 if row.warp_specialised and row.columns >= 128 else row.cluster
    return replace(row, step=step, scales=fills_words(group, product.scales, SCALED_STEP), cluster=cluster)


def _block(scale: Read) -> float:
    """The terms that share it, if its tensor's last axis counts such blocks."""
    atom = scale.subscripts[-1].atom if scale.subscripts else None
    return (atom.args[1].value if atom and atom.kind == "div" else None) or math.inf


def fills_words(group: Group, scales: list[Read], step: int) -> bool:
    """Whether a step has several of each of these scales, and enough bytes of them for an asynchronous copy."""
    return bool(scales) and all(
        step // _block(read) >= max(2, WORD_BYTES // group.item_bytes(read.tensor)) and is_aligned(group, read)
        for read in scales
    )


def for_few_rows(group: Group, product: Product, height: int, width: int) -> list[Tiling]:
    """Where unpacking the weights is all the work. They may be either factor."""
    turned = product.unpacked is product.first
    usable = product.unpacked is not None and product.dtype is not None
    rows = [row for row in table.MATRIX[group.target.name].unpacking if usable and row.rows >= (height, width)[turned]]
    rows = [row for row in rows if row.rows == min(each.rows for each in rows)]
    count = sum(other.part.state for other in products_of(group))
    rows = [row for row in rows if row.warps and count * row.columns <= _UNPACKED_ROWS * row.warps[1]] or rows[-1:]
    places = (at for read in streamed(group, product) for at in read.subscripts)
    packed = any(_is_quotient(at) and at.names & {*product.summed} for at in places)
    rows = [replace(row, step=row.step if packed else row.step // 2, scales=True) for row in rows]
    return [_turned(row) for row in rows] if turned else rows


def _is_quotient(at: Index) -> bool:
    return any(atom.kind == "div" for atom in at.atoms())


def _turned(row: Tiling) -> Tiling:
    return replace(row, rows=row.columns, columns=row.rows, warps=row.warps and row.warps[::-1])


def accumulators(group: Group, tiling: Tiling) -> int:
    """Of one product, in each thread."""
    threads = tiling.warps[0] * tiling.warps[1] * group.target.lanes if tiling.warps else 0
    return tiling.rows * tiling.columns // threads if threads else 0


def _with_more_warps(row: Tiling) -> Tiling:
    crowded = (row.rows, row.columns, row.warps) == (128, 128, (2, 2)) and not row.ordered
    return replace(row, warps=(2, 4), resident=1) if crowded else row


def _weights_as_rows(row: Tiling) -> Tiling:
    """A warpgroup takes only its rows from registers, where the weights are unpacked."""
    if not row.warps or row.warps[1] != 1:
        return row
    return replace(_turned(row), tile_ping_pong=False, unroll=None)
