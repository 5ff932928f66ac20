"""What keeps a handler from being called now. No I/O and no locks."""

from collections import OrderedDict
from collections.abc import Hashable

from outbox import backoff

CATCH_UP_SECONDS = 0.01  # so that a late wake-up does not lower the rate
FIRST_PROBE_SECONDS = 0.5
KNOWN_POISON = 10_000


class RateLimit:
    """Spaces calls evenly, with no burst after a quiet time."""

    def __init__(self, per_second: float | None) -> None:
        self._interval = 1 / per_second if per_second else 0
        self.most_at_once = max(1, int(per_second)) if per_second else 1 << 30
        self.ready_at = float("-inf")

    def take(self, events: int, now: float) -> None:
        self.ready_at = max(self.ready_at, now - CATCH_UP_SECONDS) + events * self._interval

    def refund(self, events: int) -> None:
        """They never reached the handler."""
        self.ready_at -= events * self._interval


class Breaker:
    """Opens when many different events fail in a row.

    While it is open, one event at a time is tried as a probe.
    """

    def __init__(self, threshold: int | None, longest_probe_seconds: float) -> None:
        self._longest_probe_seconds = longest_probe_seconds
        self._threshold = threshold or float("inf")
        self._streak: set[Hashable] = set()
        self._poison: OrderedDict[Hashable, None] = OrderedDict()  # they failed while others succeeded
        self._probes = 0
        self.is_open = False
        self.ready_at = float("-inf")

    def succeeded(self) -> None:
        if not self._streak:  # which an open breaker has
            return
        self._poison.update(dict.fromkeys(self._streak))
        while len(self._poison) > KNOWN_POISON:
            self._poison.popitem(last=False)
        self._streak.clear()
        self.is_open, self.ready_at, self._probes = False, float("-inf"), 0

    def failed(self, event: Hashable, now: float) -> None:
        if self.is_open or event in self._poison or self._threshold == float("inf"):
            return
        self._streak.add(event)
        if len(self._streak) >= self._threshold:
            self.is_open = True
            self._wait(now)

    def probe_began(self) -> None:
        self.ready_at = float("inf")

    def probe_ended(self, now: float, *, called: bool) -> None:
        if self.is_open and called:
            self._wait(now)
        elif self.is_open:
            self.ready_at = now

    def _wait(self, now: float) -> None:
        self._probes += 1
        self.ready_at = now + backoff.delay(self._probes, FIRST_PROBE_SECONDS, self._longest_probe_seconds)
