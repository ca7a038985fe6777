"""What a launch asks of the card, counted in its loop nest. Nothing here is fitted."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xform.cost.bounds import value_of
from xform.cost.grid import MOST_PIECES, MOST_SAMPLED, Grid, Rounds
from xform.cost.instructions import arithmetic, has_integer_arithmetic, is_masked
from xform.cost.matrix import matrix_work
from xform.cost.occupancy import Occupancy, buffer_bytes, is_outer_product, occupancy, results
from xform.cost.traffic import Access, dram_bytes
from xform.integers import ceildiv, round_up
from xform.ir.contraction import operands_and_scale
from xform.ir.dtypes import DTYPES
from xform.ir.expr import Expr, Op, Read
from xform.ir.nest import Assign, Buffer, For, Launch, LoopMarks, Nest, Node, assigns, walk
from xform.lower.specialise import private_buffers
from xform.targets import TARGETS, Target

_VECTOR_BYTES, _LINE_BYTES = 16, 128
_ADDRESSING, _DIVIDED_ADDRESSING = 3, 12  # instructions for each access: its address and bounds; with divisions
_MASKED_STEPS, _MASKING = 2, 3  # of a loop, at a mask's edge; and the instructions that mask a point
_POINTS_IN_FLIGHT = 32  # a thread loads so many elements before it waits
_TERMS_AT_ONCE = 256  # of an outer product: a thread loads their operands, and waits for them
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples are spread evenly between 0 and 1


@dataclass
class Step:
    """One block's work in one pass over a loop's own assignments, or over those outside every loop."""

    passes: float = 1  # of an average block
    entries: float = 0  # how often its pipeline starts empty
    ahead: float = 0  # stages that are on their way while it computes
    overlapped: bool = False  # by a modulo schedule
    matrix: float = 0  # 16-bit multiply-adds, with the padding
    asynchronous: bool = False  # the products read shared memory themselves, so no warp waits for it
    outdated: bool = False  # they are not, on a card that has such products
    drains: int = 0  # products whose results or operands it waits for
    instructions: float = 0
    special: float = 0
    shared: float = 0  # bytes, like the next two
    loaded: float = 0
    stored: float = 0
    padding: float = 0  # rows of TMA's boxes that lie outside their tensor
    waits: int = 0  # for loads that nothing runs ahead of
    barriers: int = 0


@dataclass(frozen=True)
class Demand:
    name: str
    blocks: int
    persistent: bool
    clustered: bool
    occupancy: Occupancy
    rounds: Rounds
    steps: tuple[Step, ...]  # the first is outside every loop
    read_bytes: float  # from DRAM
    written_bytes: float
    fills: int  # buffers that are set before it

    @property
    def spills(self) -> bool:
        return bool(self.occupancy.spilled) and any(step.matrix for step in self.steps)


def demands(nest: Nest, sizes: Mapping[str, int], target: Target) -> list[Demand]:
    """Of each launch that has blocks. A small tensor that an earlier launch wrote is still in the cache."""
    found, cached = [], set[str]()
    buffers = {buffer.name: buffer for buffer in nest.buffers}
    for launch in nest.launches:
        if (grid := Grid(launch, sizes)).blocks:
            count = _Count(launch, grid, sizes, target, buffers)
            found.append(count.demand(cached))
            written = {access.read.tensor: count.bytes_of(access.read.tensor) for access in count.stores}
            cached = {*written} if 2 * sum(written.values()) <= target.card.l2_bytes else set()
    return found


class _Count:
    def __init__(
        self, launch: Launch, grid: Grid, sizes: Mapping[str, int], target: Target, buffers: Mapping[str, Buffer]
    ) -> None:
        self.launch, self.grid, self.sizes, self.target = launch, grid, sizes, target
        loops = [node for node in walk(launch.body) if isinstance(node, For)]
        self.buffers = {**buffers, **{buffer.name: buffer for buffer in private_buffers(launch)}}
        self.longest = max([1, *sizes.values()])  # no index that is read from data is taken to be larger
        middle = {**sizes, **{name: extent // 2 for name, extent in grid.extents.items()}}
        self.boxes = {
            id(assign): {a.name: max(int(value_of(a.extent, middle, self.longest)), 0) for a in assign.axes}
            for assign in assigns(launch.body)
        }
        self.occupancy = occupancy(launch, sizes, target, self.boxes)
        self.merges = any(loop.marks.after_blocks for loop in loops)
        self.steps: list[Step] = []
        self.loads: list[Access] = []
        self.stores: list[Access] = []
        self.work: Any = 0.0  # of each block, in any unit
        uneven = any((loop.stop - loop.start).names & grid.extents.keys() for loop in loops)
        places = grid.places(min(grid.blocks, MOST_SAMPLED)) if uneven else {}
        self._body(launch.body, LoopMarks(), {**middle, **places}, {}, 1.0)

    def demand(self, cached: Collection[str]) -> Demand:
        slots, l2_bytes = self.occupancy.blocks * self.target.sms, self.target.card.l2_bytes
        whole = {access.read.tensor: self.bytes_of(access.read.tensor) for access in (*self.loads, *self.stores)}
        stored = {name: sum(a.bytes for a in self.stores if a.read.tensor == name) for name in whole}
        rounds = self.grid.rounds(self.target.sms, self.occupancy.blocks, self._work_of_each())
        if self.grid.tiles == "stream-k" and self.grid.blocks % slots:
            self._share_last_round(slots, rounds.full)
        counters = self.grid.tiles in ("dynamic", "stream-k") or self.launch.marks.in_order or self.merges
        return Demand(
            self.launch.name,
            self.grid.blocks,
            self.launch.marks.persistent,
            any(loop.marks.cluster > 1 for loop in self.launch.grid),
            self.occupancy,
            rounds,
            tuple(self.steps),
            dram_bytes(
                self.loads,
                self.grid,
                self.sizes,
                whole,
                slots,
                l2_bytes,
                {*cached, *(name for name, count in stored.items() if count and self.merges)},
            ),
            sum(min(count * self.grid.blocks, whole[name]) for name, count in stored.items()),
            sum(self.buffers[name].fill is not None for name, count in stored.items() if count) + counters,
        )

    def _work_of_each(self) -> np.ndarray | None:
        """A block's start and end are worth about one step of its loop."""
        return self.work + max(map(_weight, self.steps)) if isinstance(self.work, np.ndarray) else None

    def _share_last_round(self, slots: int, rounds: float) -> None:
        """Under stream-K a block stores the partial sums of up to two tiles, and may gather all of one tile's."""
        products = (assign for assign in assigns(self.launch.body) if assign.matrix)
        size = sum(self.bytes_of(name) for name in {assign.target.tensor for assign in products})
        pieces = min(ceildiv(slots, self.grid.blocks % slots) + 1, MOST_PIECES)
        self.steps.append(Step(1 / rounds, loaded=pieces * size, stored=2 * size, waits=pieces + 1))

    def bytes_of(self, tensor: str) -> int:
        return buffer_bytes(self.buffers[tensor], self.sizes)

    def _body(
        self, nodes: Sequence[Node], marks: LoopMarks, values: dict[str, Any], trips: dict[str, float], passes: Any
    ) -> Step:
        """`trips` has the mean for each loop around it, and `passes` their product for each block."""
        step = Step(float(np.mean(passes)), overlapped=marks.modulo is not None)
        self.steps.append(step)
        waited = False
        for at, node in enumerate(nodes):
            if isinstance(node, For):
                count = self._trips(node, values)
                inside = {**values, node.name: int(np.mean(count)) // 2}
                mean = {**trips, node.name: float(np.mean(count))}
                inner = self._body(node.body, node.marks, inside, mean, passes * count)
                inner.entries = step.passes * bool(inner.ahead)
            elif all((box := self.boxes[id(node)]).values()):
                barriers = step.barriers
                self._compute(step, node, box, nodes[at + 1 :] if trips else ())
                if batches := self._move(step, node, box, marks, trips):
                    step.waits += batches - waited  # loads with no barrier between them leave together
                    waited = True
                waited &= step.barriers == barriers
        self.work = self.work + passes * _weight(step)
        return step

    def _trips(self, loop: For, values: Mapping[str, Any]) -> Any:
        span = loop.stop - loop.start
        most = np.maximum(value_of(span, values, self.longest) * 1.0, 0)
        if not span.mentions_data:
            return most
        # Lengths that come from data are taken to be spread evenly up to the longest.
        keys = {name for atom in span.all_atoms() if atom.kind == "data" for name in atom.names}
        number = sum(values[name] * (1 + at) for at, name in enumerate(self.grid.extents) if name in keys)
        return np.ceil(most * (1 - number * _GOLDEN % 1))

    def _compute(self, step: Step, assign: Assign, box: Mapping[str, int], later: Sequence[Node]) -> None:
        threads = self.occupancy.threads
        ordinary, special = arithmetic(assign, box, threads, self.launch.marks.approximate and self.target.fast_tanh)
        step.special += special
        if assign.matrix:
            self._product(step, assign, box)
            computed = any(self.buffers[read.tensor].space != "shared" for read in assign.value.reads())
            step.instructions += ordinary * (
                computed or any(map(has_integer_arithmetic, operands_and_scale(assign)[:2]))
            )
            read_later = any(r.tensor == assign.target.tensor for a in assigns(later) for r in a.value.reads())
            step.drains += read_later or computed
            return
        step.instructions += ordinary
        if is_masked(assign.value) and step.passes:
            self.steps[0].instructions += _MASKED_STEPS * _MASKING * math.prod(box.values())
        outer = is_outer_product(assign, box)
        across_warps = assign.atomic or not any(step.matrix for step in self.steps)
        step.drains += outer * ceildiv(math.prod(box.values()), _TERMS_AT_ONCE * threads)
        step.barriers += bool(assign.reduced and across_warps and not outer and results(assign, box) < threads)
        for read in {read for read in assign.value.reads() if self.buffers[read.tensor].space == "shared"}:
            # In an outer product a thread has a square of results, so each element that it loads serves a side.
            side = math.sqrt(max(results(assign, box) / threads, 1))
            count = math.prod(box.values()) / side if outer else _points(read, box)
            step.instructions += count * self._item_bytes(read) / _VECTOR_BYTES
            step.shared += count * self._item_bytes(read) / (2 if outer else 1)  # neighbours read the same words

    def _product(self, step: Step, assign: Assign, box: Mapping[str, int]) -> None:
        shared = {name for name, buffer in self.buffers.items() if buffer.space == "shared"}
        work = matrix_work(assign, box, shared, self.occupancy.threads, self.target)
        step.matrix += work.multiply_adds
        step.shared += work.shared_bytes
        step.instructions += work.instructions
        step.asynchronous |= work.asynchronous
        best = TARGETS[self.target.card.targets[0]].matrix_instructions[0]
        step.outdated |= best.asynchronous and not work.asynchronous

    def _move(
        self, step: Step, assign: Assign, box: Mapping[str, int], marks: LoopMarks, trips: Mapping[str, float]
    ) -> int:
        """Counts the assignment's accesses to global memory. Returns how often a thread waits for its loads."""
        is_copy = self.buffers[assign.target.tensor].space == "shared"
        loads = {read for read in assign.value.reads() if self.buffers[read.tensor].space == "global"}
        stores = [assign.target] if self.buffers[assign.target.tensor].space == "global" else []
        by_tma = is_copy and self.target.tensor_copy and self._is_box(assign.value, box)
        for access in (*loads, *stores):
            item, points = self._item_bytes(access), _points(access, box)
            inside = points * self._share_inside(access, box)
            repeats = math.prod(count for name, count in trips.items() if name in access.variables())
            (self.loads if access in loads else self.stores).append(Access(access, inside * item * repeats))
            if access in loads:
                step.loaded += inside * item
            else:
                step.stored += inside * item * (2 if self._is_scattered(points * item) else 1)
            if by_tma:
                step.padding += (points - inside) * item / _LINE_BYTES
            else:
                divided = any(
                    atom.kind != "var" and atom.names & box.keys() for at in access.subscripts for atom in at.atoms()
                )
                each = _DIVIDED_ADDRESSING if divided else _ADDRESSING
                step.instructions += points * (
                    each / self._width(access, box, assign.vector) + (item < 4 and not is_copy) / 2
                )
        if is_copy:
            by_producer = by_tma or (self.occupancy.producer and marks.depth > 1)
            step.barriers += bool(loads) and not by_producer and not step.barriers
        if loads and is_copy and marks.depth > 1:
            # A warp that both issues copies and computes must leave the slot that its last product still reads.
            held = self.target.matrix_instructions[0].asynchronous and not self.occupancy.producer
            step.ahead = max(marks.depth - 1 - held, 1)
            step.barriers = max(step.barriers, held)
            return 0
        if not loads or (by_tma and self.occupancy.producer and self.launch.marks.persistent and not trips):
            return 0
        return (
            1
            if is_copy
            else ceildiv(max(_points(read, box) for read in loads), _POINTS_IN_FLIGHT * self.occupancy.threads)
        )

    def _is_scattered(self, tile_bytes: float) -> bool:
        """Whether accumulators are stored half a sector at a time, for want of shared memory to gather them in."""
        persistent = self.launch.marks.persistent and any(step.matrix for step in self.steps)
        return persistent and self.occupancy.shared_bytes + tile_bytes / 4 > self.target.shared_bytes

    def _item_bytes(self, access: Read) -> float:
        return DTYPES[self.buffers[access.tensor].dtype].bits / 8

    def _lengths(self, access: Read) -> list[int]:
        return [extent.evaluate(self.sizes) for extent in self.buffers[access.tensor].shape]

    def _share_inside(self, access: Read, box: Mapping[str, int]) -> float:
        """Of the average tile, since the last along each dimension hangs over the tensor's edge."""
        share = 1.0
        for at, length in zip(access.subscripts, self._lengths(access), strict=True):
            moving = [name for name in at.names if box.get(name, 1) > 1]
            if len(moving) == 1 and at.split(moving[0]):
                share *= length / max(round_up(length, box[moving[0]]), 1)
            elif len(moving) > 1:
                share *= min(length / math.prod(box[name] for name in moving), 1)
        return share

    def _width(self, access: Read, box: Mapping[str, int], most: int | None) -> int:
        """The elements that one instruction moves."""
        if not access.subscripts:
            return 1
        last, widest = access.subscripts[-1], most or int(_VECTOR_BYTES / self._item_bytes(access))
        moving = sum(box.get(name, 1) > 1 for name in last.names)
        aligned = math.gcd(widest, self._lengths(access)[-1]) if moving else 1
        # A shifted read, or a window that slides, is served from the two aligned vectors around it.
        return aligned if moving == 1 and last.constant % aligned == 0 else max(aligned // 2, 1)

    def _is_box(self, value: Expr, box: Mapping[str, int]) -> bool:
        """Whether TMA can copy it: a box of a tensor whose rows are aligned. A test of the bounds is no obstacle."""
        while isinstance(value, Op) and value.name == "where":
            value = value.args[1]
        if not isinstance(value, Read) or self._width(value, box, None) * self._item_bytes(value) < _VECTOR_BYTES:
            return False
        moving = [[name for name in at.names if box.get(name, 1) > 1] for at in value.subscripts]
        return all(
            len(names) < 2 and all(map(at.split, names)) for at, names in zip(value.subscripts, moving, strict=True)
        )


def _points(access: Read, box: Mapping[str, int]) -> int:
    return math.prod(box[name] for name in access.variables() & box.keys())


def _weight(step: Step) -> float:
    """A rough measure of a step's time, which serves only to compare one block of a launch with another."""
    return step.matrix / 16 + step.instructions + 2 * step.loaded
