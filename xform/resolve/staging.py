"""Copies to fast memory."""

import math

from xform.ir import index as ix
from xform.ir.contraction import operands_and_scale
from xform.ir.dtypes import FLOATS, widened
from xform.ir.expr import Axis, Cast, Const, Expr, Op, Read, all_nonnegative, as_guards, op
from xform.ir.index import Index
from xform.ir.nest import Assign, Buffer
from xform.ir.program import Stage
from xform.ir.regions import Running, reads_data, without_units
from xform.resolve.footprint import Access, Region, regions
from xform.resolve.lookups import is_lookup
from xform.resolve.scopes import Draft, Scope, Work


def place_copies(draft: Draft, stage: Stage, scope: Scope) -> bool:
    """Move the scope's reads of a tensor to copies of it. Says whether there were any."""
    reads = draft.reading(stage.tensor, scope)
    boxed = []
    gathered: dict[tuple[tuple[Axis, ...], Expr], str] = {}
    for work, read in reads:
        if _is_box(draft, work, read, scope):
            boxed.append(Access(work, read, read.subscripts))
        else:
            _gather(draft, stage, scope, work, read, gathered)
    found = regions(draft, scope, boxed, draft.source.tensors[stage.tensor].shape)
    moving = [region for region in found if any(scope.name in reach.offset.names for reach in region.ranges)]
    for region in found:
        # Of one tensor that packs queries with keys, only the keys are copied in every iteration.
        stays = (
            moving
            and region not in moving
            and stage.tensor not in draft.forms
            and not region.accesses[0].read.subscript_reads()
        )
        _copy_box(draft, stage, scope.parent if stays and scope.parent else scope, region)
    return bool(reads)


def _is_box(draft: Draft, work: Work, read: Read, scope: Scope) -> bool:
    """Whether a box of the tensor suits the reader better than a copy in the reader's own axes."""
    if any(inner.tensor in draft.private for inner in read.reads()):
        return True
    if read not in work.views and _is_small_table(draft, work, read, scope):
        return True
    if read in work.views or any(map(reads_data, read.subscripts)):
        return False
    running = work.running(scope)
    own = {axis.name for axis in work.assign.axes}
    used: list[str] = []
    for subscript, extent in zip(read.subscripts, draft.source.tensors[read.tensor].shape, strict=True):
        index = without_units(subscript, running)
        lines = {name: index.split(name) for name in index.names & running.keys()}
        slopes = {name: line[0].value if line else None for name, line in lines.items()}
        if work.assign.matrix and None in slopes.values() and _is_quotient(index, own) and _is_unpacked(work, read):
            used += own & slopes.keys()  # packed weights and block scales: a copy for each term would repeat them
            continue
        if work.assign.matrix and _is_place_in_block(index, read, own, running) and _is_unpacked(work, read):
            continue
        if None in slopes.values() and (work.assign.matrix or _wraps_sparsely(index, extent, running)):
            return False
        if work.assign.matrix and [slope for name, slope in slopes.items() if name in own] not in ([], [1]):
            return False
        if work.assign.matrix and len(subscript.names & own) > 1:
            return False
        # An axis in two subscripts cuts a diagonal through the box, unless it is whole and they are its digits.
        is_digit = index.atom is not None and index.atom.kind == "mod" and index.names <= own | draft.sizes
        used += set() if is_digit else own & slopes.keys()
    return len(used) == len(set(used)) and not (work.assign.matrix and _padding(draft, work, read))


def _is_small_table(draft: Draft, work: Work, read: Read, scope: Scope) -> bool:
    """Whether it is a lookup whose tables are no larger than a copy of each entry that it picks."""
    shape, running = draft.source.tensors[read.tensor].shape, work.running(scope)
    if not is_lookup(read, shape):
        return False
    (region,) = regions(draft, scope, [Access(work, read, read.subscripts)], shape)
    entries = ix.product(reach.extent for reach in region.ranges).value
    picked = ix.product(running[name] for name in read.variables() & running.keys())
    return entries is not None and entries <= picked.interval[1]


def _is_unpacked(work: Work, read: Read) -> bool:
    """Whether a product computes an operand from this read, or scales by it, and does not take it as it is."""
    operands = operands_and_scale(work.assign)[:2]
    return all(
        read not in (operand, *(operand.children() if isinstance(operand, Cast) else ())) for operand in operands
    )


def _is_quotient(index: Index, own: set[str]) -> bool:
    """Whether it moves with one of these axes, and only as that axis divided by a power of two does."""
    moving = [atom for atom in index.atoms() if atom.names & own]
    if len(moving) != 1 or moving[0].kind != "div" or len(index.names & own) > 1:
        return False
    line, divisor = moving[0].args[0].split(min(index.names & own)), moving[0].args[1].value
    return (
        line is not None
        and line[0] == 1
        and (divisor or 0).bit_count() == 1
        and not (index - ix.of(moving[0])).names & own
    )


def _is_place_in_block(index: Index, read: Read, own: set[str], running: Running) -> bool:
    """As k % 16 is in P[k // 32, k % 16], where the box runs through whole blocks."""
    if index.atom is None or index.atom.kind != "mod":
        return False
    axis, period = index.atom.args
    blocks = (at for at in read.subscripts if axis.name in at.names and _is_quotient(without_units(at, running), own))
    return axis.name in own and period.value is not None and running[axis.name] % period == 0 and any(blocks)


def _wraps_sparsely(index: Index, extent: Index, running: Running) -> bool:
    """A box holds a remainder's whole period, which is a waste unless some axis runs through all of it."""
    lengths = [running[name] for name in index.names & running.keys()]
    periods = [atom.args[1] for atom in index.all_atoms() if atom.kind == "mod"]
    return extent not in lengths and any(all(length % period != 0 for length in lengths) for period in periods)


