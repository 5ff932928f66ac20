"""The buffer against a model of PostgreSQL and Kafka, in any interleaving of the relay's threads."""

from collections import defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from outbox.relay.buffer import planning
from outbox.relay.buffer.buffer import Blame, Buffer, Failure
from outbox.relay.buffer.destination import Destination, Partitioning
from outbox.relay.buffer.row import Row
from outbox.relay.reading.watermark import Watermark
from outbox.relay.tuning import Tuning

TOPICS, KEYS = ("a", "b"), (b"\0", b"\1", b"\2", b"\3")
SMALL = {"buffer_rows": 8, "buffer_bytes": 80, "page_rows": 4, "page_bytes": 40}
USUAL = Tuning()
LARGEST = 50
a_topic, a_queue = st.sampled_from(TOPICS), st.integers(0, 5)


def destination(partitions=2, *, is_fenced=False, batch_bytes=1000):
    return Destination(Partitioning(lambda key, count: key[0] % count, partitions), is_fenced, batch_bytes, 10**6)


def row(stamp, key, size=1, expires_at=None):
    return Row(0, stamp, str(stamp), size, key, b"", "type", "source", "", None, None, None, None, expires_at, None)


def stamps(chunks):
    return [each.stamp for chunk in chunks for each in chunk.rows]


