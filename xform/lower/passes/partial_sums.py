"""Gives each product operands and an accumulator of the types that the target's tensor cores have."""

import math
from dataclasses import dataclass, replace
from typing import TypeGuard

from xform.integers import ceildiv
from xform.ir import index as ix
from xform.ir.contraction import operands_and_scale
from xform.ir.dtypes import HALVES, I10, INT8, TF32, integer_limits, widened
from xform.ir.expr import Axis, Cast, Const, Expr, Read, convert, op
from xform.ir.index import Index
from xform.ir.nest import Assign, LoopMarks, MatrixUse
from xform.ir.precision import integer_range
from xform.ir.reducers import SUM
from xform.lower.analysis.boxes import kept_axes
from xform.lower.analysis.small_integers import tensors_in
from xform.lower.ir.launch import LaunchIR
from xform.lower.ir.ops import Body, Loop, Map, Nested, Operation, Work, expand, walk, works
from xform.lower.ir.rewriter import Rewriter
from xform.lower.passes.register_tiling import chunked
from xform.targets.instructions import MatrixInstruction

_LARGEST_EXACT = {"f32": 2**24, "i32": 2**31 - 1}  # integer that an accumulator holds
_FEW_BLOCKS = 4  # in a step, which are unrolled


@dataclass(frozen=True)
class _Product:
    """A product as the hardware runs it, and what its partial results still need."""

    assign: Assign
    accumulator: str
    longest: float  # the most terms that one accumulator may gather
    scale: Expr | None


def split_partial_sums(given: LaunchIR) -> LaunchIR:
    """Give a product a partial sum of its own where the tensor cores cannot gather the whole of it.

    That is so if a block of terms has a scale, if an fp8 accumulator would lose too many bits, or if an integer one
    could overflow. The partial sum spans as many enclosing loops as it can, and is then added to the total. Operands
    of a type that the target lacks go through f16.

    Before:
        C:acc[m, n] += A:shared[m, k] * B:shared[n, k] * S[64 * C.m + m, C.k]
    After:
        C:partial[m, n] += f16(A:shared[m, k]) * f16(B:shared[n, k])
        C:acc[m, n] += C:partial[m, n] * C:scale[m]
    """
    ir = Rewriter.of(given)
    body = expand(given.body, lambda work: _in_blocks(ir, work.assign) if _is_marked(work) else [work])
    for number in reversed(range(sum(map(_is_marked, works(body))))):
        work = [work for work in works(body) if _is_marked(work)][number]
        body = _placed(ir, body, work, _for_hardware(ir, work.assign))
    return ir.finish(body)


def _is_marked(work: Operation) -> TypeGuard[Map]:
    return isinstance(work, Map) and work.assign.matrix is not None


def _in_blocks(ir: Rewriter, assign: Assign) -> Body:
    """As loops over boxes that each have one value of the scale."""
    if (scale := operands_and_scale(assign)[2]) is None:
        return (Map(assign),)
    sizes = {axis.name: _block(scale, axis) for axis in assign.reduced if axis.name in scale.variables()}
    for axis in [axis for axis in assign.reduced if axis.name in sizes and axis.extent != sizes[axis.name]]:
        loop = Loop((), ir.fresh(f"{assign.name}:{axis.name}"), ix.const(0), ix.ceildiv(axis.extent, sizes[axis.name]))
        short = Axis(axis.name, ix.const(sizes[axis.name]))
        position = loop.var * short.extent + short.var
        inner = assign.substitute({axis.name: position})
        guards = tuple(guard for guard in (*inner.guards, axis.extent - 1 - position) if not ix.nonnegative(guard))
        inner = replace(inner, axes=tuple(short if a.name == axis.name else a for a in inner.axes), guards=guards)
        marks = LoopMarks(unroll=0 if loop.stop.interval[1] <= _FEW_BLOCKS else 1)
        return (replace(loop, body=_in_blocks(ir, inner), marks=marks),)
    return (Map(assign),)


def _block(scale: Expr, axis: Axis) -> int:
    """The longest aligned run along the axis over which the scale stays the same."""
    atoms = (atom for node in scale.walk() for index in node.indices() for atom in index.all_atoms())
    period = math.gcd(*(atom.args[1].value or 1 for atom in atoms if atom.kind == "div" and axis.name in atom.names))
    for size in range(int(min(period, axis.extent.interval[1])), 1, -1):
        if period % size == 0:
            run = ix.counter("%run", ix.ceildiv(axis.extent, size)) * size + ix.counter("%item", size)
            if "%item" not in scale.substitute({axis.name: run}).variables():
                return size
    return 1


