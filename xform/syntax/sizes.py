"""A call's sizes: taken from its arguments, and held against what the kernel requires."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral

from xform.errors import XformError, suggest
from xform.ir.index import Index
from xform.ir.kernel import Kernel, Requirement
from xform.syntax import limits
from xform.syntax.search import Undecided, find_point


def bind_sizes(kernel: Kernel, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, int]) -> dict[str, int]:
    """Every size, from the shapes of any of the input tensors and from values given by name."""
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    for name, value in given.items():
        if name not in kernel.sizes:
            raise XformError(f"{kernel.name} has no size '{name}'; {suggest(name, kernel.sizes)}", kernel.position)
        sizes[name], origins[name] = _valid_size(kernel, name, value), "as given"
    passed = [p for p in kernel.parameters if p.kind == "tensor" and p.name in shapes]
    for parameter in passed:
        shape = shapes[parameter.name]
        if len(shape) != len(parameter.shape):
            raise XformError(
                f"{parameter.name} must have rank {len(parameter.shape)}, [{', '.join(map(str, parameter.shape))}],"
                f" but has shape {tuple(shape)}",
                parameter.position,
            )
        for axis, (extent, length) in enumerate(zip(parameter.shape, shape, strict=True)):
            if (size := extent.name) is not None:
                origin = f"in axis {axis} of {parameter.name}"
                if sizes.setdefault(size, int(length)) != length:
                    raise XformError(
                        f"the size {size} is {sizes[size]} {origins[size]}, but {length} {origin}", parameter.position
                    )
                origins.setdefault(size, origin)
    _check_complete(kernel, sizes)
    for parameter in passed:
        for axis, (extent, length) in enumerate(zip(parameter.shape, shapes[parameter.name], strict=True)):
            if extent.evaluate(sizes) != length:
                raise XformError(
                    f"axis {axis} of {parameter.name} must be {_valued(extent, sizes)}, but is {length}",
                    parameter.position,
                )
    return {name: sizes[name] for name in kernel.sizes}


def check_sizes(kernel: Kernel, sizes: Mapping[str, int]) -> None:
    """Refuse sizes at which the kernel has no meaning."""
    _check_complete(kernel, sizes)
    sizes = {name: _valid_size(kernel, name, sizes[name]) for name in kernel.sizes}
    for requirement in kernel.requirements:
        check_requirement(requirement, sizes)
    for tensor in kernel.tensors:
        shape = tuple(extent.evaluate(sizes) for extent in tensor.shape)
        if math.prod(filter(None, shape)) >= limits.INTEGER:
            raise XformError(
                f"{tensor.name} would have shape {shape}, past the limit of 2**63 elements", kernel.position
            )


def check_requirement(requirement: Requirement, sizes: Mapping[str, int]) -> None:
    extents = {axis.name: axis.extent.evaluate(sizes) for axis in requirement.axes}
    if not all(extents.values()):
        return
    if any(extent >= limits.INTEGER for extent in extents.values()):
        raise XformError("a range here is past the limit of a 64-bit integer", requirement.position)
    try:
        detail = _violation(requirement, sizes, extents)
    except Undecided:
        detail = "it is past the limit of what can be checked before a launch; simplify it"
    if detail:
        names = sorted({name for value in requirement.values for name in value.names if name in sizes})
        context = (
            f" (with {_assignments(names, sizes)})"
            if any(not v.is_simple for v in requirement.values) and names
            else ""
        )
        raise XformError(f"{requirement.fault}: {detail}{context}", requirement.position)


def _violation(requirement: Requirement, sizes: Mapping[str, int], extents: dict[str, int]) -> str | None:
    first, last = requirement.values[0], requirement.values[-1]
    if requirement.kind == "equal":
        differ = first.evaluate(sizes) != last.evaluate(sizes)
        return f"{_valued(first, sizes)} against {_valued(last, sizes)}" if differ else None
    forbidden: list[tuple[float, float]] = [(0, 0) if requirement.kind == "nonzero" else (-math.inf, -1)]
    if requirement.kind == "within":
        forbidden.append((last.evaluate(sizes), math.inf))
    for values in forbidden:
        if (point := find_point(first, sizes, extents, values)) is not None:
            where = f" at {_assignments(point, point)}" if point else ""
            found = f"{first.name if first.name in sizes else 'it'} is {first.evaluate({**sizes, **point})}{where}"
            if requirement.kind == "within":
                return f"{found}, and the extent is {last.evaluate(sizes)}"
            return found
    return None


def _check_complete(kernel: Kernel, sizes: Mapping[str, int]) -> None:
    if missing := [name for name in kernel.sizes if name not in sizes]:
        raise XformError(
            f"{kernel.name} needs a value for the size{'s' * (len(missing) > 1)} {', '.join(missing)}", kernel.position
        )


def _valid_size(kernel: Kernel, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < limits.INTEGER:
        raise XformError(f"the size {name} must be an integer from 0 to 2**63 - 1, not {value!r}", kernel.position)
    return int(value)


def _valued(index: Index, sizes: Mapping[str, int]) -> str:
    return str(index) if index.value is not None else f"{index} = {index.evaluate(sizes)}"


def _assignments(names: Iterable[str], values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {values[name]}" for name in names)
