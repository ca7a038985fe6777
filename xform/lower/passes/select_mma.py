"""Puts marked products on the tensor cores."""

import math
from dataclasses import replace

from xform.errors import XformError
from xform.integers import ceildiv
from xform.ir.expr import Expr, op
from xform.ir.nest import Assign
from xform.lower.analysis.access import copied
from xform.lower.ir.launch import LaunchIR
from xform.lower.ir.ops import Body, Map, Operation, Work, expand, works
from xform.lower.ir.rewriter import Rewriter
from xform.lower.passes.mma_builder import MmaBuilder, is_stored
from xform.lower.passes.register_tiling import chunked
from xform.lower.passes.term_order import FEW_COLUMNS, is_reorderable, terms_in_a_word
from xform.targets.instructions import MatrixInstruction

_DEEPEST, _DEFAULT_DEPTH, _DEFAULT_SIDE = 256, 64, 128
_MOST_CONVERTED = 128  # elements of operands that a thread holds at once


def select_mma(given: LaunchIR) -> LaunchIR:
    """Put each product that `tensorize` marked on the tensor cores, and settle the number of threads.

    It finds the axes that play m, n and k, picks the warps and the instruction that pads least, and adds the maps that
    bring each operand into the form that the instruction reads.

    Before:
        C:acc[m, n] += A:shared[m, k] * B:shared[k, n]  over m < 64, n < 64, k < 32
    After:
        launch C  [threads=128]
        mma C:acc[m, n] += A:shared[m, k] * B:shared[k, n]  [m16n8k16]
    """
    ir, body = Rewriter.of(given), given.body
    marked = [work.assign for work in works(body) if work.assign.matrix]
    derived = _derived_from_products(body)
    chained = any(read.tensor in derived for assign in marked for read in assign.value.reads())
    # Products that are side by side share their accumulators' layout, so all or none of them may change it.
    reorders = not chained and all(_has_packed_factor(ir, assign) for assign in marked)
    asked = next((assign.matrix.warps for assign in marked if assign.matrix and assign.matrix.warps), None)
    copies, summed_later = _sole_copies(ir, body), _depths_of_products(body)
    settled: list[tuple[int, int]] = [asked] if asked else []
    used: list[MatrixInstruction] = []

    def place(work: Operation) -> Body:
        if not isinstance(work, Map) or not (use := work.assign.matrix):
            return (work,)
        assign = work.assign
        first, second = assign.value.children()
        warps, turned = use.warps or (settled[0] if settled else None), False
        # Only the first operand can stay in the registers of the product before, and a later product takes this one's
        # columns as its depth. Either way the factors' written order gives way, and the rows keep their warps.
        follows = _reads_any(second, derived) and not _reads_any(first, derived)
        if follows or _rows_are_summed_later(assign, summed_later):
            assign, warps = _swapped(assign), (max(use.warps), min(use.warps)) if use.warps else warps
        elif not chained and _suits_the_wide_side(ir, assign, warps, reorders):
            assign, warps, turned = _swapped(assign), warps and (warps[1], warps[0]), True
        mnk = _mnk(assign)
        if mnk is None:
            ir.note(f"{assign.name} runs without the tensor cores: its box is not rows by columns by depth")
            return (Map(replace(assign, matrix=None)),)
        grid = warps or _default_warps(ir, assign, mnk, chained)
        if all(grid[0] % row.warps for row in ir.target.instructions_for(*use.types)):
            grid = grid[0] * grid[1], 1
        settled.append((grid[1], grid[0]) if turned else grid)
        fed = _reads_any(assign.value.children()[0], derived)

        def build(inner: Operation) -> Body:
            if isinstance(inner, Map) and inner.assign.matrix:
                before = used[0] if used and chained else None
                builder = MmaBuilder(ir, inner.assign, mnk, grid, copies, before, reorders, fed)
                used.append(builder.instruction)
                return builder.build()
            return (inner,)

        return expand(chunked(ir, assign, _box(ir, assign, mnk, grid)), build)

    body = expand(body, place)
    if not settled:
        return ir.finish(body)
    threads = math.lcm(*(a * b for a, b in settled)) * ir.target.lanes
    if threads > ir.target.max_threads:
        position = next(assign.matrix.position for assign in marked if assign.matrix)
        raise XformError(
            f"these warps need {threads} threads, and a block has at most {ir.target.max_threads}", position
        )
    # A copy may have grown to cover the padding that an instruction reads.
    body = expand(body, lambda work: [Map(copies[name]) if (name := _written(work)) in copies else work])
    return replace(ir.finish(body), threads=threads)