def _padding(draft: Draft, work: Work, read: Read) -> tuple[Expr, list[Index]] | None:
    """The `where` that pads this read with zeros, and its conditions. They read nothing that the block computes."""
    for node in work.assign.value.walk():
        match node:
            case Op("where", (condition, inner, Const(0))) if inner == read:
                guards, exact = as_guards(condition)
                if exact and not any(r.tensor in draft.forms or r.tensor in draft.private for r in condition.reads()):
                    return node, guards
    return None


def _copy_box(draft: Draft, stage: Stage, scope: Scope, region: Region) -> None:
    first = region.accesses[0]
    own = {axis.name for axis in first.work.assign.axes}
    axes: list[Axis] = []
    for rank, (index, reach) in enumerate(zip(first.point, region.ranges, strict=True)):
        names = sorted(index.names & own - {axis.name for axis in axes})
        axes.append(Axis(names[0] if names else f"{stage.tensor}'{rank}", reach.extent))
    subscripts = tuple(reach.offset + axis.var for reach, axis in zip(region.ranges, axes, strict=True))
    copy = _add_copy(draft, stage, scope, tuple(axes), Read(stage.tensor, subscripts, first.read.dtype))
    if (producer := draft.forms.get(stage.tensor)) and not producer.is_plain:
        copy.views[copy.assign.value.reads()[0]] = producer.view(subscripts)
    name = copy.assign.target.tensor
    for access in region.accesses:
        access.work.redirect({access.read: Read(name, region.local(access, scope), access.read.dtype)})


def _gather(
    draft: Draft, stage: Stage, scope: Scope, work: Work, read: Read, known: dict[tuple[tuple[Axis, ...], Expr], str]
) -> None:
    """Copy in the reader's axes, and in the inner loops that its subscripts depend on."""
    running = work.running(scope)
    own = {axis.name for axis in work.assign.axes}

    def rank(name: str) -> tuple[bool, int]:
        return name in own, max(at for at, index in enumerate(read.subscripts) if name in index.names)

    names = sorted((name for name in running if name in read.variables()), key=rank)
    padding = _padding(draft, work, read)
    is_packed = work.assign.matrix and not padding and read not in work.views and _is_unpacked(work, read)
    runs = {name: _run(read, name, running[name]) if is_packed and name in own else 1 for name in names}
    axes = tuple(Axis(name if name in own else f"{name}'", running[name] // runs[name]) for name in names)
    renamed = {name: axis.var * runs[name] for name, axis in zip(names, axes, strict=True)}
    loops = {inner.name: inner.var for inner in work.scope.outward()}

    def decidable(guard: Index) -> bool:
        return all(runs.get(name) == 1 for name in guard.names & running.keys())

    edges = [guard for guard in work.assign.guards if decidable(guard) and not guard.names.isdisjoint(renamed)]
    if work.assign.matrix and _is_at_loaded_offset(read, running):
        # Rows past an edge spoil only results that nobody uses, and a copy with no conditions can go by TMA.
        edges = [guard for guard in edges if any(axis.name in guard.names for axis in work.assign.reduced)]

    def predicated(guards: list[Index]) -> Read:
        guards = [*guards, *edges]
        zero = Const(0.0 if read.dtype in FLOATS else 0, read.dtype)
        value = (op("where", all_nonnegative(guards), read, zero) if guards else read).substitute(renamed)
        if (axes, value) not in known:
            copy = _add_copy(draft, stage, scope, axes, value)
            known[axes, value] = copy.assign.target.tensor
            if read in work.views:
                moved, view = read.substitute(renamed), work.views[read]
                assert isinstance(moved, Read)
                copy.views[moved] = view and tuple(index.substitute(renamed) for index in view)
        point = tuple(ix.counter(name, running[name]) // runs[name] if name in own else loops[name] for name in names)
        return Read(known[axes, value], point, read.dtype)

    if padding and all(map(decidable, padding[1])):
        work.redirect({padding[0]: predicated(padding[1])})
    if read in work.reads(stage.tensor):
        work.redirect({read: predicated([])})


def _run(read: Read, axis: str, extent: Index) -> int:
    """How many neighbours along the axis share each element, as packed weights do, or the terms of a block scale."""
    atoms = (atom for at in read.subscripts for atom in at.atoms() if atom.kind == "div" and axis in atom.names)
    run = math.gcd(extent.value or 1, min((atom.args[1].value or 1 for atom in atoms), default=1))
    within = ix.counter(axis, extent // run) * run + ix.counter("%within", run)
    return 1 if "%within" in read.substitute({axis: within}).variables() else run


def _is_at_loaded_offset(read: Read, running: Running) -> bool:
    """Whether its subscripts read data, and the same for the whole tile."""
    atoms = (atom for index in read.subscripts for atom in without_units(index, running).all_atoms())
    loaded = [atom for atom in atoms if atom.kind == "data"]
    return bool(loaded) and all(atom.names.isdisjoint(running) for atom in loaded)


def _add_copy(draft: Draft, stage: Stage, scope: Scope, axes: tuple[Axis, ...], value: Expr) -> Work:
    dtype, label = draft.source.tensors[stage.tensor].dtype, f"{stage.tensor}:{stage.space}"
    shape = tuple(axis.extent for axis in axes)
    name = draft.declare(Buffer(label, dtype, shape, stage.space, position=stage.position, origin=stage.tensor))
    target = Read(name, tuple(axis.var for axis in axes), widened(dtype))
    # Copies are made inside out and before their tensor is computed, but run outside in and after it.
    order, clock = draft.key(stage.tensor)
    work = Work(Assign(label, axes, target, value, statement=stage.tensor), scope, (order, (scope.depth << 32) - clock))
    draft.add(work)
    return work
