"""Products, with the work on their operands and results: plain, side by side, or one feeding another."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from xform.autoschedule import table
from xform.autoschedule.chains import Axes, schedule_chain
from xform.autoschedule.group import Declined, Group, reduces
from xform.autoschedule.inlining import quantises
from xform.autoschedule.narrow_tiles import SCALED_STEP, fills_words, streamed, tables
from xform.autoschedule.product_tiles import block_sizes, tilings, usable_tilings
from xform.autoschedule.products import (
    Product,
    allows_warps,
    in_memory_order,
    inputs_behind,
    main_product,
    mark,
    merge,
    products_of,
    side_to_merge,
    tensorize,
    tile_sides,
)
from xform.autoschedule.scheduler import Recipe, Scheduler
from xform.autoschedule.table import Tiling
from xform.autoschedule.writer import Writer
from xform.ir.expand import form_of
from xform.ir.expr import Expr
from xform.ir.index import Index
from xform.ir.program import Statement

_MOST_SIDE_BY_SIDE = 4
_TALLEST = 128  # rows of a usual tile
_SMALLEST_GROUP = 8  # columns of the narrowest matrix instruction


def recipes(group: Group) -> Iterator[Recipe]:
    found = products_of(group)
    if not found and (grouped := _grouped_axis(group)):
        yield partial(_in_groups, group, *grouped)
        return
    if not found:
        raise Declined("no sum pairs rows with columns")
    mains = [product for product in found if product.part.state]
    if chained := [product for product in mains if _feeders(group, product)]:
        rows, columns = _chain_axes(group, chained[-1])
        yield from (partial(_chain, group, chained[-1].statement.name, rows, columns, split) for split in (True, False))
        return
    for product in found:
        if slow := next((s for s in group.producers(product.statement) if reduces(s)), None):
            raise Declined(f"{slow.name} would be reduced again for each tile of {product.statement.name}")
        if again := _quantised_again(group, product):
            raise Declined(f"{again} would be quantised again for each tile of {product.statement.name}")
    if not mains:
        yield _nested(group, found[0])
        return
    if len(mains) > _MOST_SIDE_BY_SIDE:
        raise Declined(f"the accumulators of {len(mains)} products do not fit in registers")
    host = group.written_host or mains[0].statement
    if any(product.statement is host for product in mains):
        yield partial(_side_by_side, group, host.name, regroup=True, split=len(group.statements) == 1)
        yield partial(_side_by_side, group, host.name)
        if group.features(host, [form_of(host).axes[-1].name]) <= table.LONGEST_WHOLE_AXIS:
            yield partial(_side_by_side, group, host.name, whole_rows=True)
    reader = group.written_host or group.kept[-1]
    reads_all = all(product.statement in group.producers(reader) for product in mains)
    if reads_all and (group.written_host or not reduces(reader)):
        yield partial(_under_reader, group, reader.name)


def _quantised_again(group: Group, product: Product) -> str | None:
    """An operand that several tiles would each round to 8 bits, at many times the cost of reading it rounded."""
    if product.statement.loops or product.statement.places:
        return None
    for factor, others in (product.first, product.columns), (product.second, product.rows):
        if group.features(product.statement, others) > table.LONGEST_WHOLE_AXIS:
            for statement in _behind(group, factor):
                if quantises(group.program, statement) and not statement.places:
                    return statement.name
    return None


def _grouped_axis(group: Group) -> tuple[str, str, Index] | None:
    """A sum, and an axis that one factor reads only by groups, as a grouped convolution's input does its channels."""
    for statement in group.statements:
        if statement.loops or statement.places or statement.layout or not group.reduced(statement):
            continue
        form = form_of(statement)
        free = {axis.name for axis in form.axes}
        atoms = (atom for read in form.reads() for at in read.subscripts for atom in at.atoms())
        for dividend, size in (atom.args for atom in atoms if atom.kind == "div"):
            if dividend.name in free and group.length(size, features=True) >= _SMALLEST_GROUP:
                return statement.name, dividend.name, size
    return None


def _in_groups(group: Group, host: str, axis: str, size: Index, writer: Writer) -> None:
    into = (writer.fresh_axis("outer"), writer.fresh_axis("inner"))
    writer.do("split-axis", host, axis=axis, into=into, size=size)
    now = writer.now(group)
    if not main_product(now, host) or any(map(reduces, now.producers(writer.statement(host)))):
        raise Declined("no sum pairs rows with columns")
    _side_by_side(now, host, writer, regroup=True)


def _feeders(group: Group, product: Product) -> list[Product]:
    """The products that its factors are computed from."""
    parts = form_of(product.statement).needed(product.first, product.second)
    nested = [other for other in products_of(group, [product.statement]) if other.part.name in parts]
    return nested + products_of(group, _behind(group, product.first, product.second))


