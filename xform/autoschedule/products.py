"""Sums whose terms pair rows with columns, and the steps that all schedulers of them share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xform.autoschedule import table
from xform.autoschedule.group import Group
from xform.autoschedule.table import Tiling
from xform.autoschedule.tiles import power_below
from xform.autoschedule.writer import Writer
from xform.integers import ceildiv
from xform.ir.contraction import changes_by_blocks, contraction
from xform.ir.dtypes import HALVES
from xform.ir.expand import form_of
from xform.ir.expr import Expr, Read
from xform.ir.form import Form, Part
from xform.ir.kernel import Tensor
from xform.ir.nest import MatrixUse, assigns
from xform.ir.operands import exact_use
from xform.ir.precision import comes_from_bytes
from xform.ir.program import Statement
from xform.lower.analysis.access import by_stride

_SHORT_SIDE = 128


@dataclass(frozen=True)
class Product:
    statement: Statement
    part: Part
    first: Expr
    second: Expr
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    summed: tuple[str, ...]
    use: MatrixUse | None  # of the tensor cores: the script's, or one that rounds nothing
    plain: bool = True  # a sum of products that `tensorize` takes
    scale: Expr | None = None  # of each block of terms
    unpacked: Expr | None = None  # the one factor that is widened from bytes, or from fields of words

    @property
    def dtype(self) -> str | None:
        return self.use.dtype if self.use else None

    @property
    def operands(self) -> list[Read]:
        """The reads that are worth a copy: each element serves a whole row or column, and they move with the sum."""
        return [read for read in self._moving(self.first, self.second) if read not in self.scales]

    @property
    def scales(self) -> list[Read]:
        """The reads that change only from one block of terms to the next."""
        reads = self._moving(self.first, self.second, *([] if self.scale is None else [self.scale]))
        coarse = [read for read in reads if changes_by_blocks(read, self.summed)]
        return coarse if self.scale is not None or self.unpacked is not None else []

    def _moving(self, *factors: Expr) -> list[Read]:
        sides = {*self.rows, *self.columns}
        reads = (read for factor in factors for read in _outer_reads(factor))
        return [read for read in reads if read.variables() & sides and read.variables() & set(self.summed)]


def products_of(group: Group, statements: Sequence[Statement] | None = None) -> list[Product]:
    chosen = group.statements if statements is None else statements
    return [found for s in chosen for part in form_of(s).parts if (found := _product(group, s, part))]


def main_product(group: Group, name: str) -> Product | None:
    found = products_of(group, [group.program.statements[name]])
    return next((product for product in found if product.part.label == name and product.part.state), None)


def _product(group: Group, statement: Statement, part: Part) -> Product | None:
    form, tensors = form_of(statement), group.program.source.tensors
    if not part.combine:
        return None
    summed = tuple(axis.name for axis in form.reduced) if part.state else part.own
    use = part.matrix or exact_use(form, part, tensors)
    found = contraction(form, part, use is not None and use.scaled)
    if (use or part.value.dtype == "f32") and not isinstance(found, str):
        factors = found.first, found.second
        packed = [factor for factor in factors if comes_from_bytes(factor, tensors) or _has_fields(factor, tensors)]
        unpacked = packed[0] if len(packed) == 1 and use and use.dtype in HALVES else None
        return Product(statement, part, *factors, found.rows, found.columns, summed, use, True, found.scale, unpacked)
    # Distances, max-plus products and those in f64 or integers reuse their operands in the same way.
    moving = [read for read in _outer_reads(part.value) if read.tensor in tensors and read.variables() & set(summed)]
    for first in moving if part.state and part.rescale is None else ():
        for second in moving:
            rows, columns = _only_in(form, first, second, summed), _only_in(form, second, first, summed)
            if rows and columns:
                return Product(statement, part, first, second, rows, columns, summed, None, plain=False)
    return None


def _has_fields(factor: Expr, tensors: Mapping[str, Tensor]) -> bool:
    """Whether several of its elements come from each word of an i32 tensor."""
    words = (read for read in _outer_reads(factor) if read.tensor in tensors and tensors[read.tensor].dtype == "i32")
    return any(atom.kind == "div" for read in words for at in read.subscripts for atom in at.atoms())


def _only_in(form: Form, one: Read, other: Read, summed: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in form.every_axis if name in one.variables() - other.variables() - set(summed))


def _outer_reads(value: Expr) -> list[Read]:
    """Without those in subscripts."""
    return [value] if isinstance(value, Read) else [read for child in value.children() for read in _outer_reads(child)]


def side_to_merge(axes: Sequence[str], lengths: dict[str, int]) -> tuple[str, ...]:
    """The innermost axes of a product's rows or columns that together fill its tiles."""
    length, taken = 1, 0
    while taken < len(axes) and (length < _SHORT_SIDE or -length % _SHORT_SIDE > length / 4):
        taken += 1
        length *= lengths[axes[-taken]]
    return tuple(axes[len(axes) - taken :])


