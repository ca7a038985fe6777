"""A launch under construction: loops that hold assignments in no order yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from xform.ir import index as ix
from xform.ir.expr import Axis, Expr, Read, rewrite_data
from xform.ir.form import Form
from xform.ir.index import Index
from xform.ir.names import unused
from xform.ir.nest import Assign, Buffer, GridLoop, LoopMarks
from xform.ir.program import Source


@dataclass(frozen=True)
class Range:
    """The part of an axis that a box covers."""

    offset: Index
    extent: Index
    limits: tuple[Index, ...]  # it ends before each: the axis's extent, then enclosing tiles that it may overrun

    @staticmethod
    def whole(extent: Index) -> Range:
        return Range(ix.const(0), extent, (extent,))

    def tile(self, var: Index, size: Index) -> Range:
        end = self.offset + self.extent
        limits = self.limits if self.extent % size == 0 or end in self.limits else (*self.limits, end)
        return Range(self.offset + var * size, size, limits)

    def follows(self, tile: Range) -> bool:
        """Whether it passes over its axis once as `tile` does over its own, as a block's scale follows the block."""
        if self == tile:
            return True
        overruns = self.limits[1:] or tile.limits[1:]  # an enclosing tile, which may end inside a block
        if overruns or not (self.extent.value and tile.extent.value):
            return False
        run = tile.extent.value // self.extent.value
        same_pace = self.offset * run == tile.offset and self.extent * run == tile.extent
        return same_pace and ix.nonnegative(tile.limits[0] + run - 1 - self.limits[0] * run)

    def position(self, name: str) -> Index:
        return self.offset + ix.counter(name, self.extent)

    def guards(self, name: str) -> list[Index]:
        position = self.position(name)
        return [position, *(limit - 1 - position for limit in self.limits)]


Box = Mapping[str, Range]


def unproven(guards: list[Index]) -> tuple[Index, ...]:
    return tuple(guard for guard in dict.fromkeys(guards) if not ix.nonnegative(guard))


@dataclass(eq=False)
class Scope:
    """The body of a serial loop, or of the launch."""

    name: str
    parent: Scope | None = None
    sites: tuple[str, ...] = ()  # the program's loops that it stands for
    trips: Index = ix.const(1)  # at most; depends on sizes alone
    stop: Index = ix.const(1)
    marks: LoopMarks = LoopMarks()
    key: tuple[int, int] = (0, 0)
    needs: dict[str, list[Index]] = field(default_factory=dict)  # by buffer: idle iterations fail one of these guards

    @property
    def var(self) -> Index:
        return ix.counter(self.name, self.stop)

    @property
    def depth(self) -> int:
        return sum(1 for _ in self.outward())

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def holds(self, other: Scope) -> bool:
        return self in other.outward()

    def common(self, other: Scope) -> Scope:
        return next(scope for scope in self.outward() if scope.holds(other))


@dataclass(eq=False)
class Work:
    """An assignment whose reads of tensors may still be moved to private buffers."""

    assign: Assign
    scope: Scope
    key: tuple[int, int]  # program order, for assignments that share a buffer
    views: dict[Read, tuple[Index, ...] | None] = field(default_factory=dict)  # reads, in their producers' own axes

    def running(self, scope: Scope) -> dict[str, Index]:
        """The variables that change during one iteration of an enclosing scope, with their extents."""
        loops = [inner for inner in self.scope.outward() if inner is not scope and scope.holds(inner)]
        return {loop.name: loop.trips for loop in reversed(loops)} | {a.name: a.extent for a in self.assign.axes}

    def reads(self, tensor: str) -> list[Read]:
        return list(dict.fromkeys(read for read in self.assign.value.reads() if read.tensor == tensor))

    def redirect(self, targets: Mapping[Expr, Expr]) -> None:
        def rule(node: Expr) -> Expr:
            if isinstance(node, Read) and node not in targets:
                return node.with_indices(tuple(_in_data(index, rule) for index in node.subscripts))
            if node in targets:
                return rule(targets[node])
            node = node.with_children(tuple(map(rule, node.children())))
            return node.with_indices(tuple(_in_data(index, rule) for index in node.indices()))

        self.assign = replace(self.assign, value=rule(self.assign.value))
        self.views = {
            read: view and tuple(_in_data(index, rule) for index in view)
            for old, view in self.views.items()
            if isinstance(read := rule(old), Read)
        }


def _in_data(index: Index, rule: Callable[[Expr], Expr]) -> Index:
    return rewrite_data(index, lambda node: rule(node) if isinstance(node, Read) else node)


@dataclass(frozen=True)
class Table:
    """name[axes] = value, in a launch that no step can name."""

    name: str
    dtype: str
    axes: tuple[Axis, ...]
    value: Expr

    @property
    def buffer(self) -> Buffer:
        return Buffer(self.name, self.dtype, tuple(axis.extent for axis in self.axes), "global")


class Draft:
    """The scopes, assignments and buffers of one launch."""

    def __init__(self, source: Source, name: str, forms: Mapping[str, Form], taken: frozenset[str]) -> None:
        self.source = source
        self.sizes = frozenset(source.kernel.sizes)
        self.forms = forms  # of the statements that it may compute
        self.definitions = dict(source.definitions)  # of what it computes: as steps have rewritten them
        self.tables: list[Table] = []  # that its loops' bounds read
        self.notes: list[tuple[str, str]] = []
        self.top = Scope(name)
        self.scopes = [self.top]
        self.works: list[Work] = []
        self.readers: dict[str, list[Work]] = {}
        self.private: dict[str, Buffer] = {}
        self.written: dict[str, Buffer] = {}  # global
        self.grid: list[GridLoop] = []
        self.mailboxes: list[str] = []
        self.taken = taken
        self.names: set[str] = set()
        self.clock = 0

    def fresh(self, name: str) -> str:
        """A name for a buffer or a loop; a statement that is recomputed has each of its names several times."""
        chosen = unused(name, self.names, self.taken, separator="~")
        self.names.add(chosen)
        return chosen

    def key(self, tensor: str) -> tuple[int, int]:
        self.clock += 1
        return self.source.order[tensor], self.clock

    def declare(self, buffer: Buffer) -> str:
        name = self.fresh(buffer.name)
        (self.written if buffer.space == "global" else self.private)[name] = replace(buffer, name=name)
        return name

    def write(self, tensor: str, fill: float | int | None = None, divisor: Index | None = None) -> None:
        stored = self.source.tensors[tensor]
        self.written[tensor] = Buffer(tensor, stored.dtype, stored.shape, "global", fill, divisor=divisor)

    def add(self, work: Work) -> None:
        self.works.append(work)
        for tensor in dict.fromkeys(read.tensor for read in work.assign.value.reads()):
            self.readers.setdefault(tensor, []).append(work)

    def reading(self, tensor: str, scope: Scope) -> list[tuple[Work, Read]]:
        works = (work for work in self.readers.get(tensor, ()) if scope.holds(work.scope))
        return [(work, read) for work in works for read in work.reads(tensor)]

    def sites(self, loops: list[str]) -> list[Scope]:
        return [scope for scope in self.scopes if not set(loops).isdisjoint(scope.sites)]


def box_axes(box: Box, names: tuple[str, ...]) -> tuple[Axis, ...]:
    return tuple(Axis(name, box[name].extent) for name in names)