class Model(RuleBasedStateMachine):
    """Every event has a key, since the buffer gives a keyless one a partition at random."""

    def __init__(self):
        super().__init__()
        self.tuning = Tuning(clock=lambda: self.now, **SMALL)
        self.buffer, self.watermark, self.now = Buffer(self.tuning), Watermark(), 1.0
        self.events = {}  # stamp: (topic, key, size, expires_at)
        self.committing, self.pending, self.committed, self.expired = {}, set(), set(), set()
        self.follows = {}  # stamp: the events that must reach Kafka first
        self.queues = defaultdict(list)  # the chunks that the producers hold, by route, topic and partition
        self.seen = set()  # the queues from which a broker has accepted something
        self.log = set()
        self.cancelling, self.read_up_to = set(), 0
        self.dead, self.held, self.replayed = set(), set(), set()
        self.partitions = {"a": 2}  # Kafka has yet to describe the other topic
        self.buffer.send_to("a", destination())
        self.reading = self.read()

    # Writers

    @rule(
        topic=a_topic,
        events=st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from([1, 1, 1, LARGEST])), min_size=1, max_size=6),
        life=st.sampled_from([None, None, None, 0.5]),
        slow=st.booleans(),
    )
    def begin_commit(self, topic, events, life, slow):
        drawn = []
        for key, size in events:
            stamp = len(self.events) + 1
            self.events[stamp] = (topic, key, size, life and self.now + life)
            self.follows[stamp] = {each for each in (*self.committed, *drawn) if self.events[each][:2] == (topic, key)}
            drawn.append(stamp)
        self.committing[str(drawn[0])] = drawn
        if not slow:
            self.end_commit(-1, succeeds=True)

    @rule(which=st.sampled_from([0, -1]), succeeds=st.booleans())
    def end_commit(self, which, succeeds):
        if self.committing:
            drawn = self.committing.pop(list(self.committing)[which])
            if succeeds:
                self.pending.update(drawn)
                self.committed.update(drawn)

    @rule(which=st.sampled_from([min, max]))
    def begin_cancel(self, which):
        if unread := [stamp for stamp in self.pending if stamp > self.read_up_to]:
            self.cancelling.add(which(unread))

    @precondition(lambda self: self.cancelling)
    @rule(succeeds=st.booleans())
    def end_cancel(self, succeeds):
        if succeeds:
            self.pending -= self.cancelling
            self.committed -= self.cancelling
            for earlier in self.follows.values():
                earlier -= self.cancelling
        self.cancelling = set()

    @precondition(lambda self: self.dead)
    @rule()
    def replay(self):
        self.replayed |= self.dead

    # The reader and the marker

    def read(self):
        """The reader's pass. Anything else can happen at each yield."""
        above = 0
        while True:
            last = len(self.events)
            yield
            self.watermark.observe(last, frozenset(self.committing))
            self.hold_and_release()
            for name, watched in self.buffer.cancellations_to_check().items():
                self.buffer.reconsider(name, self.cancelling & set(watched))
            self.read_up_to = len(self.events)
            names = sorted({self.events[stamp][0] for stamp in self.pending if stamp > above})
            yield
            self.buffer.discovered(names, new_watermark=(above := self.watermark.value))
            requests = self.buffer.plan(self.tuning.page_rows)
            yield
            pages = list(map(self.page, requests))
            yield
            self.buffer.receive(requests, pages)
            self.held |= {each.stamp for rows in pages for each in rows if each.hold}
            self.pending -= self.held

    def hold_and_release(self):
        if self.replayed and self.replayed == self.dead:
            back, self.dead, self.held, self.replayed = self.dead | self.held, set(), set(), set()
            self.pending |= back
            self.buffer.released({self.events[stamp][0]: stamp for stamp in sorted(back, reverse=True)})
        refused, expired = self.buffer.to_hold()
        refused = [failure.chunk for failure in refused]
        self.dead.update(stamps(refused))
        self.expired.update(stamps(expired))
        self.pending -= self.dead | self.expired
        self.buffer.unload(refused + expired)

    def page(self, request):
        rows, held_keys = [], {self.events[stamp][:2] for stamp in self.dead}
        for stamp in sorted(each for each in self.pending if each <= self.read_up_to):
            topic, *rest = self.events[stamp]
            wanted = topic == request.topic and stamp > request.cursor and str(stamp) not in request.known
            if wanted and len(rows) < request.rows and sum(each.size for each in rows) < request.bytes:
                rows.append(new := row(stamp, *rest))
                new.is_being_cancelled = stamp in self.cancelling
                new.hold = "waiting" if (topic, new.key) in held_keys and not new.is_being_cancelled else None
        return rows

    @rule(steps=st.sampled_from([1, 2, 4, 8]))
    def reader(self, steps):
        for _ in range(steps):
            next(self.reading)

    @rule()
    def marker(self):
        self.pending -= set(stamps(chunks := self.buffer.confirmed()))
        self.buffer.marked(chunks)

    # The describer

    @rule(name=a_topic, partitions=st.sampled_from([2, 2, 3]), is_fenced=st.booleans())
    def describe(self, name, partitions, is_fenced):
        if self.partitions.get(name) == partitions or self.buffer.suspend(name):
            self.partitions[name] = partitions
            self.buffer.send_to(name, destination(partitions, is_fenced=is_fenced))

    # The publishers and Kafka

    @rule(seconds=st.sampled_from([0.1, 0.3, 6]))
    def publishers(self, seconds):
        self.now += seconds
        self.buffer.resume_partitions()
        for chunk in self.buffer.take(is_fenced=False) + self.buffer.take(is_fenced=True):
            assert chunk.expires_at > self.now
            assert {each.key[0] % self.partitions[chunk.topic] for each in chunk.rows} == {chunk.partition}
            assert len(chunk.rows) == 1 or not chunk.route.is_isolated
            self.queues[chunk.route, chunk.topic, chunk.partition].append(chunk)

    @rule(steps=st.integers(1, 3))
    def flow(self, steps):
        for _ in range(steps):
            self.reader(4)
            self.publishers(0.1)
            self.accept(0, 1)

    def chosen(self, which):
        busy = [where for where, queue in self.queues.items() if queue]
        return busy[which % len(busy)] if busy else None

    @rule(which=a_queue, count=st.sampled_from([1, 100]))
    def accept(self, which, count):
        if where := self.chosen(which):
            queue = self.queues[where]
            if where[0].is_isolated:  # it keeps no order
                queue.reverse()
            chunks, queue[:] = queue[:count], queue[count:]
            self.append(where, stamps(chunks))
            self.buffer.confirm(chunks)

    def append(self, where, arrived):
        self.seen.add(where)
        for stamp in arrived:
            assert stamp not in self.cancelling
            missing = self.follows[stamp] - self.log
            assert all((self.events[each][3] or self.now + 1) <= self.now for each in missing), "out of order"
            self.log.add(stamp)

    @rule(which=a_queue, blame=st.sampled_from(Blame))
    def refuse(self, which, blame):
        if where := self.chosen(which):
            self.buffer.fail([Failure(self.queues[where].pop(0), blame, "REFUSED", "why")])
            if not where[0].is_isolated:
                self.discard(where[0])

    @rule(which=a_queue, unreported=st.booleans())
    def replace_producer(self, which, unreported):
        """A broker may have taken more than it reported, and after a gap too if it had never seen this producer."""
        known = sorted({*self.seen, *self.queues})
        route = known[which % len(known)][0] if known else None
        for where, queue in self.queues.items():
            if unreported and where[0] == route:
                self.append(where, stamps(queue)[:2] if where in self.seen else stamps(queue)[1:])
        self.discard(route)

    def discard(self, route):
        self.queues = defaultdict(list, {where: queue for where, queue in self.queues.items() if where[0] != route})
        self.seen = {where for where in self.seen if where[0] != route}
        self.buffer.abandon(route)

    @rule(which=a_queue)
    def stall(self, which):
        if where := self.chosen(which):
            self.buffer.set_aside(self.queues[where])
            if where[0].is_fenced:
                self.discard(where[0])

    @invariant()
    def memory_is_bounded(self):
        rows, size = self.buffer.size()
        assert 0 <= rows <= (planning.HARD_LIMIT + 1) * self.tuning.buffer_rows
        assert rows <= size <= rows * LARGEST

    def teardown(self):
        self.end_cancel(succeeds=False)
        for name in TOPICS:
            self.describe(name, self.partitions.get(name, 2), is_fenced=False)
        for _ in range(2 * len(self.events) + 6):
            self.end_commit(0, succeeds=True)
            self.replay()
            self.reader(8)
            self.publishers(6)
            while self.chosen(0):
                self.accept(0, 100)
            self.marker()
        assert not self.pending, "these were never read"
        assert self.committed - self.expired <= self.log <= self.committed
        assert self.buffer.size() == (0, 0)


