"""Redraws the lines between statements, so that what the schedulers see does not depend on how a kernel is spelled."""

import math
from dataclasses import replace

from xform.autoschedule import table
from xform.autoschedule.group import Group, reduces
from xform.autoschedule.products import products_of
from xform.autoschedule.writer import Writer
from xform.ir.expand import form_of, linear_factors, main_reduction, outermost, weight_in
from xform.ir.expr import PLACES, Op, Read, Reduce
from xform.ir.program import Program, Statement
from xform.steps.one_pass import Gathered, in_one_pass
from xform.steps.primitives.convert_to_online_attention import weighted
from xform.steps.unfolding import Unfolder, outer_reads, without_softmax

_EXPONENTIALS = ("exp", "exp2", "pow", "softmax", "logsumexp")


def respell(writer: Writer) -> list[str]:
    """Returns lines that explain the steps."""
    lines = []
    nodes = (node for statement in writer.program.statements.values() for node in statement.value.walk())
    if any(isinstance(node, Op | Reduce) and node.name in _EXPONENTIALS for node in nodes):
        for statement in _open(writer.program):
            if _totals_rows_of_one_pass(writer.program, statement):
                writer.attempt("extract", statement.name, terms=True)
        if names := [name for name in reversed(list(writer.program.statements)) if _joined(writer, name)]:
            lines.append(f"auto takes the exponentials behind {', '.join(reversed(names))} in one pass")
    everything = Group(writer.history, frozenset(writer.program.statements))
    gates = [
        statement.name
        for statement in _open(writer.program)
        if _holds_a_sibling(everything, statement) or _searches_a_product(everything, statement)
    ]
    if gates and writer.attempt("extract", *gates):
        lines.append(f"auto extracts the products inside {', '.join(gates)}")
    for statement in _open(writer.program):
        if _has_long_terms(everything, statement) and writer.attempt("extract", statement.name, terms=True):
            lines.append(f"auto extracts the terms of {statement.name}")
    return lines


def _open(program: Program) -> list[Statement]:
    """Those that no step has scheduled."""
    return [s for s in program.statements.values() if not (s.loops or s.places or s.layout or s.matrix or s.online)]


def _joined(writer: Writer, name: str) -> bool:
    """Makes a statement online if it is the one that brings a softmax's reductions together."""
    program = writer.program
    statement = program.statements.get(name)
    if statement not in _open(program) or statement is None or not (found := _gathered(program, statement)):
        return False
    after = program.with_statements(found.statement).without_dead("")
    gone = [old for old in program.statements.values() if old.name not in after.statements]
    if not set(gone) <= set(_open(program)) or not _adds_a_reduction(program, statement, found):
        return False
    if found.weighted:
        # Sums of values that are needed anyway would be computed twice.
        if any(read.tensor in after.statements for read in _weighted_reads(program, statement)):
            return False
        if program.kernel.derivation and _is_a_wide_gradient(writer, found.statement):
            return False
        return weighted(program, statement) is None and writer.attempt("convert-to-online-attention", name)
    computed = any(tensor in program.statements for tensor, _ in found.scores)
    return (computed or any(map(reduces, gone))) and writer.attempt("convert-to-online", name)


def _is_a_wide_gradient(writer: Writer, statement: Statement) -> bool:
    """Its weights are needed along the other axis too, so one pass would save nothing unless it is one product."""
    group = Group(writer.history, frozenset())
    found = products_of(group, [statement])
    return len(found) > 1 or any(group.features(statement, p.columns) > table.LONGEST_WHOLE_AXIS for p in found)


def _gathered(program: Program, statement: Statement) -> Gathered | None:
    found = in_one_pass(program, statement, weighted=True)
    if found and not _weights_values(program, found):
        found = None
    found = found or in_one_pass(program, statement, weighted=False)
    if found is None or (not found.weighted and _is_product(found.statement)):
        return None
    # One that has a result for each score needs a second pass.
    unfolder, free = Unfolder(program, frozenset()), {axis.name for axis in statement.axes}
    for read in unfolder.reads_along(without_softmax(statement.value), free):
        for rank in (rank for tensor, rank in found.scores if tensor == read.tensor):
            row = (at.names for other, at in enumerate(read.subscripts) if other != rank)
            if (read.subscripts[rank].names & free).difference(*row):
                return None
    return found


