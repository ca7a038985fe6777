"""Output. It is coloured on a terminal, and no text of the user's is ever read as markup."""

import difflib
import itertools
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

_DIFF_STYLES = {"+": "green", "-": "red"}


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress_bar() -> Progress:
    """On standard error, where that is a terminal."""
    errors = console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False)


def beside(bar: Progress) -> Console:
    """Where to print while a bar is shown: above it, if both share the terminal."""
    return bar.console if not bar.disable and console().is_terminal else console()


def diff_lines(before: str, after: str) -> list[tuple[str, str]]:
    """Every line of both, each with its sign: +, - or a space. One that only moved sideways has not changed."""
    old, new = before.splitlines(), after.splitlines()
    matcher = difflib.SequenceMatcher(None, [line.strip() for line in old], [line.strip() for line in new], False)
    lines = []
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        lines += [("-", line) for line in old[start:end] if change != "equal"]
        lines += [(" " if change == "equal" else "+", line) for line in new[new_start:new_end]]
    return lines


def diff_text(before: str, after: str, *, context: int | None = None) -> Text:
    """`context` is how many unchanged lines to keep on each side of a change; None keeps all."""
    if before == after:
        return Text("the nest does not change", "dim")
    lines, shown = diff_lines(before, after), []
    for sign, group in itertools.groupby(lines, key=lambda line: line[0]):
        run = [Text(f"{sign} {line}", _DIFF_STYLES.get(sign, "")) for _, line in group]
        if sign == " " and context and len(run) > 2 * context + 1:
            run[context:-context] = [Text(f"  ... {len(run) - 2 * context} lines", "dim")]
        shown += run
    return Text("\n").join(shown)


def table_lines(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Columns of numbers are set to the right."""
    body = list(rows)
    cells = [list(columns), *([f"{cell:,}" if type(cell) is int else str(cell) for cell in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric = [all(str(row[at])[:1].isdigit() or row[at] in ("", "-") for row in body) for at in range(len(columns))]
    return [
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in cells
    ]


def indented(lines: Iterable[str], by: str = "  ") -> list[str]:
    return [by + part for line in lines for part in line.splitlines()]


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
