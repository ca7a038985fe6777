"""Keep large sums in AMD's accumulation registers, where LLVM would shuttle them to and fro."""

from collections.abc import Iterator

from xform.lower import ops
from xform.lower.block import Block
from xform.lower.thread import Call, For, Statement, Symbol, each_list

_VECTOR_REGISTERS = 256  # a thread has as many accumulation registers again, if no other wave shares its SIMD
_SIMDS = 4


def keep_accumulators(block: Block, program: tuple[Statement, ...], registers: int) -> tuple[Statement, ...]:
    """Before and after each loop, name the sums that nothing but MFMAs touches in it."""
    if registers <= _VECTOR_REGISTERS or block.threads > _SIMDS * block.target.lanes:
        return program

    def around(body: tuple[Statement, ...]) -> Iterator[Statement]:
        for statement in body:
            pins = _pins(block, statement.origin) if isinstance(statement, For) and statement.origin else []
            yield from (*pins, statement, *pins)

    return each_list(program, around)


def _pins(block: Block, loop: ops.Loop) -> list[Call]:
    others = [op for op in ops.walk(loop.body) if not isinstance(op, ops.Nested) and not _accumulates(op)]
    touched = set().union(*(op.touches() for op in others))
    sums = {p.assign.target.tensor: p.instruction for p in ops.products(loop.body) if not p.writes() & touched}
    if block.words(sums) > _VECTOR_REGISTERS:
        return []
    lanes = block.target.lanes
    return [Call("xf_keep_accumulators", (Symbol(name),), (row.m * row.n // lanes,)) for name, row in sums.items()]


def _accumulates(op: ops.Operation) -> bool:
    return isinstance(op, ops.Product) and op.accumulate
