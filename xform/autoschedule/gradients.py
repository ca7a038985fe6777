"""Prepares a gradient for the schedulers: which weights are computed again, rounded, or held a chunk at a time."""

from xform.autoschedule import table
from xform.autoschedule.attention import weighted_sums as attention_sums
from xform.autoschedule.group import Group
from xform.autoschedule.products import products_of
from xform.autoschedule.recomputation import WeightedSum, core, is_narrow, launches, passengers, weighted_sums, width
from xform.autoschedule.writer import Writer
from xform.ir.expand import linear_factors, outermost
from xform.ir.expr import Read, Reduce
from xform.ir.precision import comes_from_bytes, exact_halves
from xform.ir.program import Statement

_ROWS = 128  # of a block
_SHORTEST_CHUNKED = 1024  # an axis
_MANY_WEIGHTS = 1 << 26  # from which on they are cut into eight chunks, and not four


def free_softmaxes(writer: Writer) -> list[str]:
    """Weights that are summed down their columns, as a gradient's are, can then be computed a tile at a time."""
    everything, before = _everything(writer), writer.history
    statements = writer.program.statements
    names = [
        read.tensor
        for product in products_of(everything)
        for read in product.operands
        if read.tensor in statements and _is_softmax_across(statements[read.tensor], read, product.summed)
    ]
    if names and writer.attempt("extract", *dict.fromkeys(names), softmax=True):
        # A row's sum may stand inside the statement that uses it for each score.
        readers = {user.name: user for name in names for user in writer.program.users[name]}
        for name, reader in readers.items():
            if len(reader.axes) >= len(statements[names[0]].axes) and not products_of(everything, [reader]):
                writer.attempt("extract", name)
        if weighted_sums(_everything(writer)):
            return [f"auto extracts the maximum and the total of {', '.join(dict.fromkeys(names))}"]
    writer.history = before
    return []


def _is_softmax_across(statement: Statement, read: Read, summed: tuple[str, ...]) -> bool:
    softmaxes = (node for node in outermost(statement.value) if node.name == "softmax")
    along = {axis.name for node in softmaxes for axis in node.axes}
    places = [at for axis, at in zip(statement.axes, read.subscripts, strict=False) if axis.name in along]
    return bool(places) and all(at.names.isdisjoint(summed) for at in places)


def prepare_gradient(writer: Writer) -> list[str]:
    """Returns lines that explain the steps."""
    if any(statement.loops or statement.places for statement in writer.program.statements.values()):
        return []
    for total in weighted_sums(_everything(writer)):
        if _is_summed_again(_everything(writer), total):
            writer.attempt("fuse", total.name)
    lines = []
    for first in sorted(launches(_everything(writer)), key=len, reverse=True):
        sums = next(each for each in launches(_everything(writer)) if each[0].name == first[0].name)
        # The launch with the fewest accumulators comes last, and has the most room for passengers.
        alone = all(
            core(sums).isdisjoint(core(other))
            for other in launches(_everything(writer))
            if other[0].name != sums[0].name
        )
        lines += _give_own_weights(writer, sums, passengers(_everything(writer), sums) if alone else frozenset())
    if wide := _wide_sums(_everything(writer)):
        lines += _give_own_weights(writer, wide, frozenset())
    lines += _round_operands(writer) + _round_scaled_bytes(writer)
    return lines + _in_chunks(writer) if wide else lines


def _everything(writer: Writer) -> Group:
    return Group(writer.history, frozenset(writer.program.statements))


def _is_summed_again(group: Group, total: WeightedSum) -> bool:
    """As the gradient of a key is over the heads that share it. One sum is better, unless it leaves SMs idle."""
    users = group.program.users[total.name]
    if len(users) != 1 or not isinstance(users[0].value, Reduce) or total.name in group.program.kernel.results:
        return False
    blocks = group.count(axis.extent for axis in users[0].axes) // width(group, total) // _ROWS
    short = group.lengths(total.product.statement)[total.product.summed[-1]] < table.SHORTEST_SPLIT
    return is_narrow(group, total) and (short or blocks >= group.target.sms)


