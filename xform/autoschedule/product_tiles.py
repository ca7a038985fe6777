"""The tiles of a product that are worth ranking."""

from dataclasses import replace

from xform.autoschedule import table
from xform.autoschedule.group import Group
from xform.autoschedule.narrow_tiles import accumulators, for_few_rows, for_operands, streamed
from xform.autoschedule.products import Product, in_memory_order, is_aligned, piece_length, products_of
from xform.autoschedule.table import Tiling
from xform.autoschedule.tiles import trips
from xform.autoschedule.writer import Writer
from xform.integers import ceildiv, round_up
from xform.ir.expand import form_of
from xform.ir.index import Index

_NARROWEST = 16  # columns
_WORTHWHILE = 0.97  # of the larger tiles' padded work, which a smaller tile must get below
_LINE_BYTES = 128
_FEW_ROUNDS = 6
_IDLE_FOR_STREAM_K = 0.05


def block_sizes(product: Product, tiling: Tiling) -> dict[str, int]:
    """Batch axes first, so that neighbouring blocks share operands."""
    sides = {product.rows[-1]: tiling.rows, product.columns[-1]: tiling.columns}
    return {axis.name: 1 for axis in form_of(product.statement).axes if axis.name not in sides} | sides


def tilings(group: Group, product: Product, writer: Writer, split: bool) -> list[Tiling]:
    """Largest first. `split`: the sum may be cut into pieces for different blocks."""
    lengths, sms = group.lengths(product.statement), group.target.sms
    terms = lengths[in_memory_order(product)[-1]]
    rows = usable_tilings(group, product, writer.fallback_level)
    written = {loop.axis: loop.size.value for loop in product.statement.loops}
    sides = written.get(product.rows[-1]), written.get(product.columns[-1])
    rows = [row for row in rows if (row.rows, row.columns) == sides] or rows
    rows = [row for row in rows if product.use and row.warps == product.use.warps] or rows
    rows = [row if split else replace(row, stream_k=False) for row in rows]

    def blocks(row: Tiling) -> int:
        return trips(lengths, block_sizes(product, row))

    def padded_work(row: Tiling) -> int:
        return ceildiv(blocks(row), sms) * row.rows * row.columns

    # A smaller tile loads more for each product, so it can win only by leaving less of the card idle, or by hiding
    # the epilogues of a block's tiles.
    kept: list[Tiling] = []
    for row in rows:
        hides = row.tile_ping_pong and blocks(row) > sms
        if hides or all(padded_work(row) < _WORTHWHILE * padded_work(other) for other in kept):
            kept.append(row)
    # Of the tiles that leave more than half the SMs idle, only the smallest is worth a try without a split.
    # Blocks that unpack weights need company, since one block's warps cannot keep an SM busy.
    sparse = [row for row in kept if 2 * blocks(row) <= sms * (row.resident if row.scales else 1)]
    pieces = (
        replace(row, piece=piece_length(group, row, blocks(row), terms))
        for row in sparse[-2:]
        if split and not row.stream_k
    )
    found = [*(row for row in kept if row not in sparse[:-1]), *(row for row in pieces if row.piece)] or rows[-1:]
    largest = found[0]
    idle = 1 - blocks(largest) / round_up(blocks(largest), sms)
    crowded = largest.tile_ping_pong or largest.interval  # so there are no registers for merging pieces
    if split and largest.persistent and not (crowded or largest in sparse) and idle > _IDLE_FOR_STREAM_K:
        found += [replace(largest, stream_k=True)] * (terms >= table.SHORTEST_SPLIT)
    # Measured: a cluster costs a microsecond, and gains only where a tile's rows straddle the cache's lines.
    lined_up = all(_row_bytes(group, read.tensor) % _LINE_BYTES == 0 for read in group.inputs(streamed(group, product)))
    found = [replace(row, cluster=1) if lined_up and blocks(row) < _FEW_ROUNDS * sms else row for row in found]
    return (
        list(dict.fromkeys([*found, *rows, *(replace(row, cluster=1) for row in rows)])) if writer.thorough else found
    )


def usable_tilings(group: Group, product: Product, fallback_level: int) -> list[Tiling]:
    """The table's rows, less those that the operands, the registers or shared memory rule out."""
    if fallback_level > 2:
        return [table.LAST_RESORT]
    lengths = group.lengths(product.statement)
    height, width, terms = (lengths[axes[-1]] for axes in (product.rows, product.columns, in_memory_order(product)))
    rows = list(table.MATRIX[group.target.name].products if product.dtype else table.SCALAR_PRODUCTS)
    reads = streamed(group, product)
    boxes = all(at.name or _is_packed(product, at) for read in reads for at in read.subscripts)
    aligned = all(is_aligned(group, read) for read in group.inputs(reads))
    streams = boxes and aligned and not group.producers(product.statement)
    deep = streams and terms >= table.SHORTEST_DEEP_SUM
    gathers = aligned and not group.producers(product.statement) and terms >= table.SHORTEST_DEEP_SUM  # by a producer
    rows = [row for row in rows if not row.deep or deep or (gathers and row.warp_specialised and row.step <= 64)]
    rows = [row for row in rows if streams or not row.tile_ping_pong]
    if product.dtype and gathers and (unpacking := for_few_rows(group, product, height, width)) and not fallback_level:
        return unpacking
    if product.dtype and deep and width * terms >= table.FEWEST_STREAMED_WEIGHTS:
        flat = [row for row in table.MATRIX[group.target.name].flat_products if height <= row.rows]
        rows = [row for row in flat if row.rows == flat[0].rows] or rows
    rows = for_operands(group, product, rows, terms) if product.dtype else rows
    if fallback_level > 1 or not (aligned if product.dtype else product.part.value.dtype == "f32"):
        rows = [row for row in rows if row.rows * row.columns <= 64 * 128]
    if product.part.value.dtype == "i64" and not product.dtype:
        rows = [replace(row, step=row.step // 4) for row in rows]  # each term takes several instructions
    if product.dtype and not aligned:
        rows = [replace(row, step=32) for row in rows]  # such copies go through registers, an element at a time
    if fallback_level:
        rows = [replace(row, depth=max(row.depth // 2, 2)) for row in rows]
    found = products_of(group)
    share = 1 << (sum(other.part.state for other in found) - 1).bit_length()
    rows = [row if row.rows <= 32 else replace(row, columns=max(row.columns // share // 16 * 16, 32)) for row in rows]
    if product.dtype and width < min(row.columns for row in rows):
        rows = [replace(row, columns=round_up(width, _NARROWEST)) if row.deep else row for row in rows]
    roomy = [row for row in rows if accumulators(group, row) * len(found) <= group.target.registers * 3 // 4]
    return roomy or rows[-1:]


def _is_packed(product: Product, at: Index) -> bool:
    """Whether several terms of the sum share each element, or it is their place in a block that shares them."""
    kinds = ("div",) if product.unpacked is None else ("div", "mod")
    return at.atom is not None and at.atom.kind in kinds and at.atom.args[0].name in product.summed


def _row_bytes(group: Group, tensor: str) -> int:
    return group.count(group.program.source.tensors[tensor].shape[-1:]) * group.item_bytes(tensor)
