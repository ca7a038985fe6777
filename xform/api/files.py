"""Finding script files."""

import os
from pathlib import Path

from xform.bundled import folder
from xform.errors import XformError, suggest


def bundled_scripts() -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder("scripts").glob("*.xform"))}


def find_script(name: str | os.PathLike[str]) -> Path:
    """The file at this path, else the bundled script of this name."""
    if not isinstance(name, str | os.PathLike):
        raise XformError(f"a script is named by a path, not by a value of type {type(name).__name__}")
    text = os.fspath(name)
    if os.path.exists(text) and not os.path.isdir(text):
        return Path(text)
    bundled = bundled_scripts()
    if found := bundled.get(text.removesuffix(".xform")):
        return found
    if "\n" in text or "{" in text:
        raise XformError("this looks like a script's text, not its path; use xform.loads for text")
    if os.path.isdir(text):
        raise XformError(f"{text} is a folder, not a script")
    if os.path.dirname(text):
        raise XformError(f"cannot read {text}: no such file")
    raise XformError(f"cannot read {text}: no such file or bundled script; {suggest(Path(text).stem, bundled)}")
