"""Elementwise work whose inputs and results are adjacent in memory along different axes."""

from collections.abc import Iterator
from functools import partial

from xform.autoschedule import table
from xform.autoschedule.group import Declined, Group
from xform.autoschedule.pointwise import elementwise_hosts
from xform.autoschedule.scheduler import Recipe, Scheduler
from xform.autoschedule.tiles import filled, power_above, reads_of
from xform.autoschedule.writer import Writer
from xform.ir.expand import form_of
from xform.ir.expr import Read
from xform.ir.program import Statement
from xform.lower.analysis.access import by_stride


def recipes(group: Group) -> Iterator[Recipe]:
    hosts = elementwise_hosts(group)
    if not transposed_reads(group, hosts[0]):
        raise Declined("inputs and results have the same innermost axis")
    for staged in (True, False):
        yield partial(_schedule, group, hosts[0].name, staged)


def transposed_reads(group: Group, host: Statement) -> list[Read]:
    """Those that move along the result's innermost axis, but in long strides."""
    axes = form_of(host).axes
    strides = {read: by_stride(read, axes) for read in reads_of(group, host) if not read.subscript_reads()}
    return [read for read, moving in strides.items() if axes and axes[-1] in moving[1:]]


def _schedule(group: Group, host: str, staged: bool, writer: Writer) -> None:
    statement = writer.statement(host)
    axes, transposed = form_of(statement).axes, transposed_reads(group, statement)
    lengths = {axis: power_above(length) for axis, length in group.lengths(statement).items()}
    theirs = [axis.name for axis in by_stride(transposed[0], axes)]
    ours = [axis.name for axis in reversed(axes)]
    square = {axis: min(lengths[axis], table.TRANSPOSE_SIDE) for axis in (ours[0], theirs[0])}
    sizes = filled(
        [ours[0], theirs[0], *(a for a in ours if a not in square)], lengths, table.TRANSPOSE_SIDE**2, square
    )
    writer.spread(host, {axis.name: sizes[axis.name] for axis in axes})
    writer.fuse(group.others(statement), None, host)
    # Lowering transposes a result on its way out. Only inputs that disagree with each other need a copy.
    if staged and any(
        by_stride(read, axes)[:1] == [axes[-1]] and len(read.subscripts) > 1 for read in reads_of(group, statement)
    ):
        writer.stage((read.tensor for read in transposed), None, host)


SCHEDULER = Scheduler("transpose", recipes)
