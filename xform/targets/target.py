"""What the compiler knows of a kind of GPU. Passes ask for a capability here, and never for the vendor."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xform.targets.cards import Card
from xform.targets.instructions import MatrixInstruction


@dataclass(frozen=True)
class Resource:
    """A unit that modulo scheduling shares out. The figures are a model from the vendors' peak rates, not measured."""

    units: int  # operations that it serves at once
    cycles: int  # that one instruction of one warp holds a unit; a matrix instruction has its own
    delay: int = 0  # ticks from an operation's last instruction to its result


RESOURCES = {
    "global": Resource(2, 8, 8),
    "shared": Resource(1, 8, 1),
    "matrix": Resource(1, 1),
    "valu": Resource(1, 1),
    "shuffle": Resource(1, 8),
}
TRANSCENDENTAL_COST = 4  # in ordinary instructions


@dataclass(frozen=True)
class Target:
    name: str
    vendor: str  # nvidia or amd: it picks the pass list, the prelude, the compiler and the driver
    architecture: str  # as the vendor's compiler spells it
    card: Card  # the one present, if it is known by name, else the usual one
    sms: int  # streaming multiprocessors, or AMD's compute units: of the card present, else of the usual one
    lanes: int  # in a warp
    shared_bytes: int  # the most that one block may use
    registers: int  # the most that one thread may use
    register_file: int  # 32-bit registers that the threads of a block share
    matrix_instructions: tuple[MatrixInstruction, ...] = field(hash=False)  # best first
    resources: Mapping[str, Resource] = field(hash=False)
    max_threads: int = 1024
    predecessor: str | None = None  # a target whose code and schedules this one runs too
    async_copy: bool = False  # cp.async
    tensor_copy: bool = False  # TMA, mbarriers, clusters and stmatrix
    matrix_loads: bool = False  # ldmatrix, which can transpose
    fast_tanh: bool = False
    flushes_operands: bool = False  # its tensor cores take denormals for zero
    scalar_registers: bool = False  # a value that a whole warp shares costs no vector register
    sched_hints: bool = False  # the compiler's instruction scheduler takes orders
    hoists_loads: bool = False  # the compiler starts an unrolled loop's loads as early as it can, and then spills

    def instructions_for(self, *operands: str) -> list[MatrixInstruction]:
        """The rows that take these types, best first."""
        return [row for row in self.matrix_instructions if set(operands) <= set(row.operands)]
