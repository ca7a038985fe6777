"""The names that a step can use at this point of a schedule."""

from dataclasses import dataclass

from xform.errors import Position, XformError, suggest
from xform.ir.expand import form_of
from xform.ir.program import Program, Statement
from xform.syntax import format_step
from xform.syntax.items import StepCall


@dataclass(frozen=True)
class Names:
    statements: tuple[str, ...]
    parts: tuple[str, ...]
    tensors: tuple[str, ...]
    loops: tuple[str, ...]
    axes: dict[str, tuple[str, ...]]  # by statement


def names_in(program: Program) -> Names:
    statements = program.statements
    parts = tuple(label for statement in statements.values() for label in part_names(statement))
    axes = {name: tuple(axis_names(statement)) for name, statement in statements.items()}
    return Names(tuple(statements), parts, tuple(listed(program, "tensor")), tuple(program.owners), axes)


def axis_names(statement: Statement) -> dict[str, str]:
    """Each axis as scripts spell it, with its name in the statement's form: an online softmax's is the reduced one."""
    form = form_of(statement)
    return {axis.name.rstrip("'"): axis.name for axis in (*form.axes, *form.reduced)}


def axis_named(statement: Statement, name: str, position: Position | None) -> str:
    """The name in the statement's form of an axis that a step names."""
    axes = axis_names(statement)
    if name in axes:
        return axes[name]
    fault = f"{statement.name} has no axis '{name}'"
    if any(name in change.old for change in statement.layout):
        fault += " since split-axis or merge-axes replaced it"
    elif any(axis.name.rstrip("'") == name for axis in form_of(statement).whole):
        fault = f"'{name}' belongs to a nested reduction of {statement.name}, which must be a statement of its own"
    raise XformError(f"{fault}; {suggest(name, axes)}", position)


def part_names(statement: Statement) -> list[str]:
    parts = form_of(statement).parts
    labels = [part.label for part in parts if part.label != statement.name]
    return [*labels, f"{statement.name}:final"] if parts else []


def listed(program: Program, kind: str) -> list[str]:
    if kind == "tensor":
        return [name for name, users in program.users.items() if users]
    if kind == "part":
        statements = program.statements.values()
        return [*program.statements, *(p for s in statements for p in part_names(s) if p.rpartition(":")[2].isdigit())]
    return [*(program.owners if "loop" in kind else ()), *(program.statements if "statement" in kind else ())]


def checked(program: Program, kind: str, name: str) -> str:
    """The name, if there is such a thing now."""
    owner = program.statements.get(name.partition(":")[0])
    is_part = ":" in name and owner is not None and name in part_names(owner)
    if ("loop" in kind and name in program.owners) or (kind == "part" and is_part):
        return name
    if name in program.statements and kind != "loop":
        return name
    if name in program.retired:
        raise XformError(f"{name} is gone: {program.retired[name]}; {suggest(name, listed(program, kind))}")
    if kind == "tensor" and name in program.source.tensors:
        return name
    if owner and is_part:
        raise XformError(f"{name} is a part of {owner.name} and follows its tiling; name {owner.name} instead")
    noun = "statement" if kind == "part" else kind
    if name in program.source.tensors or name in program.owners:
        actual = "a loop" if name in program.owners else "a statement" if name in program.statements else "an input"
        raise XformError(f"{name} is {actual}, not a {noun}; {_advice(program, kind, name)}")
    raise XformError(f"there is no {noun} '{name}'; {_advice(program, kind, name)}")


def _advice(program: Program, kind: str, name: str) -> str:
    choices = listed(program, kind)
    owner, _, axis = name.partition(".")
    if "loop" in kind and owner in program.statements and axis in axis_names(program.statements[owner]):
        return f"'tile {owner} {axis}=SIZE' would make it" + (
            f". Loops so far: {', '.join(choices)}" if choices else ""
        )
    return suggest(name, choices) if choices else "no loop exists until a tile step makes one"


def describe(call: StepCall) -> str:
    return f"'{format_step(call)}'" + (f" on line {call.position.line}" if call.position else "")
