"""Reads lines from a terminal or a pipe, and carries them out."""

import io
import re
import signal
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output

from xform.errors import XformError
from xform.syntax import limits
from xform.syntax.tokens import COMMENT, LINE_END, STRING
from xform.tools.repl.commands import COMMANDS, ITEM, Leave, WrongResult, execute, rescue
from xform.tools.repl.completion import Completions
from xform.tools.repl.view import print_opening
from xform.tools.repl.workspace import Workspace
from xform.tools.selection import Options
from xform.tools.terminal import console

PROMPT, MORE = "xform> ", "  ...> "
Reader = Callable[[str], str]  # takes a prompt, and raises EOFError at the end


def repl(file: str | None, options: Options) -> int:
    """The exit status. Piped input is a script, so its faults count: 2 for a refused line, 1 for a wrong result."""
    if sys.stdin is None:
        raise XformError("the REPL has nothing to read: standard input is closed")
    workspace, interactive = Workspace(file, options), sys.stdin.isatty()
    handlers = {number: signal.signal(number, _end) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        print_opening(workspace.state)
        if interactive:
            console().print("Type a step, or 'help'. Tab completes.", style="dim")
        status = _converse(workspace, _terminal(workspace) if interactive else _pipe(), interactive)
        return 0 if interactive else status
    finally:
        try:
            rescue(workspace)
        except XformError as error:
            print(f"{error}\nThis is the unsaved script:\n\n{workspace.state.text}", file=sys.stderr)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _end(number: int, _: object) -> None:
    sys.exit(128 + number)


def _converse(workspace: Workspace, read: Reader, interactive: bool) -> int:
    status, waiting = 0, list[str]()
    while True:
        try:
            execute(workspace, _entry(read, waiting))
        except (EOFError, Leave):
            return status
        except KeyboardInterrupt:
            if not interactive:
                raise
            waiting.clear()
            console().print("interrupted", style="dim")
        except WrongResult:
            status = max(status, 1)
        except OSError:  # the terminal or the pipe is gone
            raise
        except Exception as error:  # even a fault of xform's own must not cost the user's steps
            status = 2
            text = str(error) if isinstance(error, XformError) else f"internal error: {type(error).__name__}: {error}"
            sys.stdout.flush()
            console(stderr=True).print(text, style="red")


def _entry(read: Reader, waiting: list[str]) -> str:
    """One command, step or item. `waiting` holds the lines of a paste that are yet to be read."""
    lines: list[str] = []
    depth, length, needs_block = 0, 0, False
    while not lines or depth > 0 or needs_block:
        try:
            waiting[:] = waiting or re.split(LINE_END, read(MORE if lines else PROMPT))
        except EOFError:
            if not lines:
                raise
            break
        line = waiting.pop(0)
        code = re.sub(f"{STRING}|{COMMENT}", "''", line)
        if not lines:
            if not re.sub(COMMENT, "", line).strip():
                continue
            if line.split()[0] in COMMANDS and not ITEM.match(line):
                return line
            needs_block = bool(ITEM.match(line)) and line.split()[0] in ("kernel", "schedule", "steps")
        lines.append(line)
        depth += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
        needs_block &= "{" not in code
        if (length := length + len(line)) > limits.SCRIPT_CHARACTERS or ("}" in code and "{" not in code):
            break
    return "\n".join(lines)


def _terminal(workspace: Workspace) -> Reader:
    output = create_output(always_prefer_tty=True)
    first = PromptSession[str](completer=Completions(workspace), complete_while_typing=False, output=output)
    more = PromptSession[str](output=output)
    return lambda prompt: (first if prompt == PROMPT else more).prompt(prompt)


def _pipe() -> Reader:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")

    def read(prompt: str) -> str:
        sys.stdout.flush()
        if not (line := sys.stdin.readline(limits.SCRIPT_CHARACTERS + 1)):
            raise EOFError
        line = line.rstrip("\r\n")
        console().print(prompt + line[:1000], style="dim")
        return line

    return read
