"""The queues that the scheduler chooses from. No I/O and no locks."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

import msgspec

from outbox.consumers.handlers import Handler
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.scheduling.limits import Breaker, RateLimit

Line = OrderedDict[int, None]  # of lanes, by their numbers


class Lane(msgspec.Struct, gc=False):
    """The events of one key. Those from the parked table are older than those from Kafka, and go first.

    With many keys, most events have a lane to themselves. So, like `Delivery`, the garbage collector does not track
    it, and lines hold only its number. It makes a container only for a second event.
    """

    number: int
    fresh: Delivery | None = None  # the oldest from Kafka
    _later: deque[Delivery] | None = None  # the others from Kafka
    retries: list[Delivery] | None = None  # the oldest last
    running: bool = False
    line: Line | None = None  # where it waits for its turn

    def append(self, delivery: Delivery) -> None:
        if self.fresh is None:
            self.fresh = delivery
        else:
            self._others().append(delivery)

    def head(self) -> Delivery | None:
        return self.retries[-1] if self.retries else self.fresh

    def drop_head(self) -> None:
        if self.retries:
            self.retries.pop()
        else:
            self.drop_fresh()

    def drop_fresh(self) -> None:
        self.fresh = self._later.popleft() if self._later else None

    def put_back(self, delivery: Delivery) -> None:
        if delivery.parked:
            self.retries = [*(self.retries or ()), delivery]
            return
        if self.fresh:
            self._others().appendleft(self.fresh)
        self.fresh = delivery

    def drop_revoked(self) -> None:
        self._later = deque(each for each in (self.fresh, *self._others()) if each and not each.partition.revoked)
        self.drop_fresh()
        self.retries = [each for each in self.retries or () if not each.partition.revoked]

    def leave_line(self) -> None:
        if self.line is not None:
            del self.line[self.number]
            self.line = None

    def _others(self) -> deque[Delivery]:
        if self._later is None:
            self._later = deque()
        return self._later


@dataclass(eq=False)
class Pool:
    """Room for calls that several handlers share."""

    size: int
    queues: list["Queue"] = field(default_factory=list)

    def has_room_for(self, queue: "Queue") -> bool:
        """The last place is kept for a handler that has none, so that a slow one cannot shut the others out."""
        running = [each.running for each in self.queues]
        free = self.size - sum(running)
        return free > (1 if queue.running and 0 in running else 0)


class Queue:
    """The lanes whose next event is for one handler."""

    def __init__(self, handler: Handler, longest_probe_seconds: float) -> None:
        self.handler = handler
        self.fresh: Line = OrderedDict()
        self.retries: Line = OrderedDict()
        self.suspects: Line = OrderedDict()  # whose next event may have killed a process
        self.pools: list[Pool] = []
        self.running = 0
        self.waiting_since: float | None = None  # since when others have been preferred to it
        self.served = 0  # the number of its last job among all jobs
        self.rate = RateLimit(handler.rate_limit)
        self.breaker = Breaker(handler.breaker, longest_probe_seconds)
        self._retries_turn = False

    @property
    def ready_at(self) -> float:
        return max(self.rate.ready_at, self.breaker.ready_at)

    def has_work(self) -> bool:
        return bool(self.fresh or self.retries or self.suspects)

    def has_room(self) -> bool:
        return self.running < self.handler.concurrency and all(pool.has_room_for(self) for pool in self.pools)

    def start(self, job: Job, number: int, now: float) -> None:
        self.running += 1
        self.served, self.waiting_since = number, None
        self.rate.take(len(job.deliveries), now)
        if job.probe:
            self.breaker.probe_began()

    def finish(self, job: Job, outcome: Outcome, now: float) -> None:
        self.running -= 1
        self.rate.refund(len(job.deliveries) - outcome.called)
        if "run" in outcome.verdicts:
            self.breaker.succeeded()
        if job.probe:
            self.breaker.probe_ended(now, called=bool(outcome.called))

    def line_for(self, head: Delivery) -> Line:
        return self.suspects if head.crashes else self.retries if head.parked else self.fresh

    def next_line(self) -> Line:
        """Retries and new events take turns."""
        self._retries_turn = not self._retries_turn
        if self.retries and (self._retries_turn or not self.fresh):
            return self.retries
        return self.fresh
