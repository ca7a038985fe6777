"""A reduction whose terms are computed, one step at a time, from products: attention, and chained products."""

from dataclasses import replace
from itertools import islice

from xform.autoschedule import table
from xform.autoschedule.group import Group
from xform.autoschedule.products import (
    Product,
    allows_warps,
    inputs_behind,
    main_product,
    mark,
    piece_length,
    products_of,
    tensorize,
    tile_sides,
)
from xform.autoschedule.table import Tiling
from xform.autoschedule.tiles import power_above, reads_of, trips
from xform.autoschedule.writer import Writer
from xform.integers import ceildiv
from xform.ir.dtypes import FP8
from xform.ir.expand import form_of, outermost
from xform.ir.expr import Op, Read
from xform.ir.nest import For, walk
from xform.ir.precision import comes_from_bytes
from xform.ir.program import Statement

Axes = tuple[str, ...]
_INNER_STEP = 64
_EVEN_ROUNDS = 8


def schedule_chain(
    writer: Writer, group: Group, host: str, rows: Axes, columns: Axes, split: bool, rounded: Product | None = None
) -> None:
    """`rounded` is the host's product, if its first factor may be rounded to its `dtype`."""
    now = writer.now(group)
    tiling = writer.choose(_tilings(now, writer.statement(host), rows, columns, rounded, writer.fallback_level))
    tiling = writer.choose(_variants(tiling) if writer.thorough else [tiling])
    loop = _tile(writer, now, host, rows, columns, tiling, split)
    _fuse(writer, group, host, loop)
    if writer.statement(host).online and not writer.statement(host).decomposed:
        writer.do("decompose", host)
    inner_loops = _stage(writer, writer.now(group), host, loop, tiling)
    now = writer.now(group)
    found = products_of(now)
    tuned = bool(found) and all(tiling.rows in tile_sides(writer, now, product) for product in found)
    tuned &= any(stage.loop in (loop, *inner_loops) for stage in writer.program.stages)
    tuned &= allows_warps(group, tiling.warps)
    tensorize(writer, group, tiling.warps if tuned else None, rounded)
    for each in (*inner_loops, loop):
        writer.pipeline(each, tiling.depth)
    if tuned and not inner_loops and all(product.part.matrix for product in products_of(writer.now(group))):
        mark(writer, host, loop, tiling)
    longest_first(writer, host, loop)


