"""Warpgroups that take turns on the matrix unit."""

from xform.ir.nest import For, assigns, walk
from xform.ir.program import Program
from xform.ir.resolve import launch_of
from xform.steps.declaration import Request, Step
from xform.steps.marking import launcher, mark_loop, require_hopper, serial_loop


def apply(request: Request) -> Program:
    require_hopper(request)
    loop = serial_loop(request)
    marked = mark_loop(request, loop, ping_pong=True)
    launch = launch_of(marked, marked.statements[launcher(request).name]).pieces[0].launch
    bodies = (node.body for node in walk(launch.body) if isinstance(node, For) and node.name == loop.name)
    if not any(assign.matrix for body in bodies for assign in assigns(body)):
        request.refuse(f"nothing in {loop.name} runs on the matrix unit; use 'tensorize' first", loop.name)
    return marked


STEP = Step(
    "ping-pong",
    "Makes the warpgroups take turns on the matrix unit in a serial loop, so that one multiplies while another does "
    "the rest. Needs sm_90.",
    apply,
    "loop",
)
