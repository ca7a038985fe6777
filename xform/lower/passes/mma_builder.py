"""One product as an `Mma`: its instruction, its padding, its layouts and the maps that feed it."""

import math
from dataclasses import replace

from xform.errors import XformError, suggest
from xform.integers import round_up
from xform.ir import index as ix
from xform.ir.dtypes import DTYPES, FP8
from xform.ir.expr import Axis, Cast, Const, Expr, Op, Read, all_nonnegative, op
from xform.ir.index import Index
from xform.ir.nest import Assign
from xform.ir.precision import exact_types
from xform.ir.reducers import SUM
from xform.lower.analysis.access import VECTOR_BYTES, bounds, copied, implies
from xform.lower.analysis.patches import in_patches
from xform.lower.analysis.register_pressure import SPARE_REGISTERS
from xform.lower.analysis.small_integers import tensors_in
from xform.lower.ir.launch import WARPGROUP, LaunchIR
from xform.lower.ir.ops import Body, InterleavedOperand, Map, Mma, Operation, RegroupedOperand
from xform.lower.ir.rewriter import Rewriter
from xform.lower.passes.term_order import TermOrder, term_order
from xform.resolve.lookups import is_lookup
from xform.targets.instructions import MatrixInstruction
from xform.targets.layout import AxisLayout, Layout, Mode

_LINE_BYTES = 128  # of the widest swizzle


