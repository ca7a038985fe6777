"""Builds the launch of one statement, with all that is fused into it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from xform.errors import XformError
from xform.ir import index as ix
from xform.ir.expand import form_of
from xform.ir.form import Form
from xform.ir.kernel import Definition, Tensor
from xform.ir.nest import Assign, Buffer, For, GridLoop, Launch, Node, map_assigns, tensors_read, walk
from xform.ir.program import Loop, Source, Stage, Statement
from xform.ir.verify import verify_launch
from xform.resolve.binding import compute_for_readers, hand_to_consumers
from xform.resolve.consumer_fusion import follow
from xform.resolve.cross_block_reduction import reduce_across_blocks
from xform.resolve.dead_branches import without_dead_branches
from xform.resolve.freeze import freeze
from xform.resolve.grid import default_loops, promotable
from xform.resolve.instance import Instance, Level, Tiling, narrowed, whole_box
from xform.resolve.last_block import with_merge
from xform.resolve.scans import in_block_order
from xform.resolve.scopes import Draft, Range, Scope, Table
from xform.resolve.shared_state import lend, loans
from xform.resolve.skipping import partials_needed_where
from xform.resolve.staging import place_copies

MOST_ASSIGNMENTS = 4096  # in a launch
MOST_UNROLLED = 1024  # further copies of them
_SEARCHED_AT_ONCE = 32


@dataclass(frozen=True)
class Group:
    """A statement that has a launch, and what stands in its loops."""

    source: Source
    host: Statement
    guests: tuple[Statement, ...]
    stages: tuple[Stage, ...]


@dataclass(frozen=True, eq=False)
class Piece:
    launch: Launch
    written: dict[str, Buffer]
    read: frozenset[str]  # global buffers
    spare: frozenset[str]  # outputs that it computes as producers, whole and once, and so can also write


@dataclass(frozen=True, eq=False)
class Built:
    pieces: tuple[Piece, ...]  # the group's launch, then those that finish reductions across blocks
    names: frozenset[str]  # of buffers and loops
    computed: frozenset[str]  # the fused statements
    copied: frozenset[Stage]
    cross_block: frozenset[str]  # the statements that are reduced across blocks
    forms: dict[str, Form]  # consumers' forms are in the axes that they took on


@lru_cache(maxsize=1024)
def build(group: Group, taken: frozenset[str] = frozenset()) -> Built:
    """The group's launches, using none of the taken names."""
    return _gridded(group, form_of(group.host), taken)


@lru_cache(maxsize=1024)
def table_launch(source: Source, table: Table, name: str | None = None) -> Launch:
    """The launch, and its loops, go by the table's name unless another is given."""
    name = name or table.name
    statement = Statement(name, table.axes, table.value)
    # In a loop, a search along an axis whose length depends on sizes needs no binary for each length.
    searched = [axis for axis in form_of(statement).reduced if axis.extent.value is None]
    loops = tuple(Loop(f"{name}.{axis.name}", axis.name, ix.const(_SEARCHED_AT_ONCE)) for axis in searched)
    statement = replace(statement, loops=loops)
    source = source.with_tensor(Tensor(name, table.dtype, tuple(axis.extent for axis in table.axes)))
    (piece,) = _gridded(Group(source, statement, (), ()), form_of(statement), frozenset()).pieces

    def to_table(assign: Assign) -> Assign:
        is_store = assign.target.tensor == name
        return replace(assign, target=replace(assign.target, tensor=table.name)) if is_store else assign

    return replace(piece.launch, body=map_assigns(piece.launch.body, to_table))


def _gridded(group: Group, form: Form, taken: frozenset[str]) -> Built:
    host = group.host
    if any(loop.blocks for loop in host.loops):
        return _Builder(group, form, host.loops, taken).built()
    occupied = {stage.loop for stage in group.stages} | {place.loop for guest in group.guests for place in guest.places}

    def attempt(added: Sequence[Loop], promoted: int) -> Built | None:
        """None if a consumer needs one of these axes whole."""
        loops = (*added, *(replace(loop, blocks=True) for loop in host.loops[:promoted]), *host.loops[promoted:])
        try:
            built = _Builder(group, form, loops, taken).built()
        except XformError:
            if added or promoted:
                return None
            raise
        return None if built.cross_block else built

    for promoted in reversed(range(promotable(host, form, occupied) + 1)):
        wanted = default_loops(host, form, promoted, [form_of(guest) for guest in group.guests])
        if best := attempt(wanted, promoted):
            return best
        if wanted and (best := attempt([], promoted)):
            added: list[Loop] = []
            for loop in wanted:
                if more := attempt([*added, loop], promoted):
                    best, added = more, [*added, loop]
            return best
    raise AssertionError("one block holds every reduction")