TestNothingIsLostOrReordered = Model.TestCase
TestNothingIsLostOrReordered.settings = settings(max_examples=250, stateful_step_count=60)


class Driven:
    """A buffer with one topic, on a clock that stands still."""

    def __init__(self, rows):
        self.now, self.buffer = 1, Buffer(Tuning(clock=lambda: self.now))
        self.buffer.send_to("a", destination())
        self.read(rows)

    def plan(self):
        self.buffer.discovered(["a"], new_watermark=100)
        return self.buffer.plan(USUAL.page_rows)

    def read(self, rows):
        self.buffer.receive(self.plan(), [rows])

    def take(self):
        return self.buffer.take(is_fenced=False)

    def arrives(self, stamp, key=b"\0"):
        self.read([row(stamp, key)])
        return stamps(self.take())


def test_each_partition_sends_one_event_and_then_all_that_it_has():
    it = Driven([row(stamp, KEYS[stamp % 4]) for stamp in range(1, 7)])
    even, odd = sorted(it.take(), key=lambda chunk: chunk.partition)
    assert (stamps([even, odd]), it.take()) == ([2, 1], [])
    it.buffer.confirm([odd])
    assert stamps(it.take()) == [3, 5]
    assert (it.arrives(7, b"\1"), it.arrives(8)) == ([7], [])


def test_a_partition_that_has_been_quiet_starts_again_with_a_single_event():
    it = Driven([row(1, b"\0")])
    it.buffer.confirm(it.take())
    it.now += 2
    assert (it.arrives(2), it.arrives(3)) == ([2], [])


def test_a_new_producer_starts_each_partition_with_a_single_event():
    it = Driven([row(stamp, b"\0") for stamp in (1, 2, 3)])
    it.buffer.confirm(first := it.take())
    it.buffer.abandon(first[0].route)
    assert stamps(it.take()) == [2]


def test_a_partition_changes_producers_only_with_nothing_in_flight():
    it = Driven([row(1, b"\0"), row(2, b"\0")])
    it.buffer.confirm(it.take())
    second = it.take()
    it.buffer.send_to("a", destination(batch_bytes=64))
    assert it.arrives(3) == []
    it.buffer.confirm(second)
    assert [(stamps([chunk]), chunk.route.batch_bytes) for chunk in it.take()] == [([3], 64)]


def test_keys_do_not_move_while_a_refused_event_is_on_its_way_to_the_held_table():
    it = Driven([row(1, b"\2"), row(2, b"\2")])
    it.buffer.fail([Failure(it.take()[0], Blame.EVENT, "REFUSED", "in a batch")])
    it.read([row(1, b"\2"), row(2, b"\2")])
    it.buffer.fail([Failure(alone := it.take()[0], Blame.EVENT, "REFUSED", "alone")])
    assert not it.buffer.suspend("a")
    it.buffer.unload([alone])
    assert it.buffer.suspend("a")


def test_a_fenced_partition_is_not_tried_again_while_it_has_no_leader():
    it = Driven([row(1, b"\0")])
    it.buffer.send_to("a", destination(is_fenced=True)._replace(leaderless=frozenset({0})))
    it.buffer.set_aside(stalled := it.buffer.take(is_fenced=True))
    it.buffer.abandon(stalled[0].route)
    it.now += 100
    for expected in ([], [1]):
        it.buffer.resume_partitions()
        it.read([row(1, b"\0")])
        assert stamps(it.buffer.take(is_fenced=True)) == expected
        it.buffer.send_to("a", destination(is_fenced=True))