def _weights_values(program: Program, found: Gathered) -> bool:
    """Whether it is attention: beside the weights, the terms have values, and nothing computed for each score."""
    main = main_reduction(found.statement)
    assert main and (weight := weight_in(main))
    others = [factor for factor in linear_factors(main.body) if factor != weight]
    reads = (read for factor in others for read in factor.reads() if read.tensor in program.statements)
    per_score = any(read.dtype != "bool" and weight.args[0].variables() <= read.variables() for read in reads)
    return not per_score and not main.body.variables() <= weight.variables()


def _is_product(statement: Statement) -> bool:
    """Whether one of its sums of exponentials has an axis that the scores lack."""
    sums = ((node, weight) for node in outermost(statement.value) if (weight := weight_in(node)))
    free = {axis.name for axis in statement.axes}
    return any(node.variables() & free - weight.variables() for node, weight in sums)


def _adds_a_reduction(program: Program, statement: Statement, found: Gathered) -> bool:
    """Otherwise it is only elementwise work after a statement that holds them all."""
    producers = (program.statements.get(read.tensor) for read in statement.value.reads())
    before = (_gathered(program, producer) for producer in producers if producer and not producer.online)
    return all(other.reductions < found.reductions for other in before if other and other.scores == found.scores)


def _weighted_reads(program: Program, statement: Statement) -> list[Read]:
    reads = (read for read in outer_reads(statement.value) if read.tensor in program.statements)
    return [read for read in reads if in_one_pass(program, program.statements[read.tensor], weighted=True)]


def _totals_rows_of_one_pass(program: Program, statement: Statement) -> bool:
    """As the mean of every token's loss does."""
    for node in outermost(statement.value):
        if node.name in ("sum", "mean"):
            terms = replace(statement, axes=(*statement.axes, *node.axes), value=node.body)
            found = _gathered(program, terms)
            if found and not found.weighted and _adds_a_reduction(program, terms, found):
                return True
    return False


def _has_long_terms(group: Group, statement: Statement) -> bool:
    """Whether it has few results and a reduction in each term, whose axes no step could tile where it stands."""
    form, lengths = form_of(statement), group.lengths(statement)
    inside = (part for part in form.parts if not form.summed.isdisjoint(form.spans[part.name]))
    nested = max((math.prod(lengths[axis] for axis in part.own) for part in inside), default=1)
    long = nested > 1 and nested * group.count(axis.extent for axis in form.reduced) > table.LONGEST_SERIAL_WORK
    few = group.count(axis.extent for axis in form.axes) < table.RESIDENT_BLOCKS * group.target.sms
    return long and few and not products_of(group, [statement])


def _searches_a_product(group: Group, statement: Statement) -> bool:
    """As the choice of a token does. The search then follows the product's own tiles, however few rows it has."""
    main = main_reduction(statement)
    return bool(main and main.name in PLACES and any(not p.part.state for p in products_of(group, [statement])))


def _holds_a_sibling(group: Group, statement: Statement) -> bool:
    """Whether one of its products could share a loop with another reduction that its result is combined with."""
    sums, form = list(outermost(statement.value)), form_of(statement)
    if not sums or len(found := products_of(group, [statement])) < len(form.parts):
        return False
    extents = {tuple(form.every_axis[name].extent for name in product.summed) for product in found}
    if len(extents) < len({product.summed for product in found}):
        return True
    operands = {read.tensor for product in found for read in product.operands}
    waiting, seen = outer_reads(statement.value), set()
    while waiting:
        other = group.program.statements.get(waiting.pop().tensor)
        if other and other.name not in seen:
            seen.add(other.name)
            if reduces(other) and not other.online and operands.intersection(other.inputs):
                return not isinstance(statement.value, Reduce)
            waiting += outer_reads(other.value)
    return False