def in_memory_order(product: Product) -> tuple[str, ...]:
    """The summed axes as the factor with the plainest subscripts lays them out, outermost first."""
    axes = [form_of(product.statement).every_axis[name] for name in product.summed]
    read = max(product.operands, key=lambda r: sum(at.name in product.summed for at in r.subscripts), default=None)
    inner = [axis.name for axis in reversed(by_stride(read, axes))] if read else []
    return (*(name for name in product.summed if name not in inner), *inner)


def merge(writer: Writer, group: Group, host: str, axes: Sequence[str], stem: str) -> None:
    """Merge untiled axes of a statement, and the same axes of its producers."""
    if len(axes) < 2 or any(writer.loops(host, axis) for axis in axes):
        return
    now, into = writer.now(group), writer.fresh_axis(stem)
    found = [now.counterparts(writer.statement(host), axis) for axis in axes]
    spelled: dict[tuple[str, ...], list[str]] = {}
    for name in (name for name in found[0] if all(name in each for each in found)):
        spelled.setdefault(tuple(each[name] for each in found), []).append(name)
    for theirs, names in spelled.items():
        writer.do("merge-axes", *names, axes=theirs, into=into)


def piece_length(group: Group, tiling: Tiling, blocks: int, length: int) -> int | None:
    """How long a block's share of a sum should be, if too few blocks would otherwise have work."""
    pieces = tiling.resident * group.target.sms // blocks
    if group.history.sizes is None or pieces < 2 or length < table.SHORTEST_SPLIT:
        return None
    # Few lengths, so that a cache which grows by a key at a time is seldom compiled for again.
    unit = max(power_below(length // pieces) // 2, table.SHORTEST_PIECE)
    return ceildiv(length, (pieces * unit)) * unit


def is_aligned(group: Group, read: Read) -> bool:
    """Whether it is likely to be copied in pieces of at least four bytes."""
    shape, last = group.program.source.tensors[read.tensor].shape, read.subscripts[-1]
    merged = last.atom is not None and last.atom.kind == "mod"
    row = group.count(shape[1:] if merged else shape[-1:], features=True)
    run = max(4 // group.item_bytes(read.tensor), 1)
    return row % run == 0 and last.constant % run == 0


def inputs_behind(group: Group, reads: Sequence[Read]) -> list[str]:
    """The global tensors that these reads are of, or that elementwise statements compute them from."""
    names = [read.tensor for read in group.inputs(reads)]
    for statement in group.statements:
        if any(read.tensor == statement.name for read in reads) and not products_of(group, [statement]):
            inner = [read for read in _outer_reads(statement.value) if len(read.subscripts) > 1]
            names += inputs_behind(group, inner) if not products_of(group, group.producers(statement)) else []
    return names


def tile_sides(writer: Writer, group: Group, product: Product) -> tuple[int, int]:
    """The rows and columns of the box that a product has by now."""
    name, wanted = product.statement.name, {*product.rows, *product.columns, *product.summed}
    for assign in assigns(writer.launch(name).body):
        box = {axis.name: group.length(axis.extent, features=True) for axis in assign.axes}
        if assign.combine and assign.statement == name and wanted <= box.keys():
            return max(box[axis] for axis in product.rows), max(box[axis] for axis in product.columns)
    return 0, 0


def allows_warps(group: Group, warps: tuple[int, int] | None) -> bool:
    """Whether the script's own `tensorize` steps name these warps, or leave the choice open."""
    uses = [use for statement in group.statements for _, use in statement.matrix]
    is_open = not any(use.warps or use.instruction for use in uses)
    is_open &= all(not s.launch.threads and (not s.matrix or s.name in dict(s.matrix)) for s in group.statements)
    return is_open or all(use.warps == warps for use in uses)


def tensorize(writer: Writer, group: Group, warps: tuple[int, int] | None, rounded: Product | None = None) -> None:
    """Every product whose factors are exact in a narrow type, and `rounded`, whose first factor is not."""
    found = products_of(writer.now(group))
    written = [product.part.matrix for product in found if product.part.matrix]
    options = {"warps": warps} if warps and not any(use.warps for use in written) else {}
    if options and written:
        writer.do("tensorize", *dict.fromkeys(p.statement.name for p in found if p.part.matrix), **options)
    by_type: dict[str | None, list[str]] = {}
    for product in found:
        name, label = product.statement.name, product.part.label
        dtype = rounded.dtype if rounded and label == rounded.part.label else product.dtype
        beside = [p for p in found if p.statement.name == name and p.plain and p is not product and not p.part.matrix]
        # A statement's name stands for all its products, so it is used only if that would round none of them.
        if dtype and not product.part.matrix and (label != name or all(other.dtype for other in beside)):
            by_type.setdefault(dtype, []).append(label)
    for dtype in sorted(by_type, key=lambda dtype: any(":" not in label for label in by_type[dtype])):
        labels = [
            label for label in by_type[dtype] if ":" not in label or label.partition(":")[0] not in by_type[dtype]
        ]
        lowers = rounded is not None and rounded.part.label in labels
        writer.do("tensorize", *labels, **options, **({"operands": dtype} if lowers else {}))


def mark(writer: Writer, host: str, loop: str, tiling: Tiling) -> None:
    """The steps that only make a tuned loop faster."""
    marks = writer.program.loop(loop).marks
    if tiling.unroll and marks.unroll is None:
        writer.attempt("unroll", loop, by=tiling.unroll)
    if tiling.modulo and not marks.modulo:
        writer.attempt("modulo-schedule", loop)
    if tiling.warp_specialised:
        writer.attempt("specialize-warps", host)
    if tiling.ping_pong:
        writer.attempt("ping-pong", loop)
    if tiling.group and not writer.statement(host).launch.group:
        writer.attempt("order-blocks", host, group=tiling.group)
    grid = [loop for loop in writer.statement(host).loops if loop.blocks]
    members = (writer.statement(host), *writer.program.within(writer.statement(host).loops))
    is_ragged = any(statement.is_conditional for statement in members)
    if tiling.cluster > 1 and len(grid) > 1 and all(loop.marks.cluster == 1 for loop in grid):
        # An odd number of tiles is filled up with blocks that do nothing useful.
        sizes = Group(writer.history, frozenset())
        counts = {each.name: sizes.length(each.extent) for each in writer.launch(host).grid}
        even = [each.name for each in grid[-2:] if counts[each.name] % tiling.cluster == 0 or counts[each.name] > 16]
        # So is each group of ragged rows, so those are paired along the columns.
        if even := even[-1:] if is_ragged else even:
            writer.attempt("cluster", even[0], size=tiling.cluster)
    # Only a persistent block does not even start the tiles that have no rows, and a product has many.
    if tiling.persistent or (is_ragged and not writer.statement(host).online):
        writer.attempt("persist", host, **({"tiles": "stream-k"} if tiling.stream_k and not is_ragged else {}))
    if tiling.tile_ping_pong and grid:
        writer.attempt("ping-pong", grid[-1].name)
    if tiling.ordered and not marks.order:
        writer.attempt("insert-sched-barrier", loop)
