"""Move a tile between memory and registers with the widest instructions that its layout allows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xform.ir import index as ix
from xform.ir.dtypes import PACKED, integer_limits, widened
from xform.ir.expr import Cast, Expr, IndexValue, Read, rewrite_data
from xform.ir.index import Index
from xform.ir.intervals import term_interval
from xform.lower.analysis.access import bounds, contiguous, offset, uniform, vector_width
from xform.lower.codegen.writer import Writer
from xform.lower.ir.thread import Call, Declare, Let, Register, Set, Symbol, unrolled_part
from xform.targets.layout import AxisLayout, Fragment, Layout, Mode, Swizzle


@dataclass(frozen=True)
class RegisterArray:
    """A register array, with the axis that runs along each of its dimensions."""

    name: str
    dtype: str
    axes: tuple[str | None, ...]
    fragment: Fragment
    origin: int = 0  # the slot of the first element, where only a part of the array is meant

    def slot(self, numbers: Mapping[str, Index]) -> Index:
        return self.fragment.slot([numbers.get(axis or "", ix.const(0)) for axis in self.axes]) + self.origin

    def element(self, numbers: Mapping[str, Index]) -> Register:
        return Register(self.name, self.slot(numbers), self.dtype)

    def numbers(self, slot: Index) -> dict[str, Index]:
        return {axis: number for axis, number in zip(self.axes, self.fragment.numbers(slot), strict=True) if axis}

    def coordinates(self, thread: Index, slot: Index) -> dict[str, Index]:
        layouts = zip(self.axes, self.fragment.layouts, self.fragment.numbers(slot), strict=True)
        return {axis: axis_layout.coordinate(thread, number) for axis, axis_layout, number in layouts if axis}


def resident(out: Writer, access: Read) -> RegisterArray:
    """A tile that lives in registers."""
    fragment = out.ir.registers[access.tensor]
    axes = tuple((at - at.constant).name for at in access.subscripts)
    layouts = zip(access.subscripts, fragment.layouts, strict=True)
    origin = fragment.slot(
        [ix.const(at.constant * axis_layout.registers // axis_layout.extent) for at, axis_layout in layouts]
    )
    return RegisterArray(access.tensor, out.ir.dtype(access), axes, fragment, int(origin))


def temporary(
    out: Writer, access: Read, layout: Layout, leading: Sequence[tuple[str, int | None]] = ()
) -> RegisterArray:
    """Registers for an access, in the order that suits its memory unless one is given."""
    used = access.variables()
    axes = [name for name in layout if name in used]
    if not leading and (pair := _matrix_axes(out, access, layout, axes)):
        leading = [(pair[0], 2), *([(pair[1], 2)] if layout[pair[1]].registers % 2 == 0 else []), (pair[0], None)]
    elif not leading and axes:
        widths = {a: vector_width(out.ir, access, (), a, layout[a].extent, layout[a].run) for a in reversed(axes)}
        leading = [(max(widths, key=widths.__getitem__), None)]
    fragment = Fragment.of([layout[name] for name in axes], [(axes.index(name), size) for name, size in leading])
    held = RegisterArray(out.temporary("v"), out.ir.dtype(access), tuple(axes), fragment)
    out.add(Declare(held.name, held.dtype, fragment.registers))
    return held


def load(
    out: Writer, held: RegisterArray, access: Read, guards: Sequence[Index] = (), savings: Sequence[Index] = ()
) -> None:
    """Zeros where a guard fails. Where one of `savings` fails the value is not needed."""
    _transfer(out, held, access, guards, savings, "load")


def store(out: Writer, held: RegisterArray, access: Read, guards: Sequence[Index]) -> None:
    _transfer(out, held, access, guards, (), "store")


def address(out: Writer, access: Read) -> tuple[Symbol, Index | Expr]:
    """The pointer and element offset, or the tile and swizzled byte offset."""
    tile, flat = out.ir.tiles.get(access.tensor), offset(out.ir, access)
    if tile is None:
        return Symbol(access.tensor), flat
    flat *= tile.item_bytes
    if tile.swizzle is None:
        return Symbol(access.tensor), flat
    # Whole periods pass through the swizzle, so most accesses differ by a constant that the instruction holds.
    swizzle = tile.swizzle
    low = Index({monomial: factor for monomial, factor in flat.terms if factor % swizzle.period})
    fixed = unrolled_part(low)
    if fixed in (0, low) or _possible_bits(fixed) & _possible_bits(low - fixed):
        swizzled = _swizzled(low, swizzle)
    else:
        # A swizzle is linear under XOR, so one register and one instruction give each of the others.
        swizzled = Call("^", (_swizzled(low - fixed, swizzle), _swizzled(fixed, swizzle)), dtype="i32")
    return Symbol(access.tensor), Call("+", (swizzled, flat - low), dtype="i32") if flat != low else swizzled


def _swizzled(low: Index, swizzle: Swizzle) -> Call:
    call = Call("xf_swizzle", (low,), (swizzle.bits, swizzle.to, swizzle.source), "i32")
    then = swizzle.then
    return Call("xf_swizzle", (call,), (then.bits, then.to, then.source), "i32") if then else call


def _possible_bits(index: Index) -> int:
    """A mask of the bits that may be set in its value."""
    mask = 0
    for monomial, factor in index.terms:
        low, high = term_interval(monomial, factor)
        if low < 0 or high == math.inf:
            return -1
        bits = (1 << int(high).bit_length()) - 1 & -(factor & -factor)
        if mask & bits:  # they may carry
            return -1
        mask |= bits
    return mask


def located(
    out: Writer, access: Read, guards: Sequence[Index], at: Mapping[str, Index], known: dict[Expr, Expr] | None = None
) -> tuple[Expr | Index, ...]:
    """The base, the offset and the predicate of an access at these coordinates. `known` has reads already fetched."""
    unproven = out.unproven([*bounds(out.ir, access), *guards])
    cache = dict(known or {})
    subscripts = tuple(with_data(out, subscript.substitute(at), cache) for subscript in access.subscripts)
    condition = out.condition(with_data(out, guard.substitute(at), cache) for guard in unproven)
    return *address(out, Read(access.tensor, subscripts, access.dtype)), condition


def with_data(out: Writer, index: Index, cache: dict[Expr, Expr] | None = None) -> Index:
    """The index, with each element that it reads fetched into a variable first."""
    known = {} if cache is None else cache

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        if node not in known:
            dtype, shared = out.ir.dtype(node), node.tensor in out.ir.tiles
            fetched = Call(
                "xf_read_shared" if shared else "xf_read", located(out, node, (), {}), (dtype,) * shared, dtype
            )
            name = out.temporary("fetched")
            if node.dtype == "i64":
                variable = ix.var(name) if dtype == "i64" else ix.var(name, *integer_limits(dtype))
                out.add(Let(variable, widen(fetched) if dtype in PACKED else fetched))
                known[node] = IndexValue(variable)
            else:
                out.add(Let(Symbol(name, node.dtype), widen(fetched)))
                known[node] = Symbol(name, node.dtype)
        return known[node]

    return rewrite_data(_with_plain_bounds(index), rule) if index.mentions_data else index


def _with_plain_bounds(index: Index) -> Index:
    """A loop that stops at a length in memory has it among its variable's bounds, where it needs no fetch."""

    def plain(atom: ix.Atom) -> Index | None:
        if atom.kind == "var":
            limits = (int(bound) if abs(bound) < math.inf else None for bound in atom.interval)
            return ix.var(atom.name, *limits) if ix.of(atom).mentions_data else None
        if atom.kind == "data":
            read = atom.payload
            return ix.data(read.with_indices(tuple(map(_with_plain_bounds, read.indices()))))
        return ix.apply(atom.kind, *map(_with_plain_bounds, atom.args)) if ix.of(atom).mentions_data else None

    return index.rebuild(plain)


