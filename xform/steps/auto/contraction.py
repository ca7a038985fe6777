"""Products, with the work on their operands and results: plain, side by side, or one feeding another."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from xform.ir.expand import form_of
from xform.ir.program import Statement
from xform.steps.auto import table
from xform.steps.auto.chains import chain_tilings, finish_chain, tile_chain
from xform.steps.auto.group import Declined, Group, reduces
from xform.steps.auto.products import (
    Product,
    in_memory_order,
    main_product,
    mark,
    merge,
    piece_length,
    products_of,
    side_to_merge,
    tensorize,
    tile_sides,
)
from xform.steps.auto.scheduler import Recipe, Scheduler
from xform.steps.auto.table import Tiling
from xform.steps.auto.tiles import trips
from xform.steps.auto.writer import Writer

_MOST_SIDE_BY_SIDE = 4
_MERGE_COST = 256  # writing and merging partial results, in terms of the sum


def recipes(group: Group) -> Iterator[Recipe]:
    found = products_of(group)
    mains = [product for product in found if product.part.state]
    if not mains:
        raise Declined("no statement is a sum that pairs rows with columns")
    if chained := [product for product in mains if _feeders(group, product)]:
        yield from _chain_recipes(group, chained[-1], found)
        return
    if len(mains) > _MOST_SIDE_BY_SIDE:
        raise Declined(f"the accumulators of {len(mains)} products do not fit in registers")
    for product in mains:
        if slow := next((s for s in group.producers(product.statement) if reduces(s)), None):
            raise Declined(f"{slow.name} would be reduced again for each tile of {product.statement.name}")
    first = mains[0].statement
    host = group.written_host or first
    if any(product.statement is host for product in mains):
        for small in (False, True):
            yield partial(_side_by_side, group, host.name, small, regroup=True, split=len(group.statements) == 1)
            yield partial(_side_by_side, group, host.name, small, regroup=False, split=False)
            yield partial(_side_by_side, group, host.name, small, regroup=False, split=False, whole_rows=True)
    if (sink := group.written_host or group.kept[-1]) is not first and not form_of(sink).reduced:
        yield from (partial(_under_reader, group, sink.name, small) for small in (False, True))


def _feeders(group: Group, product: Product) -> list[Product]:
    """The products that its factors are computed from."""
    form = form_of(product.statement)
    parts = form.needed(product.first, product.second)
    nested = [other for other in products_of(group, [product.statement]) if other.part.name in parts]
    read = {r.tensor for value in (product.first, product.second) for r in value.reads()}
    direct = [statement for statement in group.statements if statement.name in read]
    return nested + products_of(group, [*direct, *(s for each in direct for s in group.producers(each))])


def _chain_recipes(group: Group, last: Product, found: list[Product]) -> Iterator[Recipe]:
    host, feeders = last.statement, _feeders(group, last)
    if group.written_host not in (None, host):
        raise Declined(f"the script has not given the launch to {host.name}, the last product")
    if len(feeders) + 1 < len(found) or any(_feeders(group, feeder) for feeder in feeders):
        raise Declined(f"only one product can feed another in a launch, and {host.name} has more around it")
    if slow := next((s for s in group.producers(host) if reduces(s) and not products_of(group, [s])), None):
        raise Declined(f"{slow.name} would be reduced again for each tile of {host.name}")
    form = form_of(host)
    computed = group.names | form.by_name.keys()
    in_first, in_second = (any(r.tensor in computed for r in factor.reads()) for factor in (last.first, last.second))
    rows, columns = (last.rows, last.columns) if in_first else (last.columns, last.rows)
    features = group.count((form.every_axis[axis].extent for axis in columns), features=True)
    if (in_first and in_second) or (features > table.LONGEST_WHOLE_AXIS and not group.written_host):
        raise Declined(f"{feeders[0].part.label} would be computed again for each tile of {host.name}'s columns")
    if len(group.statements) > 1 and last.dtype is None and all(feeder.dtype for feeder in feeders):
        raise Declined(f"{host.name} cannot use the matrix unit, and would hold back {feeders[0].part.label}")
    depth = max(group.length(form_of(f.statement).every_axis[f.summed[-1]].extent, features=True) for f in feeders)
    widest = max(features, depth if depth <= table.LONGEST_WHOLE_AXIS else 0)
    on_matrix_unit = any(product.dtype for product in found)
    for tiling in chain_tilings(group, group.lengths(host)[rows[-1]], widest, on_matrix_unit):
        narrow = replace(tiling, step=max(tiling.step // len(feeders) // 16, 1) * 16)
        for split in (True, False):
            yield partial(_chain, group, host.name, rows, columns, narrow, split)


def _chain(
    group: Group,
    host: str,
    rows: tuple[str, ...],
    columns: tuple[str, ...],
    tiling: Tiling,
    split: bool,
    writer: Writer,
) -> None:
    loop = tile_chain(writer, group, host, rows, columns, tiling, split)
    finish_chain(writer, group, host, loop, tiling, None)


def _side_by_side(
    group: Group, host: str, small: bool, writer: Writer, regroup: bool, split: bool, whole_rows: bool = False
) -> None:
    """One loop along the sum feeds every product, and what reads them follows the first one's tiles."""
    main = _first_product(writer, group, host)
    if regroup:
        lengths = group.lengths(main.statement)
        merge(writer, group, host, side_to_merge(main.rows, lengths), "rows")
        merge(writer, group, host, side_to_merge(main.columns, lengths), "columns")
        merge(writer, group, host, in_memory_order(main), "terms")
        main = _first_product(writer, group, host)
    now = writer.now(group)
    lengths, key = now.lengths(main.statement), in_memory_order(main)[-1]
    tiling, piece = _tiling(now, main, small, split and not main.statement.loops)
    sizes = _block_sizes(main, tiling)
    if whole_rows:
        last = form_of(main.statement).axes[-1]
        if now.length(last.extent, features=True) > table.LONGEST_WHOLE_AXIS:
            raise Declined(f"what reads {host} needs more of it than one tile, and whole rows are too long for one")
        tiling = replace(_candidates(now, main)[-1], warps=None)
        sizes = {axis: size for axis, size in _block_sizes(main, tiling).items() if axis != last.name}
    writer.spread(host, ({key: piece} if piece else {}) | sizes)
    step = (
        tiling.step
        if lengths[key] > table.LONGEST_WHOLE_AXIS or main.dtype or lengths[key] % tiling.step == 0
        else _even_step(lengths[key], tiling.step)
    )
    loop = writer.serial(host, dict.fromkeys(in_memory_order(main), 1) | {key: step})
    assert loop
    beside = [p.statement for p in products_of(now) if p.part.state and p.statement.name != host]
    writer.fuse(dict.fromkeys(statement.name for statement in beside), loop, host)
    feeding = (s.name for product in (main.statement, *beside) for s in now.producers(product))
    writer.fuse(dict.fromkeys(feeding), loop, host)
    writer.fuse(now.others(main.statement), None, host)
    operands = [read for product in products_of(now) if product.part.state for read in product.operands]
    writer.stage((read.tensor for read in now.inputs(operands)), loop, host)
    _finish(writer, group, host, [loop], tiling)