def _tilings(
    group: Group, host: Statement, rows: Axes, columns: Axes, rounded: Product | None, fallback_level: int
) -> list[Tiling]:
    found, choices = products_of(group), table.MATRIX[group.target.name]
    feeders = [product for product in found if product.part.label != host.name]
    if rounded is None and not any(product.dtype for product in found):
        return [table.SCALAR_CHAINS[min(fallback_level + bool(rows), len(table.SCALAR_CHAINS) - 1)]]
    if fallback_level > 2:
        return [table.LAST_RESORT]
    depths = [depth for p in feeders if (depth := group.features(p.statement, p.summed)) <= table.LONGEST_WHOLE_AXIS]
    widest = max(group.features(host, columns[-1:]), *depths, 0)
    height = group.lengths(host)[rows[-1]] if rows else 1
    biased, slow = _reads_per_score(group, host, rows), _has_slow_function(group, host)
    options = (*(choices.busy_chains if biased or slow else ()), *choices.chains)
    if fallback_level > 1 or _is_short(group, host, rows, columns):
        options = choices.short_chains
    # A third warpgroup leaves each thread few registers, so it serves only the plainest work.
    plain = not (biased or slow or group.written_host) and len(group.statements) <= 2
    fitting = (
        row
        for row in options
        if widest <= row.columns and (row.rows == power_above(row.rows) or (plain and -height % row.rows <= height / 8))
    )
    best = next(fitting, choices.short_chains[-1])
    share = max(len(feeders), 2 if fallback_level or (biased and best not in choices.busy_chains) else 1)
    # A tile of three warpgroups may leave the last round emptier than one of two.
    ranked = [best, *(islice(fitting, best.rows != power_above(best.rows)))]
    if len(depths) < len(feeders) == 1 and rows and not (fallback_level or feeders[0].statement.loops):
        depth = group.features(feeders[0].statement, feeders[0].summed)
        ranked += [row for row in choices.wide_chains if row.rows < 2 * max(height, 64) and _holds(group, row, depth)]
    # Only a softmax between the products is worth overlapping with them. Values of 8 bits leave no room for that:
    # they are either widened in shared memory, or summed in a second accumulator.
    main, tensors = main_product(group, host.name), group.program.source.tensors
    unpromoted = main is not None and main.use is not None and main.dtype in FP8 and not main.use.promoted
    overlaps = bool(host.online) and (unpromoted or not (main and comes_from_bytes(main.second, tensors)))
    return [replace(row, step=max(row.step // share // 16, 1) * 16, modulo=row.modulo and overlaps) for row in ranked]


def _variants(tiling: Tiling) -> list[Tiling]:
    steps = [replace(tiling, step=step) for step in (tiling.step - 32, tiling.step + 16, tiling.step + 48) if step > 0]
    marks = [
        replace(tiling, ping_pong=False),
        replace(tiling, persistent=False),
        replace(tiling, depth=tiling.depth + 1),
    ]
    return list(dict.fromkeys([tiling, *marks, *steps]))


def _holds(group: Group, tiling: Tiling, depth: int) -> bool:
    """Whether shared memory has room for a block's 16-bit queries, and two steps of keys."""
    return 2 * depth * (tiling.rows + 2 * tiling.step) < group.target.shared_bytes


def _is_short(group: Group, host: Statement, rows: Axes, columns: Axes) -> bool:
    """Whether it has too few rows for tall tiles, or too few of those for the SMs."""
    short = table.MATRIX[group.target.name].short_chains[0].rows
    if written := [loop.size for loop in host.loops if loop.axis in rows[-1:]]:
        return group.length(written[-1]) <= short
    tiles = group.count(axis.extent for axis in form_of(host).axes if axis.name not in columns) // short
    few = tiles <= group.target.sms and group.history.sizes is not None
    return not rows or group.lengths(host)[rows[-1]] <= short or few


def _reads_per_score(group: Group, host: Statement, rows: Axes) -> bool:
    """A bias or a mask with an element for each score takes registers beside the scores."""
    per_score = {*rows[-1:], group.reduced(host)[-1]}
    return bool(rows) and any(per_score <= read.variables() for read in reads_of(group, host))


def _has_slow_function(group: Group, host: Statement) -> bool:
    """In the work on each score, rather than on the finished sums."""
    values = (*outermost(host.value), *(statement.value for statement in group.producers(host)))
    nodes = (node for value in values for node in value.walk())
    return any(isinstance(node, Op) and node.name in table.SLOW_FUNCTIONS for node in nodes)


def _tile(writer: Writer, group: Group, host: str, rows: Axes, columns: Axes, tiling: Tiling, split: bool) -> str:
    """Returns the loop along the sum."""
    statement, form = writer.statement(host), writer.form(host)
    lengths, (*outer, key) = group.lengths(statement), group.reduced(statement)
    # Blocks that read the same keys are neighbours.
    sizes = {axis.name: 1 for axis in form.axes if axis.name not in (*rows[-1:], *columns[-1:])}
    sizes |= dict.fromkeys(rows[-1:], tiling.rows)
    if group.features(statement, columns[-1:]) > tiling.columns:
        sizes[columns[-1]] = tiling.columns
    split &= not statement.loops and (not rows or lengths[rows[-1]] <= table.TALLEST_SPLIT)
    if split and (piece := writer.choose(_pieces(group, tiling, trips(lengths, sizes), lengths[key]))):
        sizes[key] = piece
    writer.spread(host, sizes)
    return str(writer.serial(host, dict.fromkeys(outer, 1) | {key: tiling.step}))


def _pieces(group: Group, tiling: Tiling, blocks: int, length: int) -> list[int | None]:
    """Enough to give every SM work. Shorter ones also even out a few rounds of blocks, whose lengths may differ."""
    counts = (blocks, ceildiv(blocks, _EVEN_ROUNDS))
    return list(dict.fromkeys(piece_length(group, tiling, count, length) for count in counts))


def _fuse(writer: Writer, group: Group, host: str, loop: str) -> None:
    now, statement = writer.now(group), writer.statement(host)
    moving = now.counterparts(statement, writer.program.loop(loop).axis).keys() - {host}
    producers = now.producers(statement)
    writer.fuse([s.name for s in producers if s.name in moving or now.producers(s) or now.reduced(s)], loop, host)
    # Another reduction of the same scores, such as their logsumexp, runs in the same loop.
    beside = [
        s
        for s in now.statements
        if s is not statement and s not in producers and moving.intersection(s.inputs) and now.reduced(s)
    ]
    writer.make_online(beside)
    writer.fuse((s.name for s in beside), loop, host)
    writer.fuse(now.others(statement), None, host)


def _stage(writer: Writer, group: Group, host: str, loop: str, tiling: Tiling) -> list[str]:
    """Returns the loops of products that are too deep to take whole."""
    keys = group.counterparts(writer.statement(host), writer.program.loop(loop).axis)
    each_step: list[str] = []
    once: list[str] = []
    inner_loops = []
    for product in products_of(group):
        name = product.statement.name
        deep = group.features(product.statement, product.summed) > table.LONGEST_WHOLE_AXIS and not tiling.deep
        if name != host and product.part.state and (deep or product.statement.loops):
            inner = writer.serial(name, dict.fromkeys(product.summed, 1) | {product.summed[-1]: _INNER_STEP})
            writer.stage((read.tensor for read in group.inputs(product.operands)), inner, host)
            inner_loops.append(str(inner))
        elif product.part.state or not deep:
            moving = [read for read in product.operands if keys.get(name) in read.variables()]
            each_step += inputs_behind(group, moving)
            once += [read.tensor for read in group.inputs(product.operands) if read not in moving]
    if not products_of(group):
        # With no rows there is nothing to reuse, but copies that run ahead still hide the memory's latency.
        for name, key in sorted(keys.items()):
            reads = group.inputs(writer.form(name).reads())
            each_step += [read.tensor for read in reads if _is_matrix(read, key)]
    writer.stage((name for name in once if name not in each_step), None, host, "registers" if tiling.held else "shared")
    writer.stage(each_step, loop, host)
    return inner_loops


def _is_matrix(read: Read, key: str) -> bool:
    return any(key in at.names for at in read.subscripts[:-1]) and read.subscripts[-1].name is not None


def longest_first(writer: Writer, host: str, loop: str) -> None:
    """Where later blocks have more of the sum to do, as under a causal mask, they start first."""
    grid = [each for each in writer.statement(host).loops if each.blocks]
    for node in walk(writer.launch(host).body):
        if isinstance(node, For) and node.name == loop and not any(each.marks.reverse for each in grid):
            growing = node.stop.names - node.start.names
            rows = [each for each in grid if each.name in growing and each.size != 1]
            if rows and rows[-1].axis not in writer.form(host).summed:
                writer.attempt("order-blocks", host, reverse=rows[-1].name)
