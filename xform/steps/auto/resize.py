"""Elementwise work through slices, pads, concats and reshapes."""

from collections.abc import Iterator
from functools import partial

from xform.ir.expand import form_of
from xform.ir.expr import Read
from xform.ir.nest import assigns
from xform.ir.regions import reads_data
from xform.lower.specialise import private_buffers
from xform.steps.auto import table
from xform.steps.auto.group import Declined, Group
from xform.steps.auto.pointwise import elementwise_hosts, tile_elementwise
from xform.steps.auto.scheduler import Recipe, Scheduler
from xform.steps.auto.transpose import transposed_reads
from xform.steps.auto.writer import Writer

_LONGEST_WHOLE_ROW = 2048
_SAVING = 0.9  # a copy is made if it is at most this much of what the reads would load


def recipes(group: Group) -> Iterator[Recipe]:
    hosts = elementwise_hosts(group)
    reads = [read for statement in group.statements for read in statement.value.reads()]
    if not any(statement.padded for statement in group.statements) and all(map(_is_plain, reads)):
        raise Declined("nothing is sliced, padded, joined or reshaped")
    if crossing := transposed_reads(group, hosts[0]):
        raise Declined(f"{crossing[0].tensor} is transposed")
    for host in hosts:
        yield partial(_schedule, group, host.name)


def _is_plain(read: Read) -> bool:
    return all(at.name or reads_data(at) for at in read.subscripts)


def _schedule(group: Group, host: str, writer: Writer) -> None:
    statement = writer.statement(host)
    places: dict[str, set[Read]] = {}
    for read in group.inputs(read for each in group.statements for read in each.value.reads()):
        places.setdefault(read.tensor, set()).add(read)
    repeated = [name for name, reads in places.items() if len(reads) > 1 and all(len(r.reads()) == 1 for r in reads)]
    # A block that has whole rows reads both halves of a rotation, and so loads each once.
    last = form_of(statement).axes[-1:] if repeated else ()
    whole = [axis.name for axis in last if group.length(axis.extent, features=True) <= _LONGEST_WHOLE_ROW]
    tile_elementwise(group, host, whole, writer)
    for name in writer.unstaged(repeated, host) if form_of(statement).axes else ():
        before, loaded = writer.history, _loaded_bytes(writer, group, host, name)
        if writer.attempt("stage", name, at=writer.site(host)):
            buffers = list(private_buffers(writer.launch(host)))
            copy = writer.shared_bytes(buffer for buffer in buffers if buffer.name.startswith(f"{name}:"))
            if copy > _SAVING * loaded or writer.shared_bytes(buffers) > 3 * table.TILE_BYTES:
                writer.history = before


def _loaded_bytes(writer: Writer, group: Group, host: str, tensor: str) -> int:
    """By one block, with no copy."""
    boxes = (
        [axis.extent for axis in assign.axes if axis.name in read.variables()]
        for assign in assigns(writer.launch(host).body)
        for read in set(assign.value.reads())
        if read.tensor == tensor
    )
    return sum(group.count(box, features=True) for box in boxes) * group.item_bytes(tensor)


SCHEDULER = Scheduler("resize", recipes)
