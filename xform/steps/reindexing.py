"""What the steps that replace a statement's axes have in common."""

from collections.abc import Sequence
from dataclasses import replace

from xform.errors import XformError
from xform.ir.expand import form_of
from xform.ir.expr import Axis
from xform.ir.program import Reindex, Statement
from xform.steps.declaration import Request
from xform.steps.names import axis_named, axis_names
from xform.syntax.tokens import RESERVED

MOST_CHANGES = 8  # to one statement's axes


def untiled_axes(request: Request, statement: Statement, key: str, names: Sequence[str]) -> list[Axis]:
    """The axes that an option names."""
    found = [axis_named(statement, name, request.position_of(key)) for name in names]
    for loop in statement.loops:
        if loop.axis in found:
            request.refuse(f"{loop.name} already tiles this axis; put {request.call.name} before that tile step", key)
    return [form_of(statement).every_axis[name] for name in found]


def reindexed(request: Request, statement: Statement, change: Reindex) -> Statement:
    form = form_of(statement)
    kept = {name for name in (*axis_names(statement), *form.every_axis) if name not in change.old}
    for at, axis in enumerate(change.new):
        if not axis.name.isidentifier() or axis.name in RESERVED:
            fault = "cannot be the name of an axis"
        elif axis.name in request.program.kernel.sizes:
            fault = "is a size"
        elif axis.name in kept or any(axis.name == earlier.name for earlier in change.new[:at]):
            fault = f"would name two axes of {statement.name}"
        else:
            continue
        request.refuse(f"'{axis.name}' {fault}; choose another name", "into")
    if len(statement.layout) >= MOST_CHANGES:
        raise XformError(f"the axes of {statement.name} would change more often than the limit of {MOST_CHANGES}")
    return replace(statement, layout=(*statement.layout, change))