def _give_own_weights(writer: Writer, sums: list[WeightedSum], riding: frozenset[str]) -> list[str]:
    """Copies those of the weights' statements that anything else needs too."""
    names, program = core(sums) | riding, writer.program
    scores = [s for s in program.statements.values() if any(s.name in total.scores for total in sums)]
    shared = {s.name for s in scores if any(user.name not in names for user in program.users[s.name])}
    shared.update(s.name for s in scores if s.name in program.kernel.results)
    for statement in reversed(scores):
        shared.update(name for name in statement.inputs if statement.name in shared and name in names)
    own = (statement for statement in program.statements.values() if statement.name in names - shared)
    readers = tuple(statement.name for statement in own if shared.intersection(statement.inputs))
    copied = [statement.name for statement in scores if statement.name in shared]
    if not copied or not writer.attempt("recompute", *copied, **{"for": readers}):
        return []
    return [f"auto computes {', '.join(copied)} again for {' and '.join(total.name for total in sums)}"]


def _round_operands(writer: Writer) -> list[str]:
    """In a derived kernel, a stored operand takes the 16-bit type of the other one, as it would in PyTorch."""
    everything, program = _everything(writer), writer.program
    if program.kernel.derivation is None:
        return []
    wanted: dict[str, str] = {}
    for product in products_of(everything):
        for ours, theirs in ((product.first, product.second), (product.second, product.first)):
            halves = exact_halves(theirs, program.source.tensors)
            if product.plain and not product.dtype and len(halves) == 1 and isinstance(ours, Read):
                wanted.setdefault(ours.tensor, *halves)
    unstored = frozenset().union(*map(core, launches(everything)), *(s.inputs for s in attention_sums(everything)))
    names = [name for name in wanted if name in program.statements.keys() - unstored]
    rounded = [name for name in names if writer.attempt("round", name, to=wanted[name])]
    return [f"auto rounds {', '.join(rounded)} for the tensor cores"] if rounded else []


def _round_scaled_bytes(writer: Writer) -> list[str]:
    """The gradient through quantised weights takes them dequantised, in the 16-bit type of the gradient it is given."""
    everything, tensors, rounded = _everything(writer), writer.program.source.tensors, []
    for product in products_of(everything) if writer.program.kernel.derivation else ():
        quantised = [comes_from_bytes(factor, tensors) for factor in (product.first, product.second)]
        if product.plain and not product.dtype and sum(quantised) == 1:
            other = product.second if quantised[0] else product.first
            by_term = (f for f in linear_factors(other) if f.variables() & {*product.rows, *product.columns})
            halves = {half for factor in by_term for half in exact_halves(factor, tensors)}
            if len(halves) == 1 and writer.attempt("tensorize", product.part.label, operands=halves.pop()):
                rounded.append(product.part.label)
    return [f"auto rounds the scaled operand of {', '.join(rounded)} for the tensor cores"] if rounded else []


def _wide_sums(group: Group) -> list[WeightedSum]:
    """Those of the largest weights that have too many columns for a block, as the gradients of a vocabulary have."""
    wide = [total for total in weighted_sums(group) if not is_narrow(group, total)]
    largest = max(wide, key=lambda total: group.elements(total.feeders[0]), default=None)
    if largest is None or group.history.sizes is None:
        return []
    shape = group.program.source.tensors[largest.feeders[0]].shape
    related = [total for total in wide if set(total.feeders) & set(largest.feeders)]
    return related if max(map(group.length, shape)) >= _SHORTEST_CHUNKED else []


def _in_chunks(writer: Writer) -> list[str]:
    """Along their longest axis, since the sums along it are gathered in f32."""
    everything = _everything(writer)
    names = {name for total in _wide_sums(everything) for name in total.scores}
    scores = [statement for statement in everything.statements if statement.name in names]
    if not scores:
        return []
    axis = max(reversed(scores[0].axes), key=lambda axis: everything.length(axis.extent)).name
    count = 8 if everything.elements(scores[0].name) >= _MANY_WEIGHTS else 4
    if not writer.attempt("chunk", *(statement.name for statement in scores), axis=axis, count=count):
        return []
    return [f"auto holds {scores[-1].name} in {count} chunks along {axis}, one at a time"]
