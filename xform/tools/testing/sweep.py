"""The sizes at which a schedule is most likely to break: around each tile's edge, and around each pipeline's depth."""

import bisect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from xform.api import CompiledKernel
from xform.errors import XformError
from xform.ir.expand import form_of
from xform.ir.index import Index
from xform.ir.program import Loop, Program
from xform.tools.selection import with_settings
from xform.tools.testing.cases import Case

_LARGEST_SIZE = 1 << 26


def swept(case: Case) -> list[Case]:
    """One size changes at a time. Sizes that the kernel or the target refuses are left out."""
    problem, cases = case.problem, []
    compiled = CompiledKernel(problem.kernel, case.schedule.steps, case.target, "numpy")
    for name, value in sorted(set(_edges(compiled.history(problem.sizes).program, problem.sizes))):
        other = with_settings(problem, {name: value})
        with suppress(XformError):
            if value != problem.sizes[name] and compiled.plan(other.sizes):
                cases.append(replace(case, problem=other))
    return cases


def _edges(program: Program, sizes: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    for statement in program.statements.values():
        form = form_of(statement)
        extents = {axis.name: axis.extent for axis in (*form.axes, *form.reduced)}
        for loop in statement.loops:
            extent = extents[loop.axis]
            for length in _lengths(loop, loop.size.evaluate(sizes)):
                for name in extent.names & sizes.keys():
                    yield from ((name, value) for value in _giving(extent, length, name, sizes))


def _lengths(loop: Loop, tile: int) -> set[int]:
    stages = loop.marks.depth + bool(loop.marks.modulo)
    trips = {*range(1, stages + 2), loop.marks.cluster, loop.marks.unroll or 1}
    return {1, *(count * tile + more for count in trips for more in (-1, 0, 1))} - {0}


def _giving(extent: Index, length: int, name: str, sizes: Mapping[str, int]) -> list[int]:
    """The value of a size at which an extent that grows with it is `length`, or those on either side."""

    def extent_at(value: int) -> int:
        return extent.evaluate({**sizes, name: value})

    with suppress(ZeroDivisionError):
        value = bisect.bisect_left(range(_LARGEST_SIZE), length, 1, key=extent_at)
        if value < _LARGEST_SIZE:
            return [value] if extent_at(value) == length or value == 1 else [value - 1, value]
    return []
