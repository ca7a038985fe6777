"""A sum weighted by a softmax: one pass over the keys, with the scores never stored."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from xform.ir.expand import form_of, linear_factors
from xform.ir.expr import Read
from xform.ir.form import Form, Part
from xform.ir.index import Index
from xform.ir.precision import exact_halves
from xform.ir.program import Statement
from xform.steps.auto import table
from xform.steps.auto.chains import chain_tilings, finish_chain, tile_chain
from xform.steps.auto.group import Declined, Group, reduces
from xform.steps.auto.products import Product, main_product, merge, products_of, side_to_merge
from xform.steps.auto.scheduler import Recipe, Scheduler
from xform.steps.auto.writer import Writer
from xform.steps.convert_to_online_attention import weighted

_ATTEMPTS = 3  # as many as `chain_tilings` gives


def weighted_sums(group: Group) -> list[Statement]:
    """The statements that sum a softmax of the group times values."""
    visible = replace(group.program, statements={statement.name: statement for statement in group.statements})
    return [s for s in group.statements if (s.online.weighted if s.online else reduces(s) and weighted(visible, s))]


def recipes(group: Group) -> Iterator[Recipe]:
    found = weighted_sums(group)
    if len(found) != 1:
        raise Declined(
            f"{found[0].name} and {found[1].name} are both attention" if found else "no softmax weights a sum"
        )
    host = found[0].name
    if group.written_host and group.written_host.name != host:
        raise Declined(f"the script has given the launch to {group.written_host.name}")
    for attempt in range(_ATTEMPTS):
        for regroup, split in ((True, True), (True, False), (False, False)):
            yield partial(_schedule, group, host, attempt, regroup, split)


def _schedule(group: Group, host: str, attempt: int, regroup: bool, split: bool, writer: Writer) -> None:
    if not writer.statement(host).online:
        writer.do("convert-to-online-attention", host)
    _check(writer.now(group), writer.statement(host))
    if regroup:
        _fill_rows(writer, group, host)
    now, form = writer.now(group), writer.form(host)
    main, peak = main_product(now, host), _peak(form)
    rows = main.rows if main else ()
    columns = tuple(axis.name for axis in form.axes if axis.name not in form.spans[peak.name])
    rounded = _rounded(now, main)
    features = [form.every_axis[axis].extent for axis in columns[-1:]]
    for product in products_of(now):
        if product.part.label != host:
            features.append(form_of(product.statement).every_axis[product.summed[-1]].extent)
    widest = max((now.length(extent, features=True) for extent in features), default=1)
    on_matrix_unit = rounded is not None or any(product.dtype for product in products_of(now))
    height = now.lengths(writer.statement(host))[rows[-1]] if rows else 1
    tilings = list(chain_tilings(now, height, widest, on_matrix_unit))
    tiling = tilings[min(attempt, len(tilings) - 1)]
    if any(_is_per_score(now, host, read, rows) for read in now.inputs(form.reads())):
        tiling = replace(tiling, step=max(tiling.step // 2, table.LAST_RESORT.step))
    loop = tile_chain(writer, group, host, rows, columns, tiling, split)
    if not writer.statement(host).decomposed:
        writer.do("decompose", host)
    finish_chain(writer, group, host, loop, tiling, rounded)


def _peak(form: Form) -> Part:
    return next(state for state in form.states if state.combine == "peak")


def _check(group: Group, host: Statement) -> None:
    """Only the scores are computed inside the loop over keys; any other reduction would be repeated there."""
    form = form_of(host)
    columns = {axis.name for axis in form.axes} - set(form.spans[_peak(form).name])
    keys = group.counterparts(host, form.reduced[-1].name)
    producers = {producer.name for producer in group.producers(host)}
    for statement in group.statements:
        if statement is host or not reduces(statement):
            continue
        if statement.name not in producers:
            if products_of(group, [statement]):
                raise Declined(f"{statement.name} is a product of its own")
            continue
        shared = [axis.name for axis in form.axes if axis.name not in columns]
        lacks = [axis for axis in shared if statement.name not in group.counterparts(host, axis)]
        repeated = group.count(form.every_axis[axis].extent for axis in lacks) > table.LONGEST_WHOLE_AXIS
        if statement.name not in keys or repeated or any(map(reduces, group.producers(statement))):
            raise Declined(f"{statement.name} is not the scores, and would be computed again for each tile")


def _fill_rows(writer: Writer, group: Group, host: str) -> None:
    """With few queries, the heads that share their keys become rows too."""
    main = main_product(writer.now(group), host)
    lengths = writer.now(group).lengths(writer.statement(host))
    shortest = table.MATRIX[group.target.name].short_chains[0].rows
    if main and lengths[main.rows[-1]] >= shortest:
        return
    if (shared := _shared_heads(writer.form(host))) and not writer.loops(host, shared[0]):
        into = (writer.fresh_axis("outer"), writer.fresh_axis("inner"))
        spelled: dict[str, list[str]] = {}
        for name, axis in writer.now(group).counterparts(writer.statement(host), shared[0]).items():
            spelled.setdefault(axis, []).append(name)
        for axis, names in spelled.items():
            writer.do("split-axis", *names, axis=axis, into=into, size=shared[1])
    now = writer.now(group)
    if main := main_product(now, host):
        # Rows of this product that are not rows of the scores' would each need keys of their own.
        scores = [p for p in products_of(now) if p.part.label != host]
        rows = [axis for axis in main.rows if all(_is_row(now, host, axis, product) for product in scores)]
        merge(writer, group, host, side_to_merge(rows, now.lengths(main.statement)), "rows")


def _is_row(group: Group, host: str, axis: str, product: Product) -> bool:
    theirs = group.counterparts(group.program.statements[host], axis).get(product.statement.name)
    return theirs in (*product.rows, *product.columns)


def _shared_heads(form: Form) -> tuple[str, Index] | None:
    """The axis that the values read only through a quotient or a remainder, and the divisor."""
    free = {axis.name for axis in form.axes}
    for read in form.by_name[f"{form.name}:acc"].value.reads() if f"{form.name}:acc" in form.by_name else ():
        for atom in (at.atom for at in read.subscripts):
            if atom is not None and atom.kind in ("div", "mod") and atom.args[0].name in free:
                return atom.args[0].name, atom.args[1]
    return None


def _rounded(group: Group, main: Product | None) -> Product | None:
    """The weights may be rounded to the values' type, as long as nothing else is rounded with them."""
    if main is None or not main.plain:
        return None
    tensors, weights = group.program.source.tensors, f"{main.statement.name}:weights"
    halves = exact_halves(main.second, tensors)
    others = [f for f in linear_factors(main.first) if not (isinstance(f, Read) and f.tensor == weights)]
    masks_only = all(len(exact_halves(factor, tensors)) > 1 for factor in others)
    return replace(main, dtype=main.dtype or next(iter(halves))) if len(halves) == 1 and masks_only else None


def _is_per_score(group: Group, host: str, read: Read, rows: tuple[str, ...]) -> bool:
    """A bias or a mask with an element for each score, which takes registers beside the scores."""
    key = form_of(group.program.statements[host]).reduced[-1].name
    return bool(rows) and {key, rows[-1]} <= read.variables()


SCHEDULER = Scheduler("attention", recipes)
