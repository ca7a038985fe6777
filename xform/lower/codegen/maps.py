"""An assignment as one thread does it: load what it reads, compute each of its elements, store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from xform.ir import index as ix
from xform.ir.dtypes import DTYPES, FP8, HALVES, INT8, PACKED
from xform.ir.expr import Cast, Const, Expr, IndexValue, Op, Read, as_guards, op
from xform.ir.index import Index
from xform.ir.nest import Assign
from xform.lower.analysis.access import copied
from xform.lower.analysis.small_integers import fits
from xform.lower.codegen.conditions import against_limits, is_bounded, settled
from xform.lower.codegen.lookups import load_lookups
from xform.lower.codegen.packed import packed_pair, two_halves
from xform.lower.codegen.quotients import SharedElements, load_quotients
from xform.lower.codegen.small_tanh import soft_cap, write_tanh
from xform.lower.codegen.transfers import RegisterArray, load, located, resident, store, temporary, widen, with_data
from xform.lower.codegen.transpose import in_store_order
from xform.lower.codegen.windows import load_through_windows
from xform.lower.codegen.writer import Writer
from xform.lower.ir.ops import InterleavedOperand, Map, RegroupedOperand
from xform.lower.ir.thread import Call, Clear, Declare, Register, Set, Symbol
from xform.lower.passes.infer_layouts import fragment_of
from xform.targets.layout import Fragment, Layout, first_holder

Sources = dict[Read, RegisterArray | SharedElements]
_SHORT = 2**30
_SKIPPED_PRODUCTS = 32  # for each factor tested


def padded(out: Writer, assign: Assign, layout: Layout) -> tuple[Assign, list[Index]]:
    """The assignment over its layout's whole extent, less what is settled here; and the guards of its true box."""
    wide = {name: ix.counter(name, axis_layout.extent) for name, axis_layout in layout.items()}
    padding = out.unproven(axis.extent - 1 - wide[axis.name] for axis in assign.axes)
    if padding:
        assign = assign.substitute(wide)
    return replace(assign, value=assign.value.rewrite(lambda node: settled(out, node))), padding


def write_map(out: Writer, work: Map) -> None:
    _write_elements(out, work)
    if isinstance(work, RegroupedOperand):
        out.call("xf_regroup_bytes", Symbol(work.assign.target.tensor))


def _write_elements(out: Writer, work: Map) -> None:
    assert work.layout is not None
    ir, layout = out.ir, work.layout
    assign, padding = padded(out, work.assign, layout)
    target = assign.target
    in_registers = target.tensor in ir.registers
    holder = [] if in_registers else out.unproven(first_holder(layout.values(), out.thread, ir.threads))
    guards = [*out.unproven(assign.guards), *padding]
    needed = _needed(assign.value)
    sources: Sources = {**load_quotients(out, needed, layout, holder)}
    sources |= load_lookups(out, [read for read in needed if read not in sources], layout, holder)
    sources |= load_through_windows(out, {read: needed[read] for read in needed if read not in sources}, layout, holder)
    interleaved = isinstance(work, InterleavedOperand)
    if not sources and not interleaved and _write_copy(out, assign, layout, guards, padding, holder):
        return
    if (
        in_registers
        and not assign.combine
        and isinstance(assign.value, Const)
        and str(assign.value.value) in ("0", "0.0")
    ):
        out.add(Clear(target.tensor))
        return

    for read, savings in needed.items():
        if read.tensor in ir.registers:
            sources[read] = resident(out, read)
        elif read not in sources:
            sources[read] = held = temporary(out, read, layout)
            unused = layout.keys() - read.variables()
            optional = [g for g in (*savings, *padding) if not g.names & unused and not g.mentions_data]
            # Where a guard fails, the element may be one that another block is writing.
            own = [guard for guard in guards if not guard.names & unused] if read.tensor in ir.written else []
            load(out, held, read, [*holder, *own], optional)
    if assign.atomic:
        _write_atomics(out, assign, layout, sources, [*guards, *holder])
        return
    result = resident(out, target) if in_registers else temporary(out, target, layout)
    if assign.combine and not in_registers:
        load(out, result, target, [*guards, *holder])
    # A guard on the result's own axes spoils only results that nobody uses.
    kept, reduced = target.variables() & layout.keys(), {axis.name for axis in assign.reduced}
    masks = [guard for guard in guards if guard.names & reduced or not guard.names & kept] if in_registers else []
    assign = _with_tanh_apart(out, _with_narrow_labels(out, assign, sources), layout, sources)
    with out.provided(_unless_all_ones(out, assign, sources)):
        _compute(out, assign, layout, sources, result, masks, interleaved)
    if not in_registers:
        store(out, result, target, [*guards, *holder])


