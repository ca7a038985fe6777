"""Decides whether an index expression takes a value in some interval, without visiting every point.

Intervals and proofs settle most of the space. The rest is halved, or split by remainders, until it is small enough
to enumerate.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from xform.ir import index as ix
from xform.ir.index import Index, Interval

Box = dict[str, range]
_ENUMERATED_POINTS = 1 << 16
_BOXES = 400
_LONGEST_PERIOD = 64


class Undecided(Exception):
    """The search ran out of its budget."""


def find_point(
    index: Index, sizes: Mapping[str, int], extents: Mapping[str, int], wanted: Interval
) -> dict[str, int] | None:
    """Values for its indices that put `index` within `wanted`, or None if there are none. No extent is zero."""
    whole = {name: range(extent) for name, extent in extents.items() if name in index.names}
    try:
        return _search(index, sizes, whole, wanted, _halves)
    except Undecided:
        return _search(index, sizes, whole, wanted, _residues)


def _search(
    index: Index, sizes: Mapping[str, int], whole: Box, wanted: Interval, split: Callable[[Index, Box], Iterator[Box]]
) -> dict[str, int] | None:
    low, high = wanted
    waiting = [whole]
    for _ in range(_BOXES):
        box = waiting.pop()
        for corner in itertools.islice(itertools.product(*({r[0], r[-1]} for r in box.values())), 16):
            point = dict(zip(box, corner, strict=True))
            if low <= index.evaluate({**sizes, **point}) <= high:
                return point
        counters = {
            name: ix.counter(name, _length(r)) * r.step + r.start if r[0] != r[-1] else r[0] for name, r in box.items()
        }
        local = index.substitute({**sizes, **counters})
        if not _avoids(local, wanted):
            box = {name: r if name in local.names else r[:1] for name, r in box.items()}
            if math.prod(map(_length, box.values())) > _ENUMERATED_POINTS:
                waiting.extend(split(local, box))
            elif (found := _enumerate(local, box, wanted)) is not None:
                return found
        if not waiting:
            return None
    raise Undecided


def _length(values: range) -> int:
    return (values[-1] - values[0]) // values.step + 1


def _avoids(index: Index, wanted: Interval) -> bool:
    low, high = wanted
    above = high != math.inf and ix.nonnegative(index - int(high) - 1)
    return above or (low != -math.inf and ix.nonnegative(int(low) - 1 - index))


def _halves(index: Index, box: Box) -> Iterator[Box]:
    name = max(box, key=lambda name: _length(box[name]))
    middle = _length(box[name]) // 2
    return ({**box, name: half} for half in (box[name][:middle], box[name][middle:]))


def _residues(index: Index, box: Box) -> Iterator[Box]:
    """Fix an index's remainder by a small divisor, which then simplifies away."""
    for atom in index.all_atoms():
        period = atom.args[1].value if atom.kind in ("div", "mod") else None
        if period and 1 < period <= _LONGEST_PERIOD:
            for name in sorted({inner.name for inner in atom.args[0].atoms() if inner.kind == "var"}):
                if _length(box[name]) > period:
                    return ({**box, name: box[name][start::period]} for start in range(period))
    return _halves(index, box)


def _enumerate(index: Index, box: Box, wanted: Interval) -> dict[str, int] | None:
    """`index` is over counters from 0, one for each range of the box."""
    import numpy as np

    from xform.ir.meaning import index_array

    parts = [index, *(arg for atom in index.all_atoms() if atom.kind != "var" for arg in atom.args)]
    fits = all(abs(end) < 2**56 for part in parts for term in part.terms for end in ix.term_interval(*term))
    grids = np.indices([_length(r) for r in box.values()], sparse=True)
    values = index_array(index, {name: g if fits else g.astype(object) for name, g in zip(box, grids, strict=True)})
    hits = np.argwhere((values >= wanted[0]) & (values <= wanted[1]))
    return {name: r[int(place)] for (name, r), place in zip(box.items(), hits[0], strict=True)} if len(hits) else None
