"""Pass a tile through shared memory on its way out, where its own layout would scatter the stores."""

from dataclasses import replace

from xform.ir.nest import Assign
from xform.lower.access import by_stride
from xform.lower.block import Block
from xform.lower.layouts import default_layout
from xform.lower.ops import Body, Map, Operation, expand
from xform.targets.layout import Spread

_SECTOR_BYTES = 32


def coalesce(block: Block, body: Body) -> Body:
    def rule(work: Operation) -> Body:
        if not isinstance(work, Map) or work.assign.combine or work.assign.target.tensor in block.private:
            return (work,)
        assign = work.assign
        moving = by_stride(assign.target, assign.axes)
        if len(moving) < 2 or work.layout is None:
            return (work,)
        item, minor = block.item_bytes(assign.target), moving[0].name
        if _adjacent(work.layout[minor], block.target.lanes) * item >= _SECTOR_BYTES:
            return (work,)
        axes = (*(axis for axis in assign.axes if axis not in moving), *reversed(moving))
        tile = block.declare(f"{assign.target.tensor}:leaving", block.dtype(assign.target), axes, "shared")
        store = replace(assign, value=tile)
        layout = default_layout(block, store)
        if _adjacent(layout[minor], block.target.lanes) * item < _SECTOR_BYTES:
            block.private.remove(tile.tensor)
            del block.buffers[tile.tensor]
            return (work,)
        return Map(Assign(assign.name, assign.axes, tile, assign.value), work.layout), Map(store, layout)

    return expand(body, rule)


def _adjacent(spread: Spread, lanes: int) -> int:
    """How many adjacent elements one store of a warp covers."""
    covered = spread.run
    for digit in spread.digits[covered > 1 :]:
        if digit.place is None or digit.place >= lanes:
            break
        covered *= min(digit.size, lanes // digit.place)
    return covered
