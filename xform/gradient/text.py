"""Writes derived statements in the language. The checker reads this text, so what is shown is what is compiled."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from xform.gradient.algebra import is_float
from xform.gradient.statements import holds_f64, joined_axis, sources
from xform.ir.dtypes import FLOATS, widened
from xform.ir.expr import ATOM, BINDING, Axis, Cast, Const, Expr, Op, Printer, Read, Reduce, Scalar, subscripted
from xform.ir.index import Atom, Index
from xform.ir.index_text import index_text as sum_text
from xform.ir.kernel import Definition, Parameter, Tensor
from xform.ir.names import unused

_KEEP_INTEGERS = {"abs", "relu", "floor", "ceil", "round", "where", "maximum", "minimum", *BINDING} - {"div"}
_WIDEST_LINE = 120


def kernel_text(
    name: str,
    parameters: Sequence[Parameter],
    outputs: Sequence[Tensor],
    tensors: Mapping[str, Tensor],
    definitions: Sequence[Definition],
) -> str:
    inputs, results = [_declared(p) for p in parameters], ", ".join(_declared(tensor) for tensor in outputs)
    heading = f"kernel {name}({', '.join(inputs)}) -> ({results}) {{"
    if len(heading) > _WIDEST_LINE:
        heading = f"kernel {name}(\n    {', '.join(inputs)},\n) -> ({results}) {{"
    writer = _Writer({**tensors, **{tensor.name: tensor for tensor in outputs}}, {t.name for t in outputs}, definitions)
    return "\n".join([heading, *(f"  {line}" for line in writer.lines()), "}\n"])


def _declared(entry: Parameter | Tensor) -> str:
    kind = entry.kind if isinstance(entry, Parameter) else "tensor" if entry.shape else "scalar"
    shape = f"[{', '.join(map(index_text, entry.shape))}]" if kind == "tensor" else ""
    return f"{entry.name}: {'size' if kind == 'size' else entry.dtype}{shape}"


class _ExactPrinter(Printer):
    """Its text parses back to the same expression."""

    def index(self, index: Index) -> str:
        return index_text(index)

    def is_atom(self, index: Index) -> bool:
        return index.is_simple or bool(index.atom and index.atom.kind in ("min", "max"))

    def hides(self, cast: Cast) -> bool:
        return False

    def operands(self, node: Op) -> list[Expr]:
        """With whole numbers left as integers where the checker would make them floats again."""
        plain = [_as_integer(arg) for arg in node.args]
        if node.name in _KEEP_INTEGERS and not any(map(is_float, plain)):
            first = int(node.name == "where")
            plain[first] = node.args[first]
        return plain


class _Writer(_ExactPrinter):
    def __init__(self, tensors: Mapping[str, Tensor], outputs: set[str], definitions: Sequence[Definition]) -> None:
        self.tensors, self.outputs, self.definitions = tensors, outputs, definitions
        # The checker makes an intermediate f64 if it reads any f64, whatever type it had in the forward kernel.
        self.wide = {name for name, tensor in tensors.items() if tensor.dtype == "f64"}
        for definition in definitions:
            is_real = tensors[definition.name].dtype in FLOATS and definition.name not in outputs
            if is_real and (holds_f64(definition.value) or not self.wide.isdisjoint(sources(definition))):
                self.wide.add(definition.name)

    def lines(self) -> Iterator[str]:
        readers = [source for definition in self.definitions for source in sources(definition)]
        plain = {d.name for d in self.definitions if d.form == "index" and not d.update} - self.outputs
        # Old values that only their update uses are written under its name, with no copy.
        merged = {
            d.old: d.name
            for d in self.definitions
            if d.update and d.old in plain and readers.count(d.old) == 1 and d.old not in sources(replace(d, old=None))
        }
        places = {d.name for d in self.definitions if d.form == "topk" and isinstance(d.value, Reduce)}
        tops = {
            sources(d)[-1]: d.name
            for d in self.definitions
            if d.form == "topk" and sources(d)[-1] in places and d.name not in places
        }
        for definition in self.definitions:
            name, value = definition.name, definition.value
            if definition.update:
                yield from self.update(definition, is_started=definition.old in merged)
            elif name in places:
                top = tops.get(name) or unused(f"{name}_values", self.tensors)
                yield f"{top}, {name} = topk({value.reads()[0].tensor}, {index_text(definition.axes[-1].extent)})"
            elif definition.form in ("pad", "concat", "reshape"):
                yield f"{name} = {self.shape_statement(definition)}"
            elif name not in tops.values():
                yield self.statement(merged.get(name, name), definition.axes, value)

    def statement(self, name: str, axes: Sequence[Axis], value: Expr) -> str:
        indices = [axis.name if name in self.outputs else self.binder(axis, value) for axis in axes]
        return f"{subscripted(name, indices)} = {self.whole(value, name in self.wide)}"

    def whole(self, value: Expr, wide: bool) -> str:
        """A statement is f64 only if it reads an f64 or has a cast to it."""
        names = (
            node.tensor if isinstance(node, Read) else node.name
            for node in value.walk()
            if isinstance(node, Read | Scalar)
        )
        needs_cast = is_float(value) and self.wide.isdisjoint(names) and (wide or holds_f64(value))
        return f"f64({self.text(value)})" if needs_cast else self.text(value)

    def update(self, definition: Definition, is_started: bool) -> Iterator[str]:
        name, update, tensor = definition.name, definition.update, self.tensors[definition.name]
        assert update
        dtype = widened(tensor.dtype)
        if not is_started and (definition.old or name not in self.outputs):
            taken = {*self.tensors, *(size for extent in tensor.shape for size in extent.names)}
            axes = [Axis(unused(f"i{place}", taken), extent) for place, extent in enumerate(tensor.shape)]
            zero = Const({"bool": False, "i64": 0}.get(dtype, 0.0), dtype)
            old = definition.old and Read(
                definition.old, tuple(axis.var for axis in axes), widened(self.tensors[definition.old].dtype)
            )
            yield self.statement(name, axes, old or zero)
        value = definition.value
        ranges = ", ".join(f"{axis.name} < {index_text(axis.extent)}" for axis in definition.axes)
        yield (
            f"{subscripted(name, map(index_text, update.subscripts))} {'+=' if update.accumulates else '='} "
            + self.whole(value, name in self.wide)
            + (f" for {ranges}" if ranges else "")
            + (f" if {self.text(update.condition)}" if update.condition else "")
        )

    def shape_statement(self, definition: Definition) -> str:
        value, reads = definition.value, definition.value.reads()
        if definition.form == "reshape":
            extents = ", ".join(index_text(axis.extent) for axis in definition.axes)
            return f"reshape({reads[0].tensor}, ({extents}{',' * (len(definition.axes) == 1)}))"
        if definition.form == "concat":
            return f"concat({', '.join(read.tensor for read in reads)}, axis={joined_axis(definition)})"
        source, entries = reads[0], [reads[0].tensor]
        for axis, subscript, extent in zip(
            definition.axes, source.subscripts, self.tensors[source.tensor].shape, strict=True
        ):
            before = axis.var - subscript
            entries.append(f"({index_text(before)}, {index_text(axis.extent - extent - before)})")
        if isinstance(value, Op) and value.args[2] != Const(0, value.dtype):
            entries.append(f"value={self.text(value.args[2])}")
        return f"pad({', '.join(entries)})"

    def binder(self, axis: Axis, body: Expr) -> str:
        """With no range where the checker would infer this one."""
        return (
            axis.name if set(self.extents(axis, body)) == {axis.extent} else f"{axis.name} < {index_text(axis.extent)}"
        )

    def extents(self, axis: Axis, node: Expr) -> Iterator[Index]:
        if isinstance(node, Read):
            shape = self.tensors[node.tensor].shape
            yield from (extent for at, extent in zip(node.subscripts, shape, strict=True) if at.name == axis.name)
        if not isinstance(node, Reduce) or axis.name in node.variables():
            loaded = [atom.payload for index in node.indices() for atom in index.all_atoms() if atom.kind == "data"]
            for inner in (*node.children(), *loaded):
                yield from self.extents(axis, inner)

    def reduced(self, axis: Axis, node: Reduce) -> str:
        return axis.name if node.keeps_axes else self.binder(axis, node.body)


def _as_integer(node: Expr) -> Expr:
    match node:
        case Cast(value, "f32" | "f64") if not is_float(value):
            return value
        case Const(float(value)) if (
            abs(value) < 2**24 and value == int(value) and (value or math.copysign(1, value) > 0)
        ):
            return Const(int(value), "i64")
    return node


def index_text(index: Index) -> str:
    return sum_text(index.terms, _atom_text)


def _atom_text(atom: Atom) -> str:
    if atom.kind in ("var", "data"):
        return atom.name or _ExactPrinter().text(atom.payload, ATOM)
    if atom.kind in ("min", "max"):
        return f"{atom.kind}imum({', '.join(map(index_text, atom.args))})"
    left, right = (index_text(arg) if arg.is_simple else f"({index_text(arg)})" for arg in atom.args)
    return f"{left} {'//' if atom.kind == 'div' else '%'} {right}"
