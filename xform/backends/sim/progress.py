"""Says how far a long launch has come."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 60.0  # seconds
_log = logging.getLogger("xform.sim")


@contextmanager
def reported(name: str, finished: Callable[[], int], blocks: int) -> Iterator[None]:
    """The launch holds this thread, so another one speaks for it."""
    over, start = threading.Event(), time.monotonic()

    def watch() -> None:
        pause = _FIRST_PAUSE
        advice = "; Ctrl-C stops it, and the numpy back end is faster"
        while not over.wait(pause):
            done, seconds = finished(), time.monotonic() - start
            left = f", about {_duration(seconds * (blocks - done) / done)} left" if done else ""
            _log.warning(f"simulating {name}: {done:,} of {blocks:,} blocks in {_duration(seconds)}{left}{advice}")
            pause, advice = min(2 * pause, _LONGEST_PAUSE), ""

    try:
        threading.Thread(target=watch, daemon=True).start()
        yield
    finally:
        over.set()


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
