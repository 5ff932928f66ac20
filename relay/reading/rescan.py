"""When to read a table from its start, below the watermark that scans otherwise keep above."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Rescan:
    """Under an old snapshot a full scan walks every dead row, so it gets at most a thousandth of the time."""

    def __init__(self, every: float) -> None:
        self._every = every
        self._due_at = time.monotonic() + every

    @contextmanager
    def timed(self) -> Iterator[bool]:
        """Yields whether the block's scan is to be a full one."""
        started = time.monotonic()
        full = started > self._due_at
        yield full
        if full:
            self._due_at = started + max(self._every, 1000 * (time.monotonic() - started))