def test_an_expired_event_does_not_count_as_its_partitions_first():
    it = Driven([row(1, b"\0", expires_at=1), row(2, b"\0"), row(3, b"\0")])
    assert stamps(it.take()) == [2]
    assert stamps(it.buffer.to_hold()[1]) == [1]


def test_keyless_events_are_spread_over_the_partitions_that_are_not_stuck():
    it = Driven([row(1, b"\0")])
    it.buffer.send_to("a", destination(2))
    it.buffer.set_aside(it.take())
    it.read([row(stamp, None) for stamp in range(2, 60)])
    it.buffer.confirm(first := it.take())
    assert stamps(first + it.take()) == list(range(2, 60))


def test_reading_moves_past_a_stuck_event_that_fills_a_page_by_itself():
    it = Driven([row(1, b"\0")])
    it.buffer.set_aside(it.take())
    it.read([row(2, b"\0", size=USUAL.page_bytes)])
    [request] = it.buffer.plan(USUAL.page_rows)
    assert request.cursor >= 2 or "2" in request.known


def test_a_stuck_key_is_not_passed_by_a_read_that_was_under_way_when_its_partition_came_back():
    it = Driven([row(1, b"\0")])
    it.buffer.set_aside(stalled := it.take())
    it.read([row(2, b"\0", size=USUAL.page_bytes)])
    requests = it.plan()
    it.buffer.confirm(stalled)
    it.buffer.resume_partitions()
    it.buffer.receive(requests, [[row(3, b"\0")]])
    assert it.take() == []
    [request] = it.plan()
    assert (request.cursor, request.known) == (1, [])


def test_pages_are_shorter_while_some_topic_is_keeping_up():
    it = Driven([row(stamp, b"\0") for stamp in range(1, USUAL.page_rows + 1)])
    assert sum(request.rows for request in it.plan()) == USUAL.page_rows
    it.buffer.discovered(["fresh"], new_watermark=100)
    assert sum(request.rows for request in it.plan()) == USUAL.page_rows // 2


def test_stuck_topics_together_cannot_fill_memory():
    buffer = Buffer(USUAL)
    for number in range(1, 300):
        buffer.discovered([f"t{number}"], new_watermark=1000)
        requests = buffer.plan(USUAL.page_rows)
        buffer.receive(requests, [[row(number, None, size=1_000_000)] for _ in requests])
    assert USUAL.buffer_bytes < buffer.size()[1] <= planning.HARD_LIMIT * USUAL.buffer_bytes


class Crowded:
    """200 topics, each with a backlog that never ends."""

    def __init__(self):
        self.buffer, self.stamp, self.names = Buffer(Tuning(clock=lambda: 1)), 0, [f"t{n}" for n in range(200)]
        for name in self.names:
            self.buffer.send_to(name, destination(1))
        self.buffer.discovered(self.names, new_watermark=10**9)

    def read(self):
        """Returns each topic's number of rows."""
        requests = self.buffer.plan(USUAL.page_rows)
        pages = [[row(self.stamp + n + 1, b"\0") for n in range(request.rows)] for request in requests]
        self.stamp += USUAL.page_rows
        self.buffer.receive(requests, pages)
        return {request.topic: request.rows for request in requests}

    def publish(self, but=()):
        while chunks := [chunk for chunk in self.buffer.take(is_fenced=False) if chunk.topic not in but]:
            self.buffer.confirm(chunks)
            self.buffer.marked(chunks)

    def run(self, pages, but=()):
        return [(self.read(), self.publish(but))[0] for _ in range(pages)]


def test_many_backlogs_take_turns_with_large_batches_and_a_fresh_topic_goes_first():
    it = Crowded()
    it.run(20)
    pages = it.run(50)
    assert {name: rows for page in pages for name, rows in page.items()} == dict.fromkeys(it.names, 500)
    while it.read():  # Kafka confirms nothing
        assert it.buffer.size()[0] <= USUAL.buffer_rows + USUAL.page_rows
    it.buffer.discovered(["fresh"], new_watermark=10**9)
    assert list(it.read()) == ["fresh"]


def test_a_backlog_keeps_its_turns_while_all_the_others_are_stuck():
    it = Crowded()
    it.run(20)
    *stuck, healthy = it.names
    it.buffer.note_trouble(stuck, "no broker answers")
    it.run(100, but=stuck)
    assert all(healthy in page for page in it.run(5, but=stuck))
    assert it.buffer.size()[0] < 3 * USUAL.buffer_rows
