"""Two teams of warps that take a persistent block's tiles in turn: one finishes its tile under the other's products."""

from dataclasses import replace

from xform.ir import index as ix
from xform.lower.block import ROUND, TEAM, WARPGROUP, Block
from xform.lower.ops import Acquire, Bind, Body, Loop, Operation, Turn, When, walk
from xform.lower.roles import skeleton


def team_count(block: Block) -> int:
    loop = next((loop for loop in block.launch.grid if loop.marks.ping_pong), None)
    if loop is None:
        return 1
    if not block.roles or not block.launch.marks.persistent:
        reason = "it needs persist and specialize-warps"
    elif 2 * block.threads + WARPGROUP > block.target.max_threads:
        reason = "two sets of these warps do not fit in a block"
    elif any(block.buffers[name].space == "global" for name in block.private):
        reason = "a tile spills to global scratch"
    else:
        return 2
    block.note(f"ping-pong {loop.name} has no effect: {reason}")
    return 1


def alternate(block: Block, body: Body) -> Body:
    """Turns also keep a team from waiting on a ring's slot more than one phase ahead."""
    if block.teams == 1:
        return body
    at, rounds = next((at, op) for at, op in enumerate(body) if isinstance(op, Loop) and op.name == ROUND)
    first = next(n for n, op in enumerate(rounds.body) if not isinstance(op, Bind) or op.counter)
    binds, work = rounds.body[:first], rounds.body[first:]
    acquiring = [n for n, op in enumerate(work) if any(isinstance(inner, Acquire) for inner in walk([op]))]
    start, stop = acquiring[0], acquiring[-1] + 1
    mine = (*work[:start], Turn(takes=True), *work[start:stop], Turn(takes=False), *work[stop:])

    def of_team(number: ix.Index, ops: Body) -> Operation:
        return When(ops, (-((number + TEAM) % 2),))

    both = (*binds, of_team(rounds.var, mine), of_team(rounds.var + 1, skeleton(work, fills=False)))
    opening, closing = of_team(ix.const(1), (Turn(takes=False),)), of_team(rounds.stop, (Turn(takes=True),))
    return (*body[:at], opening, replace(rounds, body=both), closing, *body[at + 1 :])