def _behind(group: Group, *factors: Expr) -> list[Statement]:
    """The statements that they read, then those that these are computed from."""
    read = {read.tensor for factor in factors for read in factor.reads()}
    direct = [statement for statement in group.statements if statement.name in read]
    return list(dict.fromkeys([*direct, *(producer for each in direct for producer in group.producers(each))]))


def _chain_axes(group: Group, last: Product) -> tuple[Axes, Axes]:
    """The axes of its computed factor and of the other one, unless the chain is better cut."""
    host, feeders = last.statement, _feeders(group, last)
    if group.written_host not in (None, host):
        raise Declined(f"the script has not given the launch to {host.name}, the last product")
    if len(feeders) + 1 < len(products_of(group)) or any(_feeders(group, feeder) for feeder in feeders):
        raise Declined(f"only one product can feed another in a launch, and {host.name} has more around it")
    if slow := next((s for s in group.producers(host) if reduces(s) and not products_of(group, [s])), None):
        raise Declined(f"{slow.name} would be reduced again for each tile of {host.name}")
    computed = {s.name for s in group.producers(host) if products_of(group, [s, *group.producers(s)])}
    computed |= form_of(host).by_name.keys()
    in_first, in_second = (any(r.tensor in computed for r in factor.reads()) for factor in (last.first, last.second))
    rows, columns = (last.rows, last.columns) if in_first else (last.columns, last.rows)
    can_be_cut = not group.written_host and any(feeder.statement is not host for feeder in feeders)
    if can_be_cut and ((in_first and in_second) or group.features(host, columns) > table.LONGEST_WHOLE_AXIS):
        raise Declined(f"{feeders[0].part.label} would be computed again for each tile of {host.name}'s columns")
    return rows, columns


def _nested(group: Group, product: Product) -> Recipe:
    """A product inside another reduction, as in the largest score of each row."""
    form, name = form_of(product.statement), product.statement.name
    free = {axis.name for axis in form.axes}
    rows = next((side for side in (product.rows, product.columns) if free.issuperset(side)), None)
    if rows is None or not form.reduced or product.part.name not in form.running:
        return partial(_in_place, group, name)
    return partial(_chain, group, name, rows, (), False)


def _in_place(group: Group, host: str, writer: Writer) -> None:
    """A product whose axes no step can reach keeps the default tiles."""
    writer.fuse(group.others(writer.statement(host)), None, host)
    tensorize(writer, group, None)


def _chain(group: Group, host: str, rows: Axes, columns: Axes, split: bool, writer: Writer) -> None:
    writer.make_online([writer.statement(host)])
    schedule_chain(writer, group, host, rows, columns, split)


def _side_by_side(
    group: Group, host: str, writer: Writer, regroup: bool = False, split: bool = False, whole_rows: bool = False
) -> None:
    """One loop along the sum feeds every product, and what reads them follows the first one's tiles."""
    main = _first_product(writer, group, host)
    if regroup:
        lengths = group.lengths(main.statement)
        merge(writer, group, host, writer.choose(_rows_to_merge(group, main, lengths)), "rows")
        merge(writer, group, host, side_to_merge(main.columns, lengths), "columns")
        merge(writer, group, host, in_memory_order(main), "terms")
        main = _first_product(writer, group, host)
    now, (*outer, key) = writer.now(group), in_memory_order(main)
    if whole_rows:
        shallow = (row for row in reversed(usable_tilings(now, main, writer.fallback_level)) if not row.deep)
        tiling = replace(next(shallow, table.LAST_RESORT), warps=None)
    else:
        tiling = writer.choose(tilings(now, main, writer, split and not main.statement.loops))
    sizes = block_sizes(main, tiling)
    if whole_rows:
        del sizes[form_of(main.statement).axes[-1].name]
    writer.spread(host, ({key: tiling.piece} if tiling.piece else {}) | sizes, splits=bool(tiling.piece))
    step = tiling.step if main.dtype else _even_step(now.lengths(main.statement)[key], tiling.step)
    if tiling.interval and not (outer or writer.loops(host, key)):
        writer.serial(host, {key: tiling.interval})
        writer.do("tile", host, **{key.rstrip("'"): step})
    loop = str(writer.serial(host, dict.fromkeys(outer, 1) | {key: step}))
    mains = [product for product in products_of(now) if product.part.state]
    writer.fuse(dict.fromkeys(p.statement.name for p in mains if p.statement.name != host), loop, host)
    writer.fuse(dict.fromkeys(s.name for p in mains for s in now.producers(p.statement)), loop, host)
    if not whole_rows:
        writer.make_online(s for s in now.statements if now.reduced(s) and not s.places and s.name != host)
    writer.fuse(now.others(main.statement), None, host)
    scales = [read for product in mains for read in product.scales if tiling.scales]
    if step <= SCALED_STEP and not fills_words(now, scales, step):  # a whole piece's scales are enough for cp.async
        writer.stage(inputs_behind(now, scales if tiling.piece else []), None, host)
        scales = []
    looked_up = [read for product in mains for read in tables(now, product)]
    moving = [read for read in looked_up if any(at.names & {*main.summed} for at in read.subscripts[:-1])]
    writer.stage([read.tensor for read in looked_up if read not in moving], None, host)
    writer.stage([read.tensor for read in moving], loop, host)
    writer.stage(inputs_behind(now, [*(read for p in mains for read in streamed(now, p)), *scales]), loop, host)
    _finish(writer, group, host, [loop], tiling)


