"""Reads that many neighbours share, as P[k // 2] and Scale[k // 128] are: each element is loaded once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from xform.ir import index as ix
from xform.ir.dtypes import INTEGERS, WORD_BYTES
from xform.ir.expr import Expr, Read
from xform.ir.index import Index
from xform.lower.analysis.access import contiguous
from xform.lower.codegen.transfers import RegisterArray, load, temporary
from xform.lower.codegen.writer import Writer
from xform.lower.ir.thread import Call, Symbol
from xform.targets.layout import AxisLayout, Layout, Mode

_LONG_RUN = 16  # shorter runs of floats are served by windows


@dataclass(frozen=True)
class SharedElements:
    """Registers for a read whose element changes only every `divisor` steps along an axis."""

    held: RegisterArray
    axis: str
    layout: AxisLayout  # of the axis itself
    divisor: int
    thread: Index
    whole_words: bool  # the lanes that share a word all load it, and each picks its own byte

    def element(self, numbers: Mapping[str, Index]) -> Expr:
        group = WORD_BYTES if self.whole_words else 1
        coarse = self.held.fragment.layouts[self.held.axes.index(self.axis)]
        number = numbers[self.axis] // (self.layout.registers * group // coarse.registers) * group
        register = self.held.element({**numbers, self.axis: number})
        if not self.whole_words:
            return register
        byte = self.layout.coordinate(self.thread, numbers[self.axis]) // self.divisor % WORD_BYTES
        word = Call("xf_word", (Symbol(register.array), register.slot), (WORD_BYTES,), "u32")
        return Call("xf_byte_at", (word, byte * 8), dtype=register.dtype)


def load_quotients(
    out: Writer, reads: Iterable[Read], layout: Layout, guards: Sequence[Index]
) -> dict[Read, SharedElements]:
    found = {read: _load(out, read, layout, guards) for read in reads if read.tensor not in out.ir.registers}
    return {read: source for read, source in found.items() if source}


def _load(out: Writer, read: Read, layout: Layout, guards: Sequence[Index]) -> SharedElements | None:
    for atom in (atom for at in reversed(read.subscripts) for atom in at.atoms() if atom.kind == "div"):
        axis = next((name for name in layout if name in atom.names), "")
        divisor = math.gcd(atom.args[1].value or 1, layout[axis].extent) if axis else 1
        if divisor < (2 if out.ir.dtype(read) in INTEGERS else _LONG_RUN):
            continue
        coarse = _divided(layout[axis], divisor)
        steps = ix.counter(axis, layout[axis].extent // divisor) * divisor + ix.counter("%within", divisor)
        access = read.substitute({axis: steps})
        assert isinstance(access, Read)
        if coarse is None or "%within" in access.variables() or axis not in access.variables():
            continue
        words = _divided(coarse, WORD_BYTES)
        whole_words = out.ir.item_bytes(read) == 1 and coarse.run < WORD_BYTES and words is not None
        whole_words = whole_words and contiguous(out.ir, access, guards, axis, coarse.extent, WORD_BYTES)
        if whole_words and words is not None:
            coarse = AxisLayout.of(Mode(WORD_BYTES), *words.modes)
        held = temporary(out, access, {**layout, axis: coarse}, [(axis, None)] if whole_words else ())
        load(out, held, access, guards)
        return SharedElements(held, axis, layout[axis], divisor, out.thread, whole_words)
    return None


def _divided(layout: AxisLayout, divisor: int) -> AxisLayout | None:
    """The layout of the coordinate's quotient. Threads that differ only below the divisor hold copies."""
    modes = []
    for mode in layout.modes:
        dropped = math.gcd(mode.size, divisor)
        divisor //= dropped
        if dropped < mode.size and divisor > 1:
            return None
        modes.append(Mode(mode.size // dropped, mode.place and mode.place * dropped))
    return AxisLayout.of(*modes) if divisor == 1 else None
