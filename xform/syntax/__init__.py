"""Text to checked kernels, schedules and tests, and schedules back to text."""

from xform.syntax.script import ScriptFile, load, parse, parse_step, parse_steps
from xform.syntax.sizes import bind_sizes, check_sizes
from xform.syntax.writing import format_schedule, format_step, format_value, with_schedule

__all__ = [
    "ScriptFile",
    "bind_sizes",
    "check_sizes",
    "format_schedule",
    "format_step",
    "format_value",
    "load",
    "parse",
    "parse_step",
    "parse_steps",
    "with_schedule",
]
