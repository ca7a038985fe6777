"""The tiles that `auto` ranks, and the limits that several schedulers share."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tiling:
    """Of a product: a block's rows and columns, the step along the sum, and how that loop runs."""

    rows: int
    columns: int  # of a chain: the widest results that this row serves
    step: int
    warps: tuple[int, int] | None = None
    depth: int = 2
    piece: int | None = None  # of the sum, for each block
    interval: int | None = None  # terms in each partial sum
    stream_k: bool = False
    threads: int | None = None  # without the tensor cores
    deep: bool = False  # so it serves only long sums whose operands are copied as they are
    resident: int = 1  # blocks on an SM, which a split sum aims to provide
    held: bool = False  # the operand that every step uses stays in registers
    scales: bool = False  # those of blocks of terms are staged too, since no long product hides a wait for them
    unroll: int | None = None
    warp_specialised: bool = False
    modulo: bool = False
    ping_pong: bool = False
    tile_ping_pong: bool = False  # ping-pong between tiles
    group: int | None = None
    cluster: int = 1
    persistent: bool = False
    ordered: bool = False  # by insert-sched-barrier


@dataclass(frozen=True)
class Choices:
    products: tuple[Tiling, ...]  # largest first
    chains: tuple[Tiling, ...]  # attention and chained products, narrowest first
    short_chains: tuple[Tiling, ...]  # the same with few rows, as in decoding
    busy_chains: tuple[Tiling, ...] = ()  # come first where each score takes a long function or a read of its own
    flat_products: tuple[Tiling, ...] = ()  # for a few rows and many weights, as in decoding; shortest first
    wide_chains: tuple[Tiling, ...] = ()  # for heads longer than any of `chains`; they keep the queries resident
    unpacking: tuple[Tiling, ...] = ()  # as `flat_products`, for weights of 4 bits


_SHORT_CHAINS = (Tiling(64, 128, 64, (4, 1), resident=2), Tiling(64, 256, 32, (4, 1), resident=2))
_SPECIALISED = Tiling(128, 128, 64, (8, 1), 4, warp_specialised=True, group=16, persistent=True)
_DEEP = replace(_SPECIALISED, rows=64, warps=(4, 1), depth=8, deep=True)
_OVERLAPPED = Tiling(128, 128, 128, (8, 1), warp_specialised=True, modulo=True, ping_pong=True, persistent=True)
_HINTED = Tiling(256, 256, 32, (2, 2), 3, group=8, ordered=True)
_AMD = Choices(
    products=(
        _HINTED,
        replace(_HINTED, rows=128, columns=128, step=64, resident=2),
        Tiling(64, 128, 64, (2, 2), resident=2),
        Tiling(64, 64, 64, (2, 2), resident=2),
    ),
    chains=(Tiling(128, 128, 64, (4, 1), held=True, ordered=True), Tiling(64, 256, 32, (4, 1), held=True)),
    short_chains=tuple(replace(row, held=True) for row in _SHORT_CHAINS),
    unpacking=tuple(Tiling(rows, 128, 256, (1, 4), resident=2) for rows in (16, 32)),
)

