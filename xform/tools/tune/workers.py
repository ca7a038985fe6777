"""Work in other processes, so that a crash or a hang costs one task."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from xform.errors import XformError

Start = Callable[[], Callable[[Any], Any]]  # runs once in each process, and gives the function that does a task

_STARTING_SECONDS = 600  # it may have large inputs to make


@dataclass(frozen=True)
class Lost:
    """Stands in for the result of a task that gave none."""

    status: str  # crashed or hung
    reason: str


class Workers:
    def __init__(self, count: int, start: Start, timeout: float) -> None:
        self._count, self._start, self._timeout = count, start, timeout
        self._idle: list[_Worker] = []
        self._busy: dict[Connection, _Worker] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in [*self._idle, *self._busy.values()]:
            worker.end()

    def results(self, tasks: Iterable[Any], deadline: float) -> Iterator[tuple[Any, Any]]:
        """Each task with its result, as they finish, until the deadline on the monotonic clock."""
        waiting = list(tasks)[::-1]
        self._hand_out(waiting)
        while self._busy and (now := time.monotonic()) < deadline:
            soonest = min(deadline, now + 60, *(worker.due for worker in self._busy.values()))
            ready = wait(list(self._busy), max(soonest - now, 0))
            finished = [
                (worker.task, result)
                for worker in list(self._busy.values())
                if (result := self._collect(worker, worker.pipe in ready)) is not None
            ]
            self._hand_out(waiting)
            yield from finished

    def _hand_out(self, waiting: list[Any]) -> None:
        while waiting and len(self._busy) < self._count:
            worker = self._idle.pop() if self._idle else _Worker(self._start)
            self._busy[worker.pipe] = worker
            worker.task = waiting.pop()
            if worker.started:
                worker.send(self._timeout)

    def _collect(self, worker: "_Worker", has_spoken: bool) -> Any:
        if not has_spoken and time.monotonic() < worker.due:
            return None
        patience = self._timeout if worker.started else _STARTING_SECONDS
        try:
            result = worker.pipe.recv() if has_spoken else Lost("hung", f"no answer in {patience:g} s")
        except (EOFError, OSError):
            result = Lost("crashed", worker.cause_of_death())
        if not worker.started:
            if result is not None:
                raise XformError(f"a worker process cannot start: {result.reason}")
            worker.started = True
            worker.send(self._timeout)
            return None
        del self._busy[worker.pipe]
        if isinstance(result, Lost):
            worker.end()  # after a fault, a GPU refuses everything that the process asks
        else:
            self._idle.append(worker)
        return result


class _Worker:
    def __init__(self, start: Start) -> None:
        context = multiprocessing.get_context("spawn")  # a GPU's driver does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, start), daemon=True)
        self.process.start()
        theirs.close()
        self.task: Any = None
        self.started, self.due = False, time.monotonic() + _STARTING_SECONDS

    def send(self, timeout: float) -> None:
        self.due = time.monotonic() + timeout
        with suppress(OSError):  # its death shows at the next read
            self.pipe.send(self.task)

    def cause_of_death(self) -> str:
        self.process.join(5)
        code = self.process.exitcode or 0
        return f"the process died: {signal.strsignal(-code)}" if code < 0 else f"the process exited with status {code}"

    def end(self) -> None:
        self.process.kill()
        self.process.join(5)
        self.pipe.close()


def _serve(pipe: Connection, start: Start) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent answers it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        work = start()
        pipe.send(None)
        while True:
            pipe.send(work(pipe.recv()))
    except Exception as error:
        with suppress(OSError):
            pipe.send(
                Lost("crashed", str(error) if isinstance(error, XformError) else f"{type(error).__name__}: {error}")
            )


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
