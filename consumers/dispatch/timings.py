"""How each handler's calls have gone in the last minute, and how many in a row have failed. No I/O and no locks."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from outbox.consumers.handlers import Handler
from outbox.consumers.retry import RetryLater
from outbox.consumers.scheduling.jobs import Outcome

WINDOW_SECONDS = 60


@dataclass(slots=True)
class Timing:
    second: int = 0
    calls: int = 0
    seconds: float = 0
    longest: float = 0
    failures: int = 0
    failed_in_a_row: int = 0  # only in a total. It counts from the last success, however long ago


class Timings:
    def __init__(self) -> None:
        self._by_second: dict[Handler, deque[Timing]] = defaultdict(lambda: deque([Timing()], WINDOW_SECONDS))
        self._failed_in_a_row: Counter[Handler] = Counter()

    def add(self, handler: Handler, outcome: Outcome, now: float) -> None:
        recent, seconds = self._by_second[handler], outcome.seconds
        if recent[-1].second != int(now):
            recent.append(Timing(int(now)))
        it = recent[-1]
        it.calls, it.seconds, it.longest = it.calls + 1, it.seconds + seconds, max(it.longest, seconds)
        if outcome.error is None:
            self._failed_in_a_row[handler] = 0
        elif not isinstance(outcome.error, RetryLater):
            it.failures += 1
            self._failed_in_a_row[handler] += 1

    def total(self, handler: Handler, now: float) -> Timing:
        recent = [each for each in self._by_second[handler] if now - each.second < WINDOW_SECONDS]
        longest = max((each.longest for each in recent), default=0)
        calls, seconds = sum(each.calls for each in recent), sum(each.seconds for each in recent)
        failures = sum(each.failures for each in recent)
        return Timing(int(now), calls, seconds, longest, failures, self._failed_in_a_row[handler])
