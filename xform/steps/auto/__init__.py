"""Chooses steps for whatever a schedule has left open."""

from collections.abc import Mapping

from xform.ir.expand import form_of
from xform.ir.program import Program
from xform.ir.resolve.grid import default_loops
from xform.syntax.items import Name, Option, StepCall
from xform.targets import Target


def choose(program: Program, target: Target, sizes: Mapping[str, int] | None) -> tuple[list[StepCall], list[str]]:
    """The steps, and lines that explain them."""
    steps, explanation = [], []
    for name, statement in program.statements.items():
        loops = [] if statement.loops or statement.places else default_loops(statement, form_of(statement), 0, [])
        if loops:
            options = (*(Option(loop.axis, int(loop.size)) for loop in loops), Option("on", Name("blocks")))
            steps.append(StepCall("tile", (Name(name),), options))
            explanation.append(f"{name} is spread over blocks, in a launch of its own")
    return steps, explanation
