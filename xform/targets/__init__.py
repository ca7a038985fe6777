"""Hardware as data."""

from dataclasses import dataclass

from xform.errors import Position, XformError, suggest


@dataclass(frozen=True)
class Target:
    name: str
    vendor: str  # nvidia or amd
    architecture: str  # as the vendor's compiler spells it
    lanes: int
    shared_bytes: int  # the most that one block may use
    registers: int  # the most that one thread may use
    register_file: int  # 32-bit registers that the threads of a block share
    processors: int  # of the usual card; only a guide for `auto`
    async_copy: bool = False  # cp.async
    tensor_copy: bool = False  # TMA, mbarriers and clusters
    max_threads: int = 1024


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "nvidia", "sm_80", 32, 163 * 1024, 255, 65536, 108, async_copy=True),
        Target("sm_90", "nvidia", "sm_90a", 32, 227 * 1024, 255, 65536, 132, async_copy=True, tensor_copy=True),
        Target("gfx90a", "amd", "gfx90a", 64, 64 * 1024, 512, 131072, 104),
        Target("gfx942", "amd", "gfx942", 64, 64 * 1024, 512, 131072, 304),
    )
}


def target_named(name: str, position: Position | None = None) -> Target:
    if name not in TARGETS:
        raise XformError(f"unknown target '{name}'; {suggest(str(name), TARGETS)}", position)
    return TARGETS[name]
