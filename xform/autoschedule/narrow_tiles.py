"""Adapts the table's tiles, which are for 16-bit operands, to products of other types and to unpacked weights."""

from dataclasses import replace

from xform.autoschedule import table
from xform.autoschedule.group import Group
from xform.autoschedule.products import Product, products_of
from xform.autoschedule.table import Tiling
from xform.ir.dtypes import FP8, INT8, TF32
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
    return [each for read in product.operands for each in (read.reads()[1:] if read in looked_up else [read])]


def tables(group: Group, product: Product) -> list[Read]:
    inputs, tensors = group.inputs(product.operands if product.dtype else ()), group.program.source.tensors
    return [read for read in inputs if is_lookup(read, tensors[read.tensor].shape)]


def for_operands(group: Group, product: Product, rows: list[Tiling], terms: int) -> list[Tiling]:
    if product.dtype == TF32:
        return [replace(row, step=row.step // 2) for row in rows]
    native = product.use and group.target.instructions_for(*product.use.types)
    if product.dtype in FP8 + INT8:
        rows = [replace(row, step=row.step * 2) for row in rows]  # the same bytes
    interval = native[0].longest_sum if native and product.use and product.use.promoted else None
    if product.scale is not None or (product.part.value.dtype == "i64" and not native):
        rows = [row for row in map(_with_more_warps, rows) if accumulators(group, row) <= _SCALED_ACCUMULATORS]
        rows = [replace(row, step=max(row.step, SCALED_STEP)) for row in rows]
        rows = [replace(row, cluster=2) if row.warp_specialised and row.columns >= 128 else row for row in rows]
    elif interval and terms > interval:
        rows = [row for row in rows if accumulators(group, row) <= _ACCUMULATORS]
        rows = [replace(row, interval=interval, unroll=4) for row in rows]
    return [_weights_as_rows(row) for row in rows] if product.unpacked is product.second else rows


def for_few_rows(group: Group, product: Product, height: int, width: int) -> list[Tiling]:
    """Where unpacking the weights is all the work. They may be either factor."""
    turned = product.unpacked is product.first
    usable = product.unpacked is not None and product.dtype is not None
    rows = [row for row in table.MATRIX[group.target.name].unpacking if usable and row.rows >= (height, width)[turned]]
    rows = [row for row in rows if row.rows == min(each.rows for each in rows)]
    count = sum(other.part.state for other in products_of(group))
    rows = [row for row in rows if row.warps and count * row.columns <= _UNPACKED_ROWS * row.warps[1]] or rows[-1:]
    packed = any(_is_quotient(at) for read in streamed(group, product) for at in read.subscripts)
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
