"""Puts typed items into a script's text, with their comments."""

import re

from xform.syntax.tokens import COMMENT, LINE_END, Source
from xform.syntax.tree import Node, parse_tree

_REST_OF_LINE = re.compile(rf"[ \t]*{COMMENT}|")


def merged(script: str, typed: str) -> tuple[str, list[tuple[str, ...]]]:
    """The new text, and each typed item's kind and names. One replaces the script's own of that name, or goes last."""
    own = {_identity(item, script): item for item in parse_tree(Source(script, ""), "script").children}
    newline = found.group() if (found := re.search(LINE_END, script)) else "\n"
    typed = re.sub(LINE_END, newline, typed)
    items = parse_tree(Source(typed, "<typed>"), "script").children
    edits, added, start = {}, "", 0
    for item in items:
        end = _line_end(item, typed)
        if old := own.get(_identity(item, typed)):
            text = _new_lines(typed[start : item.start], script) + typed[item.start : end]
            edits[old.start, old.end if end == item.end else _line_end(old, script)] = text
        else:
            added += typed[start:end]
        start = end
    added = (added + (typed[start:] if _new_lines(typed[start:], script) else "")).strip()
    for (start, end), text in sorted(edits.items(), reverse=True):
        script = script[:start] + text + script[end:]
    if added:
        script = script.rstrip() + newline * 2 * bool(script.strip()) + added + newline
    return script, [_identity(item, typed) for item in items]


def _identity(item: Node, text: str) -> tuple[str, ...]:
    """A kernel may have many tests, so only the very same one replaces a test."""
    names = [text[item.start : item.end]] if item.kind == "test" else [word.text for word in item.words[1:]]
    return item.kind, *names


def _new_lines(comments: str, script: str) -> str:
    return "".join(line for line in comments.splitlines(keepends=True) if line.strip() not in script)


def _line_end(item: Node, text: str) -> int:
    """Where the item ends, with the comment beside it."""
    found = _REST_OF_LINE.match(text, item.end)
    return found.end() if found else item.end