def _swapped(assign: Assign) -> Assign:
    use, (first, second) = assign.matrix, assign.value.children()
    assert use
    return replace(assign, value=op("mul", second, first), matrix=replace(use, dtype=use.types[1], second=use.dtype))


def _suits_the_wide_side(ir: LaunchIR, assign: Assign, warps: tuple[int, int] | None, reorders: bool) -> bool:
    """Whether the second factor should be the instruction's A, which has more rows than B has columns.

    It should where the first factor has too few rows to fill A, or few enough for packed weights to be taken by whole
    words. It also should where it is computed, as unpacked weights are, and only A can come from registers.
    """
    use, mnk = assign.matrix, _mnk(assign)
    assert use
    rows = [row for row in ir.target.instructions_for(*use.types) if use.instruction in (None, row.name)]
    best = next((row for row in rows if warps is None or warps[1] % row.warps == 0), None)
    if mnk is None or best is None or best.m == best.n:
        return False
    if warps and all(warps[0] % row.warps for row in rows):
        return True
    m, n = (_extent(assign, mnk[role], _DEFAULT_SIDE) for role in "mn")
    by_words = reorders and is_reorderable(best) and not terms_in_a_word(ir, assign.value.children()[0], mnk["k"])
    few = FEW_COLUMNS if by_words else best.m // 2
    if m <= few < n and (warps is None or warps[0] == 1):
        return True
    stored = [is_stored(ir, factor, dtype) for factor, dtype in zip(assign.value.children(), use.types, strict=True)]
    return best.asynchronous and stored == [True, False] and n >= best.m * (warps[1] // best.warps if warps else 1)


def _has_packed_factor(ir: LaunchIR, assign: Assign) -> bool:
    mnk = _mnk(assign)
    return mnk is not None and any(terms_in_a_word(ir, factor, mnk["k"]) for factor in assign.value.children())


def _written(work: Operation) -> str:
    return work.assign.target.tensor if isinstance(work, Work) else ""


def _reads_any(value: Expr, buffers: set[str]) -> bool:
    return any(read.tensor in buffers for read in value.reads())


def _derived_from_products(body: Body) -> set[str]:
    derived: set[str] = set()
    for work in works(body):
        if work.assign.matrix or work.reads() & derived:
            derived |= work.writes()
    return derived


def _depths_of_products(body: Body) -> set[tuple[str, int]]:
    """The dimensions of buffers that become a product's depth, directly or through elementwise work."""
    found: set[tuple[str, int]] = set()
    for work in reversed(works(body)):
        assign, target = work.assign, work.assign.target
        if assign.matrix:
            names = {axis.name for axis in assign.reduced}
        else:
            names = {at.name or "" for rank, at in enumerate(target.subscripts) if (target.tensor, rank) in found}
        for read in assign.value.reads():
            found.update((read.tensor, rank) for rank, at in enumerate(read.subscripts) if at.name in names)
    return found


def _rows_are_summed_later(assign: Assign, depths: set[tuple[str, int]]) -> bool:
    target, mnk = assign.target, _mnk(assign)
    names = {at.name for rank, at in enumerate(target.subscripts) if (target.tensor, rank) in depths}
    return mnk is not None and mnk["m"] in names and mnk["n"] not in names


def _sole_copies(ir: LaunchIR, body: Body) -> dict[str, Assign]:
    """The shared tiles that are nothing but a copy from a global tensor."""
    writers: dict[str, list[Assign]] = {}
    for work in works(body):
        writers.setdefault(work.assign.target.tensor, []).append(work.assign)
    return {
        name: assign
        for name, (assign, *others) in writers.items()
        if not others and ir.buffers[name].space == "shared" and not assign.guards
        if (source := copied(ir, assign)) and source[0].tensor not in ir.private
        if [at.name for at in assign.target.subscripts] == [axis.name for axis in assign.axes]
    }


def _mnk(assign: Assign) -> dict[str, str] | None:
    """The longest axis of each kind. The others are looped over."""
    first, second = (factor.variables() for factor in assign.value.children())
    reduced = assign.reduced
    kept = [axis for axis in assign.axes if axis not in reduced]
    kinds = {
        "m": [axis for axis in kept if axis.name in first - second],
        "n": [axis for axis in kept if axis.name in second - first],
        "k": [axis for axis in reduced if axis.name in first & second],
    }
    if not all(kinds.values()):
        return None
    mnk = {kind: max(reversed(axes), key=lambda a: a.extent.interval[1]).name for kind, axes in kinds.items()}
    return None if any({mnk["m"], mnk["n"]} <= guard.names for guard in assign.guards) else mnk


def _extent(assign: Assign, name: str, otherwise: int) -> int:
    longest = next(axis.extent.interval[1] for axis in assign.axes if axis.name == name)
    return int(longest) if longest <= 512 else otherwise


def _default_warps(ir: LaunchIR, assign: Assign, mnk: dict[str, str], chained: bool) -> tuple[int, int]:
    m, n = (_extent(assign, mnk[role], _DEFAULT_SIDE) for role in "mn")
    assert assign.matrix
    best, *others = ir.target.instructions_for(*assign.matrix.types)
    alone = best.warps > 1 and not others  # no instruction of a single warp takes these types
    if ir.launch.marks.threads:
        warps = ceildiv(ir.launch.marks.threads, ir.target.lanes)
    elif alone or (best.warps > 1 and m > best.m // 2):
        warps = best.warps * (3 if m == 3 * best.m else 2 if m > best.m else 1)
    else:
        wanted = m // 16 if chained else m * n // 512
        warps = 8 if m * n > 128 * 128 and ir.target.lanes == 32 else 4 if wanted >= 4 else 2 if wanted >= 2 else 1
    if chained or (best.warps > 1 and warps % best.warps == 0 and (alone or m > best.m // 2)):
        return warps, 1
    splits = [(a, warps // a) for a in range(1, warps + 1) if warps % a == 0]
    return min(splits, key=lambda split: max(m / split[0], 16) + max(n / split[1], 16))


def _box(ir: Rewriter, assign: Assign, mnk: dict[str, str], warps: tuple[int, int]) -> dict[str, int]:
    m, n = (_extent(assign, mnk[role], _DEFAULT_SIDE) for role in "mn")
    k = _extent(assign, mnk["k"], _DEFAULT_DEPTH)
    while m * n > 256 * warps[0] * warps[1] * ir.target.lanes:
        m, n = (ceildiv(m, 2), n) if m / warps[0] > n / warps[1] else (m, ceildiv(n, 2))
    k = _shallower(ir, assign, (m // warps[0], n // warps[1]), k if k <= _DEEPEST else _DEFAULT_DEPTH)
    sizes = {axis.name: 1 for axis in assign.axes}
    sizes |= {mnk["m"]: m, mnk["n"]: n, mnk["k"]: k}
    reduced = assign.reduced
    if any(axis.extent != sizes[axis.name] for axis in assign.axes if axis not in reduced):
        ir.note(f"{assign.name}: the tile is too large or has too many axes for its accumulator to stay in registers")
    return sizes


def _shallower(ir: LaunchIR, assign: Assign, sides: tuple[int, int], k: int) -> int:
    """Operands that each warp converts from bytes in memory are taken a few steps at a time, to spare registers."""
    assert assign.matrix
    reads = assign.value.reads()
    if not all(read.tensor not in ir.private or ir.buffers[read.tensor].space == "shared" for read in reads):
        return k
    converted = sum(
        side
        for side, factor, dtype in zip(sides, assign.value.children(), assign.matrix.types, strict=True)
        if not is_stored(ir, factor, dtype) and any(ir.item_bytes(read) == 1 for read in factor.reads())
    )
    if ir.target.instructions_for(*assign.matrix.types)[0].asynchronous:
        return k
    # Few accumulators, and a short second operand that needs no converting, leave room for twice as many.
    roomy = ir.target.matrix_loads and sides[1] <= FEW_COLUMNS // 2 and converted == sides[0]
    while converted * k > _MOST_CONVERTED * (1 + roomy) * ir.target.lanes and k % 32 == 0:
        k //= 2
    return k
