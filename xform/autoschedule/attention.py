"""A sum weighted by a softmax: one pass over the keys, with the scores never stored."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from xform.autoschedule import table
from xform.autoschedule.chains import schedule_chain
from xform.autoschedule.group import Declined, Group, reduces
from xform.autoschedule.products import Product, main_product, merge, products_of, side_to_merge
from xform.autoschedule.scheduler import Recipe, Scheduler
from xform.autoschedule.writer import Writer
from xform.ir.expand import form_of, linear_factors
from xform.ir.expr import Read
from xform.ir.form import Form, Part
from xform.ir.index import Index
from xform.ir.nest import MatrixUse
from xform.ir.precision import comes_from_bytes, exact_halves
from xform.ir.program import Statement
from xform.steps.primitives.convert_to_online_attention import weighted


def weighted_sums(group: Group) -> list[Statement]:
    """The statements that sum a softmax of the group times values."""
    visible = replace(group.program, statements={statement.name: statement for statement in group.statements})
    return [s for s in group.statements if (s.online.weighted if s.online else reduces(s) and weighted(visible, s))]


def attention_core(group: Group, host: Statement) -> frozenset[str]:
    """A weighted sum with its softmax and its scores. Grown pair by pair, the scores could end up elsewhere."""
    statements, main = group.program.statements, main_product(group, host.name)
    shared = [form_of(host).reduced[-1].name, *(main.rows if main else ())]
    per_score = set(statements).intersection(*(group.counterparts(host, axis) for axis in shared))
    names, waiting = {host.name}, [host]
    while waiting:
        found = [statements[name] for name in per_score.intersection(waiting.pop().inputs) - names]
        names.update(statement.name for statement in found)
        waiting += [statement for statement in found if not form_of(statement).reduced]
    # Its logsumexp needs the scores too, which would otherwise have to be stored.
    users = (user for name in names - {host.name} for user in group.program.users[name])
    beside = [user for user in users if reduces(user) and not products_of(group, [user])]
    return frozenset(names).union(s.name for s in beside if names.issuperset(statements.keys() & s.inputs))


def recipes(group: Group) -> Iterator[Recipe]:
    found = weighted_sums(group)
    if len(found) != 1:
        raise Declined(
            f"{found[0].name} and {found[1].name} are both attention" if found else "no softmax weights a sum"
        )
    host = found[0].name
    if group.written_host and group.written_host.name != host:
        raise Declined(f"the script has given the launch to {group.written_host.name}")
    for regroup, split in ((True, True), (True, False), (False, False)):
        yield partial(_schedule, group, host, regroup, split)


def _schedule(group: Group, host: str, regroup: bool, split: bool, writer: Writer) -> None:
    if not writer.statement(host).online:
        writer.do("convert-to-online-attention", host)
    _check(writer.now(group), writer.statement(host))
    if regroup:
        _fill_rows(writer, group, host)
    now, form = writer.now(group), writer.form(host)
    main = main_product(now, host)
    columns = tuple(axis.name for axis in form.axes if axis.name not in form.spans[_running_max(form).name])
    schedule_chain(writer, group, host, main.rows if main else (), columns, split, _rounded(now, main))


def _running_max(form: Form) -> Part:
    return form.by_name[f"{form.name}:max"]


def _check(group: Group, host: Statement) -> None:
    """Only the scores are computed inside the loop over keys; any other reduction would be repeated there."""
    form = form_of(host)
    columns = {axis.name for axis in form.axes} - set(form.spans[_running_max(form).name])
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
    free = form.spans[_running_max(form).name]  # a column that is divided is one of several that share a byte
    for read in form.by_name[f"{form.name}:acc"].value.reads() if f"{form.name}:acc" in form.by_name else ():
        for atom in (at.atom for at in read.subscripts):
            if atom is not None and atom.kind in ("div", "mod") and atom.args[0].name in free:
                return atom.args[0].name, atom.args[1]
    return None


def _rounded(group: Group, main: Product | None) -> Product | None:
    """The weights may be rounded to the values' type, as long as nothing else is rounded with them.

    The exception is the scale of quantised values. With it the weights may be of any size, so they take bf16.
    """
    if main is None or not main.plain:
        return None
    tensors, weights = group.program.source.tensors, f"{main.statement.name}:weights"
    halves = exact_halves(main.second, tensors)
    others = [f for f in linear_factors(main.first) if not (isinstance(f, Read) and f.tensor == weights)]
    masks_only = all(len(exact_halves(factor, tensors)) > 1 for factor in others)
    if comes_from_bytes(main.second, tensors):  # the weights then keep 16 bits, of the scores' type if that is one
        if not masks_only and all(f.variables().isdisjoint(main.rows[-1:]) for f in others) and "bf16" in halves:
            return replace(main, use=main.use or MatrixUse("bf16"))
        halves &= {next((p.dtype for p in products_of(group) if p.dtype in halves), "f16")}
    return replace(main, use=main.use or MatrixUse(next(iter(halves)))) if len(halves) == 1 and masks_only else None


SCHEDULER = Scheduler("attention", recipes)