def _under_reader(group: Group, host: str, small: bool, writer: Writer) -> None:
    """The reader has the tiles, and each product runs its own sum inside them."""
    found = [product for product in products_of(group) if product.part.state]
    tiling, _ = _tiling(group, found[0], small, False)
    theirs, sink = _block_sizes(found[0], tiling), writer.statement(host)
    sizes = {}
    for axis in form_of(sink).axes:
        others = group.counterparts(sink, axis.name)
        if any(product.statement.name not in others for product in found) and not group.written_host:
            raise Declined(f"tiles of {host} along {axis.name} would repeat a product")
        sizes[axis.name] = theirs.get(others.get(found[0].statement.name, ""), 1)
    writer.spread(host, sizes)
    writer.fuse(group.others(sink), None, host)
    loops = []
    for product in found:
        order = in_memory_order(product)
        loops.append(str(writer.serial(product.statement.name, dict.fromkeys(order, 1) | {order[-1]: tiling.step})))
        if loose := [read.tensor for read in group.inputs(product.operands)]:
            staged = {stage.tensor for stage in writer.program.stages if stage.loop == loops[-1]}
            if wanted := [name for name in dict.fromkeys(loose) if name not in staged]:
                writer.do("stage", *wanted, at=loops[-1])
    _finish(writer, group, host, list(dict.fromkeys(loops)), tiling)


