"""Which events run next. No I/O and no locks.

The events of one topic and key form a lane. A lane's events are handed out in order, and to one job at a time.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterable

from outbox.consumers.handlers import Handler
from outbox.consumers.routes import AWAITED
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.scheduling.partitions import Partition
from outbox.consumers.scheduling.queues import Lane, Line, Pool, Queue
from outbox.consumers.tuning import Tuning

PATIENCE_SECONDS = 1.0  # after which a handler gets a turn whatever its priority
SPARE_CONNECTIONS = 4
BATCH_BYTES = 16_000_000


class Scheduler:
    def __init__(self, handlers: Iterable[Handler], concurrency: int | None, tuning: Tuning) -> None:
        self.queues = {handler: Queue(handler, tuning.longest_probe_seconds) for handler in handlers}
        self.running: dict[Job, list[Delivery]] = {}  # with the later events of its keys that each is to park
        self._at_cap: Line = OrderedDict()  # the lanes whose next event is new, in a partition that may park no more
        self._lanes: dict[int, Lane] = {}
        self._jobs = 0
        self._alone = False
        if concurrency:
            self._share(concurrency, list(self.queues.values()))
        transactional = [queue for queue in self.queues.values() if queue.handler.is_transactional]
        widest = max((queue.handler.concurrency for queue in transactional), default=0)
        self.connections = widest + max(0, min(len(transactional) - 1, SPARE_CONNECTIONS))
        self._share(self.connections, transactional)
        self.queues[AWAITED] = Queue(AWAITED, tuning.longest_probe_seconds)  # it calls nothing, so it takes no room

    def add(self, delivery: Delivery) -> None:
        """Take an event from Kafka."""
        delivery.partition.begin(delivery)
        if delivery.partition.revoked:  # it stays unfinished, so the position stays below it
            return
        lane = self._lane(delivery)
        lane.append(delivery)
        if lane.line is None and not lane.running:
            self._line_up(lane, delivery)

    def add_retries(self, run: list[Delivery]) -> None:
        """Take the first parked events of a lane that has none loaded."""
        lane = self._lane(run[0])
        for delivery in run:
            delivery.partition.begin(delivery)
        lane.retries = run[::-1]
        if not lane.running:
            lane.leave_line()
            self._line_up(lane, run[0])

    def retry_weights(self, lanes: Iterable[int]) -> Counter[Handler | None]:
        """The weight of these lanes' loaded retries, by the handler that each lane is waiting for."""
        weights = Counter[Handler | None]()
        for retries in (self._lanes[number].retries for number in lanes):
            if retries:
                weights[retries[-1].handler] += sum(delivery.weight for delivery in retries)
        return weights

    def next_job(self, now: float) -> Job | None:
        if self._alone:
            return None
        ready = []
        for queue in self.queues.values():
            if queue.has_work() and queue.ready_at <= now:
                if queue.suspects:
                    return None if self.running else self._start(queue, queue.suspects, now)
                if queue.has_room():
                    ready.append(queue)
        if not ready:
            return None
        for queue in ready:
            queue.waiting_since = now if queue.waiting_since is None else queue.waiting_since
        chosen = min(ready, key=lambda queue: _rank(queue, now)) if len(ready) > 1 else ready[0]
        return self._start(chosen, chosen.next_line(), now)

    def wake_at(self, now: float) -> float:
        """When time alone may let another job start."""
        times = [queue.ready_at for queue in self.queues.values() if queue.has_work() and queue.ready_at > now]
        return min(times) if times else math.inf

    def add_followers(self, job: Job, lanes: Iterable[int], room: int) -> list[Delivery]:
        """Give the job what waits behind it in these lanes, up to a weight."""
        followers = self.running[job]
        for lane in map(self._lanes.__getitem__, lanes):
            while lane.fresh and lane.fresh.weight <= room:
                followers.append(lane.fresh)
                room -= lane.fresh.weight
                lane.drop_fresh()
        return followers

    def finish(self, job: Job, outcome: Outcome, now: float) -> None:
        followers = self.running.pop(job)
        self._alone = False
        self.queues[job.handler].finish(job, outcome, now)
        _remember(job, outcome)
        for delivery in reversed((*job.deliveries, *followers)):
            if not outcome.again:
                delivery.partition.finish(delivery)
            elif not delivery.partition.revoked:
                self._lanes[delivery.envelope.lane].put_back(delivery)
        # Half of a failed batch goes to the front, so that the guilty event is found soon.
        # A failed probe goes there too, because probes are taken from the back.
        to_front = outcome.again and bool(outcome.called) and (job.probe or len(job.deliveries) > 1)
        for number in dict.fromkeys([delivery.envelope.lane for delivery in job.deliveries]):
            lane = self._lanes[number]
            lane.running = False
            while lane.retries and number in outcome.stale_lanes and not outcome.again:
                stale = lane.retries.pop()
                stale.partition.finish(stale)
            self._review(lane, first=to_front)

    def revoke(self, partition: Partition) -> None:
        """Forget what has not started. It stays unfinished, so the position stays below it."""
        partition.revoked = True
        self._review_all(partition)

    def set_at_cap(self, partition: Partition, is_at_cap: bool) -> None:
        if partition.is_at_cap != is_at_cap:
            partition.is_at_cap = is_at_cap
            self._review_all(partition)

    def _review_all(self, partition: Partition) -> None:
        for number in dict.fromkeys((*partition.retries, *partition.unfinished.values())):
            if lane := self._lanes.get(number):
                lane.drop_revoked()
                if not lane.running:
                    lane.leave_line()
                    self._review(lane)

    def _start(self, queue: Queue, line: Line, now: float) -> Job:
        alone, probe = line is queue.suspects, queue.breaker.is_open
        limit = 1 if alone or probe else min(queue.handler.size, queue.rate.most_at_once)
        # A probe is the newest event, which is the least likely to be one of those that opened the breaker.
        deliveries = self._take(queue.handler, line, limit, newest=probe)
        partitions = {delivery.partition for delivery in deliveries}
        tracked = alone or any(each.tracked_calls > 0 and now < each.tracked_until for each in partitions)
        job = Job(queue.handler, tuple(deliveries), alone, probe, tracked)
        self.running[job] = []
        self._alone = alone
        self._jobs += 1
        queue.start(job, self._jobs, now)
        return job

    def _take(self, handler: Handler, line: Line, limit: int, *, newest: bool) -> list[Delivery]:
        """Up to `limit` events for one call, from the heads of the lanes in the line."""
        taken: list[Delivery] = []
        weight = 0
        while line:
            lane = self._lanes[next(reversed(line) if newest else iter(line))]
            while (head := lane.head()) and head.handler is handler:
                if head.batch_limit < limit:
                    limit = head.batch_limit
                if taken and (len(taken) >= limit or weight > BATCH_BYTES):
                    return taken
                if not lane.running:
                    lane.leave_line()
                    lane.running = True
                elif head.crashes or head.parked != taken[-1].parked:
                    break
                taken.append(head)
                lane.drop_head()
                weight += head.weight
        return taken

    def _review(self, lane: Lane, *, first: bool = False) -> None:
        if head := lane.head():
            self._line_up(lane, head).move_to_end(lane.number, last=not first)
        else:
            del self._lanes[lane.number]

    def _line_up(self, lane: Lane, head: Delivery) -> Line:
        waits = head.partition.is_at_cap and not head.parked
        line = lane.line = self._at_cap if waits else self.queues[head.handler].line_for(head)
        line[lane.number] = None
        return line

    def _lane(self, delivery: Delivery) -> Lane:
        number = delivery.envelope.lane
        if (lane := self._lanes.get(number)) is None:
            lane = self._lanes[number] = Lane(number)
        return lane

    def _share(self, size: int, queues: list[Queue]) -> None:
        pool = Pool(size, queues)
        for queue in queues:
            queue.pools.append(pool)


def _remember(job: Job, outcome: Outcome) -> None:
    """Keep what the outcome says of the job's events, for their next call."""
    if outcome.history:
        job.deliveries[0].history = outcome.history
    for delivery in job.deliveries if outcome.split else ():
        delivery.batch_limit = (len(job.deliveries) + 1) // 2
    for delivery in job.deliveries if job.tracked and not outcome.outage else ():  # the process has survived the call
        delivery.crashes = 0
        delivery.partition.crashes.pop(delivery.envelope.offset, None)
        delivery.partition.tracked_calls -= bool(outcome.called)


def _rank(queue: Queue, now: float) -> tuple[bool, bool, int, int, int]:
    """Lowest first: a handler with no call running, and among those one that has waited long; then by priority."""
    overdue = not queue.running and queue.waiting_since is not None and now - queue.waiting_since > PATIENCE_SECONDS
    return not overdue, bool(queue.running), -queue.handler.priority, queue.running, queue.served