def _for_hardware(ir: Rewriter, assign: Assign) -> _Product:
    use = assign.matrix
    assert use
    first, second, scale = operands_and_scale(assign)
    types = tuple("f32" if dtype == TF32 else dtype for dtype in use.types)
    native = use.dtype in (*HALVES, TF32) or any(_is_usable(row, use, ir) for row in ir.target.instructions_for(*types))
    # The denormals of e5m2 are denormals of f16 too.
    half = "bf16" if ir.target.flushes_operands and "f8e5m2" in types else "f16"
    types = types if native else (half, half)
    instruction = ir.target.instructions_for(*types)[0]
    value = op("mul", _operand(first, types[0], native), _operand(second, types[1], native))
    longest = instruction.longest_sum if instruction.longest_sum and use.promoted else math.inf
    if use.dtype in (*INT8, I10) and (native or assign.target.dtype == "i64"):
        largest = math.prod(_largest(ir, *each) for each in zip((first, second), use.types, strict=True))
        longest = _LARGEST_EXACT[instruction.accumulator] // largest
    if not native:
        kinds = "integers of more than 8 bits" if use.dtype == I10 else " by ".join(use.types)
        ir.note(f"{assign.name} runs through {half}: {ir.target.name} has no instruction for {kinds}")
    use = replace(use, dtype=types[0], second=types[1], scaled=False)
    return _Product(replace(assign, value=value, matrix=use), instruction.accumulator, longest, scale)


def _largest(ir: LaunchIR, operand: Expr, dtype: str) -> int:
    """A bound on the size of an integer operand. That of a byte is its type's, as the classes of sizes assume."""
    bounds = [integer_limits(dtype), *([integer_range(operand, tensors_in(ir, operand))] if dtype == I10 else [])]
    return max(int(min(max(map(abs, each)) for each in bounds)), 1)


def _is_usable(row: MatrixInstruction, use: MatrixUse, ir: LaunchIR) -> bool:
    """Only whole warpgroups have an instruction for fp8, on the side of either factor."""
    grids = [work.assign.matrix.warps for work in works(ir.body) if work.assign.matrix and work.assign.matrix.warps]
    threads = ir.launch.marks.threads or 0
    warps = max(use.warps or grids[0]) if grids else ceildiv(threads, ir.target.lanes)
    return warps % row.warps == 0 and use.instruction in (None, row.name)


def _operand(value: Expr, dtype: str, native: bool) -> Expr:
    match value:
        case Cast(inner, to) if to == TF32:  # the instruction drops the bits itself
            return inner
        case Cast(inner, "f32") if dtype in INT8:
            return convert(inner, "i64")
    return convert(value, widened(dtype)) if native else Cast(convert(value, "f32"), dtype)


def _placed(ir: Rewriter, body: Body, work: Work, product: _Product) -> Body:
    target, path = work.assign.target, _path(body, work)
    writers = [other for other in works(body) if other.writes() == work.writes() and other is not work]
    starts = [other for other in writers if _is_clear(other.assign)]
    # The loops that run between one clearing of the target and the next.
    life = [loop for loop in path if not any(start in works([loop]) for start in starts)]
    terms = math.prod(axis.extent.interval[1] for axis in work.assign.reduced)
    if product.scale is None and terms * math.prod(_trips(loop, target) for loop in life) <= product.longest:
        if ir.dtype(target) == product.accumulator:
            return _replaced(body, work, (Map(product.assign),))
        if writers == starts and target.tensor in ir.private:
            return _retyped(ir, _replaced(body, work, (Map(product.assign),)), target.tensor, product.accumulator)
    if terms > product.longest:
        sizes = _shortened(work.assign, int(product.longest))
        if any(axis.extent.value is None for axis in kept_axes(work.assign)):
            ir.note(f"{work.assign.name} runs without the tensor cores: its box is too large; tile it")
            return _replaced(body, work, (Map(replace(work.assign, matrix=None)),))
        pieces = chunked(ir, work.assign, sizes)
        (inner,) = (each for each in works(pieces) if _is_marked(each))
        return _placed(ir, _replaced(body, work, pieces), inner, _for_hardware(ir, inner.assign))
    spanned: Operation = work
    fixed = target.variables() | (product.scale.variables() if product.scale else frozenset())
    for loop in reversed(life):
        terms *= _trips(loop, target)
        others = [other for other in works([loop]) if other is not work]
        changing = {read.tensor for read in product.scale.reads()} if product.scale else set()
        disturbed = any(target.tensor in other.touches() or other.writes() & changing for other in others)
        if terms > product.longest or loop.name in fixed or disturbed:
            break
        spanned = loop
    steps, promote = _through_partial(ir, spanned, work, product)
    if (rescale := _rescale_before(body, spanned, promote)) is None:
        return _replaced(body, spanned, (*steps, Map(promote)))
    both = replace(rescale.assign, value=op("add", rescale.assign.value, promote.value))
    return _replaced(_replaced(body, spanned, (*steps, Map(both))), rescale, ())


def _rescale_before(body: Body, spanned: Operation, promote: Assign) -> Map | None:
    """A factor on the total that can wait until after the product, where it joins the addition in one multiply-add."""
    ops = next(each for each in (body, *(op.body for op in walk(body) if isinstance(op, Nested))) if spanned in each)
    before = ops[ops.index(spanned) - 1] if ops[0] is not spanned else None
    if not isinstance(before, Map) or before.assign.combine or before.reads() & spanned.writes() != before.writes():
        return None
    alike = (before.assign.target, before.assign.axes) == (promote.target, promote.axes)
    return before if alike and set(before.assign.guards) == set(promote.guards) else None