def _finish(writer: Writer, group: Group, host: str, loops: list[str], tiling: Tiling) -> None:
    now = writer.now(group)
    main = next(product for product in products_of(now) if product.part.state)
    tuned = tile_sides(writer, now, main) == (tiling.rows, tiling.columns)
    tuned &= not any(statement.matrix for statement in group.statements)
    tensorize(writer, group, tiling.warps if tuned else None)
    for loop in loops:
        writer.pipeline(loop, tiling.depth)
    if tuned and main.dtype:
        mark(writer, host, loops[0], tiling)


def _first_product(writer: Writer, group: Group, host: str) -> Product:
    now = writer.now(group)
    return main_product(now, host) or next(p for p in products_of(now, [writer.statement(host)]) if p.part.state)


def _even_step(length: int, step: int) -> int:
    """Without the matrix unit a step can be any length, so a short sum is cut with no remainder."""
    return min(range(step, 3 * step), key=lambda size: -length % size) if length > 3 * step else length


def _block_sizes(product: Product, tiling: Tiling) -> dict[str, int]:
    """Batch axes first, so that neighbouring blocks share operands."""
    sides = {product.rows[-1]: tiling.rows, product.columns[-1]: tiling.columns}
    return {axis.name: 1 for axis in form_of(product.statement).axes if axis.name not in sides} | sides


def _candidates(group: Group, product: Product) -> list[Tiling]:
    rows = table.MATRIX[group.target.name].products if product.dtype else table.SCALAR_PRODUCTS
    accumulators = sum(product.part.state for product in products_of(group))
    if product.part.value.dtype != "f32":
        rows = rows[1:]
    share = 1 << (accumulators - 1).bit_length()
    return [replace(row, columns=max(row.columns // share, 32)) for row in rows]


def _tiling(group: Group, product: Product, small: bool, split: bool) -> tuple[Tiling, int | None]:
    """The row of the table whose last block would finish first, and the length of a piece if the sum is split."""
    if small:
        return table.LAST_RESORT, None
    lengths = group.lengths(product.statement)
    terms = lengths[in_memory_order(product)[-1]]

    def choice(tiling: Tiling) -> tuple[float, Tiling, int | None]:
        blocks = trips(lengths, _block_sizes(product, tiling))
        piece = piece_length(group, blocks, terms) if split and 2 * blocks <= group.target.processors else None
        waves = -(-blocks * (-(-terms // piece) if piece else 1) // group.target.processors)
        work = tiling.rows * tiling.columns * (piece + _MERGE_COST if piece else terms)
        return waves * work / tiling.rate, tiling, piece

    written = _written_sides(product.statement, product)
    matching = [row for row in _candidates(group, product) if written == (row.rows, row.columns)]
    return min(map(choice, matching or _candidates(group, product)), key=lambda option: option[0])[1:]


def _written_sides(statement: Statement, product: Product) -> tuple[int | None, ...]:
    sizes = {loop.axis: loop.size.value for loop in statement.loops}
    return sizes.get(product.rows[-1]), sizes.get(product.columns[-1])


SCHEDULER = Scheduler("contraction", recipes)
