"""A product whose first factor is computed, one step of its sum at a time, from other products."""

from collections.abc import Iterator
from dataclasses import replace

from xform.ir.expr import Read
from xform.ir.nest import For, walk
from xform.steps.auto import table
from xform.steps.auto.group import Group
from xform.steps.auto.products import Product, mark, piece_length, products_of, tensorize, tile_sides
from xform.steps.auto.table import Tiling
from xform.steps.auto.tiles import trips
from xform.steps.auto.writer import Writer

_INNER_STEP = 64


def chain_tilings(group: Group, rows: int, features: int, on_matrix_unit: bool) -> Iterator[Tiling]:
    """The table's choice for these sizes, then ones that need less shared memory."""
    choices = table.MATRIX[group.target.name]
    rows_of = choices.short_chains if rows <= choices.short_chains[0].rows else choices.chains
    best = next((row for row in rows_of if features <= row.columns), choices.short_chains[-1])
    if on_matrix_unit:
        yield best
        yield replace(choices.short_chains[0], step=32)
    else:
        yield table.SCALAR_CHAIN
    yield table.LAST_RESORT if on_matrix_unit else replace(table.LAST_RESORT, rows=16)


def tile_chain(
    writer: Writer,
    group: Group,
    host: str,
    rows: tuple[str, ...],
    columns: tuple[str, ...],
    tiling: Tiling,
    split: bool,
) -> str:
    """Tile the host, and fuse its group. Returns the loop along its sum."""
    now, form = writer.now(group), writer.form(host)
    lengths = now.lengths(writer.statement(host))
    sizes = {axis.name: 1 for axis in form.axes} | dict.fromkeys(rows[-1:], tiling.rows)
    for axis in columns[-1:]:
        sizes[axis] = tiling.columns
        if now.length(form.every_axis[axis].extent, features=True) <= tiling.columns:
            del sizes[axis]
    key = form.reduced[-1].name
    if split and (piece := piece_length(now, trips(lengths, sizes), lengths[key])) and not writer.statement(host).loops:
        sizes[key] = piece
    writer.spread(host, sizes)
    loop = writer.serial(host, {axis.name: 1 for axis in form.reduced} | {key: tiling.step})
    assert loop
    producers = [producer.name for producer in now.producers(writer.statement(host))]
    moving = now.counterparts(writer.statement(host), key).keys() | {
        name for name in producers if now.producers(writer.statement(name)) or writer.form(name).parts
    }
    writer.fuse([name for name in producers if name in moving], loop, host)
    writer.fuse(now.others(writer.statement(host)), None, host)
    return loop


def finish_chain(writer: Writer, group: Group, host: str, loop: str, tiling: Tiling, rounded: Product | None) -> None:
    """Stage what its products read, and put them on the matrix unit."""
    now, key = writer.now(group), writer.program.loop(loop).axis
    keys = now.counterparts(writer.statement(host), key)
    each_step: list[str] = []
    once: list[str] = []
    inner_loops = []
    for product in products_of(now):
        name, reads = product.statement.name, now.inputs(product.operands)
        extents = [writer.form(name).every_axis[axis].extent for axis in product.summed]
        deep = now.count(extents, features=True) > table.LONGEST_WHOLE_AXIS
        if name != host and product.part.state and (deep or product.statement.loops):
            inner = writer.serial(name, dict.fromkeys(product.summed, 1) | {product.summed[-1]: _INNER_STEP})
            writer.stage((read.tensor for read in reads), inner, host)
            inner_loops.append(str(inner))
        elif product.part.state or not deep:
            for read in reads:
                (each_step if keys.get(name) in read.variables() else once).append(read.tensor)
    if not each_step:
        # With no rows there are no products, but copies that run ahead still hide the memory's latency.
        for name, axis in keys.items():
            each_step += [r.tensor for r in now.inputs(writer.form(name).reads()) if _is_matrix(writer, name, r, axis)]
    writer.stage((name for name in once if name not in each_step), None, host)
    writer.stage(each_step, loop, host)
    main = next((product for product in products_of(now) if product.part.label == host), None)
    tuned = main is not None and tile_sides(writer, now, main)[0] == tiling.rows
    tuned &= not any(statement.matrix for statement in group.statements)
    tensorize(writer, group, tiling.warps if tuned else None, rounded)
    for each in (*inner_loops, loop):
        writer.pipeline(each, tiling.depth)
    if tuned and not inner_loops and all(product.part.matrix for product in products_of(writer.now(group))):
        mark(writer, host, loop, tiling)
    _longest_first(writer, host, loop)


def _is_matrix(writer: Writer, name: str, read: Read, axis: str) -> bool:
    subscripts = read.subscripts
    return any(axis in at.names for at in subscripts[:-1]) and subscripts[-1].name in writer.form(name).every_axis


def _longest_first(writer: Writer, host: str, loop: str) -> None:
    """Where later blocks have more of the sum to do, as under a causal mask, they start first."""
    grid = [each for each in writer.statement(host).loops if each.blocks]
    for node in walk(writer.launch(host).body):
        if isinstance(node, For) and node.name == loop and not any(each.marks.reverse for each in grid):
            growing = node.stop.names - node.start.names
            rows = [each for each in grid if each.name in growing and each.size != 1]
            if rows and rows[-1].axis not in writer.form(host).summed:
                writer.attempt("order-blocks", host, reverse=rows[-1].name)
