"""The REPL's states over time, and its files."""

import os
import time
import uuid
from dataclasses import replace
from pathlib import Path

import platformdirs

from xform.api import Script, choose_route, load, loads
from xform.errors import XformError
from xform.syntax import ScriptFile, parse
from xform.syntax import load as load_file
from xform.tools.repl.state import State
from xform.tools.saving import relocated, saved_text
from xform.tools.selection import Options, check_settable
from xform.tools.writing import check_writable, write_text


class Workspace:
    def __init__(self, file: str | None, options: Options) -> None:
        target = choose_route(options.target, options.backend)[0].name
        self.state = State(loads(""), target, options.backend, options.settings)
        self.path: Path | None = None  # that `save` writes when it is given none
        self._done: list[State] = []
        self._undone: list[State] = []
        self._kept = {""}  # the texts of states that are safe on disk
        self._copies: dict[str, tuple[str, Path | None]] = {}  # files as last read or written, and of which script
        self._source = file
        if file is not None:
            script = load(file)
            if options.schedule:
                script.schedule(script.kernel(options.kernel, options.schedule), options.schedule, target)
            self.state = self.opened(script, options.kernel, options.schedule)
            self.remember(file, script)
            if self.state.chosen:
                check_settable(options.settings, [self.state.kernel])
                _verify(self.state)

    @property
    def source(self) -> str:
        if self._source is None:
            raise XformError("no file has been loaded or saved")
        return self._source

    @property
    def unsaved(self) -> bool:
        return self.state.text not in self._kept

    def move(self, state: State) -> None:
        _verify(state)
        self._done, self._undone, self.state = [*self._done, self.state], [], state

    def undo(self) -> None:
        if not self._done:
            raise XformError("there is nothing to undo")
        self._done, self._undone, self.state = self._done[:-1], [*self._undone, self.state], self._done[-1]

    def redo(self) -> None:
        if not self._undone:
            raise XformError("there is nothing to redo")
        self._done, self._undone, self.state = [*self._done, self.state], self._undone[:-1], self._undone[-1]

    def opened(self, script: Script, kernel: str | None, schedule: str | None) -> State:
        """With no kernel yet, if the script leaves that open."""
        state = replace(self.state, script=script, chosen=None, applied=0)
        try:
            script.kernel(kernel, schedule)
        except XformError:
            if kernel or schedule:
                raise
            return state
        return state.switched(kernel, schedule)

    def remember(self, file: str, script: Script) -> None:
        self._source = file
        self.path = Path(file) if os.path.isfile(file) else None  # a bundled script is not for editing
        self._copies[os.path.realpath(script.file.file)] = script.file.text, script.path
        self._kept.add(script.file.text)

    def save(self, path: Path, overwrite: bool) -> tuple[ScriptFile, str]:
        """The file as written, and the schedule's name in it."""
        state = self.state
        check_writable(path)
        file = state.script.file if overwrite else self._to_extend(path)
        schedule = state.as_written(file, replace(state.schedule, steps=state.steps))
        text = saved_text(file, schedule, path, state.pending)
        written = parse(text, str(path), path.parent)
        write_text(path, text)
        self.remember(str(path), Script(written, state.script.path))
        if file is not state.script.file:
            del self._copies[os.path.realpath(path)]  # it still holds more than our script does
        self._kept.add(state.text)
        return written, schedule.name

    def rescue(self) -> Path:
        """Puts unsaved work where it overwrites nothing."""
        file = self.state.script.file
        folder = platformdirs.user_state_path("xform") / "unsaved"
        stem = (self.state.script.path or Path("script")).stem[:80]
        path = folder / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.xform"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise XformError(f"cannot make {folder}: {error.strerror}") from None
        write_text(path, relocated(parse(self.state.text, file.file, file.folder), folder))
        self._kept.add(self.state.text)
        return path

    def _to_extend(self, path: Path) -> ScriptFile:
        """What the schedule goes into: our own script, unless the file holds something that would be lost."""
        ours, kernel = self.state.script.file, self.state.kernel
        if not path.is_file() or not path.stat().st_size:
            return ours
        advice = f"use another name, or 'save! {path}' to overwrite it"
        try:
            theirs = load_file(path)
        except XformError:
            raise XformError(f"{path} exists and is not a valid script; {advice}") from None
        if self._copies.get(os.path.realpath(path)) == (theirs.text, self.state.script.path):
            return ours
        if theirs.kernels.get(kernel.name) != kernel or ours.text not in self._kept:
            raise XformError(f"{path} holds other work, or has changed since it was read; {advice}")
        return theirs


def _verify(state: State) -> None:
    if state.chosen:
        state.plan  # noqa: B018
