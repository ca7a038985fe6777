"""The operations of a block, on whole tiles: what the passes between the nest and the thread program work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from xform.ir import index as ix
from xform.ir.expr import Expr, IndexValue, Read, rewrite_data
from xform.ir.index import Index
from xform.ir.nest import Assign, LoopMarks
from xform.ir.reducers import Combiner
from xform.targets.instructions import MatrixInstruction
from xform.targets.layout import Layout


@dataclass(frozen=True, eq=False)
class Operation:
    def substitute(self, values: Mapping[str, Index | int]) -> Self:
        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return value.substitute(values) if isinstance(value, Index | Assign | Operation) else value

        return replace(self, **{f.name: changed(getattr(self, f.name)) for f in fields(self)})

    def rewrite(self, rule: Callable[[Expr], Expr]) -> Self:
        """Apply a rule to its own expressions, those in indices too, but not to operations nested in it."""

        def changed(value: Any) -> Any:
            if isinstance(value, Assign):
                parts = {name: changed(getattr(value, name)) for name in ("target", "value", "guards")}
                return replace(value, **parts)
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            if isinstance(value, Index):
                return rewrite_data(value, rule)
            return value.rewrite(rule) if isinstance(value, Expr) else value

        return replace(self, **{f.name: changed(getattr(self, f.name)) for f in fields(self)})

    def reads(self) -> set[str]:
        return set()

    def writes(self) -> set[str]:
        return set()

    def touches(self) -> set[str]:
        return self.reads() | self.writes()


Body = tuple[Operation, ...]


@dataclass(frozen=True, eq=False)
class Work(Operation):
    """An assignment over a box of constant extents."""

    assign: Assign

    def inputs(self) -> list[Read]:
        """Every read but that of the target by `combine`."""
        assign = self.assign
        return assign.value.reads() + data_reads((*assign.guards, *assign.target.subscripts))

    def reads(self) -> set[str]:
        return {read.tensor for read in self.inputs()} | (self.writes() if self.assign.combine else set())

    def writes(self) -> set[str]:
        return {self.assign.target.tensor}


@dataclass(frozen=True, eq=False)
class Map(Work):
    """Each thread works on its own elements. It reduces over those only; see `reductions`."""

    layout: Layout | None = None


@dataclass(frozen=True, eq=False)
class SpareSlotWrite(Map):
    """Fills a slot of a shared tile that nothing reads between the pipeline's own barriers."""


@dataclass(frozen=True, eq=False)
class RegroupedOperand(Map):
    """Computes an 8-bit A operand in an accumulator's layout. The lanes of each quad then trade pairs for runs of four.

    Only the one MMA reads the tile, so its layout is given as it is before the trade.
    """


@dataclass(frozen=True, eq=False)
class InterleavedOperand(Map):
    """Computes an operand whose registers pair the first half of each run along k with the second half.

    Only the one MMA reads the tile, and its other operand is in the same order. So the layout does not show it.
    """


@dataclass(frozen=True, eq=False)
class Mma(Work):
    """A contraction on the tensor cores, of two reads of buffers of its operand types, into registers."""

    instruction: MatrixInstruction
    mnk: Mapping[str, str]  # m, n and k to the axes that play them
    accumulator: Layout
    a: Layout
    b: Layout
    accumulate: bool = True
    continues: Index | None = None  # if given, it accumulates only where this is >= 0, and elsewhere overwrites
    pack: int = 1  # instructions whose operands a thread holds side by side along k
    newer: tuple[tuple[str, int], ...] = ()  # by ring: at most so many slots were acquired since the one that it reads

    @property
    def factors(self) -> tuple[Read, Read]:
        first, second = self.assign.value.children()
        assert isinstance(first, Read) and isinstance(second, Read)
        return first, second

    def reads(self) -> set[str]:
        return super().reads() - (set() if self.accumulate else self.writes())


@dataclass(frozen=True, eq=False)
class AsyncCopy(Work):
    """cp.async. Its writes appear at the `Wait` that names its buffer."""

    layout: Layout
    width: int  # in elements; settled once, because the proof may not survive a shift to another iteration


@dataclass(frozen=True, eq=False)
class Gather(AsyncCopy):
    """cp.async by the threads of the producer warpgroup. Its writes appear with its ring's slot."""


