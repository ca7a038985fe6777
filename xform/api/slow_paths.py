"""The ways in which a correct program can be many times slower than its author expects, each with its remedy."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from xform.api.compilation import Scheduled
from xform.errors import Position, SlowPathWarning, XformError, callers_level
from xform.ir.dtypes import DTYPES, HALVES
from xform.ir.expand import form_of
from xform.ir.expr import Const, Expr, Op, Read, Reduce
from xform.ir.form import Form, Part
from xform.ir.index import Index
from xform.ir.kernel import Kernel, Tensor
from xform.ir.nest import Buffer, Nest
from xform.ir.operands import exact_use, product_of
from xform.ir.precision import comes_from_bytes, exact_halves
from xform.ir.program import Program
from xform.resolve import resolve
from xform.steps.history import History
from xform.steps.registry import PRIMITIVES
from xform.steps.remedies import Steps, storage_remedy
from xform.targets import Target

_SMALLEST_SIDE = 16  # of a product that tensor cores would speed up
_FAR_LARGER, _SMALLEST_STORED = 4, 256 * 1024
_MASKING_SCORE, _LONGEST_TILE = -10_000, 256


@dataclass(frozen=True)
class SlowPath:
    message: str
    position: Position | None

    def __str__(self) -> str:
        return f"{self.position}: {self.message}" if self.position else self.message


def slow_paths(scheduled: Scheduled, target: Target, sizes: Mapping[str, int], by_auto: bool) -> Iterator[SlowPath]:
    """`by_auto`: where a product's types allow the tensor cores, leaving them out was the cost model's choice."""
    program, nest = scheduled.program, scheduled.nest
    for path, sides, needs_cast in _products_off_tensor_cores(program):
        lengths = (math.prod(extent.evaluate(sizes) for extent in side) for side in sides)
        if (needs_cast or not by_auto) and min(lengths) >= _SMALLEST_SIDE:
            yield path
    for launch in nest.launches:
        yield from (SlowPath(note, _position(program, statement)) for statement, note in launch.notes)
    yield from _finite_masks(program, sizes)
    yield from _large_intermediates(program, nest, target, sizes)


def copied_arguments(kernel: Kernel, names: Iterable[str], why: str) -> Iterator[SlowPath]:
    if names := list(names):
        position = next((p.position for p in kernel.parameters if p.name == names[0]), kernel.position)
        yield SlowPath(f"every call of {kernel.name} copies {', '.join(names)}, because {why}", position)


class Warner:
    """Says each thing once for a compiled kernel, whatever shapes and types it is called with."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, paths: Iterable[SlowPath]) -> None:
        for path in paths:
            if str(path) not in self._said:
                self._said.add(str(path))
                warnings.warn(str(path), SlowPathWarning, stacklevel=callers_level())


@lru_cache(maxsize=128)
def _products_off_tensor_cores(program: Program) -> list[tuple[SlowPath, list[list[Index]], bool]]:
    """Each with the extents of those of its sides that must be long, and whether a factor is too wide."""
    found, tensors = [], program.source.tensors
    for statement in program.statements.values():
        form = form_of(statement)
        for part in form.parts:
            if part.matrix or isinstance(product := product_of(form, part, tensors), str):
                continue
            factors = (product.first, product.second)
            summed = [axis.name for axis in form.reduced] if part.state else part.own
            # Unpacking bytes costs as much for one row of the other factor as for many.
            unpacked = [comes_from_bytes(factor, tensors) for factor in factors]
            axes = [product.rows] * (unpacked != [False, True]) + [product.columns] * (unpacked != [True, False])
            sides = [[form.every_axis[name].extent for name in side] for side in (*axes, summed)]
            if exact := exact_use(form, part, tensors):
                remedy = f"add 'tensorize {part.label}' to the schedule"
            elif not (remedy := _cast_remedy(program, form, part, factors)):
                continue
            message = f"the product in {statement.name} does not use the tensor cores; {remedy}"
            found.append((SlowPath(message, _position(program, statement.name)), sides, not exact))
    return found