class _Builder:
    def __init__(self, group: Group, form: Form, loops: Sequence[Loop], taken: frozenset[str]) -> None:
        self.group = group
        _check_scatters(group)
        self.forms = {guest.name: form_of(guest) for guest in group.guests} | {form.name: form}
        self.draft = Draft(group.source, group.host.name, self.forms, taken)
        self.draft.definitions |= {s.name: Definition(s.name, s.axes, s.value) for s in group.guests if not s.follows}
        self.grid = self.draft.grid
        box, tilings = whole_box(form), []
        for loop in (loop for loop in loops if loop.blocks):
            trips = ix.ceildiv(box[loop.axis].extent, loop.size)
            merges = group.host.reduce == "last" and loop.axis in form.summed  # even a sum of no terms needs a block
            blocks = ix.maximum(trips, 1) if merges else trips
            self.grid.append(GridLoop(self.draft.fresh(loop.name), blocks, loop.marks))
            tilings.append(Tiling(self.grid[-1].name, loop.axis, self.grid[-1].var, trips, loop.size))
            box = dict(narrowed(box, tilings[-1]))
        self.draft.top.sites = tuple(loop.name for loop in loops if loop.blocks)
        top, serial = Level(self.draft.top, box, tuple(tilings)), [loop for loop in loops if not loop.blocks]
        self.members = {form.name: Instance(self.draft, group.host, form, [top], serial)}
        self.merges: list[tuple[Statement, Form]] = []
        self.computed: set[str] = set()
        self.copied: set[Stage] = set()
        self.spare: set[str] = set()

    def built(self) -> Built:
        order = self.group.source.order
        self.follow_all([guest for guest in self.group.guests if guest.follows])
        borrowed = loans(list(self.members.values()))
        for member in sorted(self.members.values(), key=lambda member: member in borrowed):
            if member in borrowed:
                lend(member, borrowed[member])
            if not (member.cross_block or member.form.grouping):
                member.compute(set(member.form.by_name))
            elif rest := reduce_across_blocks(member):
                self.merges.append((member.statement, rest))
        producers = {guest.name: guest for guest in self.group.guests if not guest.follows}
        names = {*self.members, *producers, *(stage.tensor for stage in self.group.stages)}
        # Readers come after what they read, so going backwards finds all of a tensor's readers in place.
        for name in sorted(names, key=order.__getitem__, reverse=True):
            self.serve(name, producers.get(name))
            writer = self.members.get(name)
            if writer and not (writer.cross_block or writer.form.grouping):
                writer.store(hand_to_consumers(writer))
            if len(self.draft.works) > MOST_ASSIGNMENTS:
                raise XformError(
                    f"recomputing {name} takes this launch past the limit of {MOST_ASSIGNMENTS} assignments"
                )
        pieces, used = [self.piece()], frozenset(self.draft.names)
        for table in self.draft.tables:
            launch = table_launch(self.group.source, table)
            pieces.append(Piece(launch, {table.name: table.buffer}, _global_reads(launch), frozenset()))
        for statement, form in self.merges:
            host = Statement(
                statement.name, statement.axes, statement.value, decomposed=statement.decomposed, base=statement.base
            )
            if statement.reduce == "last" and statement is self.group.host:
                pieces, used = self.merged_here(pieces, host, form, used)
                continue
            merge = _gridded(Group(self.group.source, host, (), ()), form, self.draft.taken | used)
            pieces += [
                replace(piece, launch=replace(piece.launch, name=f"{host.name}:merge")) for piece in merge.pieces
            ]
            used |= merge.names
        cross_block = frozenset(name for name, member in self.members.items() if member.cross_block)
        computed = frozenset(self.computed | self.members.keys())
        return Built(tuple(pieces), used, computed, frozenset(self.copied), cross_block, self.forms)

    def merged_here(
        self, pieces: list[Piece], host: Statement, form: Form, used: frozenset[str]
    ) -> tuple[list[Piece], frozenset[str]]:
        own = self.members[host.name].form
        if own.grouping:
            raise XformError(
                f"{host.name} follows a reshape, so no one block sees all of a result; use reduce=partials"
            )
        loops = [loop for loop in self.group.host.loops if loop.blocks and loop.axis not in own.summed]
        # Its loops take the names that they have in this launch.
        taken = self.draft.taken | used.difference(loop.name for loop in self.grid)
        merge = _Builder(Group(self.group.source, host, (), ()), form, loops, taken).built()
        (piece, *tables), (last, *more_tables) = pieces, merge.pieces
        launch, read = with_merge(piece.launch, last.launch), piece.read | last.read - piece.written.keys()
        whole = replace(piece, launch=launch, written=piece.written | last.written, read=read)
        return [whole, *tables, *more_tables], used | merge.names

    def follow_all(self, consumers: list[Statement]) -> None:
        """Each comes after the owner of its loop, and after the consumers that it reads."""
        while consumers:
            loops = {loop.name for member in self.members.values() for loop in member.statement.loops}
            waiting = {consumer.name for consumer in consumers}
            ready = next((c for c in consumers if c.follows in loops and waiting.isdisjoint(c.inputs)), None)
            if ready is None:
                raise XformError(f"{consumers[0].name} cannot follow {consumers[0].follows}, which comes after it")
            consumers.remove(ready)
            self.members[ready.name] = follow(self.draft, ready, self.members)
            self.forms[ready.name] = self.members[ready.name].form

    def serve(self, tensor: str, producer: Statement | None) -> None:
        """Give a tensor's readers their copies and their producer, innermost loop first."""
        draft = self.draft
        sites: list[tuple[Scope, Stage | None]] = [
            (scope, stage)
            for stage in self.group.stages
            if stage.tensor == tensor
            for scope in draft.sites([stage.loop])
        ]
        if producer:
            sites += [(scope, None) for scope in draft.sites([place.loop for place in producer.places])]
        sites.sort(
            key=lambda site: (-site[0].depth, site[1] is None, site[1] is not None and site[1].space == "shared")
        )
        for scope, stage in sites:
            if stage and place_copies(draft, stage, scope):
                self.copied.add(stage)
            elif not stage and producer:
                self.produce(producer, scope)
        if producer and any(stage is None for _, stage in sites):
            # Readers outside those loops have it computed again where they stand.
            left = dict.fromkeys(work.scope for work, _ in draft.reading(tensor, draft.top))
            for scope in sorted(left, key=lambda scope: -scope.depth):
                self.produce(producer, scope)

    def produce(self, producer: Statement, scope: Scope) -> None:
        for instance, tile in compute_for_readers(self.draft, producer, scope):
            self.computed.add(producer.name)
            is_output = producer.name in self.group.source.kernel.results
            if is_output and producer.name not in self.spare and self.covers_once(instance):
                self.spare.add(producer.name)
                instance.store(tile)

    def covers_once(self, producer: Instance) -> bool:
        """Whether the iterations of the loops around a producer compute each of its elements exactly once."""
        scope, box = producer.levels[0].scope, producer.levels[0].box
        if any(guards for outer in scope.outward() for guards in outer.needs.values()):
            return False
        tiled = [box[name] for name in producer.free if box[name] != Range.whole(box[name].limits[0])]
        for member in self.members.values():
            levels = [level for level in member.levels if level.scope.holds(scope)]
            if levels[-1].scope is scope:
                ranges = {levels[-1].box[tiling.axis] for level in levels for tiling in level.tilings}
                followed = [next((tile for tile in ranges if own.follows(tile)), None) for own in tiled]
                if len(followed) == len(ranges) and set(followed) == ranges:
                    return True
        return False

    def piece(self) -> Piece:
        body, buffers = freeze(self.draft, {loop.name: loop.extent for loop in self.grid})
        body = map_assigns(body, lambda assign: without_dead_branches(assign, self.group.source.definitions))
        if _unrolled(body) - len(self.draft.works) > MOST_UNROLLED:
            raise XformError(
                f"unrolling would add more than the limit of {MOST_UNROLLED} assignments to the launch of "
                f"{self.group.host.name}; give a smaller by=n"
            )
        launch = Launch(self.group.host.name, tuple(self.grid), body, buffers, self.group.host.launch)
        launch = replace(launch, notes=tuple(dict.fromkeys(self.draft.notes)), mailboxes=tuple(self.draft.mailboxes))
        host, *consumers = self.members.values()
        if host.cross_block and not consumers:
            launch = replace(launch, guards=partials_needed_where(host))
        launch = in_block_order(launch)
        verify_launch(launch, self.draft.sizes)
        bases = {member.statement.base for member in self.members.values() if member.statement.base}
        return Piece(launch, self.draft.written, _global_reads(launch) | bases, frozenset(self.spare))