@dataclass(frozen=True, eq=False)
class TensorCopy(Work):
    """TMA, between a whole shared tile and a box of a global tensor, in equal pieces."""

    box: tuple[int, ...]  # one piece, by the tensor's dimensions
    loads: bool
    multicast: bool = False
    shares: Layout | None = None  # if each warp stores what it wrote: the warps' modes, and registers for the rest
    ragged: int | None = None  # the dimension whose rows the assignment's guards cut short

    @property
    def tensor(self) -> Read:
        return self.assign.value.reads()[0] if self.loads else self.assign.target

    @property
    def tile(self) -> Read:
        return self.assign.target if self.loads else self.assign.value.reads()[0]


@dataclass(frozen=True, eq=False)
class Ticket(Work):
    """One thread adds 1 to the global counter that it reads, and posts the old value in a shared tile."""

    ordered: bool = False  # what blocks wrote before their tickets is visible to those with later ones


@dataclass(frozen=True, eq=False)
class Ring:
    """Tiles that TMA or the producer fills in turn, with a full and an empty barrier for each slot."""

    name: str  # of the buffer that holds the barriers
    buffers: tuple[str, ...]
    slots: int
    reused: bool  # else it is filled once, and nothing releases it
    elected: bool  # only warp-wide instructions read it, so one lane may release it for its warp
    multicast: bool
    gathered: tuple[str, ...] = ()  # the buffers that every thread of the producer copies into


@dataclass(frozen=True, eq=False)
class RingUse(Operation):
    ring: Ring
    use: Index  # how often the ring was filled before


@dataclass(frozen=True, eq=False)
class Fill(RingUse):
    copies: tuple[TensorCopy, ...]
    ticket: Ticket | None = None  # the slot carries the number of the block's next tile
    gathers: tuple[Gather, ...] = ()

    def reads(self) -> set[str]:
        return set().union(*(copy.reads() for copy in (*self.copies, *self.gathers, self.ticket) if copy))

    def writes(self) -> set[str]:
        return set(self.ring.buffers)


@dataclass(frozen=True, eq=False)
class Acquire(RingUse):
    again: bool = False  # it cannot block, and only ends a basic block


@dataclass(frozen=True, eq=False)
class Release(RingUse):
    newer: int = 0  # slots acquired since the one released
    converge: bool = False  # no warp-wide instruction need have run since the slot was acquired


@dataclass(frozen=True, eq=False)
class Shuffle(Operation):
    """Combine a register tile among the lanes that differ in these bits."""

    buffer: str
    combine: Combiner
    masks: tuple[int, ...]

    def reads(self) -> set[str]:
        return {self.buffer}

    def writes(self) -> set[str]:
        return {self.buffer}


SHUFFLE = "shuffle_xor"  # an `Op` on a value and a mask: the value in the lane whose number differs in those bits


def slot_counter(trips: int) -> Index:
    return ix.counter("%slot", trips)


@dataclass(frozen=True, eq=False)
class RegisterLoop(Operation):
    """Each thread makes these assignments in order, for every value of `slot_counter(trips)`.

    A `Read` here has one subscript, which is a slot of a register array. A `Scalar` is a temporary.
    """

    trips: int
    sets: tuple[tuple[Expr, Expr], ...]

    def reads(self) -> set[str]:
        return {read.tensor for _, value in self.sets for read in value.reads()}

    def writes(self) -> set[str]:
        return {target.tensor for target, _ in self.sets if isinstance(target, Read)}


@dataclass(frozen=True, eq=False)
class Rotate(Operation):
    """Keep an older iteration's register tile."""

    to: str
    source: str

    def reads(self) -> set[str]:
        return {self.source}

    def writes(self) -> set[str]:
        return {self.to}


@dataclass(frozen=True, eq=False)
class Barrier(Operation):
    fence: bool = False  # what was written is next read by wgmma or TMA
    warp: bool = False  # only the lanes of each warp meet


@dataclass(frozen=True, eq=False)
class Commit(Operation):
    """Close a group of cp.async."""


@dataclass(frozen=True, eq=False)
class Wait(Operation):
    unit: str  # copy, matrix or store
    pending: int
    buffers: tuple[str, ...] = ()  # that it completes