def _rows_to_merge(group: Group, product: Product, lengths: dict[str, int]) -> list[tuple[str, ...]]:
    """Rows that are gathered anyway may run on into the next image, which saves padding each image's last tile."""
    needed = side_to_merge(product.rows, lengths)
    many = math.prod(lengths[axis] for axis in product.rows) > _TALLEST * group.target.sms
    padded = math.prod(lengths[axis] for axis in needed) % _TALLEST
    return [needed, product.rows] if 1 < len(needed) < len(product.rows) and many and padded else [needed]


def _under_reader(group: Group, host: str, writer: Writer) -> None:
    """The reader has the tiles, and each product runs its own sum inside them."""
    found = [product for product in products_of(group) if product.part.state]
    tiling = writer.choose(tilings(group, found[0], writer, False))
    theirs, reader = block_sizes(found[0], tiling), writer.statement(host)
    sizes, lengths = {}, group.lengths(found[0].statement)
    unmatched = {name for name, size in theirs.items() if min(size, lengths[name]) > 1}
    for axis in form_of(reader).axes:
        if group.grain(reader, axis.name) is not None:
            exact, resized = (group.counterparts(reader, axis.name, resized) for resized in (False, True))
            match = (resized | exact).get(found[0].statement.name, "")
            sizes[axis.name] = theirs.get(match, 1)
            unmatched.discard(match)
        elif not group.written_host:
            raise Declined(f"tiles of {host} along {axis.name} would repeat a product")
    if unmatched and not group.written_host:
        raise Declined(f"no axis of {host} runs along {min(unmatched)} of {found[0].statement.name}")
    writer.spread(host, sizes)
    for product in found:
        name = product.statement.name
        writer.fuse([name], None, host)
        *outer, key = in_memory_order(product)
        writer.serial(name, dict.fromkeys(outer, 1) | {key: tiling.step})
    writer.fuse(group.others(reader), None, host)
    loops = {writer.statement(product.statement.name).loops[-1].name: product for product in found}
    for loop, product in loops.items():
        staged = {stage.tensor for stage in writer.program.stages if stage.loop == loop}
        if wanted := {read.tensor: None for read in group.inputs(product.operands) if read.tensor not in staged}:
            writer.do("stage", *wanted, at=loop)
    _finish(writer, group, host, list(loops), tiling)


def _finish(writer: Writer, group: Group, host: str, loops: list[str], tiling: Tiling) -> None:
    now = writer.now(group)
    main = next(product for product in products_of(now) if product.part.state)
    tuned = tile_sides(writer, now, main) == (tiling.rows, tiling.columns)
    tuned &= allows_warps(group, tiling.warps)
    tensorize(writer, group, tiling.warps if tuned else None)
    for loop in loops:
        writer.pipeline(loop, max(tiling.depth // len(loops), min(tiling.depth, 2)))
    if tuned and main.dtype:
        mark(writer, host, loops[0], tiling)
    elif tuned and tiling.threads and not writer.statement(host).launch.threads:
        writer.do("threads", host, count=tiling.threads)
        writer.attempt("order-blocks", host, group=tiling.group)


def _first_product(writer: Writer, group: Group, host: str) -> Product:
    found = [product for product in products_of(writer.now(group), [writer.statement(host)]) if product.part.state]
    if not found:
        raise Declined(f"{host} is no longer a product once its axes are merged, since one of them is empty")
    return min(found, key=lambda product: product.part.label != host)


def _even_step(length: int, step: int) -> int:
    """Without the tensor cores a step can be any length, so a short sum is cut with no remainder if it can be."""
    fitting = (
        size for size in (step, *range(step - 4, step // 2, -4), *range(3 * step // 2, 0, -1)) if length % size == 0
    )
    return size if length <= 8 * step and (size := next(fitting)) >= min(length, step // 2) else step


SCHEDULER = Scheduler("contraction", recipes)