def widen(stored: Expr) -> Expr:
    if stored.dtype in PACKED:
        return Call(f"xf_from_{stored.dtype}", (stored,), dtype=widened(stored.dtype))
    return Cast(stored, "i64") if stored.dtype == "i32" else stored


def _transfer(
    out: Writer, held: RegisterArray, access: Read, guards: Sequence[Index], savings: Sequence[Index], verb: str
) -> None:
    ir, fragment = out.ir, held.fragment
    guards = out.unproven(guards)
    if access.tensor in ir.launch.mailboxes:
        return _through_mailbox(out, held, access, guards, verb)
    if not guards and (_as_matrices(out, held, access, verb) or (verb == "load" and _as_words(out, held, access))):
        return
    width = 1
    if fragment.order:
        dimension, size = fragment.order[0]
        axis, axis_layout = held.axes[dimension] or "", fragment.layouts[dimension]
        width = vector_width(ir, access, guards, axis, axis_layout.extent, math.gcd(size, axis_layout.run))
        run = {axis: ix.counter("%run", axis_layout.extent // width) * width + ix.counter("%item", width)}
        savings = [guard for guard in savings if uniform(guard.substitute(run), width)]
    shared = access.tensor in ir.tiles
    with out.unrolled(fragment.registers // width) as number:
        place = located(
            out, access, [*guards, *(() if shared else savings)], held.coordinates(out.thread, number * width)
        )
        out.call(f"xf_{verb}{'_shared' * shared}", Symbol(held.name), number * width, *place, template=(width,))


def _through_mailbox(out: Writer, held: RegisterArray, access: Read, guards: Sequence[Index], verb: str) -> None:
    with out.unrolled(held.fragment.registers) as slot:
        base, where, condition = located(out, access, guards, held.coordinates(out.thread, slot))
        register = Register(held.name, slot, held.dtype)
        if verb == "load":
            out.add(Set(register, Call("xf_receive", (base, where, condition), dtype=held.dtype)))
        else:
            out.call("xf_post", base, where, register, condition)


def _matrix_axes(out: Writer, access: Read, layout: Layout, axes: Sequence[str]) -> tuple[str, str] | None:
    """The axes of the column pairs and the rows, if each word of a warp is an 8x8 matrix of a shared tile."""
    ir = out.ir
    if not ir.target.matrix_loads or access.tensor not in ir.tiles or ir.item_bytes(access) != 2:
        return None
    columns = [axis for axis in axes if layout[axis].starts_with(Mode(2), Mode(4, 1))]
    rows = [axis for axis in axes if layout[axis].starts_with(Mode(8, 4))]
    return (columns[0], rows[0]) if columns and rows else None


def _as_matrices(out: Writer, held: RegisterArray, access: Read, verb: str) -> bool:
    ir, fragment = out.ir, held.fragment
    layout = {axis: axis_layout for axis, axis_layout in zip(held.axes, fragment.layouts, strict=True) if axis}
    pair = _matrix_axes(out, access, layout, list(layout))
    if pair is None or (verb == "store" and not ir.target.tensor_copy) or out.unproven(bounds(ir, access)):
        return False
    columns, rows = pair
    along = next((axis for axis in pair if contiguous(ir, access, (), axis, layout[axis].extent, 8)), None)
    if along is None or held.axes[fragment.order[0][0]] != columns:
        return False
    matrices = math.gcd(fragment.registers // 2, 4)
    with out.unrolled(fragment.registers // 2 // matrices) as number:
        # Each lane names one row of one matrix.
        word = number * matrices + out.lane // 8 % matrices
        at = held.coordinates(out.thread - out.lane, word * 2)
        at[rows if along == columns else columns] += out.lane % 8
        tile, where, _ = located(out, access, (), at)
        name = "xf_ldmatrix" if verb == "load" else "xf_stmatrix"
        out.call(name, Symbol(held.name), number * matrices * 2, tile, where, template=(matrices, along == rows))
    return True


def _as_words(out: Writer, held: RegisterArray, access: Read) -> bool:
    """ldmatrix also serves 8-bit and 32-bit elements, where four lanes take the words of 16 bytes of a row."""
    ir, fragment, item = out.ir, held.fragment, out.ir.item_bytes(access)
    if not ir.target.matrix_loads or access.tensor not in ir.tiles or item not in (1, 4) or held.dtype == "bool":
        return False
    run, layout = 4 // item, {axis: each for axis, each in zip(held.axes, fragment.layouts, strict=True) if axis}
    columns = next(
        (axis for axis in layout if layout[axis].starts_with(*AxisLayout.of(Mode(run), Mode(4, 1)).modes)), ""
    )
    rows = next((axis for axis in layout if layout[axis].starts_with(Mode(8, 4))), "")
    if not columns or not rows or out.unproven(bounds(ir, access)):
        return False
    in_order = run == 1 or (held.axes[fragment.order[0][0]] == columns and fragment.order[0][1] % run == 0)
    if not in_order or not contiguous(ir, access, (), columns, layout[columns].extent, 4 * run):
        return False
    matrices = math.gcd(fragment.registers // run, 4)
    with out.unrolled(fragment.registers // run // matrices) as number:
        at = held.coordinates(out.thread - out.lane, (number * matrices + out.lane // 8 % matrices) * run)
        at[rows] += out.lane % 8
        tile, where, _ = located(out, access, (), at)
        out.call("xf_ldmatrix_words", Symbol(held.name), number * matrices * run, tile, where, template=(matrices,))
    return True