@dataclass(frozen=True, eq=False)
class Pin(Operation):
    """These register tiles are computed by now."""

    buffers: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class PingPongBarrier(Operation):
    """Take the tensor cores from the warpgroup or consumer group before, or hand it to the next."""

    takes: bool


@dataclass(frozen=True, eq=False)
class Bind(Operation):
    """Give a variable its value; a counter was declared by the block, and changes."""

    variable: Index
    value: Index
    counter: bool = False

    def reads(self) -> set[str]:
        return {read.tensor for read in data_reads([self.value])}


@dataclass(frozen=True, eq=False)
class Nested(Operation):
    body: Body

    def controls(self) -> tuple[Index, ...]:
        raise NotImplementedError

    def reads(self) -> set[str]:
        return {read.tensor for read in data_reads(self.controls())}.union(*(op.reads() for op in self.body))

    def writes(self) -> set[str]:
        return set().union(*(op.writes() for op in self.body))


@dataclass(frozen=True, eq=False)
class Loop(Nested):
    name: str
    start: Index
    stop: Index
    marks: LoopMarks = field(default_factory=LoopMarks)
    facts: tuple[Index, ...] = ()  # >= 0 in every iteration
    steady: bool = True  # else it runs the masked iterations before or after the steady state

    @property
    def var(self) -> Index:
        return ix.var(self.name, self.start, self.stop - 1)

    @property
    def is_optional(self) -> bool:
        """Whether it is a plain loop that runs once or not at all."""
        return self.start == 0 and self.stop.interval == (0, 1) and not (self.facts or self.marks.order)

    def controls(self) -> tuple[Index, ...]:
        return self.start, self.stop


@dataclass(frozen=True, eq=False)
class When(Nested):
    guards: tuple[Index, ...]  # the same for all threads

    def controls(self) -> tuple[Index, ...]:
        return self.guards


def describe(op: Operation) -> str:
    """A few words for reports and comments."""
    match op:
        case Work(assign):
            sources = ", ".join(dict.fromkeys(read.tensor for read in assign.value.reads()))
            return f"{assign.target.tensor} {assign.symbol} " + (f"from {sources}" if sources else str(assign.value))
        case Fill(ring):
            return f"fill {', '.join(ring.buffers)}"
        case Loop():
            return f"loop {op.name}"
        case RegisterLoop():
            return f"{', '.join(sorted(op.writes()))} in registers"
    return " ".join([type(op).__name__.lower(), *sorted(op.writes())])


def data_reads(indices: Iterable[Index]) -> list[Read]:
    return [read for index in indices for read in IndexValue(index).reads()]


def walk(body: Iterable[Operation]) -> Iterator[Operation]:
    for op in body:
        yield op
        if isinstance(op, Nested):
            yield from walk(op.body)


def works(body: Iterable[Operation]) -> list[Work]:
    return [op for op in walk(body) if isinstance(op, Work)]


def mmas(body: Iterable[Operation]) -> list[Mma]:
    return [op for op in walk(body) if isinstance(op, Mma)]


def expand(body: Iterable[Operation], rule: Callable[[Operation], Iterable[Operation]]) -> Body:
    """Replace each operation by what the rule gives, innermost first."""
    return tuple(
        new for op in body for new in rule(replace(op, body=expand(op.body, rule)) if isinstance(op, Nested) else op)
    )


def rewrite_works(body: Body, rule: Callable[[Expr], Expr]) -> Body:
    return expand(body, lambda op: [op.rewrite(rule) if isinstance(op, Work) else op])


def each_body(body: Body, rule: Callable[[Body], Iterable[Operation]]) -> Body:
    """Replace each list of operations by what the rule gives, innermost first."""
    inner = tuple(replace(op, body=each_body(op.body, rule)) if isinstance(op, Nested) else op for op in body)
    return tuple(rule(inner))


def when(guards: Iterable[Index], body: Iterable[Operation]) -> Body:
    unproven = tuple(guard for guard in guards if not ix.nonnegative(guard))
    if any(ix.nonnegative(-guard - 1) for guard in unproven):
        return ()
    return (When(tuple(body), unproven),) if unproven else tuple(body)
