"""Lookups in a shared table. Their codes are loaded like any other tile, and not one by one."""

from collections.abc import Iterable, Sequence

from xform.ir import index as ix
from xform.ir.dtypes import INTEGERS, integer_limits
from xform.ir.expr import Expr, IndexValue, Read
from xform.ir.index import Index
from xform.lower.codegen.quotients import SharedElements, load_quotients
from xform.lower.codegen.transfers import RegisterArray, load, located, temporary, widen
from xform.lower.codegen.writer import Writer
from xform.lower.ir.thread import Let, Symbol
from xform.resolve.lookups import is_lookup
from xform.targets.layout import Layout


def load_lookups(
    out: Writer, reads: Iterable[Read], layout: Layout, guards: Sequence[Index]
) -> dict[Read, RegisterArray]:
    return {read: _load(out, read, layout, guards) for read in reads if _has_shared_codes(out, read)}


def _has_shared_codes(out: Writer, read: Read) -> bool:
    ir = out.ir
    return is_lookup(read, ir.buffers[read.tensor].shape) and all(
        each.tensor in ir.tiles and (each is read or (ir.dtype(each) in INTEGERS and ir.item_bytes(each) <= 4))
        for each in read.reads()
    )


def _load(out: Writer, read: Read, layout: Layout, guards: Sequence[Index]) -> RegisterArray:
    inner = list(dict.fromkeys(read.subscript_reads()))
    codes: dict[Read, RegisterArray | SharedElements] = {**load_quotients(out, inner, layout, guards)}
    for code in (code for code in inner if code not in codes):
        codes[code] = tile = temporary(out, code, layout)
        load(out, tile, code, guards)
    held = temporary(out, read, layout)
    with out.unrolled(held.fragment.registers) as slot:
        at, known = held.coordinates(out.thread, slot), dict[Expr, Expr]()
        for code, source in codes.items():
            variable = ix.var(out.temporary("code"), *integer_limits(out.ir.dtype(code)))
            out.add(Let(variable, widen(source.element(held.numbers(slot)))))
            known[code.substitute(at)] = IndexValue(variable)
        out.call("xf_load_shared", Symbol(held.name), slot, *located(out, read, guards, at, known), template=(1,))
    return held