def _write_copy(
    out: Writer, assign: Assign, layout: Layout, guards: list[Index], padding: list[Index], holder: list[Index]
) -> bool:
    """Bits that move unchanged go straight to or from their registers."""
    ir, target, found = out.ir, assign.target, copied(out.ir, assign)
    if found is None or any(s.extent > 1 and name not in found[0].variables() for name, s in layout.items()):
        return False
    source, conditions = found
    units: Mapping[str, int] = {name: 0 for name, axis_layout in layout.items() if axis_layout.extent == 1}
    source_at, target_at = (
        access.with_indices(tuple(at.substitute(units) for at in access.subscripts)) for access in (source, target)
    )
    assert isinstance(source_at, Read) and isinstance(target_at, Read)
    conditions, guards = ([guard.substitute(units) for guard in each] for each in (conditions, guards))
    if source.tensor in ir.registers:
        whole = fragment_of(source, layout).layouts == ir.registers[source.tensor].layouts
        if conditions or not whole or target.tensor in ir.registers:
            return False
        store(out, in_store_order(out, resident(out, source), target_at, layout), target_at, [*guards, *holder])
    elif target.tensor in ir.registers:
        load(out, resident(out, target), source_at, conditions, padding)
    else:
        held = temporary(out, source_at, layout)
        load(out, held, source_at, [*conditions, *holder], padding)
        store(out, in_store_order(out, held, target_at, layout), target_at, [*guards, *holder])
    return True


def _with_narrow_labels(out: Writer, assign: Assign, sources: Sources) -> Assign:
    """Clamp to 32 bits, once, each 64-bit element that is compared with a short index. Wide tests of a tile spill."""

    def rule(node: Expr) -> Expr:
        match node:
            case Op("eq" | "ne" as name, (IndexValue(index), Read() as read) | (Read() as read, IndexValue(index))):
                wide = sources.get(read)
                if isinstance(wide, RegisterArray) and wide.dtype == "i64" and max(map(abs, index.interval)) < _SHORT:
                    narrow = replace(wide, name=out.temporary("label"), dtype="i32", origin=0)
                    out.add(Declare(narrow.name, "i32", narrow.fragment.registers))
                    with out.unrolled(narrow.fragment.registers) as slot:
                        low = op("maximum", Register(wide.name, slot + wide.origin, "i64"), Const(-_SHORT, "i64"))
                        out.add(
                            Set(
                                Register(narrow.name, slot, "i32"),
                                Cast(op("minimum", low, Const(_SHORT, "i64")), "i32"),
                            )
                        )
                    sources[label := Read(narrow.name, (), "i64")] = narrow
                    return op(name, IndexValue(index), label)
        return node.with_children(tuple(map(rule, node.children())))

    return replace(assign, value=rule(assign.value))


def _with_tanh_apart(out: Writer, assign: Assign, layout: Layout, sources: Sources) -> Assign:
    """Compute a soft cap's tanh into registers of its own, where no mask branches around it."""
    box = _box(layout)
    if (tanh := soft_cap(out, assign.value, box.fragment.registers)) is None:
        return assign
    held, read = replace(box, name=out.temporary("tanh"), dtype="f32"), Read("%tanh", (), "f32")
    write_tanh(out, held, lambda slot: _element(out, tanh.children()[0], box, slot, sources))
    sources[read] = held
    return replace(assign, value=assign.value.rewrite(lambda node: read if node == tanh else node))


