"""Several passes over a row, as in softmax and layer normalisation. One block holds the row between them."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

from xform.autoschedule import table
from xform.autoschedule.group import Declined, Group, reduces
from xform.autoschedule.products import products_of
from xform.autoschedule.scheduler import Recipe, Scheduler
from xform.autoschedule.tiles import filled, memory_order, power_above, power_below, reads_of, trips, widest_item
from xform.autoschedule.writer import Writer
from xform.ir.expand import STREAMABLE, form_of, outermost
from xform.ir.index import Index
from xform.ir.program import Statement

_PIPELINED_ROWS = 8


def recipes(group: Group) -> Iterator[Recipe]:
    if found := products_of(group):
        raise Declined(f"{found[0].part.label} is a product")
    host = group.written_host or max(reversed(group.kept), key=lambda statement: _points(group, statement))
    form = form_of(host)
    broadcasts = [axis for axis in form.axes if group.grain(host, axis.name) != 1]
    composite = any(node.name in STREAMABLE for node in outermost(host.value))
    second_pass = any(map(reduces, group.producers(host))) and any(
        group.grain(host, axis) is None for axis in group.reduced(host)
    )
    if not (broadcasts or second_pass or (composite and not host.online)):
        raise Declined("no reduction's result goes back over the elements that it came from")
    grains = {axis.name: grain for axis in form.axes if (grain := group.grain(host, axis.name)) is not None}
    grains |= _longer_run(group, host, grains)
    rows = trips(group.lengths(host), {axis: group.length(grain) for axis, grain in grains.items()})
    row = max(_points(group, statement) for statement in (host, *group.producers(host))) // rows
    at_once = math.prod(row_tile(group, host, grains, row).values())
    if 2 * row * at_once > table.LONGEST_HELD_ROW and not (broadcasts or second_pass):
        raise Declined(f"rows of {row} elements are better taken in one pass")
    idle = row * at_once > table.LONGEST_SERIAL_WORK and 2 * rows < group.target.sms * at_once
    if idle and len(group.statements) > 1 and group.history.sizes is not None:
        raise Declined(f"{rows} rows of {row} elements would leave most SMs idle")
    if row <= table.LONGEST_HELD_ROW and not host.online:
        yield partial(_held, group, host.name, grains, row)
    yield partial(_streamed, group, host.name, grains)


def _longer_run(group: Group, host: Statement, grains: dict[str, Index]) -> dict[str, Index]:
    """Short groups that lie along memory, such as those that share a scale, are taken several at once."""
    reads = reads_of(group, host)
    for axis in memory_order(group, reads, form_of(host).axes)[:1]:
        if axis in grains and (length := grains[axis].value or 1) > 1:
            run = min(table.SHORTEST_RUN_BYTES // widest_item(group, reads, group.kept), group.lengths(host)[axis])
            return {axis: grains[axis] * power_below(run // length)}
    return {}


def _points(group: Group, statement: Statement) -> int:
    """Of its largest box."""
    form, lengths = form_of(statement), group.lengths(statement)
    boxes = [form.axes_of(part.value) for part in form.parts]
    return max(math.prod(lengths[axis] for axis in box) for box in (*boxes, [axis.name for axis in form.axes]))


def row_tile(group: Group, host: Statement, grains: dict[str, Index], row: int) -> dict[str, int]:
    """How many rows a block takes at once, by axis."""
    reads, form = reads_of(group, host), form_of(host)
    order = memory_order(group, reads, [*form.axes, *form.reduced, *form.whole])
    item = widest_item(group, reads, group.kept)
    free = [axis for axis in order if grains.get(axis) == 1]
    room = table.TILE_BYTES // item // row
    if order[:1] == free[:1]:
        # Rows that lie across memory are taken side by side, for whole sectors at the least.
        room = max(room, 32 // item, min(table.SHORTEST_RUN_BYTES // item, table.LONGEST_HELD_ROW // row))
    lengths = {axis: power_above(length) for axis, length in group.lengths(host).items()}
    return filled(free, lengths, power_below(room), {})


def _held(group: Group, host: str, grains: dict[str, Index], row: int, writer: Writer) -> None:
    statement = writer.statement(host)
    lengths, sizes = group.lengths(statement), row_tile(group, statement, grains, row)
    streams, held, common = row_inputs(group, statement, sizes)
    at_once = math.prod(sizes.values())
    fits = row * at_once <= table.LONGEST_HELD_ROW and all(grain == 1 for grain in grains.values())
    fits &= row * at_once * sum(map(group.item_bytes, held)) <= table.LARGEST_HELD_BYTES
    # A block either reads gains and biases again from the cache, or keeps them while rows come through a pipeline.
    axis, iterations = next((axis for axis in sizes if sizes[axis] < lengths[axis]), None), 1
    row_bytes = row * sum(map(group.item_bytes, streams))
    if (
        axis
        and common
        and fits
        and 0 < row_bytes <= 2 * table.TILE_BYTES
        and not (statement.loops or writer.fallback_level)
    ):
        fewer = sizes | {axis: max(sizes[axis] // 2, 1)}
        spare = trips(lengths, fewer) // ((table.RESIDENT_BLOCKS - 1) * group.target.sms)
        most = power_below(min(_PIPELINED_ROWS, spare, lengths[axis] // fewer[axis]))
        iterations = writer.choose([1, most] if most > 1 else [1])
        sizes = fewer if most > 1 else sizes
    blocks: dict[str, int | Index] = {name: sizes.get(name, grain) for name, grain in grains.items()}
    writer.spread(host, blocks | ({axis: sizes[axis] * iterations} if axis else {}))
    loop = writer.serial(host, {axis: sizes[axis]}) if axis and iterations > 1 else None
    writer.fuse(group.others(statement), loop, host)
    if loop:
        writer.stage(common, None, host, "registers")
        writer.stage(streams, loop, host)
        if held:
            writer.do("stage", *held, at=loop, **{"in": "registers"})
        writer.pipeline(loop, 3 if row_bytes * math.prod(sizes.values()) <= table.TILE_BYTES else 2)
    elif fits:
        writer.stage(held, None, host, "registers")
        writer.vary_threads(host)


def row_inputs(group: Group, host: Statement, sizes: dict[str, int]) -> tuple[list[str], list[str], list[str]]:
    """The tensors that rows come from, those of them that several passes read, and those common to all rows."""
    passes: Counter[str] = Counter()
    for statement in group.statements:
        form = form_of(statement)
        for value in (*(part.value for part in form.parts), form.result):
            passes.update({read.tensor for read in group.inputs(value.reads())})
    reads = [read for read in reads_of(group, host) if read.subscripts]
    subscripts = {inner.tensor for read in reads for inner in read.subscript_reads()}
    along_rows = [r for r in reads if r.tensor not in subscripts and any(at.name not in sizes for at in r.subscripts)]
    moving = sorted({read.tensor for read in along_rows if not sizes or not read.variables().isdisjoint(sizes)})
    common = list(dict.fromkeys(read.tensor for read in along_rows if read.tensor not in moving))
    return moving, [name for name in moving if passes[name] > 1], common


def _streamed(group: Group, host: str, grains: dict[str, Index], writer: Writer) -> None:
    """Rows too long for registers wait in shared memory, or are read again by each of as few passes as can be."""
    held = _held_in_shared(group, host, grains, writer)
    if held := writer.choose([[], held] if held else [held]):
        writer.spread(host, grains)
        writer.fuse(group.others(writer.statement(host)), None, host)
        writer.stage(held, None, host)
        return
    writer.make_online(group.statements)
    now, statement = writer.now(group), writer.statement(host)
    sizes = row_tile(now, statement, grains, table.LONGEST_HELD_ROW)
    step = max(table.TILE_BYTES // widest_item(now, reads_of(now, statement), now.kept) // math.prod(sizes.values()), 1)
    writer.spread(host, {name: sizes.get(name, grain) for name, grain in grains.items()})
    writer.fuse(now.others(statement), None, host)
    for online in (each for each in now.statements if each.online):
        steps = filled(now.reduced(online)[::-1], now.lengths(online), step, {})
        writer.serial(online.name, dict(reversed(steps.items())))


def _held_in_shared(group: Group, host: str, grains: dict[str, Index], writer: Writer) -> list[str]:
    """The tensors that several passes read, if two blocks on an SM could hold a row of each."""
    statement = writer.statement(host)
    if writer.fallback_level or statement.loops or any(each.online for each in group.statements):
        return []
    sizes = row_tile(group, statement, grains, table.LONGEST_HELD_ROW)
    rows = trips(group.lengths(statement), {axis: group.length(grain) for axis, grain in grains.items()})
    held = row_inputs(group, statement, sizes)[1]
    row_bytes = sum(group.elements(name) * group.item_bytes(name) for name in held) // rows
    return held if math.prod(sizes.values()) == 1 and 2 * row_bytes < group.target.shared_bytes else []


SCHEDULER = Scheduler("normalisation", recipes)