class MmaBuilder:
    """One contraction whose box fits, as a `Mma` and the maps that feed it."""

    def __init__(
        self,
        ir: Rewriter,
        assign: Assign,
        mnk: dict[str, str],
        warps: tuple[int, int],
        copies: dict[str, Assign],
        before: MatrixInstruction | None,
        reorders: bool,
        fed: bool,
    ) -> None:
        """`reorders`: it may choose the order of its terms. `fed`: `before` feeds this one's first operand."""
        assert assign.matrix
        self.ir, self.mnk, self.warps, self.copies, self.fed = ir, mnk, warps, copies, fed
        self.types = dict(zip("mn", assign.matrix.types, strict=True))
        self.item_bytes = DTYPES[assign.matrix.dtype].bytes
        self.extents = {axis.name: int(axis.extent) for axis in assign.axes}
        m, n, k = (self.extents[mnk[role]] for role in "mnk")
        self.order = TermOrder(_narrowed(ir, _instruction(ir, assign, m, n, warps, before), warps))
        if reorders:
            self.order = term_order(ir, assign, self.order.instruction, mnk["k"], m // warps[0], n // warps[1])
        self.instruction = instruction = self.order.instruction
        self.padded = {
            mnk["m"]: round_up(m, instruction.m * warps[0] // instruction.warps),
            mnk["n"]: round_up(n, instruction.n * warps[1]),
            mnk["k"]: round_up(k, instruction.k),
        }
        # From here on the variables range over the padding too, so that no proof overlooks it.
        self.wide = {name: ix.counter(name, extent) for name, extent in self.padded.items()}
        self.assign = assign.substitute(self.wide)
        self.feeders: list[Operation] = []

    def build(self) -> Body:
        instruction, (a, b), lanes = self.instruction, self.warps, self.ir.target.lanes
        m, n, k = (self.mnk[role] for role in "mnk")
        pack = self._pack()
        row_warps, column_warps = Mode(a // instruction.warps, lanes * instruction.warps), Mode(b, lanes * a)
        rows = AxisLayout.of(*instruction.rows, Mode(self.padded[m] // instruction.m // row_warps.size), row_warps)
        columns, b_columns = column_modes(instruction, self.padded[n] // instruction.n // b)
        depth = AxisLayout.of(Mode(pack), *instruction.depth, Mode(self.padded[k] // instruction.k // pack))
        units = {name: AxisLayout() for name in self.extents}
        accumulator = units | {m: rows, n: AxisLayout.of(*columns, column_warps)}
        first = units | {m: rows, k: depth}
        if self._regroups:
            first[k] = AxisLayout.of(*instruction.columns, Mode(self.padded[k] // instruction.n))
        second = units | {n: AxisLayout.of(*b_columns, column_warps), k: depth}
        factors = self.assign.value.children()
        value = op("mul", self._operand(factors[0], "m", first), self._operand(factors[1], "n", second))
        mma = Mma(replace(self.assign, value=value), instruction, self.mnk, accumulator, first, second, pack=pack)
        return (*self.feeders, mma)

    def _pack(self) -> int:
        """How many instructions' worth of adjacent depth a lane holds: an accumulator's run, or one read's."""
        instruction, wanted = self.instruction, self.order.run
        if instruction.swapped:
            wanted = 8 if self.fed else VECTOR_BYTES // self.item_bytes
        elif self.fed and not instruction.asynchronous:
            wanted = instruction.columns[0].size
        return math.gcd(max(wanted // instruction.depth[0].size, 1), self.padded[self.mnk["k"]] // instruction.k)

    @property
    def _regroups(self) -> bool:
        return self.fed and self.instruction.asynchronous and self.item_bytes == 1

    def _operand(self, value: Expr, role: str, layout: Layout) -> Read:
        ir, free, k, dtype = self.ir, self.mnk[role], self.mnk["k"], self.types[role]
        kind = RegroupedOperand if role == "m" and self._regroups else Map
        if self.order.interleaved and layout[k].run == self.order.run:
            kind = InterleavedOperand
        other = self.mnk["n" if role == "m" else "m"]
        value = _without_idle_cast(ir, value).rewrite(_masked_last)
        # Guards on rows or columns alone spoil only results that nobody uses.
        reduced = {axis.name for axis in self.assign.reduced}
        spoiling = [g for g in self.assign.guards if g.names & reduced or not g.names & (self.extents.keys() - reduced)]
        masks = [g for g in (*spoiling, self.extents[k] - 1 - self.wide[k]) if other not in g.names]
        if self._may_hold_anything(role):
            masks = [mask for mask in masks if free in mask.names]
        stored = is_stored(ir, value, dtype) and kind is not RegroupedOperand
        turned = stored and self._memory_order(value, free, k) != [free, k] and self._takes_only_k_major(role)
        if turned:
            ir.note(
                f"{self.assign.name}: {value.reads()[0].tensor} is transposed in shared memory at each step, because"
                f" {self.instruction.name} takes {'TF32' if dtype == 'f32' else dtype} only with the summed axis last"
            )
        if isinstance(value, Read) and stored:
            self._grow(value)
            masks = [mask for mask in masks if not implies(self._zero_outside(value), mask)]
            as_it_lies = kind is Map and not masks and not turned
            if as_it_lies and (not self.instruction.asynchronous or self._describable(value, role)):
                return value
        masks = [mask for mask in masks if not ix.nonnegative(mask)]
        if masks:
            value = op("where", all_nonnegative(masks), value, SUM.identity(value.dtype))
        name = f"{self.assign.name}:{'first' if role == 'm' else 'second'}"
        used = value.variables()
        order = self._memory_order(value, free, k)
        names = [n for n in self.extents if n in used and n not in (free, k)]
        names += order if self.item_bytes == 2 else [free, k]
        if turned or (self.instruction.asynchronous and role == "n"):
            axes = tuple(Axis(n, ix.const(self.padded.get(n, 1))) for n in names)
            tile = ir.declare(name, dtype, axes, "shared")
            fill = Assign(name, axes, tile, value, statement=self.assign.statement)
            threads, run = math.prod(self.warps) * ir.target.lanes, VECTOR_BYTES // self.item_bytes
            self.feeders.append(Map(fill, in_patches(fill, threads, free, k, run, run) if turned else None))
            if self.instruction.asynchronous:
                self._describable(tile, role)
            return tile
        axes = tuple(Axis(n, ix.const(self.extents[n])) for n in names)
        held = ir.declare(name, dtype, axes, "registers").substitute(self.wide)
        assert isinstance(held, Read)
        fill = Assign(name, axes, held, value, statement=self.assign.statement)
        self.feeders.append(kind(fill, {n: layout[n] for n in names}))
        return held

    def _may_hold_anything(self, role: str) -> bool:
        """An operand that is unpacked from small integers is finite, so the other one's zeros hide its extra terms."""
        unpacked = [_is_small_integer(self.ir, factor) for factor in self.assign.value.children()]
        return unpacked == [role == "m", role == "n"]

    def _takes_only_k_major(self, role: str) -> bool:
        """Descriptors and ldmatrix transpose only 16-bit elements. Whole words are cheap to load one by one."""
        described = self.instruction.asynchronous and role == "n"
        return self.ir.target.matrix_loads and (self.item_bytes == 1 or (self.item_bytes == 4 and described))

    @staticmethod
    def _memory_order(value: Expr, free: str, k: str) -> list[str]:
        innermost = {name for read in value.reads() for at in read.subscripts[-1:] for name in at.names}
        return [k, free] if free in innermost and k not in innermost else [free, k]

    def _grow(self, access: Read) -> None:
        """Extend a staged copy over the padding, so that the instruction can read the tile unguarded."""
        copy = self.copies.get(access.tensor)
        if copy is None or any(axis.extent.value is None for axis in copy.axes):
            return
        axes = tuple(
            Axis(axis.name, ix.const(max(int(axis.extent), self.padded.get(at.name or "", 0))))
            for axis, at in zip(copy.axes, access.subscripts, strict=True)
        )
        self.copies[access.tensor] = replace(copy.substitute({axis.name: axis.var for axis in axes}), axes=axes)
        buffers = self.ir.buffers
        buffers[access.tensor] = replace(buffers[access.tensor], shape=tuple(axis.extent for axis in axes))

    def _zero_outside(self, access: Read) -> list[Index]:
        """Guards such that the read gives 0 wherever one of them fails."""
        guards = bounds(self.ir, access)
        if (copy := self.copies.get(access.tensor)) and (source := copied(self.ir, copy)):
            at = {axis.name: subscript for axis, subscript in zip(copy.axes, access.subscripts, strict=True)}
            guards += [guard.substitute(at) for guard in (*bounds(self.ir, source[0]), *source[1])]
        return guards

    def _describable(self, access: Read, role: str) -> bool:
        """Whether a descriptor can name this operand; if so, its tile is told how wide its panels may be."""
        ir, free, k = self.ir, self.mnk[role], self.mnk["k"]
        buffer = ir.buffers[access.tensor]
        if buffer.space != "shared" or not all(ix.nonnegative(guard) for guard in bounds(ir, access)):
            return False
        moving = [(d, at) for d, at in enumerate(access.subscripts) if at.names & {free, k}]
        if len(moving) != 2 or any(e != 1 for d, e in enumerate(buffer.shape[moving[0][0] :], moving[0][0])
                                   if d not in (moving[0][0], moving[1][0])):  # fmt: skip
            return False
        starts, line, piece = [], _LINE_BYTES // self.item_bytes, VECTOR_BYTES // self.item_bytes
        for _, at in moving:
            name = free if free in at.names else k
            parts = at.split(name)
            if parts is None or parts[0] != 1 or parts[1].names & {free, k} or not ix.divisible(parts[1], 8):
                return False
            starts.append((name, math.gcd(line, *(factor for _, factor in parts[1].terms))))
        (row_axis, _), (minor_axis, alignment) = starts
        width = buffer.shape[moving[1][0]].value
        if row_axis == minor_axis or width is None or width % piece or alignment % piece:
            return False
        if minor_axis == k:
            limit = line if alignment >= self.instruction.k else piece
        elif self.item_bytes != 2:
            return False
        else:
            columns = self.padded[free] // self.warps[1] if role == "n" else self.instruction.m
            limit = math.gcd(alignment, instruction_width(self.instruction, columns))
        ir.panel_limits[access.tensor] = min(limit, ir.panel_limits.get(access.tensor, line))
        return True


def _without_idle_cast(ir: LaunchIR, value: Expr) -> Expr:
    """A cast to fp8 is never idle, since it saturates an infinity."""
    match value:
        case Cast(Read() as read, to) if ir.dtype(read) == to and to not in FP8:
            return read
    return value


def _masked_last(node: Expr) -> Expr:
    """Fields are converted two at a time only if nothing comes between, such as the test of an expert's number."""
    match node:
        case Cast(Op("where", (condition, field, Const(0)), "i64"), "f32"):
            return op("where", condition, _masked_last(Cast(field, "f32")), Const(0.0, "f32"))
    return node


def _is_small_integer(ir: LaunchIR, factor: Expr) -> bool:
    match factor:
        case Cast(Cast(integer, "f32") as widened, to) if integer.dtype == "i64":
            return to in exact_types(widened, tensors_in(ir, factor))
    return False


def is_stored(ir: LaunchIR, factor: Expr, dtype: str) -> bool:
    """Whether a factor is elements of this type, as they lie in global or shared memory."""
    read = _without_idle_cast(ir, factor)
    if not isinstance(read, Read) or ir.dtype(read) != dtype or is_lookup(read, ir.buffers[read.tensor].shape):
        return False
    return read.tensor not in ir.private or ir.buffers[read.tensor].space == "shared"


def _instruction(
    ir: Rewriter, assign: Assign, m: int, n: int, warps: tuple[int, int], before: MatrixInstruction | None
) -> MatrixInstruction:
    assert assign.matrix
    rows, named = ir.target.instructions_for(*assign.matrix.types), assign.matrix.instruction
    usable = [instruction for instruction in rows if warps[0] % instruction.warps == 0]
    if named is not None:
        if named not in (names := [instruction.name for instruction in usable]):
            raise XformError(
                f"{ir.target.name} has no instruction '{named}' for warps={warps}; {suggest(named, names)}",
                assign.matrix.position,
            )
        return usable[names.index(named)]
    if before is not None and before.swapped:
        return next(
            row for row in usable if row.m == before.m
        )  # one MFMA shape's accumulator is no operand for the other
    if usable[0] is not rows[0]:
        ir.note(
            f"{assign.name} uses {usable[0].name}: {rows[0].name} needs a multiple of {rows[0].warps} warps on rows"
        )

    def padded(instruction: MatrixInstruction) -> int:
        return round_up(m, instruction.m * warps[0] // instruction.warps) * round_up(n, instruction.n * warps[1])

    return min(usable, key=padded)


def _narrowed(ir: LaunchIR, instruction: MatrixInstruction, warps: tuple[int, int]) -> MatrixInstruction:
    """ptxas refuses an instruction that needs more than an even share of the block's registers."""
    consumer_groups = 1 + any(loop.marks.ping_pong for loop in ir.launch.grid)
    threads = warps[0] * warps[1] * ir.target.lanes * consumer_groups + WARPGROUP * ir.launch.marks.warp_specialised
    share = ir.target.register_file // min(threads, ir.target.max_threads) // 8 * 8
    return (
        replace(instruction, widest=min(instruction.widest, 2 * (share - SPARE_REGISTERS)))
        if instruction.widest
        else instruction
    )


def instruction_width(instruction: MatrixInstruction, columns: int) -> int:
    """The n of each instruction that a warp's columns are split into."""
    return max(
        n for n in range(instruction.n, (instruction.widest or instruction.n) + 1, instruction.n) if columns % n == 0
    )


def column_modes(instruction: MatrixInstruction, repeats: int) -> tuple[tuple[Mode, ...], tuple[Mode, ...]]:
    """Of the accumulator and the second operand, for a warp that repeats the instruction along its columns.

    An MFMA leaves runs of four columns in a lane. Dealing out the second operand in another order makes them runs
    of eight: 16 bytes to store, or the depth that one 16-byte read of the next product's other operand covers.
    """
    if not instruction.swapped or (instruction.columns[2].size == 1 and repeats % 2):
        return (*instruction.columns, Mode(repeats)), (*instruction.b_columns, Mode(repeats))
    run, lanes, groups = instruction.columns
    accumulator = (run, Mode(2), lanes, Mode(groups.size * repeats // 2))
    if groups.size == 1:
        return accumulator, (Mode(4, 1), Mode(2), Mode(lanes.size, 4), Mode(repeats // 2))
    return accumulator, (Mode(4, 1), Mode(2, 8), Mode(2, 4), Mode(2, 16), Mode(repeats))