def _check_scatters(group: Group) -> None:
    """No tile of an update holds a known part of its tensor, so its launch can only write that."""
    together = {statement.name: statement for statement in (group.host, *group.guests)}
    if producer := next((guest.name for guest in group.guests if guest.scatters and not guest.follows), None):
        raise XformError(f"{producer} is an update, which may write any element, so its readers need a later launch")
    for name, statement in together.items():
        if update := next((read for read in statement.inputs if read in together and together[read].scatters), None):
            raise XformError(
                f"{name} needs the new values of {update}, which are complete only when the launch that updates "
                f"it ends; leave {name} in a launch of its own"
            )
        if statement.base in together:
            raise XformError(f"{name} changes {statement.base} in place, so that must be complete before its launch")


def _global_reads(launch: Launch) -> frozenset[str]:
    holders: list[Launch | For] = [launch, *(node for node in walk(launch.body) if isinstance(node, For))]
    return tensors_read(launch).difference(launch.mailboxes, (b.name for holder in holders for b in holder.buffers))


def _unrolled(nodes: tuple[Node, ...]) -> int:
    """How many assignments the device's compiler sees."""

    def copies(loop: For) -> int:
        return 1 if loop.marks.unroll is None else loop.marks.unroll or max((loop.stop - loop.start).value or 1, 1)

    return sum(copies(node) * _unrolled(node.body) if isinstance(node, For) else 1 for node in nodes)


@lru_cache(maxsize=1024)
def without_stores(piece: Piece, tensors: frozenset[str]) -> Launch:
    def kept(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
        bodies = (replace(node, body=kept(node.body)) if isinstance(node, For) else node for node in nodes)
        return tuple(
            node for node in bodies if (node.body if isinstance(node, For) else node.target.tensor not in tensors)
        )

    return replace(piece.launch, body=kept(piece.launch.body)) if tensors else piece.launch