def _unless_all_ones(out: Writer, assign: Assign, sources: Sources) -> Expr:
    """A large tile is scaled by a few factors only if one of them is not 1, as a rescale factor mostly is.

    A branch would serialise wgmma, and would split the region that AMD's hints order.
    """
    ir = out.ir
    match assign.value:
        case Op("mul", (old, Read() as factor)) if old == assign.target and not assign.combine:
            if not isinstance(held := sources[factor], RegisterArray):
                return Const(True, "bool")
            count = held.fragment.registers
            large = ir.words([assign.target.tensor]) >= _SKIPPED_PRODUCTS * count
            if large and held.dtype == "f32" and not ir.target.sched_hints and not ir.panel_limits:
                tests = (op("ne", Register(held.name, ix.const(n), "f32"), Const(1.0, "f32")) for n in range(count))
                return reduce(partial(op, "or"), tests)
    return Const(True, "bool")


def _box(layout: Layout, paired: str | None = None) -> RegisterArray:
    """Numbers every point of the box that a thread has."""
    axes = list(layout)
    leading = [(axes.index(paired), 2)] if paired else []
    return RegisterArray("", "", tuple(axes), Fragment.of(list(layout.values()), leading))


def _compute(
    out: Writer,
    assign: Assign,
    layout: Layout,
    sources: Sources,
    result: RegisterArray,
    masks: list[Index],
    interleaved: bool,
) -> None:
    order = result.fragment.order
    paired = result.axes[order[0][0]] if result.dtype in HALVES + FP8 and order and order[0][1] % 2 == 0 else None
    box, step = _box(layout, paired), 2 if paired else 1
    byte = None if assign.combine else _unsaturated(out, assign.value, result.dtype)

    def value_at(slot: Index) -> Expr:
        if paired and interleaved:
            numbers, run = box.numbers(slot), layout[paired].run
            number = numbers[paired]
            slot = box.slot(numbers | {paired: number // run * run + number % 2 * (run // 2) + number % run // 2})
        if byte is not None:
            return Call(DTYPES[result.dtype].c, (_element(out, byte, box, slot, sources),), dtype=result.dtype)
        value = _element(out, assign.value, box, slot, sources, bool(paired))
        if not assign.combine:
            return value
        at = box.coordinates(out.thread, slot)
        if masks:
            mask = against_limits(out, masks, layout, at)
            value = op("where", mask, value, assign.combine.identity(value.dtype))
        return op(assign.combine.operation, widen(result.element(box.numbers(slot))), value)

    with out.unrolled(box.fragment.registers // step) as number:
        values = [value_at(number * step + item) for item in range(step)]
        register = result.element(box.numbers(number * step))
        if paired:
            out.add(Set(register, _pair(values, result.dtype), pair=True))
        else:
            out.add(Set(register, _narrowed(values[0], result.dtype)))


def _unsaturated(out: Writer, value: Expr, dtype: str) -> Expr | None:
    """The integer, if it is computed and always fits the 8-bit type that it is stored in."""
    whole = value.value if isinstance(value, Cast) and value.to == dtype else value
    return whole if dtype in INT8 and isinstance(whole, Op) and fits(out.ir, whole, dtype) else None


def _write_atomics(out: Writer, assign: Assign, layout: Layout, sources: Sources, guards: list[Index]) -> None:
    assert assign.combine and assign.combine.atomic
    box = _box(layout)
    with out.unrolled(box.fragment.registers) as slot:
        base, where, condition = located(out, assign.target, guards, box.coordinates(out.thread, slot))
        value = _narrowed(_element(out, assign.value, box, slot, sources), out.ir.dtype(assign.target))
        out.call(assign.combine.atomic, base, where, value, condition)


def _element(out: Writer, value: Expr, box: RegisterArray, slot: Index, sources: Sources, paired: bool = False) -> Expr:
    """`paired`: it is one of two in a word, whose conversions `packed_pair` chooses."""
    numbers, at = box.numbers(slot), box.coordinates(out.thread, slot)
    layout = {axis: axis_layout for axis, axis_layout in zip(box.axes, box.fragment.layouts, strict=True) if axis}

    def lowered(node: Expr) -> Expr:
        if isinstance(node, Read):
            return widen(sources[node].element(numbers))
        if isinstance(node, IndexValue):
            return IndexValue(with_data(out, node.index.substitute(at)))
        match node:  # AMD takes ten instructions to convert 64 bits
            case Cast(Op() as integer, "f32") if not paired and integer.reads() and fits(out.ir, integer, "i32"):
                return Cast(Call("int", (lowered(integer),), dtype="i32"), "f32")
        if node.dtype == "bool" and (found := as_guards(node))[1] and all(map(is_bounded, found[0])):
            return against_limits(out, found[0], layout, at)
        return node.with_children(tuple(map(lowered, node.children())))

    return lowered(value)


def _unrounded(value: Expr, dtype: str) -> Expr:
    """The value without a last rounding to the type that it is about to be stored in."""
    match value:
        case Cast(inner, to) if to == dtype and inner.dtype == "f32" and not (to in FP8 and _bits(inner, to)):
            return inner
        case Op("where", (condition, a, b)):
            return op("where", condition, _unrounded(a, dtype), _unrounded(b, dtype))
    return value


def _bits(value: Expr, dtype: str) -> Expr | None:
    """The stored element, if the value is only that, widened."""
    widened_only = isinstance(value, Call) and value.name == f"xf_from_{dtype}"
    return value.args[0] if isinstance(value, Call) and widened_only and isinstance(value.args[0], Expr) else None


def _narrowed(value: Expr, dtype: str) -> Expr:
    if dtype in PACKED and value.dtype != dtype:
        value = value.value if isinstance(value, Cast) and value.to == dtype in INT8 else _unrounded(value, dtype)
        wide = "i64" if dtype in INT8 else "f64"
        real = value if value.dtype in ("f32", "f64", wide) else Cast(value, wide)
        real = op("add", real, Const(0, "i64")) if isinstance(real, IndexValue) else real  # an int would be ambiguous
        return _bits(value, dtype) or Call(f"xf_to_{dtype}", (real,), dtype=dtype)
    return value if value.dtype == dtype else Cast(value, dtype)


def _pair(values: Sequence[Expr], dtype: str) -> Expr:
    if dtype in HALVES and (word := packed_pair(values[0], values[1], dtype)):
        return word
    values = [_unrounded(value, dtype) for value in values]
    if all(value.dtype == "f32" and not _bits(value, dtype) for value in values):
        return Call(f"xf_pack_{dtype}", tuple(values), dtype="u32")
    items = tuple(_narrowed(value, dtype) for value in values)
    if dtype in FP8:
        return Call("xf_pick", (*items, *map(ix.const, (0, 4, 0, 0))), dtype="u32")
    return two_halves(*items)


def _needed(value: Expr) -> dict[Read, list[Index]]:
    """Each read, with guards that hold wherever its value is used."""

    def visit(node: Expr, path: list[Index]) -> Iterator[tuple[Read, list[Index]]]:
        if isinstance(node, Read):
            yield node, path
        elif isinstance(node, Op) and node.name == "where":
            yield from visit(node.args[0], path)
            yield from visit(node.args[1], path + as_guards(node.args[0], True)[0])
            yield from visit(node.args[2], path + as_guards(node.args[0], False)[0])
        else:
            for child in node.children():
                yield from visit(child, path)

    needed: dict[Read, list[Index]] = {}
    for read, path in visit(value, []):
        needed[read] = [guard for guard in needed[read] if guard in path] if read in needed else path
    return needed
