"""What modulo scheduling knows of each target. The figures are a model from the vendors' peak rates, not measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resource:
    units: int  # operations that it serves at once
    cycles: int  # that one instruction of one warp holds a unit; a matrix instruction has its own
    delay: int = 0  # ticks from an operation's last instruction to its result


def _table(valu: int, shared: int, global_delay: int) -> dict[str, Resource]:
    return {
        "global": Resource(2, 8, global_delay),
        "shared": Resource(1, shared, 1),
        "matrix": Resource(1, 1),
        "valu": Resource(1, valu),
        "shuffle": Resource(1, 8),
    }


RESOURCES = {
    "sm_80": _table(2, 8, 8),
    "sm_90": _table(1, 8, 8),
    "gfx90a": _table(4, 8, 8),
    "gfx942": _table(4, 8, 8),
}
TRANSCENDENTAL_COST = 4  # in ordinary instructions
