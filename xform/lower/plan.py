"""What lowering produces: launches of thread programs, with all that a back end needs to run them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from xform.ir.index import Index
from xform.ir.nest import Buffer
from xform.targets import Target

if TYPE_CHECKING:
    from xform.lower.thread import Statement


@dataclass(frozen=True)
class PointerArgument:
    """The address of a contiguous global buffer, aligned to 16 bytes."""

    buffer: str
    dtype: str
    written: bool
    name: str = ""  # in the thread program


@dataclass(frozen=True)
class IntegerArgument:
    name: str
    value: Index  # of the kernel's sizes
    dtype: str  # i32 or i64


@dataclass(frozen=True)
class ScalarArgument:
    """A scalar parameter, rounded to its declared type and passed widened: as f32, f64, i64 or a one-byte bool."""

    name: str
    dtype: str


@dataclass(frozen=True)
class TensorMapArgument:
    """A TMA description of a contiguous global buffer, passed by value. Axes run outermost first.

    If the buffer is empty, the kernel must see a map whose every load gives zeros and whose stores do nothing.
    """

    name: str
    buffer: str
    dtype: str
    shape: tuple[Index, ...]  # of the kernel's sizes; one to five axes
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes


Argument = PointerArgument | IntegerArgument | ScalarArgument | TensorMapArgument


@dataclass(frozen=True)
class SharedRegion:
    name: str
    offset: int
    bytes: int


@dataclass(frozen=True)
class LaunchPlan:
    """One kernel on a one-dimensional grid. With no blocks it is not launched."""

    name: str  # the kernel's symbol
    blocks: Index  # of the kernel's sizes; a multiple of `cluster`
    threads: int
    arguments: tuple[Argument, ...]
    body: tuple["Statement", ...] = field(repr=False)
    shared_bytes: int = 0  # dynamic shared memory on NVIDIA; on AMD the text declares it, and the launch passes 0
    shared: tuple[SharedRegion, ...] = ()
    cluster: int = 1
    persistent: bool = False  # any smaller grid of whole clusters does the same work: launch what is resident
    registers: int = 0  # an estimate, for one thread


@dataclass(frozen=True)
class Report:
    """A finding of lowering that `show` prints and `report` draws."""

    kind: str  # pipeline, modulo, counts, order or layout
    subject: str  # a loop or a buffer
    summary: str
    columns: tuple[str, ...] = ()
    rows: tuple[tuple[str | int, ...], ...] = ()


@dataclass(frozen=True)
class Plan:
    target: Target
    buffers: tuple[Buffer, ...]  # every global one; those that are neither inputs nor outputs are scratch
    launches: tuple[LaunchPlan, ...]
    notes: tuple[str, ...] = ()  # slow paths taken, and hints that have no effect on this target
    reports: tuple[Report, ...] = ()
