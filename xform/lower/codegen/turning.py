"""Reorder a thread's own registers, so that they leave for a turned tile in wide stores."""

from xform.ir.expr import Read
from xform.lower.codegen.transfers import Held, temporary
from xform.lower.codegen.writer import Writer
from xform.lower.thread import Call, Set
from xform.targets.layout import Layout


def in_store_order(out: Writer, held: Held, target: Read, layout: Layout) -> Held:
    """The same 16-bit elements, with those that are adjacent in the target side by side."""
    tile, order = out.block.tiles.get(target.tensor), held.fragment.order
    if out.block.target.vendor != "amd" or tile is None or tile.item_bytes != 2 or not tile.shape or not order:
        return held
    along = target.subscripts[tile.minor + (tile.slots > 1)].name
    if along not in held.axes or along is None or along == held.axes[order[0][0]] or layout[along].run % 2:
        return held
    turned = temporary(out, target, layout, [(along, layout[along].run)])
    with out.unrolled(turned.fragment.registers // 2) as word:
        halves = tuple(held.element(turned.numbers(word * 2 + half)) for half in range(2))
        out.add(Set(turned.element(turned.numbers(word * 2)), Call("xf_pair", halves, dtype="u32"), pair=True))
    return turned
