"""A checked kernel: its signature, and its statements as mathematics."""

from dataclasses import dataclass, field
from functools import cached_property

from xform.errors import Position
from xform.ir.expr import Axis, Expr
from xform.ir.index import Index


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str  # how it is stored; an intermediate has its expression's arithmetic type
    shape: tuple[Index, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # tensor, scalar or size
    dtype: str
    shape: tuple[Index, ...] = ()
    position: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Definition:
    """name[axes] = value, rounded to the tensor's type. A shape statement is its equivalent index statement.

    No axis shares its name with a size, or with an axis that is bound around it.
    """

    name: str
    axes: tuple[Axis, ...]
    value: Expr
    form: str = "index"  # or slice, pad, concat, reshape
    position: Position | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Requirement:
    """What must hold of the sizes at a call. It holds trivially where one of its axes is empty.

    `kind` is equal (a == b), nonnegative (a >= 0), nonzero (a != 0) or within (0 <= a < b).
    """

    kind: str
    values: tuple[Index, ...]
    fault: str  # the start of the message when it fails
    position: Position
    axes: tuple[Axis, ...] = ()


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    outputs: tuple[str, ...]
    sizes: tuple[str, ...]
    tensors: tuple[Tensor, ...]  # inputs, intermediates and outputs
    definitions: tuple[Definition, ...]
    position: Position | None = field(default=None, compare=False)
    requirements: tuple[Requirement, ...] = field(
        default=(), compare=False, repr=False
    )  # each may rely on those before

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name]

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors}
