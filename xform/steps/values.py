"""The kinds of value that options take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xform.errors import XformError, suggest
from xform.ir import index as ix
from xform.ir.index import Index
from xform.ir.program import Program
from xform.steps.names import checked, listed
from xform.syntax import format_value
from xform.syntax.items import Choice, Name, Value

LARGEST_TILE = 1 << 24


@dataclass(frozen=True)
class Kind:
    shown: str  # in a usage line
    read: Callable[[str, Value, Program], Any]  # gets the option's key, and raises XformError
    choices: Callable[[Program], Sequence[str]] = lambda _: ()


def first_choice(value: Value) -> Value:
    if isinstance(value, Choice):
        return first_choice(value.values[0])
    if isinstance(value, Index) and value.value is not None:
        return value.value
    return tuple(map(first_choice, value)) if isinstance(value, tuple) else value


def is_size(value: Value, program: Program) -> bool:
    if isinstance(value, Name):
        return value.text in program.kernel.sizes
    return isinstance(value, int | float | Index) and not isinstance(value, bool)


def tile_size(key: str, value: Value, program: Program) -> Index:
    """A positive number, or an expression of sizes, which counts as 1 where it is smaller."""
    if isinstance(value, Name) and is_size(value, program):
        value = ix.size(value.text)
    if not isinstance(value, Index):
        return ix.const(_whole(key, value, 1, LARGEST_TILE, ", or a bracketed expression of sizes"))
    if value.interval[1] < 1:
        raise XformError(f"{key} must be positive, but {value} never is")
    never_zero = any(need.kind == "nonzero" and need.values == (value,) for need in program.kernel.requirements)
    return value if never_zero and ix.nonnegative(value) else ix.maximum(value, 1)


def number(low: int, high: int) -> Kind:
    return Kind("n", lambda key, value, _: _whole(key, value, low, high))


def one_of(*numbers: int) -> Kind:
    spelled = [str(number) for number in numbers]

    def read(key: str, value: Value, _: Program) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or value not in numbers:
            raise XformError(f"{key} must be {', '.join(spelled[:-1])} or {spelled[-1]}, not {format_value(value)}")
        return value

    return Kind("|".join(spelled), read, lambda _: spelled)


def word(*words: str) -> Kind:
    return Kind("|".join(words), lambda key, value, _: _word(key, value, words), lambda _: words)


def words(*allowed: str) -> Kind:
    """One word, or a tuple of them."""

    def read(key: str, value: Value, _: Program) -> tuple[str, ...]:
        return tuple(_word(key, entry, allowed) for entry in _entries(value))

    return Kind("(name, ...)", read, lambda _: allowed)


def counts(allowed: Sequence[str], low: int, high: int) -> Kind:
    """(name number, name number, ...)"""

    def read(key: str, value: Value, _: Program) -> tuple[tuple[str, int], ...]:
        entries = _entries(value)
        pairs = [entries] if entries and isinstance(entries[0], Name) else entries
        if not pairs or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
            example = f"({allowed[0]} 2, {allowed[1]} 1)"
            raise XformError(f"{key} takes pairs such as {example}, not {format_value(value)}")
        return tuple((_word(key, name, allowed), _whole(key, count, low, high)) for name, count in map(_entries, pairs))

    return Kind("(name n, ...)", read, lambda _: allowed)


def _pair(key: str, value: Value, _: Program) -> tuple[int, ...]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise XformError(f"{key} takes two numbers, as in {key}=(2, 2), not {format_value(value)}")
    return tuple(_whole(key, entry, 1, 1024) for entry in value)


def _flag(key: str, value: Value, _: Program) -> bool:
    if not isinstance(value, bool):
        raise XformError(f"{key} must be true or false, not {format_value(value)}")
    return value


def _text(key: str, value: Value) -> str:
    if isinstance(value, Index) and value.name:
        return value.name
    if not isinstance(value, Name | str):
        raise XformError(f"{key} takes a name, not {format_value(value)}")
    return value if isinstance(value, str) else value.text


def _word(key: str, value: Value, allowed: Sequence[str]) -> str:
    text = value if isinstance(value, str) else format_value(value)
    if text not in allowed:
        raise XformError(f"{key} cannot be '{text}'; {suggest(text, allowed)}")
    return text


def _whole(key: str, value: Value, low: int, high: int, otherwise: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise XformError(f"{key} must be a whole number from {low} to {high}{otherwise}, not {format_value(value)}")
    return value


def _entries(value: Value) -> tuple[Value, ...]:
    return value if isinstance(value, tuple) else (value,)


LOOP = Kind(
    "LOOP", lambda key, value, program: checked(program, "loop", _text(key, value)), lambda p: listed(p, "loop")
)
NAME = Kind("name", lambda key, value, _: _text(key, value))
NAMES = Kind("(a, b, ...)", lambda key, value, _: tuple(_text(key, entry) for entry in _entries(value)))
PAIR = Kind("(a, b)", _pair)
FLAG = Kind("true|false", _flag, lambda _: ("true", "false"))
SIZE = Kind("size", tile_size)
