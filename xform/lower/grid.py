"""From a block's number to its place in the grid loops: block order, clusters and persistence."""

from dataclasses import replace

from xform.ir import index as ix
from xform.ir.index import Index
from xform.ir.nest import Assign, For, GridLoop, Launch, LoopMarks, Node
from xform.lower.block import BLOCK, BLOCKS, ROUND, Block
from xform.lower.ops import Bind, Body, Loop
from xform.lower.specialise import substituted

_MOST_BLOCKS = 2**31 - 1


def rounded_to_clusters(launch: Launch, outputs: set[str]) -> Launch:
    """Blocks that only fill up a cluster do all its work but write nothing."""
    for at, loop in enumerate(launch.grid):
        extent = ix.ceildiv(loop.extent, loop.marks.cluster) * loop.marks.cluster
        if extent != loop.extent:
            rounded = replace(loop, extent=extent)
            launch = substituted(launch, {loop.name: rounded.var})
            body = _guarded(launch.body, outputs, loop.extent - 1 - rounded.var)
            return replace(launch, grid=(*launch.grid[:at], rounded, *launch.grid[at + 1 :]), body=body)
    return launch


def block_count(launch: Launch) -> Index:
    return ix.product(ix.maximum(loop.extent, 0) for loop in launch.grid)


def placed(block: Block, body: Body) -> Body:
    """The body after the bindings of the grid's variables; in a persistent block, in a loop over its tiles."""
    launch, cluster = block.launch, block.cluster
    binds: list[Bind] = []

    def named(stem: str, value: Index, least: int = 0) -> Index:
        """A launch has between 1 and 2**31 blocks, so all of this fits in 32 bits."""
        if value.value is not None:
            return value
        binds.append(Bind(ix.var(block.fresh(stem), least, _MOST_BLOCKS), value))
        return binds[-1].variable

    extents = [named("%extent", loop.extent // loop.marks.cluster, 1) for loop in launch.grid]
    number = BLOCK // cluster
    if launch.marks.persistent:
        stride = named("%stride", BLOCKS // cluster, 1)
        tiles = named("%tiles", ix.product(extents), 1)
        full = named("%full_rounds", tiles // stride)
        # Work that shrinks along the order evens out if every other round is dealt from the other end.
        back = stride - 1 - 2 * number if any(loop.marks.reverse for loop in launch.grid) else ix.const(0)
        last = ix.minimum(ix.maximum(tiles % stride - number - full % 2 * back, 0), 1)
        rounds = Loop((), ROUND, ix.const(0), named("%rounds", full + last), LoopMarks(unroll=1))
        outside, binds = binds, []
        number = named("%tile", rounds.var * stride + number + rounds.var % 2 * back)
    places: list[Index] = []
    if launch.marks.group and len(extents) > 1:
        rows, columns = extents[-2:]
        group = max(launch.marks.group // launch.grid[-2].marks.cluster, 1)
        plane = named("%plane", rows * columns, 1) if len(extents) > 2 else ix.const(1)
        within = number % plane if len(extents) > 2 else number
        first = named("%first_row", named("%row", within // columns) // group * group)
        height, rest = named("%height", ix.minimum(rows - first, group), 1), named("%rest", within - first * columns)
        places = [first + rest % height, rest // height]
        number = named("%planes", number // plane) if len(extents) > 2 else ix.const(0)
    for at in reversed(range(len(extents) - len(places))):
        places.insert(0, number % extents[at] if at else number)
        number = named("%outer", number // extents[at]) if at > 1 else number // extents[at]
    inner = (
        *binds,
        *(Bind(loop.var, _directed(loop, at)) for loop, at in zip(launch.grid, places, strict=True)),
        *body,
    )
    return (*outside, replace(rounds, body=inner)) if launch.marks.persistent else inner


def _directed(loop: GridLoop, place: Index) -> Index:
    index = place * loop.marks.cluster + BLOCK % loop.marks.cluster
    return loop.extent - 1 - index if loop.marks.reverse else index


def _guarded(nodes: tuple[Node, ...], outputs: set[str], guard: Index) -> tuple[Node, ...]:
    def node(old: Node) -> Node:
        if isinstance(old, For):
            return replace(old, body=_guarded(old.body, outputs, guard))
        assert isinstance(old, Assign)
        return replace(old, guards=(*old.guards, guard)) if old.target.tensor in outputs else old

    return tuple(map(node, nodes))
