"""Several passes over a row, as in softmax and layer normalisation. One block holds the row between them."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

from xform.ir.expand import STREAMABLE, form_of, outermost
from xform.ir.index import Index
from xform.ir.program import Statement
from xform.steps.auto import table
from xform.steps.auto.group import Declined, Group, reduces
from xform.steps.auto.products import products_of
from xform.steps.auto.scheduler import Recipe, Scheduler
from xform.steps.auto.tiles import filled, memory_order, power_above, power_below, reads_of, trips, widest_item
from xform.steps.auto.writer import Writer

_RESIDENT_BLOCKS = 3  # a processor, at the least, before a block takes rows in turn
_DEPTH = 3


def recipes(group: Group) -> Iterator[Recipe]:
    if found := products_of(group):
        raise Declined(f"{found[0].part.label} is a product")
    host = group.written_host or max(reversed(group.kept), key=lambda statement: _points(group, statement))
    form = form_of(host)
    broadcasts = [axis for axis in form.axes if group.grain(host, axis.name) != 1]
    composite = any(node.name in STREAMABLE for node in outermost(host.value))
    second_pass = any(group.grain(host, axis.name) is None for axis in form.reduced if _reads_totals(group, host))
    if not (broadcasts or second_pass or (composite and not host.online)):
        raise Declined("no reduction's result goes back over the elements that it came from")
    grains = {axis.name: grain for axis in form.axes if (grain := group.grain(host, axis.name)) is not None}
    rows = math.prod(-(-group.lengths(host)[axis] // group.length(grain)) for axis, grain in grains.items())
    row = max(_points(group, statement) for statement in (host, *group.producers(host))) // rows
    if row > table.LONGEST_HELD_ROW // (1 if broadcasts or second_pass else 2) and not (broadcasts or second_pass):
        raise Declined(f"rows of {row} elements are better taken in one pass")
    if row > table.LONGEST_SERIAL_WORK and rows < group.target.processors and len(group.statements) > 1:
        raise Declined(f"{rows} rows of {row} elements would leave most processors idle")
    if row <= table.LONGEST_HELD_ROW and not host.online:
        yield partial(_held, group, host.name, grains, row, True)
        yield partial(_held, group, host.name, grains, row, False)
    yield partial(_streamed, group, host.name, grains, rows)


def _points(group: Group, statement: Statement) -> int:
    """Of its largest box."""
    form, lengths = form_of(statement), group.lengths(statement)
    boxes = [form.axes_of(part.value) for part in form.parts]
    return max(math.prod(lengths[axis] for axis in box) for box in (*boxes, [axis.name for axis in form.axes]))


def _reads_totals(group: Group, host: Statement) -> bool:
    return any(map(reduces, group.producers(host))) or any(part.own for part in form_of(host).parts)


def _row_tile(group: Group, host: Statement, grains: dict[str, Index], row: int) -> dict[str, int]:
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


def _held(group: Group, host: str, grains: dict[str, Index], row: int, in_turn: bool, writer: Writer) -> None:
    statement = writer.statement(host)
    lengths, sizes = group.lengths(statement), _row_tile(group, statement, grains, row)
    held, shared = _inputs(group, statement, sizes)
    at_once = math.prod(sizes.values())
    fits = row * at_once <= table.LONGEST_HELD_ROW
    fits &= row * at_once * sum(map(group.item_bytes, held)) <= table.LARGEST_HELD_BYTES
    # Gains and biases are loaded once for many rows, which then come through a pipeline.
    axis = next((axis for axis in sizes if sizes[axis] < lengths[axis]), None)
    spare = trips(lengths, sizes) // (_RESIDENT_BLOCKS * group.target.processors)
    turns = power_below(min(table.REUSE // at_once, spare, lengths[axis] // sizes[axis])) if axis else 1
    if not (in_turn and shared and fits and held and not statement.loops and row * at_once * 2 <= table.TILE_BYTES * 2):
        turns = 1
    blocks: dict[str, int | Index] = {name: sizes.get(name, grain) for name, grain in grains.items()}
    writer.spread(host, blocks | ({axis: sizes[axis] * turns} if axis else {}))
    loop = writer.serial(host, {axis: sizes[axis]}) if axis and turns > 1 else None
    writer.fuse(group.others(statement), loop, host)
    if loop:
        writer.stage(shared, None, host, "registers")
        writer.stage(held, loop, host)
        writer.do("stage", *held, at=loop, **{"in": "registers"})
        writer.pipeline(loop, _DEPTH)
    elif fits:
        writer.stage(held, None, host, "registers" if all(grain == 1 for grain in grains.values()) else "shared")


def _inputs(group: Group, host: Statement, sizes: dict[str, int]) -> tuple[list[str], list[str]]:
    """The tensors that several passes read, and those that are the same for every row."""
    passes: Counter[str] = Counter()
    for statement in group.statements:
        form = form_of(statement)
        for value in (*(part.value for part in form.parts), form.result):
            passes.update({read.tensor for read in group.inputs(value.reads()) if read.subscripts})
    reads = [read for read in reads_of(group, host) if read.subscripts]
    gathered = {r.tensor for read in reads if len(read.reads()) > 1 for r in read.reads()[1:]}
    moving = {read.tensor for read in reads if not read.variables().isdisjoint(sizes)}
    held = [
        name for name in sorted(passes) if passes[name] > 1 and name not in gathered and (name in moving or not sizes)
    ]
    return held, sorted({read.tensor for read in reads} - moving - gathered)


def _streamed(group: Group, host: str, grains: dict[str, Index], rows: int, writer: Writer) -> None:
    """Rows too long to hold are read again by each pass, so composites take as few passes as they can."""
    for statement in group.statements:
        if not statement.online and any(node.name in STREAMABLE for node in outermost(statement.value)):
            writer.attempt("convert-to-online", statement.name)
    now = writer.now(group)
    statement = writer.statement(host)
    sizes = _row_tile(now, statement, grains, table.LONGEST_HELD_ROW)
    step = max(table.TILE_BYTES // widest_item(now, reads_of(now, statement), now.kept) // math.prod(sizes.values()), 1)
    blocks: dict[str, int | Index] = {name: sizes.get(name, grain) for name, grain in grains.items()}
    lengths = now.lengths(statement)
    for axis in form_of(statement).reduced[-1:] if statement.online and len(now.statements) == 1 else ():
        pieces = table.BLOCKS_A_PROCESSOR * group.target.processors // trips(lengths, sizes)
        if pieces >= table.FEWEST_PIECES and lengths[axis.name] * math.prod(sizes.values()) > table.LONGEST_SERIAL_WORK:
            blocks[axis.name] = max(power_above(lengths[axis.name] // pieces), step)
    writer.spread(host, blocks)
    writer.fuse(now.others(statement), None, host)
    for online in (each for each in now.statements if each.online):
        reduced = [axis.name for axis in reversed(form_of(online).reduced)]
        writer.serial(online.name, dict(reversed(filled(reduced, now.lengths(online), step, {}).items())))


SCHEDULER = Scheduler("normalisation", recipes)
