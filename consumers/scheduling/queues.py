"""The queues that the scheduler chooses from. No I/O and no locks."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from outbox.consumers.handlers import Handler
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.scheduling.limits import Breaker, RateLimit

Line = OrderedDict["Lane", None]


class Lane:
    """The events of one key. Those from the parked table are older than those from Kafka, and go first."""

    __slots__ = ("fresh", "line", "retries", "running")

    def __init__(self) -> None:
        self.fresh: deque[Delivery] = deque()
        self.retries: list[Delivery] = []  # the oldest last
        self.running = False
        self.line: Line | None = None  # where it waits for its turn

    def head(self) -> Delivery | None:
        return self.retries[-1] if self.retries else self.fresh[0] if self.fresh else None

    def pop(self) -> Delivery:
        return self.retries.pop() if self.retries else self.fresh.popleft()

    def put_back(self, delivery: Delivery) -> None:
        if delivery.parked:
            self.retries.append(delivery)
        else:
            self.fresh.appendleft(delivery)

    def drop_revoked(self) -> None:
        self.fresh = deque(delivery for delivery in self.fresh if not delivery.partition.revoked)
        self.retries = [delivery for delivery in self.retries if not delivery.partition.revoked]

    def leave_line(self) -> None:
        if self.line is not None:
            del self.line[self]
            self.line = None


@dataclass(eq=False)
class Pool:
    """Room for calls that several handlers share."""

    size: int
    queues: list["Queue"] = field(default_factory=list)

    def has_room_for(self, queue: "Queue") -> bool:
        """The last place is kept for a handler that has none, so that a slow one cannot shut the others out."""
        free = self.size - sum(each.running for each in self.queues)
        return free > (1 if queue.running and not all(each.running for each in self.queues) else 0)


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
