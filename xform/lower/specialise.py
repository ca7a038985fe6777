"""Decide which sizes are compiled in, and what is assumed of the others."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from xform.integers import ceildiv
from xform.ir import index as ix
from xform.ir.dtypes import FP8, INT8
from xform.ir.index import Index
from xform.ir.nest import Assign, Buffer, For, Launch, Nest, Node, assigns, walk
from xform.ir.views import is_stride

LARGEST_FIXED = 1 << 18  # no tile is longer, so a longer axis is looped over in any case
_NARROW, _WIDE = 1 << 24, 1 << 62  # narrow sizes leave room for 32-bit coordinates
_ALIGNMENT = 8  # elements: 16 bytes of a 16-bit type
_LONGEST_GROUP = 256  # of terms that share one element of another tensor, such as a scale
_INTEGER_TERMS = (1 << 15, 1 << 16, 31 << 12)  # products that surely fit i32: of two u8, of u8 and i8, and of two i8


@dataclass(frozen=True)
class SizeClass:
    name: str
    fixed: int | None
    multiple: int = 1
    limit: int = _NARROW
    least: int = 1

    @property
    def argument(self) -> Index:
        """The variable that a kernel receives."""
        name = self.name if self.multiple == 1 else f"{self.name}/{self.multiple}"
        return ix.var(name, ceildiv(self.least, self.multiple), self.limit // self.multiple)

    @property
    def value(self) -> Index:
        return self.argument * self.multiple if self.fixed is None else ix.const(self.fixed)


def classify(nest: Nest, sizes: Mapping[str, int]) -> tuple[SizeClass, ...]:
    (whole, innermost, pieces), integer_sums = _uses(nest), _integer_sums(nest)

    def classed(name: str, value: int) -> SizeClass:
        if not 0 < value <= _WIDE or (name in whole and value <= LARGEST_FIXED):
            return SizeClass(name, value)
        multiple = math.gcd(value, _alignment(nest, name)) if name in innermost else 1
        least, limit = 1, _NARROW if value <= _NARROW else _WIDE
        if name in integer_sums:
            limit = min([limit, *(terms for terms in _INTEGER_TERMS if value <= terms)])
        for piece in pieces.get(name, ()):
            # One binary serves every length that has this number of pieces.
            before = (value - 1) // piece * piece
            least, limit = max(least, before + 1), min(limit, before + piece)
        return SizeClass(name, None, multiple, limit, least)

    return tuple(classed(name, sizes[name]) for name in nest.kernel.sizes)


def _alignment(nest: Nest, name: str) -> int:
    """The multiple of a size beyond which its rows are no better aligned."""
    rows = (
        b for b in nest.buffers for row in (*b.shape[-1:], *(b.view.strides if b.view else ())) if name in row.names
    )
    elements = _ALIGNMENT * (1 + any(buffer.dtype in FP8 + INT8 for buffer in rows))
    return elements * math.gcd(_row_divisor(nest, name), _LONGEST_GROUP)


@lru_cache(maxsize=64)
def _integer_sums(nest: Nest) -> set[str]:
    """The sizes that say how long a loop around a product of 8-bit integers is."""
    loops = (node for launch in nest.launches for node in walk(launch.body) if isinstance(node, For))
    summing = (loop for loop in loops if any(a.matrix and a.matrix.dtype in INT8 for a in assigns(loop.body)))
    return {name for loop in summing for name in loop.stop.names}


def _row_divisor(nest: Nest, name: str) -> int:
    """Rows of D // 2 elements are aligned only where D is aligned twice as well.

    An outer dimension of D // 128 counts too, since steps that hold whole groups need no masks.
    """
    atoms = [atom for buffer in nest.buffers for extent in buffer.shape[-1:] for atom in extent.atoms()]
    outer = (atom for buffer in nest.buffers for extent in buffer.shape[:-1] for atom in extent.atoms())
    atoms += [atom for atom in outer if atom.kind == "div" and atom.args[0].name == name]
    return math.lcm(*(atom.args[1].value or 1 for atom in atoms if atom.kind == "div" and name in atom.names))


def specialised(nest: Nest, classes: tuple[SizeClass, ...]) -> Nest:
    values = {size.name: size.value for size in classes}
    return replace(
        nest,
        buffers=_buffers(nest.buffers, values),
        launches=tuple(substituted(launch, values) for launch in nest.launches),
    )


def substituted(launch: Launch, values: Mapping[str, Index]) -> Launch:
    def node(old: Node) -> Node:
        if isinstance(old, Assign):
            return old.substitute(values)
        start, stop = old.start.substitute(values), old.stop.substitute(values)
        return replace(
            old, start=start, stop=stop, body=tuple(map(node, old.body)), buffers=_buffers(old.buffers, values)
        )

    return replace(
        launch,
        grid=tuple(replace(loop, extent=loop.extent.substitute(values)) for loop in launch.grid),
        body=tuple(map(node, launch.body)),
        buffers=_buffers(launch.buffers, values),
        guards=tuple(guard.substitute(values) for guard in launch.guards),
    )


def of_sizes(index: Index, classes: tuple[SizeClass, ...]) -> Index:
    """An index of the kernel's arguments, in terms of the user's sizes again."""
    return index.substitute({str(c.argument.name): ix.size(c.name) // c.multiple for c in classes if c.fixed is None})


def private_buffers(launch: Launch) -> Iterator[Buffer]:
    yield from launch.buffers
    yield from (buffer for node in walk(launch.body) if isinstance(node, For) for buffer in node.buffers)


def _buffers(buffers: tuple[Buffer, ...], values: Mapping[str, Index]) -> tuple[Buffer, ...]:
    return tuple(
        replace(
            b, shape=tuple(extent.substitute(values) for extent in b.shape), view=b.view and b.view.substitute(values)
        )
        for b in buffers
    )


@lru_cache(maxsize=64)
def _uses(nest: Nest) -> tuple[set[str], set[str], dict[str, set[int]]]:
    """The sizes that tiles need whole or that subscripts divide by, those that alignment depends on, and
    those of which a tile needs only the number of pieces, with the pieces' lengths."""
    whole: set[str] = set()
    extents: set[Index] = set()
    innermost = {name for buffer in nest.buffers for extent in buffer.shape[-1:] for name in extent.names}
    strides = (stride for buffer in nest.buffers if buffer.view for stride in buffer.strides)
    innermost |= {name for stride in strides for name in stride.names if is_stride(name)}
    shapes = {buffer.name: buffer.shape for buffer in nest.buffers}
    for launch in nest.launches:
        extents.update(extent for buffer in private_buffers(launch) for extent in buffer.shape)
        for assign in assigns(launch.body):
            extents.update(axis.extent for axis in assign.axes)
            for access in (assign.target, *assign.value.reads()):
                innermost.update(name for subscript in access.subscripts[-1:] for name in subscript.names)
                if any(atom.kind == "mod" for subscript in access.subscripts[-1:] for atom in subscript.atoms()):
                    # Merged axes run on through several dimensions.
                    innermost.update(name for extent in shapes.get(access.tensor, ())[1:] for name in extent.names)
                for atom in (atom for subscript in access.subscripts for atom in subscript.all_atoms()):
                    if atom.kind in ("div", "mod"):
                        whole |= atom.args[1].names
                        whole |= atom.names if atom.names <= set(nest.kernel.sizes) else set()
    # Rows of D * 8 // 9 elements are aligned for no class of D, so only its value can show that they are.
    rows = (extent.atom for buffer in nest.buffers for extent in buffer.shape[-1:] if extent.atom is not None)
    whole.update(*(atom.names for atom in rows if atom.kind == "div" and ix.divisible(atom.args[0], _ALIGNMENT)))
    pieces: dict[str, set[int]] = {}
    for extent in extents:
        divisor = extent.atom.args[1].value if extent.atom is not None and extent.atom.kind == "div" else None
        counted = [name for name in extent.names if divisor and extent == ix.ceildiv(ix.size(name), divisor)]
        if counted and divisor:
            pieces.setdefault(counted[0], set()).add(divisor)
        else:
            whole |= extent.names
    return whole, innermost, pieces


def block_count(launch: Launch) -> Index:
    return ix.product(ix.maximum(loop.extent, 0) for loop in launch.grid)
