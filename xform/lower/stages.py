"""The one formula of every pipeline: at step t, an operation with lag s runs iteration t - s, if there is one."""

from dataclasses import dataclass, replace

from xform.ir import index as ix
from xform.ir.expr import Expr, Read
from xform.ir.index import Index
from xform.lower.block import Block
from xform.lower.ops import Body, Loop, Operation, Release, expand, when


@dataclass(frozen=True, eq=False)
class Staged:
    op: Operation
    lag: int = 0  # a copy that runs ahead has a negative one
    every_step: bool = False  # from step `lag` on, whether or not any iteration is due
    slot: int = 0  # when the modulo schedule starts it


def expand_stages(loop: Loop, entries: list[Staged]) -> Body:
    """The prologue, the steady state and the epilogue, right for any number of iterations."""
    lags = [entry.lag for entry in entries if not entry.every_step]
    ahead, behind = max(0, -min(lags, default=0)), max(0, *lags, 0)
    if not ahead and not behind:
        return (replace(loop, body=tuple(entry.op for entry in entries)),)

    def step(at: Index, due: list[Staged], known: Index | None, steady: bool = False) -> list[Operation]:
        ops: list[Operation] = []
        for entry in due:
            op, iteration = entry.op, at - entry.lag
            if isinstance(op, Release) and not steady:
                op = replace(op, newer=0)
            exists = loop.stop - 1 - iteration
            proven = entry.every_step or (known is not None and ix.nonnegative(exists - known))
            ops += when([] if proven else [exists], [op.substitute({loop.name: iteration})])
        return ops

    def opening(number: int, known: Index | None) -> list[Operation]:
        return step(loop.start + number, [entry for entry in entries if entry.lag <= number], known)

    kernel = replace(loop, start=loop.start + behind)
    kernel = replace(kernel, body=tuple(step(kernel.var, entries, loop.stop - 1 - kernel.var, steady=True)))
    early = [op for number in range(-ahead, 0) for op in opening(number, None)]
    if not behind:
        return (*early, kernel)
    any_iteration = loop.stop - 1 - loop.start
    end = loop.stop if behind == 1 else ix.maximum(loop.stop, loop.start + behind)
    prologue = [op for number in range(behind) for op in opening(number, any_iteration)]
    epilogue = [
        op
        for number in range(behind)
        for op in step(end + number, [entry for entry in entries if entry.every_step or entry.lag > number], None)
    ]
    return (*early, *when([any_iteration], (*prologue, kernel, *epilogue)))


def rotate(block: Block, entries: list[Staged], name: str, slots: int, use: Index) -> None:
    """Give a shared tile several slots, and send each iteration's accesses to the next."""
    if slots == 1:
        return
    buffer = block.buffers[name]
    block.buffers[name] = replace(buffer, shape=(ix.const(slots), *buffer.shape))
    block.tiles[name] = replace(block.tiles[name], slots=slots)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and node.tensor == name:
            return replace(node, subscripts=(use % slots, *node.subscripts))
        return node

    for at, entry in enumerate(entries):
        if name in entry.op.touches():
            (op,) = expand([entry.op], lambda inner: [inner.rewrite(rule)])
            entries[at] = replace(entry, op=op)
