"""One computation of a statement: its loops, and the assignments of its parts in them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xform.errors import XformError
from xform.ir import index as ix
from xform.ir.dtypes import widened
from xform.ir.expr import Axis, Expr, IndexValue, Op, Read, all_nonnegative, op
from xform.ir.form import Form, Part
from xform.ir.index import Index
from xform.ir.masks import highest
from xform.ir.nest import Assign, Buffer
from xform.ir.program import Loop, Statement
from xform.ir.scan import Scan
from xform.resolve.masks import is_solvable, needed_where
from xform.resolve.scans import emit_scan
from xform.resolve.scopes import Box, Draft, Range, Scope, Work, box_axes, unproven
from xform.resolve.tables import highest_by_rows, needs_table


@dataclass(frozen=True)
class Tiling:
    """A loop, as one statement sees it."""

    name: str
    axis: str
    var: Index
    trips: Index
    size: Index


@dataclass(frozen=True)
class Level:
    scope: Scope
    box: Box
    tilings: tuple[Tiling, ...] = ()  # the launch's body has one for each grid loop


@dataclass(frozen=True)
class Tile:
    """A private buffer that holds a box."""

    name: str
    dtype: str
    axes: tuple[str, ...]
    box: Box
    copies: tuple[Scope, ...] = ()  # loops whose iterations each have their own

    def at(self, point: Sequence[Index], scope: Scope) -> Read:
        copies = (loop.var if loop.holds(scope) else ix.const(0) for loop in self.copies)
        local = (position - self.box[name].offset for name, position in zip(self.axes, point, strict=True))
        return Read(self.name, (*copies, *local), widened(self.dtype))

    def on(self, level: Level) -> Read:
        return self.at([level.box[name].position(name) for name in self.axes], level.scope)


def whole_box(form: Form) -> dict[str, Range]:
    return {name: Range.whole(axis.extent) for name, axis in form.every_axis.items()}


def narrowed(box: Box, tiling: Tiling) -> Box:
    return {**box, tiling.axis: box[tiling.axis].tile(tiling.var, tiling.size)}


class Instance:
    def __init__(self, draft: Draft, statement: Statement, form: Form, levels: list[Level], loops: Sequence[Loop]):
        self.draft, self.statement, self.form = draft, statement, form
        self.levels = list(levels)
        for loop in loops:
            self.open(loop)
        self.tiles: dict[str, Tile] = {}
        self.borrows = False  # its states are another statement's
        self.cross_block = [tiling for tiling in self.levels[0].tilings if tiling.axis in form.summed]
        sums = [at for at, level in enumerate(self.levels) if at and level.tilings[0].axis in form.summed]
        self.unfinished = self.levels[sums[0]].scope if sums else None
        last = len(self.levels) - 1
        # States live at `outer` and are updated at `inner`; the result is ready at `final`.
        if sums:
            self.outer, self.inner, self.final = sums[0] - 1, last, sums[0] - 1
        else:
            self.outer = self.inner = self.deepest({a for name in form.running for a in form.spans[name]}, last)
            self.final = last

    def open(self, loop: Loop) -> None:
        parent = self.levels[-1]
        if loop.axis not in parent.box:
            raise XformError(f"{loop.name} tiles an axis that {self.form.name} loses when it follows a reshape")
        outer = parent.box[loop.axis]
        trips = stop = ix.ceildiv(outer.extent, loop.size)
        earlier = [level for level in self.levels if any(tiling.axis == loop.axis for tiling in level.tilings)]
        if loop.axis in self.form.summed and earlier == self.levels[:1]:
            stop = ix.minimum(trips, ix.ceildiv(outer.limits[0] - outer.offset, loop.size))
        name, key = self.draft.fresh(loop.name), self.draft.key(self.statement.name)
        scope = Scope(name, parent.scope, (loop.name,), trips, stop, loop.marks, key)
        self.draft.scopes.append(scope)
        tiling = Tiling(name, loop.axis, scope.var, trips, loop.size)
        self.levels.append(Level(scope, narrowed(parent.box, tiling), (tiling,)))

    def deepest(self, axes: set[str], limit: int) -> int:
        return max((at for at in range(1, limit + 1) if self.levels[at].tilings[0].axis in axes), default=0)

    def level_of(self, scope: Scope) -> Level:
        return next(level for level in self.levels if level.scope is scope)

    @property
    def free(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.form.axes)

    @property
    def reduced(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.form.reduced)

    def compute(self, wanted: set[str]) -> None:
        """Emit these parts, each in the outermost loop that can hold it."""
        floors = dict.fromkeys(self.form.running, self.outer)
        wanted = wanted - self.form.running if self.borrows else wanted
        for part in self.form.states:
            if part.name in wanted:
                self.start(part)
        for part in self.form.parts:
            if part.name not in wanted:
                continue
            if part.name in self.form.running:
                at = self.inner
            else:
                at = self.deepest(set(self.form.spans[part.name]), self.final)
                at = floors[part.name] = max([at, *(floors[name] for name in self.form.parts_in(part.value))])
            if part.state:
                self.update(part)
            else:
                self.evaluate(part, self.levels[at])

    def start(self, state: Part) -> None:
        axes, level = self.form.spans[state.name], self.levels[self.outer]
        inside = self.levels[self.outer + 1 : self.inner + 1]
        copies = tuple(loop.scope for loop in inside if loop.tilings[0].axis not in (*axes, *self.reduced))
        self.tiles[state.name] = self.tile(state.name, state.value.dtype, axes, level, copies)
        self.clear(state, self.tiles[state.name], level)
        guards = needed_where(self.draft, self.form, state)
        for loop in inside:
            if loop.tilings[0].axis in self.reduced:
                loop.scope.needs[self.tiles[state.name].name] = self.somewhere(guards, loop)

    def somewhere(self, guards: list[Index], loop: Level) -> list[Index]:
        """Guards on the loops' variables that hold if the given ones hold at any point of the loop's box."""
        positions = {name: reach.position(name) for name, reach in loop.box.items()}
        running, sizes = {name: reach.extent for name, reach in loop.box.items()}, self.draft.sizes
        found = []
        for guard in guards:
            placed, name = guard.substitute(positions), loop.scope.name
            high = highest(placed, running, sizes)
            if high is None:
                high = highest_by_rows(placed, loop.box, frozenset(self.reduced), sizes)
            found += [] if high is None else [high]
            is_useful = high is not None and (is_solvable(high, name) or needs_table(high, name))
            if loop.tilings[0].axis in guard.names and not is_useful:
                mask = " and ".join(dict.fromkeys(read.tensor for read in IndexValue(guard).reads()))
                note = (
                    f"the mask {f'on {mask} ' if mask else ''}skips no tile of {name}; to skip tiles, "
                    "write it as a comparison of a value for each row with a value for each key, "
                    "as in First[m] <= n"
                )
                self.draft.notes.append((self.masking_statement(), note))
        return found

    def masking_statement(self) -> str:
        """The nearest statement that this one is made from and that was written with a `where`."""
        definitions, waiting = self.draft.source.definitions, [self.statement.name]
        for name in waiting:
            if name in definitions:
                if any(isinstance(node, Op) and node.name == "where" for node in definitions[name].value.walk()):
                    return name
                waiting += [read.tensor for read in definitions[name].value.reads() if read.tensor not in waiting]
        return self.statement.name

    def update(self, state: Part) -> None:
        level, tile = self.levels[self.inner], self.tiles[state.name]
        target = tile.on(level)
        if state.ranks:
            return self.update_list(state, level, target)
        if state.rescale is not None:
            # A tile that overruns its parent must leave the neighbour's state alone.
            overruns = [
                limit - 1 - level.box[name].position(name)
                for name in tile.axes
                for limit in level.box[name].limits[1:]
                if limit not in (*tile.box[name].limits, tile.box[name].offset + tile.box[name].extent)
            ]
            work = self.emit(self.label(state), level, tile.axes, target, state.rescale)
            if overruns:
                work.assign = replace(
                    work.assign, value=op("where", all_nonnegative(overruns), work.assign.value, target)
                )
        self.accumulate(state, level, (*tile.axes, *self.reduced), target)

    def update_list(self, state: Part, level: Level, target: Read) -> None:
        *rows, ranks = self.tiles[state.name].axes
        # Every further tile, even one past the last rank, would enter each term into the list again.
        reach = level.box[ranks]
        if not (ix.nonnegative(reach.extent - self.form.every_axis[ranks].extent) and ix.nonnegative(-reach.offset)):
            raise XformError(f"{self.form.name} finds all its ranks at once, so {ranks} cannot be tiled")
        first = replace(target, subscripts=(*target.subscripts[:-1], ix.const(0)))
        self.accumulate(state, level, (*rows, *self.reduced), first)

    def evaluate(self, part: Part, level: Level) -> None:
        if isinstance(part.value, Scan):
            return self.scan(part.name, part.value, level)
        axes = self.form.spans[part.name]
        tile = self.tiles[part.name] = self.tile(part.name, part.value.dtype, axes, level)
        if part.combine:
            self.clear(part, tile, level)
        self.accumulate(part, level, (*axes, *part.own), tile.on(level))

    def scan(self, name: str, scan: Scan, level: Level) -> None:
        axes = self.form.spans[name]

        def held(stem: str, value: Expr) -> Read:
            """In a tile, because the totals and the states both need it."""
            operand = self.tile(f"{name}:{stem}", scan.dtype, axes, level).on(level)
            self.emit(name, level, axes, operand, value)
            return operand

        scan = replace(scan, gate=scan.gate and held("gates", scan.gate), term=held("terms", scan.term))
        self.tiles[name] = self.tile(name, scan.dtype, axes, level)
        whole = Assign(name, box_axes(level.box, axes), self.tiles[name].on(level), scan, self.guards(level, axes))
        emit_scan(self.draft, level.scope, whole, level.box[scan.axis], self.add)

    def accumulate(self, part: Part, level: Level, axes: tuple[str, ...], target: Read) -> Work:
        work = self.emit(self.label(part), level, axes, target, part.value)
        work.assign = replace(work.assign, combine=part.combine, matrix=part.matrix)
        return work

    def tile(self, name: str, dtype: str, axes: tuple[str, ...], level: Level, copies: tuple[Scope, ...] = ()) -> Tile:
        shape = (*(loop.trips for loop in copies), *(level.box[axis].extent for axis in axes))
        return Tile(self.draft.declare(Buffer(name, dtype, shape)), dtype, axes, level.box, copies)

    def clear(self, part: Part, tile: Tile, level: Level) -> None:
        assert part.combine
        axes = (*(Axis(f"{loop.name}'", loop.trips) for loop in tile.copies), *box_axes(tile.box, tile.axes))
        target = Read(tile.name, tuple(axis.var for axis in axes), tile.dtype)
        self.add(Assign(self.label(part), axes, target, part.combine.identity(tile.dtype)), level.scope)

    def label(self, part: Part) -> str:
        """Until `decompose`, a composite's parts all go by its name."""
        shown = self.statement.decomposed or part.matrix or part.nested
        return part.label if shown else self.form.name

    def add(self, assign: Assign, scope: Scope) -> Work:
        assign = replace(assign, vector=self.statement.vector, statement=self.statement.name)
        work = Work(assign, scope, self.draft.key(self.statement.name))
        self.draft.add(work)
        return work

    def guards(self, level: Level, axes: tuple[str, ...]) -> tuple[Index, ...]:
        positions = {name: level.box[name].position(name) for name in axes}
        own = [g for g in self.form.guards if (g.names & self.form.every_axis.keys()) <= positions.keys()]
        edges = [guard for name in axes for guard in level.box[name].guards(name)]
        return unproven([*edges, *(guard.substitute(positions) for guard in own)])

    def emit(self, name: str, level: Level, axes: tuple[str, ...], target: Read, value: Expr) -> Work:
        """target = value, on the level's box."""
        positions = {axis: level.box[axis].position(axis) for axis in axes}
        placed = value.substitute(positions).rewrite(
            lambda node: (
                self.tiles[node.tensor].on(level) if isinstance(node, Read) and node.tensor in self.tiles else node
            )
        )
        work = self.add(Assign(name, box_axes(level.box, axes), target, placed, self.guards(level, axes)), level.scope)
        for read in value.reads():
            if (producer := self.draft.forms.get(read.tensor)) and not producer.is_plain:
                view, moved = producer.view(read.subscripts), read.substitute(positions)
                assert isinstance(moved, Read)
                work.views[moved] = view and tuple(index.substitute(positions) for index in view)
        return work

    def stored(self, level: Level) -> Read:
        """The element of the global tensor that each point of the level's box computes."""
        positions = {name: level.box[name].position(name) for name in self.free}
        subscripts = tuple(index.substitute(positions) for index in self.form.store)
        return Read(self.statement.name, subscripts, widened(self.draft.source.tensors[self.statement.name].dtype))

    def finish(self, target: Read) -> None:
        name = f"{self.statement.name}:final" if self.form.parts else self.statement.name
        self.emit(name, self.levels[self.final], self.free, target, self.form.result)

    def keep(self, home: Level) -> Tile:
        """Finish into a private buffer that holds the box of an enclosing level."""
        dtype, result = self.draft.source.tensors[self.statement.name].dtype, self.form.result
        last = self.tiles.get(result.tensor) if isinstance(result, Read) else None
        if last and (last.dtype, last.axes, last.box, last.copies) == (dtype, self.free, home.box, ()):
            return last
        tile = self.tile(f"{self.statement.name}:tile", dtype, self.free, home)
        self.finish(tile.on(self.levels[self.final]))
        return tile

    def store(self, tile: Tile | None) -> None:
        """Write the global tensor, from the private result if there is one."""
        level = self.levels[self.final]
        self.draft.write(self.statement.name)
        if tile is None:
            self.finish(self.stored(level))
        else:
            axes, guards = box_axes(level.box, self.free), self.guards(level, self.free)
            self.add(
                Assign(f"{self.statement.name}:store", axes, self.stored(level), tile.on(level), guards), level.scope
            )
