"""Scalar expressions. Each has an arithmetic type (f32, f64, i64 or bool), and every conversion is a `Cast`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from xform.errors import Position
from xform.ir import index as ix
from xform.ir.dtypes import widened
from xform.ir.index import Index

ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**"}
ARITHMETIC |= {"bit_and": "&", "bit_or": "|", "bit_xor": "^", "shift_left": "<<", "shift_right": ">>"}
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
LOGIC = ("and", "or", "not")
FUNCTIONS = (
    *("exp", "exp2", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "abs", "floor", "round"),
    *("sigmoid", "relu", "gelu", "gelu_tanh", "log1p", "expm1", "ceil", "silu"),
)
# The other operations are neg, maximum, minimum and where.

REDUCTIONS = ("sum", "max", "min", "prod", "argmax", "argmin")
SCANS = ("cumsum", "scan")
COMPOSITES = ("softmax", "logsumexp", "mean", "variance")
KEEPING_AXES = ("softmax", *SCANS)
PLACES = ("argmax", "argmin", "topk")  # these give a term's place, counted in row-major order


@dataclass(frozen=True)
class Axis:
    """An index that runs from 0 to extent - 1."""

    name: str
    extent: Index

    @property
    def var(self) -> Index:
        return ix.counter(self.name, self.extent)


class Expr:
    """Base of the expression nodes."""

    dtype: str

    def children(self) -> tuple[Expr, ...]:
        return ()

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return self

    def indices(self) -> tuple[Index, ...]:
        return ()

    def with_indices(self, indices: tuple[Index, ...]) -> Expr:
        return self

    def walk(self) -> Iterator[Expr]:
        """Every node, parents first, with those that subscripts read."""
        yield self
        for index in self.indices():
            for atom in index.all_atoms() if index.mentions_data else ():
                if atom.kind == "data":
                    yield from atom.payload.walk()
        for child in self.children():
            yield from child.walk()

    def reads(self) -> list[Read]:
        return [node for node in self.walk() if isinstance(node, Read)]

    def rewrite(self, rule: Callable[[Expr], Expr]) -> Expr:
        """Apply `rule` to every node, children first, inside subscripts too."""
        node = self.with_children(tuple(child.rewrite(rule) for child in self.children()))
        return rule(node.with_indices(tuple(rewrite_data(index, rule) for index in node.indices())))

    def substitute(self, values: Mapping[str, Index | int]) -> Expr:
        """Replace index variables and sizes by name, all at once."""
        node = self.with_children(tuple(child.substitute(values) for child in self.children()))
        return node.with_indices(tuple(index.substitute(values) for index in node.indices()))

    def variables(self) -> frozenset[str]:
        """The names of its free index variables and sizes."""
        return frozenset().union(*(i.names for i in self.indices()), *(c.variables() for c in self.children()))

    def __str__(self) -> str:
        return Printer().text(self)


@dataclass(frozen=True)
class Const(Expr):
    value: float | int | bool
    dtype: str
    sign: float = field(init=False, repr=False)  # so that 0.0 and -0.0 differ

    def __post_init__(self) -> None:
        object.__setattr__(self, "sign", math.copysign(1, self.value) if self.value == 0 else 0)


@dataclass(frozen=True)
class Scalar(Expr):
    """A scalar argument of the kernel, widened."""

    name: str
    dtype: str


@dataclass(frozen=True)
class IndexValue(Expr):
    """Indices and sizes used as a number."""

    index: Index
    dtype: str = "i64"

    def indices(self) -> tuple[Index, ...]:
        return (self.index,)

    def with_indices(self, indices: tuple[Index, ...]) -> Expr:
        return IndexValue(indices[0])


@dataclass(frozen=True)
class Read(Expr):
    """An element of a tensor, widened. It is 0 where any subscript is out of range."""

    tensor: str
    subscripts: tuple[Index, ...]
    dtype: str
    position: Position | None = field(default=None, compare=False, repr=False)

    def indices(self) -> tuple[Index, ...]:
        return self.subscripts

    def with_indices(self, indices: tuple[Index, ...]) -> Expr:
        return Read(self.tensor, indices, self.dtype, self.position)

    def subscript_reads(self) -> list[Read]:
        return self.reads()[1:]


@dataclass(frozen=True)
class Cast(Expr):
    """Round to any storage type, then widen again."""

    value: Expr
    to: str

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return widened(self.to)

    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Cast(children[0], self.to)


@dataclass(frozen=True)
class Op(Expr):
    """An operation on operands of one type (but for the condition of `where`)."""

    name: str
    args: tuple[Expr, ...]
    dtype: str

    def children(self) -> tuple[Expr, ...]:
        return self.args

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Op(self.name, children, self.dtype)


@dataclass(frozen=True)
class Reduce(Expr):
    """A reduction, a composite or a scan. It binds its axes, but those of a softmax or a scan stay free outside it."""

    name: str
    axes: tuple[Axis, ...]
    body: Expr
    operand: Expr | None = None  # the gate of a scan, or the rank whose place topk gives, where 0 is the largest

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return "i64" if self.name in PLACES else self.body.dtype

    @property
    def keeps_axes(self) -> bool:
        return self.name in KEEPING_AXES

    def children(self) -> tuple[Expr, ...]:
        return (self.body,) if self.operand is None else (self.body, self.operand)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Reduce(self.name, self.axes, *children)

    def substitute(self, values: Mapping[str, Index | int]) -> Expr:
        """Its own axes are left alone; the caller keeps their names out of the new values."""
        outer = {name: value for name, value in values.items() if all(axis.name != name for axis in self.axes)}
        axes = tuple(Axis(axis.name, axis.extent.substitute(outer)) for axis in self.axes)
        return Reduce(self.name, axes, *(child.substitute(outer) for child in self.children()))

    def variables(self) -> frozenset[str]:
        own = {axis.name for axis in self.axes}
        inner = super().variables().union(*(axis.extent.names for axis in self.axes))
        return inner | own if self.keeps_axes else inner - own


def rewrite_data(index: Index, rule: Callable[[Expr], Expr]) -> Index:
    """Rewrite the expressions that an index reads from data."""

    def replaced(atom: ix.Atom) -> Index | None:
        if atom.kind == "data":
            return as_index(atom.payload.rewrite(rule))
        if not ix.of(atom).mentions_data:
            return None
        args = [None if arg is None else rewrite_data(arg, rule) for arg in atom.args]
        return ix.var(atom.name, *args) if atom.kind == "var" else ix.apply(atom.kind, *args)  # type: ignore[arg-type]

    return index.rebuild(replaced) if index.mentions_data else index


def as_index(value: Expr) -> Index:
    """An integer expression as an index."""
    match value:
        case IndexValue(index):
            return index
        case Const(number):
            return ix.const(int(number))
        case Op("add" | "sub" as name, (a, b)):
            return as_index(a) + as_index(b) * (1 if name == "add" else -1)
        case Op("mul", (a, b)):
            return as_index(a) * as_index(b)
        case Op("neg", (a,)):
            return -as_index(a)
    return ix.data(value)


def op(name: str, *args: Expr) -> Expr:
    """An operation, with its type worked out."""
    return Op(name, args, "bool" if name in COMPARISONS or name in LOGIC else args[-1].dtype)


def convert(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else Cast(value, dtype)


def all_nonnegative(guards: tuple[Index, ...] | list[Index]) -> Expr:
    """The condition that every guard is >= 0."""
    tests = [op("ge", IndexValue(guard), IndexValue(ix.const(0))) for guard in guards]
    condition = tests[0] if tests else Const(True, "bool")
    for test in tests[1:]:
        condition = op("and", condition, test)
    return condition


def holds_a_reduction(value: Expr) -> bool:
    """Such a value cannot be a part of an index, nor move to another statement's axes."""
    return isinstance(value, Reduce) or any(map(holds_a_reduction, value.children()))


