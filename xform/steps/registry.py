"""Every step that rewrites a program, in the order of the reference."""

from xform.steps import (
    convert_to_online,
    convert_to_online_attention,
    decompose,
    fuse,
    pipeline,
    stage,
    tensorize,
    tile,
)
from xform.steps.declaration import Step

STEPS: dict[str, Step] = {
    module.STEP.name: module.STEP
    for module in (tile, fuse, decompose, convert_to_online_attention, convert_to_online, stage, tensorize, pipeline)
}