MATRIX: dict[str, Choices] = {
    "sm_80": Choices(
        products=(
            Tiling(128, 256, 64, (2, 4), 2, group=8),
            Tiling(128, 128, 32, (2, 2), 4, resident=2, group=8),
            Tiling(64, 128, 64, (2, 2), 3, resident=2),
            Tiling(64, 64, 64, (2, 2), 4, resident=2),
        ),
        chains=(Tiling(128, 64, 64, (4, 1)), Tiling(128, 128, 32, (4, 1)), Tiling(64, 256, 32, (4, 1))),
        short_chains=_SHORT_CHAINS,
        busy_chains=(Tiling(128, 128, 64, (8, 1)),),
        unpacking=(
            *(Tiling(rows, 256, 128, (1, 4), 3, resident=2) for rows in (8, 16)),
            *(Tiling(rows, 128, 256, (1, 4), resident=4) for rows in (8, 16, 32)),
        ),
        flat_products=tuple(
            Tiling(rows, columns, step, (1, 4), 4, resident=2)
            for rows in (8, 16, 32)
            for columns, step in ((128, 64), (64, 128))
        ),
    ),
    "sm_90": Choices(
        products=(
            replace(_SPECIALISED, columns=256, unroll=2, cluster=2),
            replace(_SPECIALISED, columns=192, cluster=2, deep=True),
            replace(_SPECIALISED, warps=(4, 1), depth=5, tile_ping_pong=True, cluster=2),
            replace(_SPECIALISED, depth=6, deep=True),
            _SPECIALISED,
            replace(_DEEP, rows=128, columns=96, warps=(8, 1), depth=7),
            _DEEP,
            Tiling(64, 128, 64, (4, 1), 4, resident=2),
            replace(_DEEP, columns=64, step=128, depth=6),
            Tiling(64, 64, 64, (4, 1), 4, resident=2),
            replace(_DEEP, columns=32, step=128),
        ),
        flat_products=tuple(
            replace(_DEEP, rows=rows, columns=columns, step=step, warps=(1, 4), depth=depth, group=None)
            for rows, depth in ((8, 12), (16, 10), (32, 8))
            for columns, step in ((128, 64), (64, 128))
        ),
        unpacking=tuple(
            replace(_SPECIALISED, rows=rows, columns=256, step=256, warps=(1, 8), group=None, stream_k=True)
            for rows in (8, 16, 32, 64)
        ),
        chains=(
            replace(_OVERLAPPED, rows=192, columns=64, step=112, warps=(12, 1)),
            _OVERLAPPED,
            replace(_OVERLAPPED, columns=256, step=64),
        ),
        wide_chains=(
            Tiling(128, 256, 32, (8, 1), deep=True, warp_specialised=True),
            Tiling(64, 256, 32, (4, 1), 4, deep=True, warp_specialised=True),
        ),
        short_chains=_SHORT_CHAINS,
    ),
    "gfx90a": _AMD,
    "gfx942": _AMD,
}

# Without the tensor cores, on any target.
SCALAR_PRODUCTS = (
    Tiling(256, 128, 8, depth=4, threads=512, deep=True, group=8),  # 16 warps hide each other's waits
    Tiling(128, 128, 16, resident=2),
    Tiling(64, 64, 16, resident=2),
    Tiling(16, 64, 32, resident=4),
)
SCALAR_CHAINS = (Tiling(1, 256, 64, resident=3), Tiling(32, 128, 32), Tiling(16, 64, 16, depth=1))  # first: no rows
LAST_RESORT = Tiling(64, 64, 16, depth=1)  # when shared memory suffices for nothing else

LONGEST_WHOLE_AXIS = 256  # of a product: a longer one is tiled
SHORTEST_SPLIT, SHORTEST_PIECE = 2048, 512  # of a product's sum that is split over blocks
SHORTEST_DEEP_SUM = 512  # a shorter one would not fill a deep pipeline
FEWEST_STREAMED_WEIGHTS = 1 << 20
TALLEST_SPLIT = 256  # rows of a chain whose sum may be split
RESIDENT_BLOCKS = 4  # on an SM, for work that only moves memory

TILE_BYTES = 16 * 1024  # of the widest tensor, in a block that only moves memory: four loads a thread
SHORTEST_RUN_BYTES = 256  # adjacent in memory
REUSE = 32  # uses of a broadcast element by the block that loads it: then it adds about 3% to the bytes
TRANSPOSE_SIDE = 64
LONGEST_HELD_ROW, LARGEST_HELD_BYTES = 32 * 1024, 128 * 1024  # in one block's registers
LONGEST_SERIAL_WORK = 64 * 1024  # elements for one block, while other SMs have none
LARGEST_PRIVATE_TILE = 64 * 1024  # elements; a fusion that needs more is cut

SLOW_FUNCTIONS = ("exp", "exp2", "log", "tanh", "erf", "sin", "cos", "sigmoid", "gelu", "gelu_tanh")
INLINED_OPERATIONS = 100  # in one statement
UNKNOWN_LENGTH, UNKNOWN_FEATURES = 4096, 128  # assumed until the sizes are known