def as_guards(condition: Expr, holds: bool = True) -> tuple[list[Index], bool]:
    """Indices that are all >= 0 wherever the condition equals `holds`, and whether the converse is true too."""
    match condition:
        case Const(value):
            return ([] if bool(value) == holds else [ix.const(-1)]), True
        case Op("not", (inner,)):
            return as_guards(inner, not holds)
        case Op("and" | "or" as name, (a, b)) if (name == "and") == holds:
            (left, left_exact), (right, right_exact) = as_guards(a, holds), as_guards(b, holds)
            return left + right, left_exact and right_exact
        case Op(name, (a, b)) if name in COMPARISONS and a.dtype == "i64" and not holds_a_reduction(condition):
            gap = as_index(a) - as_index(b)
            if not holds:
                name = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}[name]
            if name != "ne":
                return {"lt": [-gap - 1], "le": [-gap], "gt": [gap - 1], "ge": [gap], "eq": [gap, -gap]}[name], True
    return [], False


BINDING = {
    **{"or": 1, "and": 2, "not": 3, **dict.fromkeys(COMPARISONS, 4)},
    **{"bit_or": 5, "bit_xor": 6, "bit_and": 7, "shift_left": 8, "shift_right": 8, "add": 9, "sub": 9},
    **{"mul": 10, "div": 10, "floordiv": 10, "mod": 10, "neg": 11, "pow": 12},
}
ATOM = 13


