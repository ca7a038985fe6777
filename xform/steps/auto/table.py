"""Every number that `auto` chooses by. They follow the tuned scripts and the cards' limits, and are not timed."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tiling:
    """Of a product: a block's rows and columns, the step along the sum, and how that loop runs."""

    rows: int
    columns: int  # of a chain: the widest results that this row serves
    step: int
    warps: tuple[int, int] | None = None
    depth: int = 2
    rate: float = 1.0  # a model of its speed on a full card, relative to the target's first row
    roles: bool = False
    modulo: bool = False
    ping_pong: bool = False
    group: int | None = None
    cluster: int = 1
    persistent: bool = False
    ordered: bool = False  # by insert-sched-barrier


@dataclass(frozen=True)
class Choices:
    products: tuple[Tiling, ...]  # largest first
    chains: tuple[Tiling, ...]  # attention and chained products, narrowest first
    short_chains: tuple[Tiling, ...]  # the same with few rows, as in decoding


def _amd(depth: int) -> Choices:
    return Choices(
        products=(
            Tiling(256, 128, 32, (2, 2), depth, group=8, ordered=True),
            Tiling(128, 128, 64, (2, 2), depth, 0.85, group=8, ordered=True),
            Tiling(64, 128, 64, (2, 2), depth, 0.6, ordered=True),
            Tiling(64, 64, 64, (2, 2), depth, 0.45),
        ),
        chains=(
            Tiling(128, 128, 64, (4, 1), depth, ordered=True),
            Tiling(64, 256, 32, (4, 1), depth, ordered=True),
        ),
        short_chains=(Tiling(64, 128, 64, (4, 1), depth), Tiling(64, 256, 32, (4, 1), depth)),
    )


_OVERLAPPED = Tiling(128, 128, 128, (8, 1), roles=True, modulo=True, ping_pong=True)

MATRIX: dict[str, Choices] = {
    "sm_80": Choices(
        products=(
            Tiling(128, 256, 64, (2, 4), 2, group=8),
            Tiling(128, 128, 32, (2, 2), 4, 0.9, group=8),
            Tiling(64, 128, 64, (2, 2), 3, 0.7),
            Tiling(64, 64, 64, (2, 2), 4, 0.5),
        ),
        chains=(Tiling(128, 128, 64, (4, 1)), Tiling(64, 256, 32, (4, 1))),
        short_chains=(Tiling(64, 128, 64, (4, 1)), Tiling(64, 256, 32, (4, 1))),
    ),
    "sm_90": Choices(
        products=(
            Tiling(128, 256, 64, (8, 1), 3, roles=True, group=16, cluster=2, persistent=True),
            Tiling(128, 128, 64, (8, 1), 4, 0.85, roles=True, group=16, persistent=True),
            Tiling(64, 128, 64, (4, 1), 4, 0.6),
            Tiling(64, 64, 64, (4, 1), 4, 0.4),
        ),
        chains=(_OVERLAPPED, replace(_OVERLAPPED, columns=256, step=64)),
        short_chains=(Tiling(64, 128, 64, (4, 1)), Tiling(64, 256, 32, (4, 1))),
    ),
    "gfx90a": _amd(2),
    "gfx942": _amd(2),
}

# Without the matrix unit, on any target.
SCALAR_PRODUCTS = (Tiling(128, 128, 16), Tiling(64, 64, 16, rate=0.7), Tiling(16, 64, 32, rate=0.3))
SCALAR_CHAIN = Tiling(32, 128, 32)
# What is tried when shared memory does not suffice for a target's own rows.
LAST_RESORT = Tiling(64, 64, 16, depth=1)

LONGEST_WHOLE_AXIS = 256  # of a product: a longer one is tiled
SHORTEST_PIECE, FEWEST_PIECES = 512, 4  # of a product's sum that is split over blocks
BLOCKS_A_PROCESSOR = 2  # that a split aims for

TILE_BYTES = 16 * 1024  # of the widest tensor, in a block that only moves memory: four loads a thread
SHORTEST_RUN_BYTES = 256  # adjacent in memory
REUSE = 32  # uses of a broadcast element by the block that loads it: then it adds about 3% to the bytes
TRANSPOSE_SIDE = 64
LONGEST_HELD_ROW, LARGEST_HELD_BYTES = 32 * 1024, 128 * 1024  # in one block's registers
LONGEST_SERIAL_WORK = 64 * 1024  # elements for one block, while other processors have none

INLINED_OPERATIONS = 240  # in one statement
UNKNOWN_LENGTH, UNKNOWN_FEATURES = 4096, 128  # assumed until the sizes are known
