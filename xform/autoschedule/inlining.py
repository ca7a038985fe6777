"""Inlines the elementwise and shape statements at which a graph would never be cut."""

from xform.autoschedule import table
from xform.autoschedule.group import Group, reduces
from xform.autoschedule.products import products_of
from xform.autoschedule.writer import Writer
from xform.ir.dtypes import FLOATS, FP8, HALVES, INT8
from xform.ir.expr import Cast, Read
from xform.ir.precision import comes_from_bytes
from xform.ir.program import Program, Statement


def inline_cheap_statements(writer: Writer) -> list[str]:
    """Returns their names."""
    program = writer.program
    everything = Group(writer.history, frozenset(program.statements))
    multiplying = {product.statement.name for product in products_of(everything)}
    sizes: dict[str, int] = {}  # of the chosen statements, in operations
    computed: set[str] = set()  # what depends on a reduction
    for name, statement in program.statements.items():
        if reduces(statement) or not computed.isdisjoint(statement.inputs):
            computed.add(name)
        if not _is_open(program, statement):
            continue
        users = program.users[name]
        size = sum(sizes.get(node.tensor, 1) if isinstance(node, Read) else 1 for node in statement.value.walk())
        copies = max(sum(read.tensor == name for read in user.value.reads()) for user in users)
        # Between reductions, a value with several readers or a product's operand is where a cut costs least.
        landmark = name in computed and (len(users) > 1 or users[0].name in multiplying)
        landmark |= _narrows(program, statement) and any(user.name in multiplying for user in users)
        landmark |= quantises(program, statement) and any(
            user.name in multiplying for reader in users if not reduces(reader) for user in program.users[reader.name]
        )
        if size * copies <= table.INLINED_OPERATIONS and (not landmark or _is_view(program, statement)):
            sizes[name] = size
    if sizes and not writer.attempt("fuse", *sizes):
        return [name for name in sizes if writer.attempt("fuse", name)]
    return list(sizes)


def quantises(program: Program, statement: Statement) -> bool:
    """Whether it rounds wider floats to 8 bits."""
    value = statement.value
    rounds = isinstance(value, Cast) and value.to in FP8 + INT8 and any(r.dtype in FLOATS for r in value.reads())
    return rounds and _narrows(program, statement)


def _narrows(program: Program, statement: Statement) -> bool:
    """Unpacked weights are wider than what they are read from."""
    value = statement.value
    narrow = isinstance(value, Cast) and value.to in HALVES + FP8 + INT8
    return narrow and not comes_from_bytes(value.children()[0], program.source.tensors)


def _is_open(program: Program, statement: Statement) -> bool:
    touched = statement.loops or statement.places or statement.layout or statement.vector
    staged = any(stage.tensor == statement.name for stage in program.stages)
    stored = statement.scatters or statement.name in (*program.kernel.results, *program.source.olds.values())
    return not (touched or staged or stored or reduces(statement))


def _is_view(program: Program, statement: Statement) -> bool:
    return isinstance(statement.value, Read) or program.source.definitions[statement.name].form != "index"