def _through_partial(ir: Rewriter, spanned: Operation, work: Work, product: _Product) -> tuple[Body, Assign]:
    """What gathers the partial sum, and the assignment that adds it to the total."""
    assign, axes = product.assign, kept_axes(product.assign)
    partial = ir.declare(f"{assign.name}:partial", product.accumulator, axes)
    clear = Assign(assign.name, axes, partial, SUM.identity(partial.dtype), statement=assign.statement)
    value = convert(partial, assign.target.dtype)
    fetches: list[Map] = []
    if product.scale is not None:
        scale = product.scale.substitute({axis.name: 0 for axis in assign.reduced})
        value = op("mul", value, _fetched_early(ir, scale, assign, fetches))
    ends = {axis.name: (ix.const(0), axis.extent - 1) for axis in assign.reduced}
    ends |= {loop.name: (loop.start, loop.stop - 1) for loop in reversed(_path((spanned,), work))}
    # A block with no terms must not meet its scale, which may be infinite there.
    needed = [guard for guard in assign.guards if product.scale is not None or not guard.names & ends.keys()]
    guards = tuple(found for guard in needed for found in _at_best(guard, ends))
    promote = replace(assign, axes=axes, value=value, guards=guards, matrix=None)
    gather = _replaced((spanned,), work, (Map(replace(assign, target=partial, atomic=None)),))
    return (*fetches, Map(clear), *gather), promote


def _at_best(guard: Index, ends: dict[str, tuple[Index, Index]]) -> list[Index]:
    """The guard where it is greatest, as these variables run between their ends; nothing if that always holds."""
    for name, (first, last) in ends.items():
        if name in guard.names:
            line = guard.split(name)
            if line is None or line[0].value is None:
                return []
            guard = guard.substitute({name: first if line[0].value < 0 else last})
    return [] if ix.nonnegative(guard) else [guard]


def _fetched_early(ir: Rewriter, scale: Expr, assign: Assign, fetches: list[Map]) -> Expr:
    """Scales of a row, a column or a whole tile are loaded before the product, which then hides the wait."""
    if not isinstance(scale, Read):
        return scale.with_children(tuple(_fetched_early(ir, child, assign, fetches) for child in scale.children()))
    axes = tuple(axis for axis in kept_axes(assign) if axis.name in scale.variables())
    long = [axis for axis in axes if axis.extent != 1]
    plain = all(at.split(axis.name) for at in scale.subscripts for axis in long)
    if scale.tensor in ir.private or len(long) > 1 or not plain:
        return scale
    held = ir.declare(f"{assign.name}:scale", ir.dtype(scale), axes)
    fetches.append(Map(Assign(held.tensor, axes, held, scale, statement=assign.statement)))
    return held


def _shortened(assign: Assign, longest: int) -> dict[str, int]:
    """A box with at most this many terms."""
    sizes = {axis.name: axis.extent.value or 1 for axis in kept_axes(assign)} | {a.name: 1 for a in assign.reduced}
    main = max(assign.reduced, key=lambda axis: axis.extent.interval[1])
    return sizes | {main.name: int(min(main.extent.interval[1], 1 << min(longest, 256).bit_length() - 1))}


def _retyped(ir: Rewriter, body: Body, name: str, dtype: str) -> Body:
    """The whole sum fits the instruction's accumulator, so its readers convert it."""
    ir.buffers[name] = replace(ir.buffers[name], dtype=dtype)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and node.tensor == name:
            return convert(replace(node, dtype=widened(dtype)), node.dtype)
        return node

    def changed(work: Operation) -> Body:
        if not isinstance(work, Work) or work.assign.target.tensor != name:
            return (work.rewrite(rule),)
        target = replace(work.assign.target, dtype=widened(dtype))
        value = SUM.identity(target.dtype) if _is_clear(work.assign) else work.assign.value
        return (replace(work, assign=replace(work.assign, target=target, value=value)),)

    return expand(body, changed)


def _is_clear(assign: Assign) -> bool:
    return not assign.combine and isinstance(assign.value, Const) and assign.value.value == 0


def _trips(loop: Loop, target: Read) -> float:
    """How many of its iterations can add to one element."""
    return 1 if loop.name in target.variables() else max((loop.stop - loop.start).interval[1], 1)


def _path(body: Body, work: Work) -> list[Loop]:
    """The loops around a work, outermost first."""
    for operation in body:
        if isinstance(operation, Nested) and work in works(operation.body):
            inner = _path(operation.body, work)
            return [operation, *inner] if isinstance(operation, Loop) else inner
    return []


def _replaced(body: Body, old: Operation, new: Body) -> Body:
    ops: list[Operation] = []
    for each in body:
        if each is old:
            ops += new
        else:
            ops.append(replace(each, body=_replaced(each.body, old, new)) if isinstance(each, Nested) else each)
    return tuple(ops)
