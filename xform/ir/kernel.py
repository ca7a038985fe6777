"""A checked kernel: its signature, and its statements as mathematics."""

from dataclasses import dataclass, field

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
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    outputs: tuple[str, ...]
    sizes: tuple[str, ...]
    tensors: tuple[Tensor, ...]  # inputs, intermediates and outputs
    definitions: tuple[Definition, ...]
    position: Position | None = field(default=None, compare=False)

    def tensor(self, name: str) -> Tensor:
        return next(tensor for tensor in self.tensors if tensor.name == name)
