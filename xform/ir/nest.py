"""The loop nest: launches, loops, and assignments over boxes, with every bound worked out.

This is what NumPy runs, what `show` prints and what lowering starts from. It is imperative: assignments run in
order, and each one happens for its whole box at once. Every subscript counts from its own buffer's corner, so a
tile that is written and read over the same box appears as plain `T[i, j]` on both sides; only such a tile can
live in registers. Names of buffers and of loop variables are unique in a nest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from xform.errors import Position
from xform.ir import index as ix
from xform.ir.expr import Axis, Expr, IndexValue, Read
from xform.ir.index import Index
from xform.ir.kernel import Kernel
from xform.ir.reducers import Combiner
from xform.ir.scan import Scan
from xform.ir.views import View


@dataclass(frozen=True)
class Buffer:
    """Storage. One that a loop declares is private to an iteration, and its shape depends on sizes alone."""

    name: str
    dtype: str
    shape: tuple[Index, ...]
    space: str = "any"  # global; shared or registers where a step asks for it; any leaves it to lowering
    fill: float | int | None = None  # of a global buffer: what it holds before the first launch
    position: Position | None = field(default=None, compare=False)  # the step that chose its space
    divisor: Index | None = None  # of the sum that it gathers
    origin: str | None = None  # of a staged copy: the tensor
    view: View | None = None  # of a caller's array that is not dense; the shape and subscripts are in its order

    @property
    def strides(self) -> tuple[Index, ...]:
        """In elements."""
        if self.view:
            return self.view.strides
        return tuple(ix.product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def fill_at(self, sizes: Mapping[str, int]) -> float | int | None:
        """A mean of no terms is NaN, and no block may run to say so."""
        return math.nan if self.divisor is not None and self.divisor.evaluate(sizes) == 0 else self.fill


@dataclass(frozen=True)
class MatrixUse:
    """Marks a sum of `first * second` for the tensor cores. Both factors are exact in `dtype`, or cast to it."""

    dtype: str  # of the first factor: one of 8 or 16 bits, or tf32
    warps: tuple[int, int] | None = None
    instruction: str | None = None  # the name of a row in the target's table
    position: Position | None = field(default=None, compare=False)
    second: str | None = None  # the second factor's type, which 8-bit instructions let differ
    casts: tuple[bool, bool] = (True, True)  # which factors are cast
    scaled: bool = False  # the sum is of `first * second * scale`, whose scale is the same for a block of terms
    dequantises: bool = False  # a scale for each term joins the second factor, whose bytes it brings back into range
    promoted: bool = True  # an accumulator that keeps few bits is added to an f32 one at intervals

    @property
    def types(self) -> tuple[str, str]:
        return self.dtype, self.second or self.dtype


@dataclass(frozen=True)
class Assign:
    """target = value, or target = combine(target, value), at every point of the box where all guards are >= 0.

    The value holds no `Reduce`, and is rounded to the target's type. With `combine`, the axes that the target's
    subscripts lack are reduced; the other axes name distinct elements, unless it is atomic or `collides`. A point
    outside the target is dropped. Where a guard fails, nothing is combined and no global buffer is written,
    but a plain assignment may leave anything in a private buffer. The value reads the target at most at the
    element being written. Axes of extent 1 are kept.

    Two kinds look beyond one element. A value that is a `Scan` runs along an axis of the box, and skips the points
    where a guard fails; a target that lacks that axis gets the last state. With `KEEP_LARGEST`, the target names the
    first element of a list along its buffer's last dimension, and the whole list takes part.
    """

    name: str  # the statement or part that it comes from
    axes: tuple[Axis, ...]
    target: Read
    value: Expr
    guards: tuple[Index, ...] = ()
    combine: Combiner | None = None
    atomic: str | None = None  # block: reduce first, then one atomic an element of the target; each: one a point
    matrix: MatrixUse | None = None
    vector: int | None = None  # the most adjacent elements that a thread takes
    statement: str = ""  # that it belongs to, or for a copy the tensor that it stages
    collides: bool = False  # points of this box or another may name one element; with no `combine`, any one wins

    def reads(self) -> list[Read]:
        """With those in its target's subscripts and in its guards."""
        steering = (IndexValue(index) for index in (*self.target.subscripts, *self.guards) if index.mentions_data)
        return [read for part in (self.value, *steering) for read in part.reads()]

    @property
    def symbol(self) -> str:
        return self.combine.symbol if self.combine else "="

    @property
    def reduced(self) -> tuple[Axis, ...]:
        kept = self.target.variables()
        return tuple(axis for axis in self.axes if axis.name not in kept) if self.combine else ()

    @property
    def scanned(self) -> Axis | None:
        name = self.value.axis if isinstance(self.value, Scan) else None
        return next((axis for axis in self.axes if axis.name == name), None)

    def substitute(self, values: Mapping[str, Index | int]) -> Assign:
        target = self.target.substitute(values)
        assert isinstance(target, Read)
        return replace(
            self,
            axes=tuple(Axis(axis.name, axis.extent.substitute(values)) for axis in self.axes),
            target=target,
            value=self.value.substitute(values),
            guards=tuple(guard.substitute(values) for guard in self.guards),
        )


