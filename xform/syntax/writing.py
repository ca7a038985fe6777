"""Steps and schedules as text that parses back to them."""

import difflib
import re

from xform.errors import XformError
from xform.ir.index import Index
from xform.syntax.items import Choice, Name, Schedule, StepCall, Value
from xform.syntax.schedules import StepReader
from xform.syntax.script import ScriptFile
from xform.syntax.tokens import LINE_END
from xform.syntax.tree import Node


def format_value(value: Value) -> str:
    match value:
        case Name(text):
            return text
        case Choice(values):
            return f"choose({', '.join(map(format_value, values))})"
        case Index():
            return f"({value})" if value.value is None else str(value)
        case str():
            if re.search(LINE_END, value) or ('"' in value and "'" in value):
                raise XformError(f"{value!r} cannot be written as a string, which has no escapes")
            return f"'{value}'" if '"' in value else f'"{value}"'
        case tuple():
            if value and all(map(_is_pair, value)):
                return f"({', '.join(' '.join(map(format_value, pair)) for pair in value if isinstance(pair, tuple))})"
            return f"({', '.join(map(format_value, value))}{',' * (len(value) == 1)})"
    return str(value).lower()


def _is_pair(value: Value) -> bool:
    match value:
        case (Name(text), int(number)):
            return "-" not in text and number >= 0
    return False


def format_step(step: StepCall) -> str:
    options = (f"{option.key}={format_value(option.value)}" for option in step.options)
    return " ".join([step.name, *(operand.text for operand in step.operands), *options])


def format_schedule(schedule: Schedule) -> str:
    return "".join([_heading(schedule), "{\n", *(f"  {format_step(step)}\n" for step in schedule.steps), "}\n"])


def _heading(schedule: Schedule) -> str:
    targets = f" on {', '.join(schedule.targets)}" if schedule.targets else ""
    return f"schedule {schedule.name} for {schedule.kernel}{targets} "


def with_schedule(script: ScriptFile, schedule: Schedule) -> str:
    """The script's text with this schedule in place of its own of that name and kernel, or else at the end.

    Everything else is kept, and so are the schedule's comments and the spelling of its unchanged steps.
    """
    text = script.text
    newline = found.group() if (found := re.search(LINE_END, text)) else "\n"
    names = [schedule.name, schedule.kernel]
    node = next((n for n in script.items if n.kind == "schedule" and [w.text for w in n.words[1:]] == names), None)
    if node is None:
        kept = text.rstrip()
        return kept + newline * 2 * bool(kept) + format_schedule(schedule).replace("\n", newline)
    targets, block = node.children
    same_heading = tuple(target.word for target in targets.children) == schedule.targets
    heading = text[node.start : block.start] if same_heading else _heading(schedule)
    return text[: node.start] + heading + newline.join(_block_lines(script, block, schedule)) + text[block.end :]


def _block_lines(script: ScriptFile, block: Node, schedule: Schedule) -> list[str]:
    text, reader = script.text, StepReader(script.sequences)
    edges = [block.start + 1, *(edge for line in block.children for edge in (line.start, line.end)), block.end - 1]
    # What lies between steps: the rest of one's line, whole lines of comments, and the next one's indentation.
    gaps = [re.split(LINE_END, text[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    indent = gaps[0][-1] if block.children and len(gaps[0]) > 1 else "  "
    old = [
        [
            format_step(step)
            for step in reader.steps(Node("steps", [line], block.source), script.kernels[schedule.kernel])
        ]
        for line in block.children
    ]
    new = _aligned([step for steps in old for step in steps], [format_step(step) for step in schedule.steps])
    lines = ["{" + gaps[0][0].rstrip(), *gaps[0][1:-1]]
    for line, steps, gap in zip(block.children, old, gaps[1:], strict=True):
        slots, new = new[: len(steps)], new[len(steps) :]
        now = [step for before, own in slots for step in (*before, *own)]
        inserted = len(slots[0][0]) if slots else 0
        if now[inserted:] == steps:
            now[inserted:] = [text[line.start : line.end]]
        lines += [indent + step for step in now]
        if comment := gap[0].rstrip():
            lines[-1:] = [lines[-1] + comment] if now else [lines[-1], indent + comment.lstrip()]
        lines += gap[1:-1]
    return [*lines, *(indent + step for step in new[0][0]), "}"]


def _aligned(old: list[str], new: list[str]) -> list[tuple[list[str], list[str]]]:
    """For each old step, and for the end: the new steps that come before it, and the one that takes its place."""
    slots: list[tuple[list[str], list[str]]] = [([], []) for _ in range(len(old) + 1)]
    for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        for place, step in enumerate(new[new_start:new_end], start):
            (slots[place][1] if place < end else slots[end][0]).append(step)
    return slots
