"""Every step that rewrites a program, in the order of the reference."""

from xform.steps import (
    cluster,
    convert_to_online,
    convert_to_online_attention,
    decompose,
    fuse,
    insert_sched_barrier,
    modulo_schedule,
    order_blocks,
    persist,
    ping_pong,
    pipeline,
    reorder,
    specialize_warps,
    stage,
    tensorize,
    threads,
    tile,
    unroll,
    vectorize,
)
from xform.steps.declaration import Step

_MODULES = (
    tile,
    reorder,
    fuse,
    decompose,
    convert_to_online_attention,
    convert_to_online,
    stage,
    tensorize,
    pipeline,
    modulo_schedule,
    insert_sched_barrier,
    unroll,
    vectorize,
    threads,
    order_blocks,
    persist,
    cluster,
    specialize_warps,
    ping_pong,
)
STEPS: dict[str, Step] = {module.STEP.name: module.STEP for module in _MODULES}
