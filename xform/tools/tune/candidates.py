"""Every plain schedule that a schedule's choices stand for."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from xform.errors import XformError
from xform.syntax import format_step, format_value
from xform.syntax.items import Choice, Schedule, StepCall, Value

MOST_CANDIDATES = 10_000


@dataclass(frozen=True)
class Candidate:
    steps: tuple[StepCall, ...]
    label: str  # the values that were chosen

    @property
    def text(self) -> str:
        return "\n".join(map(format_step, self.steps))


def candidates(schedule: Schedule) -> list[Candidate]:
    """The first takes every first value. A choice that is passed to a sequence is one choice, wherever it is used."""
    choices: dict[int, tuple[str, Choice]] = {}
    for option in (option for step in schedule.steps for option in step.options):
        for choice in _outermost(option.value):
            choices.setdefault(id(choice), (option.key, choice))
    found: dict[str, Candidate] = {}
    count = 1
    for _, choice in choices.values():
        if (count := count * _count(choice)) > MOST_CANDIDATES:
            raise XformError(f"the choices make more candidates than the limit of {MOST_CANDIDATES:,}", choice.position)
    for values in itertools.product(*(_alternatives(choice) for _, choice in choices.values())):
        taken = dict(zip(choices, values, strict=True))
        steps = tuple(
            replace(step, options=tuple(replace(option, value=_filled(option.value, taken)) for option in step.options))
            for step in schedule.steps
        )
        label = " ".join(f"{key}={format_value(taken[identity])}" for identity, (key, _) in choices.items())
        candidate = Candidate(steps, label)
        found.setdefault(candidate.text, candidate)
    return list(found.values())


def _outermost(value: Value) -> Iterator[Choice]:
    if isinstance(value, Choice):
        yield value
    for entry in value if isinstance(value, tuple) else ():
        yield from _outermost(entry)


def _count(value: Value) -> int:
    if isinstance(value, Choice):
        return sum(map(_count, value.values))
    return math.prod(map(_count, value)) if isinstance(value, tuple) else 1


def _alternatives(value: Value) -> Iterable[Value]:
    if isinstance(value, Choice):
        return [each for entry in value.values for each in _alternatives(entry)]
    return itertools.product(*map(_alternatives, value)) if isinstance(value, tuple) else [value]


def _filled(value: Value, taken: dict[int, Value]) -> Value:
    if isinstance(value, Choice):
        return taken[id(value)]
    return tuple(_filled(entry, taken) for entry in value) if isinstance(value, tuple) else value
