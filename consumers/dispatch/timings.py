"""How long each handler's calls have taken in the last minute. No I/O and no locks."""

from collections import defaultdict, deque
from dataclasses import dataclass

from outbox.consumers.handlers import Handler

WINDOW_SECONDS = 60


@dataclass(slots=True)
class Timing:
    second: int = 0
    calls: int = 0
    seconds: float = 0
    longest: float = 0


class Timings:
    def __init__(self) -> None:
        self._by_second: dict[Handler, deque[Timing]] = defaultdict(lambda: deque([Timing()], WINDOW_SECONDS))

    def add(self, handler: Handler, seconds: float, now: float) -> None:
        recent = self._by_second[handler]
        if recent[-1].second != int(now):
            recent.append(Timing(int(now)))
        it = recent[-1]
        it.calls, it.seconds, it.longest = it.calls + 1, it.seconds + seconds, max(it.longest, seconds)

    def total(self, handler: Handler, now: float) -> Timing:
        recent = [each for each in self._by_second[handler] if now - each.second < WINDOW_SECONDS]
        longest = max((each.longest for each in recent), default=0)
        return Timing(int(now), sum(each.calls for each in recent), sum(each.seconds for each in recent), longest)