class Printer:
    """Writes expressions for people to read. A subclass may spell the parts otherwise, and keep the parentheses."""

    def text(self, node: Expr, outer: int = 0) -> str:
        """In parentheses if it binds less tightly than `outer`."""
        own = ATOM
        match node:
            case Const(value):
                text = str(value).lower()
                own = BINDING["neg"] if text.startswith("-") else ATOM
            case Scalar(name):
                text = name
            case IndexValue(index):
                text, own = self.index(index), ATOM if self.is_atom(index) else BINDING["add"]
            case Read(tensor, subscripts):
                text = subscripted(tensor, map(self.index, subscripts))
            case Cast(value, to):
                if self.hides(node):
                    return self.text(value, outer)
                text = f"{to}({self.text(value)})"
            case Reduce(name, axes):
                names = ", ".join(self.reduced(axis, node) for axis in axes)
                operands = ", ".join(map(self.text, reversed(node.children())))
                text = f"{name}({names if len(axes) == 1 else f'({names})'}, {operands})"
            case Op("neg" | "not" as name, (a,)):
                own = BINDING[name]
                text = ("-" if name == "neg" else "not ") + self.text(a, own)
            case Op(name, (_, _)) if name in BINDING:
                (a, b), own = self.operands(node), BINDING[name]
                sign = ARITHMETIC.get(name) or COMPARISONS.get(name, name)
                text = f"{self.text(a, own + (name == 'pow' or name in COMPARISONS))} {sign} {self.text(b, own + 1)}"
            case Op(name):
                text = f"{name}({', '.join(map(self.text, self.operands(node)))})"
            case _:
                text = repr(node)
        return f"({text})" if own < outer else text

    def index(self, index: Index) -> str:
        return str(index)

    def is_atom(self, index: Index) -> bool:
        return index.is_simple

    def hides(self, cast: Cast) -> bool:
        return cast.value.dtype == "i64" and cast.to in ("f32", "f64")

    def reduced(self, axis: Axis, node: Reduce) -> str:
        return f"{axis.name} < {axis.extent}"

    def operands(self, node: Op) -> Sequence[Expr]:
        return node.args


def subscripted(name: str, subscripts: Iterable[str]) -> str:
    listed = ", ".join(subscripts)
    return f"{name}[{listed}]" if listed else name
