"""Limits on how often something is logged or done."""

import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

Clock = Callable[[], float]  # seconds that never go back, as time.monotonic gives

MOST_SUBJECTS = 1000


class LogThrottle:
    """Lets each subject be logged once in `every` seconds."""

    def __init__(self, every: float, clock: Clock = time.monotonic) -> None:
        self._every, self._clock = every, clock
        self._quiet_until: dict[Hashable, float] = {}

    def allows(self, subject: Hashable = None) -> bool:
        """Subjects can come from users' data, so new ones are refused while `MOST_SUBJECTS` are being kept quiet."""
        now = self._clock()
        if now < self._quiet_until.get(subject, -math.inf):
            return False
        self._quiet_until = {other: until for other, until in self._quiet_until.copy().items() if now < until}
        if len(self._quiet_until) >= MOST_SUBJECTS:
            return False
        self._quiet_until[subject] = now + self._every
        return True


class Pacer:
    """Says when to repeat a job whose cost varies: `every` so many seconds, or less often if the job is slow.

    A slow job is spaced so that it takes at most `share` of the time, but never more than `longest` seconds apart.
    """

    def __init__(self, every: float, *, share: float, longest: float = math.inf, clock: Clock = time.monotonic) -> None:
        self._every, self._share, self._longest, self._clock = every, share, longest, clock
        self.due_at = -math.inf

    def is_due(self) -> bool:
        return self._clock() >= self.due_at

    def ran(self, started: float, seconds: float) -> None:
        self.due_at = started + min(max(self._every, seconds / self._share), self._longest)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Run the job in this block. If it raises, it stays due."""
        started = self._clock()
        yield
        self.ran(started, self._clock() - started)