def _cast_remedy(program: Program, form: Form, part: Part, factors: tuple[Expr, Expr]) -> str:
    """Nothing if the product is in f32 throughout, because its author then asked for that precision."""
    tensors = program.source.tensors
    exact = [exact_halves(factor, tensors) for factor in factors]
    read = {tensors[name].dtype for name in program.upstream(read.tensor for read in form.reads())}
    # Bytes are exact in both types, so they say nothing of the range needed. In doubt, bf16 has that of f32.
    hints = (frozenset().union(*(types for types in exact if len(types) == 1)), read)
    half = next((half for types in hints for half in reversed(HALVES) if half in types), "bf16" * any(exact))
    if not half:
        return ""
    wide = [factor for factor, types in zip(factors, exact, strict=True) if half not in types]
    rounding = f"'tensorize {part.label} operands={half}'"
    if form.parts_in(*wide):
        return f"a factor is not exact in {half}, so round it with {rounding}"
    casts = " and ".join(f"{half}({factor})" for factor in wide)
    return f"they need both factors in one narrow type, so write {casts}, or round with {rounding}"


def _finite_masks(program: Program, sizes: Mapping[str, int]) -> Iterator[SlowPath]:
    """Masks on the positions of an online softmax that would skip tiles if they gave -inf."""
    if not any(statement.online for statement in program.statements.values()):
        return
    definitions, found = program.source.definitions, {}
    for name, definition in definitions.items():
        for node in (node for node in definition.value.walk() if isinstance(node, Reduce) and node.name == "softmax"):
            owner, score = name, node.body
            if isinstance(score, Read) and score.tensor in definitions:
                owner, score = score.tensor, definitions[score.tensor].value
            match score:
                case Op("where", (test, _, Const(hidden)) | (test, Const(hidden), _)) if not test.reads():
                    is_long = any(axis.extent.evaluate(sizes) > _LONGEST_TILE for axis in node.axes)
                    if is_long and -math.inf < hidden <= _MASKING_SCORE:
                        found[owner] = f"the mask gives {hidden:g}, so it skips no tile; write -inf in its place"
    yield from (SlowPath(message, _position(program, owner)) for owner, message in found.items())


def _large_intermediates(program: Program, nest: Nest, target: Target, sizes: Mapping[str, int]) -> Iterator[SlowPath]:
    def size(tensor: Tensor | Buffer) -> int:
        return DTYPES[tensor.dtype].bytes * math.prod(max(extent.evaluate(sizes), 0) for extent in tensor.shape)

    kernel = program.kernel
    passed = {*kernel.results, *(parameter.name for parameter in kernel.parameters)}
    limit = max(_FAR_LARGER * sum(size(tensor) for tensor in kernel.tensors if tensor.name in passed), _SMALLEST_STORED)
    for buffer in nest.buffers:
        if buffer.name in program.statements and buffer.name not in passed and size(buffer) > limit:
            yield _stored(program, target, buffer)


@lru_cache(maxsize=128)
def _stored(program: Program, target: Target, buffer: Buffer) -> SlowPath:
    def attempt(steps: Steps) -> None:
        changed = History(PRIMITIVES, program, target).then_all(steps).program
        if any(other.name == buffer.name for other in resolve(changed).buffers):
            raise XformError("it is still stored")

    remedy = storage_remedy(program, buffer.name, attempt)
    remedy = f"to compute it where it is read, {remedy}" if remedy else "fuse it into a loop of each of its readers"
    message = (
        f"{buffer.name} is stored in global memory as {buffer.dtype}[{', '.join(map(str, buffer.shape))}], "
        f"which is far larger than all the arguments together; {remedy}"
    )
    return SlowPath(message, _position(program, buffer.name))


def _position(program: Program, statement: str) -> Position | None:
    definition = program.source.definitions.get(statement)
    return (definition and definition.position) or program.kernel.position
