"""The payload that the consuming contenders decode, and the clock that times them."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Payload:
    number: int
    note: str


class Stopwatch:
    """It runs from the first event to the last, and then calls `stop`."""

    def __init__(self, count: int, stop: Callable[[], object]) -> None:
        self._lock, self._left, self._stop = threading.Lock(), count, stop
        self._first = self._last = 0.0

    def saw(self, events: int) -> None:
        with self._lock:
            self._last = time.monotonic()
            self._first = self._first or self._last
            self._left -= events
            if self._left <= 0:
                self._stop()

    @property
    def seconds(self) -> float:
        return self._last - self._first
