"""The scheduler and the offset tracker, driven through random histories and checked against plain lists."""

import gc
import weakref
from collections import Counter, defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from outbox.consumers import handlers
from outbox.consumers.intake.assignment import Assignment
from outbox.consumers.intake.starting import Start
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Outcome
from outbox.consumers.scheduling.partitions import Partition
from outbox.consumers.scheduling.scheduler import PATIENCE_SECONDS, Scheduler
from outbox.consumers.storage.positions import DatabaseState, Position
from outbox.consumers.tuning import Tuning


def handler(kind="handler", size=1, **options):
    return handlers.build(kind, lambda *_: None, "t", size, options)


def delivery(to, partition, offset, key):
    return Delivery.of(Envelope("t", partition.number, offset, b"%d" % key, 0, {}, b""), to, partition)


HANDLERS = [
    handler(concurrency=2, breaker=2),
    handler("batch", size=3, concurrency=2, priority=1),
    handler("external", concurrency=3, rate_limit=10),
]
KEYS = st.integers(0, 5)


class SchedulerHistory(RuleBasedStateMachine):
    @initialize(limit=st.sampled_from([None, 1, 3]))
    def begin(self, limit):
        self.scheduler, self.limit, self.now, self.offset = Scheduler(HANDLERS, limit, Tuning()), limit, 0.0, 0
        self.partitions = [Partition("t", number) for number in (0, 1)]
        self.waiting = defaultdict(list)  # by lane, in the order that they must run
        self.jobs = []

    def new(self, to, key):
        self.offset += 1
        return delivery(to, self.partitions[key % 2], self.offset, key)

    @rule(events=st.lists(st.tuples(st.sampled_from(HANDLERS), KEYS, st.sampled_from([0] * 9 + [1])), max_size=6))
    def arrive(self, events):
        for to, key, crashes in events:
            each = self.new(to, key)
            each.crashes = crashes
            self.waiting[each.envelope.lane].append(each)
            self.scheduler.add(each)

    @rule(key=KEYS, owners=st.lists(st.sampled_from(HANDLERS), min_size=1, max_size=3))
    def load_retries(self, key, owners):
        run = [self.new(to, key) for to in owners]
        lane = run[0].envelope.lane
        if lane not in run[0].partition.retries:
            for each in run:
                each.parked = True
            self.waiting[lane][:0] = run
            self.scheduler.add_retries(run)

    @rule(seconds=st.sampled_from([0, 0.05, 2]))
    def dispatch(self, seconds):
        self.now += seconds
        while job := self.scheduler.next_job(self.now):
            assert 1 <= len(job.deliveries) <= min(job.handler.size, *(each.batch_limit for each in job.deliveries))
            busy = {each.envelope.lane for other in self.jobs for each in other.deliveries}
            for each in job.deliveries:
                assert each.envelope.lane not in busy
                assert each is self.waiting[each.envelope.lane].pop(0)
                assert each.handler is job.handler
                assert each.parked or not each.partition.is_at_cap
                assert not each.crashes or (job.alone and len(job.deliveries) == 1)
            self.jobs.append(job)

    @precondition(lambda self: self.jobs)
    @rule(
        index=st.integers(0, 9), outcome=st.sampled_from(["done", "failed", "again", "split"]), room=st.integers(0, 3)
    )
    def finish(self, index, outcome, room):
        job = self.jobs.pop(index % len(self.jobs))
        first, again = job.deliveries[0], outcome in ("again", "split")
        lane, followers = first.envelope.lane, []
        if not first.parked:
            followers = self.scheduler.add_followers(job, [lane], room * first.weight)
            assert followers == [each for each in self.waiting[lane] if not each.parked][: len(followers)]
            self.waiting[lane] = [each for each in self.waiting[lane] if each not in followers]
        if outcome == "failed":
            self.scheduler.queues[job.handler].breaker.failed(first.envelope.offset, self.now)
            self.waiting[lane] = [each for each in self.waiting[lane] if not each.parked]
        for each in reversed((*job.deliveries, *followers)):
            if again and not each.partition.revoked:
                queue = self.waiting[each.envelope.lane]
                queue.insert(0 if each.parked else sum(other.parked for other in queue), each)
        result = Outcome(
            verdicts=("run",) * len(job.deliveries) * (outcome == "done"),
            called=len(job.deliveries),
            again=again,
            split=outcome == "split",
            stale_lanes=frozenset([lane] * (outcome == "failed")),
        )
        self.scheduler.finish(job, result, self.now)

    @rule(number=st.integers(0, 1))
    def rebalance(self, number):
        self.scheduler.revoke(self.partitions[number])
        self.partitions[number] = Partition("t", number)
        for lane, queue in self.waiting.items():
            self.waiting[lane] = [each for each in queue if not each.partition.revoked]

    @rule(number=st.integers(0, 1), is_at_cap=st.booleans())
    def fill_or_empty_the_parked_table(self, number, is_at_cap):
        self.scheduler.set_at_cap(self.partitions[number], is_at_cap)

    @invariant()
    def limits_hold(self):
        assert len(self.jobs) <= (1 if any(job.alone for job in self.jobs) else self.limit or 99)
        assert sum(job.handler.is_transactional for job in self.jobs) <= self.scheduler.connections
        for each in HANDLERS:
            assert sum(job.handler is each for job in self.jobs) <= each.concurrency

    @invariant()
    def partitions_know_what_is_unfinished(self):
        known = [each for queue in self.waiting.values() for each in queue]
        known += [each for job in self.jobs for each in job.deliveries]
        for partition in self.partitions:
            own = [each for each in known if each.partition is partition]
            assert partition.unfinished == {it.envelope.offset: it.envelope.lane for it in own if not it.parked}
            assert dict(partition.retries) == dict(Counter(it.envelope.lane for it in own if it.parked))

    def teardown(self):
        """Nothing is ever left behind."""
        if not hasattr(self, "scheduler"):
            return
        for partition in self.partitions:
            self.scheduler.set_at_cap(partition, False)
        for _ in range(self.offset + 1):
            while self.jobs:
                self.finish(0, "done", 0)
            self.dispatch(10)
        assert not any(self.waiting.values())
        assert not self.scheduler._lanes


class OffsetHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.partition, self.unfinished, self.log, self.committed = Partition("t", 0), [], [], 0
        start, database = Start(Position(0, 0)), DatabaseState("", None, None, None, None)
        self.assignment = Assignment(self.partition, "owner", start, database, str, 0)

    def next_offset(self, gap):
        self.log.append((self.log[-1] if self.log else -1) + 1 + gap)
        self.assignment.advance(None, self.log[-1] + 1)
        return self.log[-1]

    @rule(gap=st.integers(0, 3))
    def arrive(self, gap):
        self.unfinished.append(delivery(HANDLERS[0], self.partition, self.next_offset(gap), 0))
        self.partition.begin(self.unfinished[-1])

    @rule(gap=st.integers(0, 3))
    def pass_an_unmatched_event(self, gap):
        self.next_offset(gap)

    @rule(offset=st.integers(0, 200))
    def load_a_retry(self, offset):
        retry = delivery(HANDLERS[0], self.partition, offset, 0)
        retry.parked = True
        self.partition.begin(retry)

    @precondition(lambda self: self.unfinished)
    @rule(index=st.integers(0, 99))
    def finish(self, index):
        self.partition.finish(self.unfinished.pop(index % len(self.unfinished)))

    @invariant()
    def the_offset_goes_as_far_as_it_may_and_no_further(self):
        update = self.assignment.update(self.partition.first_unfinished())
        self.assignment.confirm(update)
        safe = update.position.next_offset
        assert self.partition.weight == sum(each.weight for each in self.unfinished)
        if not self.log:
            assert safe == 0
            return
        assert safe == (self.unfinished[0].envelope.offset if self.unfinished else self.log[-1] + 1)
        assert safe >= self.committed
        self.committed = safe


TestScheduler = SchedulerHistory.TestCase
TestScheduler.settings = settings(max_examples=150, stateful_step_count=40)
TestOffsets = OffsetHistory.TestCase
TestOffsets.settings = settings(max_examples=50)


def loaded(limit, *loads):
    scheduler, partition = Scheduler([to for to, _ in loads], limit, Tuning()), Partition("t", 0)
    for number, (to, events) in enumerate(loads):
        for key in range(number * 1000, number * 1000 + events):
            scheduler.add(delivery(to, partition, key, key))
    return scheduler


def test_a_busy_handler_leaves_room_for_one_that_has_nothing_yet():
    slow, quiet = handler(), handler()
    scheduler = loaded(4, (slow, 100), (quiet, 0))
    assert len(list(iter(lambda: scheduler.next_job(0), None))) == 3
    scheduler.add(delivery(quiet, Partition("t", 1), 0, 5000))
    assert scheduler.next_job(0).handler is quiet


def test_an_urgent_handler_goes_first_but_cannot_starve_another():
    bulk, urgent = handler(), handler(priority=1)
    scheduler, served = loaded(1, (bulk, 100), (urgent, 100)), []
    for step in range(24):
        job = scheduler.next_job(step * PATIENCE_SECONDS / 9.5)
        served.append(job.handler)
        scheduler.finish(job, Outcome(), 0)
    assert [step for step, each in enumerate(served) if each is bulk] == [10, 21]


def test_waiting_events_are_freed_with_their_scheduler_although_the_collector_does_not_track_them():
    to, partition = handler(), Partition("t", 0)
    scheduler, retry = Scheduler([to], None, Tuning()), delivery(to, partition, 0, 0)
    retry.parked = True
    scheduler.add_retries([retry])
    for offset in range(1, 5):
        scheduler.add(delivery(to, partition, offset, offset % 2))
    alive = weakref.ref(partition)
    del scheduler, partition, retry
    gc.collect()
    assert alive() is None
