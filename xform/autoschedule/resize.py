"""Elementwise work through slices, pads, concats, reshapes and scatters."""

from collections.abc import Iterator
from functools import partial

from xform.autoschedule import table
from xform.autoschedule.group import Declined, Group
from xform.autoschedule.pointwise import elementwise_hosts, tile_elementwise
from xform.autoschedule.scheduler import Recipe, Scheduler
from xform.autoschedule.transpose import transposed_reads
from xform.autoschedule.writer import Writer
from xform.ir.expand import form_of
from xform.ir.expr import Read
from xform.ir.nest import assigns
from xform.ir.regions import reads_data
from xform.ir.scatter import Scatter
from xform.lower.specialise import private_buffers

_LONGEST_WHOLE_ROW = 2048
_SAVING = 0.9  # a copy is made if it is at most this much of what the reads would load


def recipes(group: Group) -> Iterator[Recipe]:
    hosts = elementwise_hosts(group)
    reads = [read for statement in group.statements for read in statement.value.reads()]
    if not any(s.padded or s.scatters for s in group.statements) and all(map(_is_plain, reads)):
        raise Declined("nothing is sliced, padded, joined or reshaped")
    if transposed := transposed_reads(group, hosts[0]):
        raise Declined(f"{transposed[0].tensor} is transposed")
    for host in hosts:
        yield partial(_schedule, group, host.name)


def _is_plain(read: Read) -> bool:
    return all(at.name or reads_data(at) for at in read.subscripts)


def _schedule(group: Group, host: str, writer: Writer) -> None:
    statement = writer.statement(host)
    places: dict[str, set[Read]] = {}
    for read in group.inputs(read for each in group.statements for read in each.value.reads()):
        places.setdefault(read.tensor, set()).add(read)
    boxes = [name for name, reads in places.items() if all(r.subscripts and not r.subscript_reads() for r in reads)]
    repeated = [name for name in boxes if len(places[name]) > 1]
    # A block that has whole rows reads both halves of a rotation, and so loads each once.
    columns = [{read.subscripts[-1] - read.subscripts[-1].constant for read in places[name]} for name in repeated]
    last = [axis.name for axis in form_of(statement).axes[-1:]]
    rotates = any(len(each) > 1 for each in columns) and group.features(statement, last) <= _LONGEST_WHOLE_ROW
    whole = last if rotates else []
    # One that has all the heads of a packed tensor reads those that they share once.
    inside = (atom for name in repeated for read in places[name] for at in read.subscripts[:-1] for atom in at.atoms())
    divided = {name for atom in inside if atom.kind == "mod" for name in atom.names}
    packed = [axis.name for axis in form_of(statement).axes[:-1] if axis.name in divided]
    if rotates and group.features(statement, [*packed, *last]) <= table.TILE_BYTES // 2:
        whole = [*packed, *last]
    tile_elementwise(group, host, whole, writer)
    if not last or writer.fallback_level:
        return
    copied = [name for name in writer.unstaged(repeated, host) if _copy_saves(writer, group, host, name)]
    # While the block waits for one copy, others are free, and they spare each thread its own load of a broadcast.
    smaller = [name for name in boxes if copied and 2 * group.elements(name) <= group.elements(copied[0])]
    tables = [name for name in places if copied and name not in boxes and _is_shared_lookup(group, name)]
    indices = {inner.tensor for name in tables for read in places[name] for inner in read.reads()}
    writer.stage([*copied, *(name for name in smaller if name not in indices), *tables], None, host)
    _share_slots(group, writer, host)


def _share_slots(group: Group, writer: Writer, host: str) -> None:
    """A block loads the slot of each of its rows once. Rows that are only moved are fetched while it waits for that."""
    for statement in group.statements:
        if not isinstance(scatter := statement.value, Scatter) or not statement.axes:
            continue
        slots = [r.tensor for r in group.inputs(scatter.steering()) if statement.axes[-1].name not in r.variables()]
        if slots and not scatter.is_conditional:
            writer.stage(slots, None, host)
            moved = group.inputs([scatter.value]) if isinstance(scatter.value, Read) else []
            writer.stage((read.tensor for read in moved if not read.subscript_reads()), None, host, "registers")


def _is_shared_lookup(group: Group, tensor: str) -> bool:
    """Whether whole rows of a table are looked up, each for several results, as angles are by position."""
    reads = [(s, read) for s in group.statements for read in s.value.reads() if read.tensor == tensor]
    return all(
        any(map(reads_data, read.subscripts[:-1]))
        and not reads_data(read.subscripts[-1])
        and group.count(axis.extent for axis in statement.axes if axis.name not in read.variables()) > 1
        for statement, read in reads
    )


def _copy_saves(writer: Writer, group: Group, host: str, tensor: str) -> bool:
    trial = Writer(writer.history, writer.position)
    if not trial.attempt("stage", tensor, at=trial.site(host)):
        return False
    copy = trial.shared_bytes(b for b in private_buffers(trial.launch(host)) if b.origin == tensor)
    return copy <= min(_SAVING * _loaded_bytes(writer, group, host, tensor), 3 * table.TILE_BYTES)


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
