"""Split a block's program between a warpgroup that fills the rings and the warps that compute."""

from dataclasses import replace

from xform.lower.block import WARPGROUP, Block
from xform.lower.ops import Bind, Body, Fill, Loop, Nested, Operation, TensorCopy, data_reads, expand, walk


def wants_roles(block: Block, body: Body) -> bool:
    if not block.launch.marks.roles:
        return False
    controls = [index for op in walk(body) if isinstance(op, Nested) for index in op.controls()]
    if not any(isinstance(op, TensorCopy) and op.loads for op in walk(body)):
        reason = "no copy uses TMA"
    elif block.threads % WARPGROUP or block.threads + WARPGROUP > block.target.max_threads:
        reason = "the warps that compute must be one to seven whole warpgroups"
    elif any(read.tensor in block.private for read in data_reads(controls)):
        reason = "a loop's bounds depend on what the block computes"
    else:
        return True
    block.note(f"specialize-warps has no effect: {reason}")
    return False


def split_roles(body: Body) -> tuple[Body, Body]:
    """The producer's program and the consumers'."""

    def producing(op: Operation) -> Body:
        needed = any(isinstance(inner, Fill) or isinstance(inner, Bind) and inner.counter for inner in walk([op]))
        if needed and isinstance(op, Loop):
            return (replace(op, marks=replace(op.marks, unroll=1, order=None)),)
        return (op,) if needed or isinstance(op, Bind) else ()

    def consuming(op: Operation) -> Body:
        return () if isinstance(op, Fill) or (isinstance(op, Nested) and not op.body) else (op,)

    return expand(body, producing), expand(body, consuming)


def register_split(block: Block, needed: int) -> tuple[int, int] | None:
    """Registers a thread for the producer and the consumers; None if an even share is all that can be used."""
    even = block.target.register_file // (block.threads + WARPGROUP) // 8 * 8
    if even >= 240:
        return None
    producer = 24 if needed > 200 else 40
    return producer, min(even + (even - producer) * WARPGROUP // block.threads // 8 * 8, 240)
