"""How a step declares its operands and options. Checking, help, completion and the reference derive from that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from xform.errors import Position, XformError, suggest
from xform.ir.program import Program, Statement
from xform.steps.names import axis_names, checked, listed
from xform.steps.values import Kind, first_choice, is_size, tile_size
from xform.syntax.items import Option, StepCall
from xform.targets import Target

_PLACEHOLDERS = {"statement": "S", "part": "S", "tensor": "T", "loop": "LOOP", "loop or statement": "LOOP|S"}


@dataclass(frozen=True)
class Setting:
    key: str
    kind: Kind
    help: str
    required: bool = False

    @property
    def usage(self) -> str:
        return f"{self.key}={self.kind.shown}" if self.required else f"[{self.key}={self.kind.shown}]"


@dataclass(frozen=True)
class Step:
    name: str
    help: str
    apply: Callable[[Request], Program]
    operand: str | None = None  # statement, part (or statement), tensor, loop, or loop or statement
    several: bool = False
    settings: tuple[Setting, ...] = ()
    takes_axes: bool = False  # a key with a number is an axis

    @property
    def usage(self) -> str:
        operands = [_PLACEHOLDERS[self.operand] + "..." * self.several] if self.operand else []
        return " ".join([self.name, *operands, *["axis=size..."] * self.takes_axes, *(s.usage for s in self.settings)])

    def operand_choices(self, program: Program) -> list[str]:
        return listed(program, self.operand) if self.operand else []


@dataclass
class Request:
    """A step's checked arguments, and what it has to say."""

    program: Program
    target: Target
    sizes: Mapping[str, int] | None
    call: StepCall
    options: dict[str, Any] = field(default_factory=dict)
    axes: list[Option] = field(default_factory=list)  # their values are indices
    notes: list[str] = field(default_factory=list)
    chosen: tuple[StepCall, ...] = ()  # the steps that this one stands for

    @property
    def operands(self) -> list[str]:
        return [operand.text for operand in self.call.operands]

    @property
    def statement(self) -> Statement:
        return self.program.statements[self.operands[0]]

    def refuse(self, message: str, about: str | None = None) -> NoReturn:
        """`about` is the operand or the option to point at."""
        raise XformError(message, self.position_of(about))

    def position_of(self, word: str | None) -> Position | None:
        operands = (operand.position for operand in self.call.operands if operand.text == word)
        options = (option.position for option in self.call.options if option.key == word)
        return next(filter(None, (*operands, *options)), self.call.position)


def read_arguments(step: Step, request: Request) -> None:
    call, program = request.call, request.program
    count = len(call.operands)
    if step.operand is None and count:
        request.refuse(f"{step.name} takes no operands; write {step.usage}", request.operands[0])
    if step.operand and (count == 0 or (count > 1 and not step.several)):
        choices = ", ".join(step.operand_choices(program)[:40]) or "none yet"
        amount = "at least one" if step.several else "one"
        request.refuse(f"{step.name} takes {amount} {step.operand} ({choices}); write {step.usage}")
    for at, operand in enumerate(call.operands):
        _located(operand.position or call.position, checked, program, step.operand, operand.text)
        if operand.text in request.operands[:at]:
            raise XformError(f"{operand.text} is named twice", operand.position or call.position)
    settings = {setting.key: setting for setting in step.settings}
    for option in call.options:
        value, position = first_choice(option.value), option.position or call.position
        if step.takes_axes and (option.key not in settings or is_size(value, program)):
            if option.key not in settings and not is_size(value, program) and not _is_axis(request, option.key):
                raise XformError(f"{step.name} has no option '{option.key}'; {suggest(option.key, settings)}", position)
            request.axes.append(Option(option.key, _located(position, tile_size, option.key, value, program), position))
        elif option.key not in settings:
            advice = suggest(option.key, settings) if settings else "it takes none"
            raise XformError(f"{step.name} has no option '{option.key}'; {advice}", position)
        elif option.key in request.options:
            raise XformError(f"{option.key} is given twice", position)
        else:
            request.options[option.key] = _located(position, settings[option.key].kind.read, option.key, value, program)
    for setting in step.settings:
        if setting.required and setting.key not in request.options:
            choices = ", ".join(setting.kind.choices(program)[:40])
            request.refuse(f"{step.name} needs {setting.usage}" + (f"; choices: {choices}" if choices else ""))


def _is_axis(request: Request, key: str) -> bool:
    return key in axis_names(request.statement)


def _located(position: Position | None, read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except XformError as error:
        raise XformError(error.message, position) from None