@dataclass(frozen=True)
class ModuloRequest:
    """A script's changes to the target's table, by resource: global, shared, matrix, valu, shuffle."""

    units: tuple[tuple[str, int], ...] = ()
    delays: tuple[tuple[str, int], ...] = ()
    position: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class OrderRequest:
    """What `insert-sched-barrier` asks of AMD's instruction scheduler."""

    policy: str  # default, ck-v3, modulo, iglp0, iglp1, fence or pattern
    mask: tuple[str, ...] = ()  # fence: the classes that may cross
    pattern: tuple[tuple[str, int], ...] = ()  # pattern: (class, count), repeated to cover the loop
    position: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class LoopMarks:
    depth: int = 1  # copies that stand directly in the loop run up to depth - 1 iterations ahead
    modulo: ModuloRequest | None = None
    order: OrderRequest | None = None
    unroll: int | None = None  # 0 unrolls it whole
    ping_pong: bool = False  # consumer warpgroups take turns on the tensor cores
    cluster: int = 1  # of a loop on blocks: this many neighbours share their common copies
    reverse: bool = False  # of a loop on blocks: the last iteration starts first
    after_blocks: tuple[str, ...] = ()  # of the blocks that differ only in these loops, the last to get here runs it
    position: Position | None = field(default=None, compare=False)  # the latest step that marked it


@dataclass(frozen=True)
class For:
    """Runs `name` from start to stop - 1, and not at all if stop <= start."""

    name: str  # as scripts spell it, such as C.k; also the name of its variable
    start: Index
    stop: Index
    body: tuple[Node, ...]
    buffers: tuple[Buffer, ...] = ()
    marks: LoopMarks = LoopMarks()

    @property
    def var(self) -> Index:
        return ix.var(self.name, self.start, self.stop - 1)


Node = For | Assign


@dataclass(frozen=True)
class LaunchMarks:
    threads: int | None = None  # where no contraction's warps decide it
    persistent: bool = False
    tiles: str | None = None  # how persistent blocks take them: static, dynamic or stream-k; by default as suits them
    in_order: bool = False  # a block starts only after all those with lower numbers have
    group: int | None = None  # blocks run down this many of the last but one grid loop before the last advances
    warp_specialised: bool = False  # one warpgroup issues the copies and the others compute
    approximate: bool = False  # tanh may be the hardware's
    position: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class GridLoop:
    """A loop spread over blocks. Its extent depends on sizes alone."""

    name: str
    extent: Index
    marks: LoopMarks = LoopMarks()

    @property
    def var(self) -> Index:
        return ix.counter(self.name, self.extent)


@dataclass(frozen=True)
class Launch:
    """Independent blocks. One reads an element that the launch writes only if it writes that itself, and later.

    Mailboxes are the exception. One block writes each element of such a buffer, once. Only blocks that come later in
    the grid read it, and they wait until it is there, so blocks must start in order. It cannot hold the least integer.
    """

    name: str
    grid: tuple[GridLoop, ...]  # outermost first
    body: tuple[Node, ...]
    buffers: tuple[Buffer, ...] = ()  # private to a block
    marks: LaunchMarks = LaunchMarks()
    guards: tuple[Index, ...] = ()  # a block for which one is negative would write nothing, and need not run
    notes: tuple[tuple[str, str], ...] = ()  # slow paths taken, each after the statement that causes it
    mailboxes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Nest:
    kernel: Kernel
    buffers: tuple[Buffer, ...]  # every global one: inputs, outputs and scratch
    launches: tuple[Launch, ...]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, For):
            yield from walk(node.body)


def assigns(nodes: Iterable[Node]) -> Iterator[Assign]:
    return (node for node in walk(nodes) if isinstance(node, Assign))


def map_assigns(nodes: Iterable[Node], rule: Callable[[Assign], Assign]) -> tuple[Node, ...]:
    return tuple(replace(n, body=map_assigns(n.body, rule)) if isinstance(n, For) else rule(n) for n in nodes)


def controls(launch: Launch) -> list[Index]:
    """What decides which blocks and iterations run."""
    loops = (node for node in walk(launch.body) if isinstance(node, For))
    return [*launch.guards, *(bound for loop in loops for bound in (loop.start, loop.stop))]


def tensors_read(launch: Launch) -> frozenset[str]:
    steering = (read for index in controls(launch) for read in IndexValue(index).reads())
    return frozenset(read.tensor for read in (*steering, *(r for a in assigns(launch.body) for r in a.reads())))


def has_uneven_tiles(launch: Launch) -> bool:
    """Whether some blocks have more to do than others, and not just because the last tile of an axis is ragged."""
    whole = {loop.name: ix.counter(loop.name, loop.extent - 1) for loop in launch.grid if loop.extent.interval[1] > 2}
    lengths = (node.stop - node.start for node in walk(launch.body) if isinstance(node, For))
    return bool(launch.guards) or any(not length.substitute(whole).names.isdisjoint(whole) for length in lengths)


def with_views(nest: Nest, views: Mapping[str, View]) -> Nest:
    """For the nest of a kernel `in_memory_order`. The views' strides join its sizes."""
    names = {name for view in views.values() for stride in view.strides for name in stride.names}
    kernel = replace(nest.kernel, sizes=(*nest.kernel.sizes, *sorted(names.difference(nest.kernel.sizes))))
    buffers = tuple(replace(buffer, view=views.get(buffer.name)) for buffer in nest.buffers)
    return replace(nest, kernel=kernel, buffers=buffers) if views else nest
