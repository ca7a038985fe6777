"""Run copies ahead of their readers: cp.async groups, TMA rings, or loads held in registers."""

from xform.ir import index as ix
from xform.lower.block import Block
from xform.lower.copies import is_inbound
from xform.lower.modulo import modulo_schedule
from xform.lower.ops import (
    AsyncCopy,
    Barrier,
    Bind,
    Body,
    Commit,
    Fill,
    Loop,
    Map,
    TensorCopy,
    Wait,
    Work,
    describe,
)
from xform.lower.plan import Report
from xform.lower.prefetch import through_registers
from xform.lower.rings import fill_rings
from xform.lower.stages import Staged, expand_stages, rotate
from xform.lower.turns import take_turns


def pipeline(block: Block, body: Body) -> Body:
    entries = [Staged(op) for op in _awaited(_inner_loops(block, body, repeated=False), body)]
    fill_rings(block, entries, body, None, ix.const(0))
    return tuple(entry.op for entry in entries)


def _inner_loops(block: Block, body: Body, repeated: bool) -> Body:
    return tuple(new for op in body for new in (_pipelined(block, op, repeated) if isinstance(op, Loop) else [op]))


def _pipelined(block: Block, loop: Loop, repeated: bool) -> Body:
    """`repeated`: the loop runs more than once, so its rings go on from where they stood."""
    early = [op for op in loop.body if loop.marks.depth > 1 and is_inbound(block, op)]
    if loop.marks.depth > 1 and not early:
        block.note(f"pipeline {loop.name}: no copy from global memory stands directly in this loop")
    own = tuple(op for op in loop.body if op not in early)
    ops = _awaited(_inner_loops(block, own, repeated=True), own)
    entries = modulo_schedule(block, loop, ops) if loop.marks.modulo else [Staged(op) for op in ops]
    if loop.marks.ping_pong:
        take_turns(block, loop, entries)
    through_registers(block, loop, entries, [op for op in early if isinstance(op, Map)])
    _in_groups(block, entries, loop, [op for op in early if isinstance(op, AsyncCopy)])
    entries[:0] = [Staged(op) for op in early if isinstance(op, TensorCopy)]
    filled = ix.var(block.fresh("%filled"), 0, 2**20) if repeated else ix.const(0)
    period = fill_rings(block, entries, loop.body, loop, filled + loop.var - loop.start)
    if any(entry.lag for entry in entries):
        _report(block, loop, entries)
    if not repeated or not period:
        return expand_stages(loop, entries)
    block.counters.append(filled)
    advance = Bind(filled, (filled + ix.maximum(loop.stop - loop.start, 0)) % period, counter=True)
    return (*expand_stages(loop, entries), advance)


def _awaited(body: Body, own: Body) -> Body:
    """Commit each of `own` that is a cp.async, and wait for it just before its first reader."""
    ops = list(body)
    copies = [op for op in own if isinstance(op, AsyncCopy)]
    for copy in copies:
        ops.insert(ops.index(copy) + 1, Commit())
    for copy in copies:
        at = ops.index(copy)
        reader = next((i for i in range(at + 1, len(ops)) if ops[i].reads() & copy.writes()), len(ops))
        newer = sum(isinstance(op, Commit) for op in ops[at + 2 : reader])
        ops.insert(reader, Wait("copy", newer, tuple(copy.writes())))
    return tuple(ops)


def _in_groups(block: Block, entries: list[Staged], loop: Loop, copies: list[AsyncCopy]) -> None:
    """One group of cp.async a step. The barrier that shows the oldest also frees the slot for the newest."""
    if not copies:
        return
    depth = loop.marks.depth
    issued = []
    for copy in copies:
        name = copy.assign.target.tensor
        lags = [entry.lag for entry in entries if name in entry.op.reads()] or [0]
        entries.insert(0, Staged(copy, min(lags) - depth + 1))
        rotate(block, entries, name, depth + max(lags) - min(lags), loop.var - loop.start)
        issued.append(entries.pop(0))
    wait = Wait("copy", depth - 2, tuple(copy.assign.target.tensor for copy in copies))
    entries[:0] = [Staged(wait, 0, True), Staged(Barrier(), 0, True), *issued, Staged(Commit(), 1 - depth, True)]


def _report(block: Block, loop: Loop, entries: list[Staged]) -> None:
    first = min(entry.lag for entry in entries)
    rows = tuple((describe(e.op), e.lag - first) for e in entries if isinstance(e.op, Work | Fill))
    stages = 1 + max((int(stage) for _, stage in rows), default=0)
    summary = f"{stages} stages; at step t, stage s runs iteration t - s"
    block.reports.append(Report("pipeline", loop.name, summary, ("operation", "stage"), rows))
