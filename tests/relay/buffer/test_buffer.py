"""The scheduling objects against a model of PostgreSQL and Kafka, in any interleaving of the relay's threads."""

from collections import defaultdict

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from outbox.relay.buffer import buffer
from outbox.relay.buffer.row import Row
from outbox.relay.reading.watermark import Watermark
from outbox.relay.tuning import Tuning

TOPICS, KEYS, PARTITIONS = ("a", "b"), (b"\0", b"\1", b"\2", None), 2
SMALL, USUAL = Tuning(buffer_rows=8, buffer_bytes=80, page_rows=4, page_bytes=40), Tuning()
LARGEST = 50


def place(key):
    return key[0] % PARTITIONS if key else 0


def row(stamp, key, size=1, expires_at=None):
    return Row(0, stamp, str(stamp), size, key, b"", "type", "source", "", None, None, None, None, expires_at, None)


class Model(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.buffer, self.watermark, self.now = buffer.Buffer(SMALL), Watermark(), 1.0
        self.events = {}  # stamp: (topic, key, size, expires_at)
        self.committing, self.pending, self.committed, self.expired = {}, set(), set(), set()
        self.follows = {}  # stamp: the events that must reach Kafka first
        self.queues = defaultdict(list)  # what the producer holds, by topic and partition
        self.seen = set()  # the partitions that have accepted something from this producer
        self.log = set()
        self.cancelling, self.read_up_to = set(), 0
        self.reading = self.read()

    # Writers

    @rule(
        topic=st.sampled_from(TOPICS),
        events=st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from([1, 1, LARGEST])), min_size=1, max_size=6),
        life=st.sampled_from([None, None, None, 2]),
        slow=st.booleans(),
    )
    def begin_commit(self, topic, events, life, slow):
        stamps = []
        for key, size in events:
            stamp = len(self.events) + 1
            self.events[stamp] = (topic, key, size, life and self.now + life)
            earlier = (*self.committed, *stamps)
            self.follows[stamp] = {each for each in earlier if key and self.events[each][:2] == (topic, key)}
            stamps.append(stamp)
        self.committing[str(stamps[0])] = stamps
        if not slow:
            self.end_commit(-1, succeeds=True)

    @rule(which=st.sampled_from([0, -1]), succeeds=st.booleans())
    def end_commit(self, which, succeeds):
        if self.committing:
            stamps = self.committing.pop(list(self.committing)[which])
            if succeeds:
                self.pending.update(stamps)
                self.committed.update(stamps)

    @rule(which=st.sampled_from([min, max]))
    def begin_cancel(self, which):
        if unread := [stamp for stamp in self.pending if stamp > self.read_up_to]:
            self.cancelling.add(which(unread))

    @rule(succeeds=st.booleans())
    def end_cancel(self, succeeds):
        if succeeds:
            self.pending -= self.cancelling
            self.committed -= self.cancelling
            for earlier in self.follows.values():
                earlier -= self.cancelling
        self.cancelling = set()

    # The reader and the marker

    def read(self):
        """The reader's pass. Anything else can happen at each yield."""
        while True:
            last = len(self.events)
            yield
            self.watermark.observe(last, frozenset(self.committing))
            for topic, rows in self.buffer.expired:
                self.expired.update(each.stamp for each in rows)
                self.pending -= self.expired
                topic.unload(rows)
            self.buffer.expired = []
            for topic in self.buffer.topics.values():
                topic.reconsider(self.cancelling & topic.cancelling.stamps if topic.cancelling else set(), self.now)
            above, self.read_up_to = self.buffer.watermark, len(self.events)
            names = sorted({self.events[stamp][0] for stamp in self.pending if stamp > above})
            yield
            self.buffer.discovered(names, new_watermark=self.watermark.value)
            requests = self.buffer.plan(self.now)
            yield
            pages = list(map(self.page, requests))
            yield
            for request, rows in zip(requests, pages, strict=True):
                self.buffer.receive(request, rows, self.now)

    def page(self, request):
        rows = []
        for stamp in sorted(each for each in self.pending if each <= self.read_up_to):
            topic, *rest = self.events[stamp]
            wanted = topic == request.topic.name and stamp > request.cursor and str(stamp) not in request.known
            if wanted and len(rows) < request.rows and sum(each.size for each in rows) < request.bytes:
                rows.append(row(stamp, *rest))
                rows[-1].is_being_cancelled = stamp in self.cancelling
        return rows

    @rule(steps=st.sampled_from([1, 2, 4, 8]))
    def reader(self, steps):
        for _ in range(steps):
            next(self.reading)

    @rule()
    def marker(self):
        for topic, rows in self.buffer.acknowledged:
            self.pending -= {each.stamp for each in rows}
            topic.unload(rows)
        self.buffer.acknowledged = []

    # The publisher and Kafka

    @rule()
    def publisher(self):
        self.now += 1
        for topic in self.buffer.topics.values():
            topic.resume_partitions()
        for topic, rows in self.buffer.take(self.now):
            for each in rows:
                assert each.expires_at is None or each.expires_at > self.now
                self.queues[topic.name, place(each.key)].append(each)

    @rule(name=st.sampled_from(TOPICS), partition=st.integers(0, PARTITIONS - 1), count=st.sampled_from([1, 100]))
    def accept(self, name, partition, count):
        queue = self.queues[name, partition]
        rows, queue[:] = queue[:count], queue[count:]
        if rows:
            self.append(name, partition, rows)
            self.buffer.topics[name].acknowledge(rows)
            self.buffer.acknowledged.append((self.buffer.topics[name], rows))

    def append(self, name, partition, rows):
        self.seen.add((name, partition))
        for each in rows:
            assert each.stamp not in self.cancelling
            missing = self.follows[each.stamp] - self.log
            assert all((self.events[stamp][3] or self.now + 1) <= self.now for stamp in missing), "out of order"
            self.log.add(each.stamp)

    @rule(unreported=st.booleans())
    def replace_producer(self, unreported):
        """A broker may have taken more than it reported, and after a gap too if it had never seen this producer."""
        for where, queue in self.queues.items():
            if unreported:
                self.append(*where, queue[:2] if where in self.seen else queue[1:])
        self.queues.clear()
        self.seen.clear()
        self.buffer.restart(isolated=False)

    @rule(name=st.sampled_from(TOPICS), partition=st.integers(0, PARTITIONS - 1))
    def stall(self, name, partition):
        if stalled := self.queues[name, partition]:
            self.buffer.topics[name].set_aside(stalled, place, PARTITIONS)

    @invariant()
    def memory_is_counted_and_bounded(self):
        loaded = [each for topic in self.buffer.topics.values() for each in topic.loaded.values()]
        assert self.buffer.bytes() == sum(each.size for each in loaded)
        assert len(loaded) <= (buffer.HARD_LIMIT + 1) * SMALL.buffer_rows

    def teardown(self):
        self.end_cancel(succeeds=False)
        for _ in range(len(self.events) + 3):
            self.end_commit(0, succeeds=True)
            self.turn()
        assert not self.pending, "these were never read"
        assert self.committed - self.expired <= self.log <= self.committed
        assert not self.buffer.rows()

    def turn(self):
        self.reader(8)
        self.publisher()
        for name, partition in list(self.queues):
            self.accept(name, partition, 100)
        self.marker()


TestNothingIsLostOrReordered = Model.TestCase
TestNothingIsLostOrReordered.settings = settings(max_examples=250, stateful_step_count=60)


def loaded_buffer(rows):
    state = buffer.Buffer(USUAL)
    state.discovered(["a"], new_watermark=100)
    state.receive(state.plan(1)[0], rows, 0)
    return state, state.topics["a"]


def taken(state, now=1):
    return [each for _, rows in state.take(now) for each in rows]


def test_a_key_sends_one_event_and_then_a_whole_run():
    state, topic = loaded_buffer([row(stamp, b"k") for stamp in (1, 2, 3)])
    [first] = taken(state)
    assert taken(state) == []
    topic.acknowledge([first])
    assert [each.stamp for each in taken(state)] == [2, 3]


def arrives(state, stamp, now=1):
    state.topics["a"].admit([row(stamp, b"k")], now)
    return [each.stamp for each in taken(state, now)]


def test_a_run_grows_in_flight_only_after_its_keys_first_acknowledgement():
    state, topic = loaded_buffer([row(1, b"k")])
    first = taken(state)
    assert arrives(state, 2) == arrives(state, 3) == []
    topic.acknowledge(first)
    assert (arrives(state, 4), arrives(state, 5)) == ([2, 3, 4], [5])
    topic.stop_pipelining()
    assert arrives(state, 6) == []


def test_nothing_joins_a_run_across_a_change_between_the_two_producers():
    state, topic = loaded_buffer([row(1, b"k"), row(2, b"k")])
    topic.acknowledge(taken(state))
    topic.isolated_until = 2
    assert [(each.stamp, each.isolated) for each in taken(state)] == [(2, True)]
    assert arrives(state, 3, now=3) == []

    state, topic = loaded_buffer([row(1, b"k"), row(2, b"k")])
    topic.acknowledge(taken(state))
    assert [(each.stamp, each.isolated) for each in taken(state)] == [(2, False)]
    topic.isolated_until = 2
    assert arrives(state, 3) == arrives(state, 4, now=3) == []


def test_a_new_producer_starts_each_key_with_a_single_event():
    state, topic = loaded_buffer([row(stamp, b"k") for stamp in (1, 2, 3)])
    topic.acknowledge(taken(state))
    state.restart(isolated=False)
    assert [each.stamp for each in taken(state)] == [2]


def test_an_expired_event_does_not_count_as_its_keys_first_acknowledgement():
    state, _ = loaded_buffer([row(1, b"k", expires_at=1), row(2, b"k"), row(3, b"k")])
    assert taken(state) == []
    assert [each.stamp for each in taken(state)] == [2]


def test_reading_moves_past_a_stuck_event_that_fills_a_page_by_itself():
    state, topic = loaded_buffer([row(1, b"\0")])
    topic.set_aside(taken(state), place, PARTITIONS)
    topic.read_from(1)
    state.receive(state.plan(1)[0], [row(2, b"\0", size=USUAL.page_bytes)], 0)
    [request] = state.plan(1)
    assert request.cursor >= 2 or "2" in request.known


def test_a_stuck_key_is_not_passed_by_a_read_that_was_under_way_when_its_partition_came_back():
    state, topic = loaded_buffer([row(1, b"\0")])
    topic.set_aside(stalled := taken(state), place, PARTITIONS)
    topic.read_from(1)
    state.receive(state.plan(1)[0], [row(2, b"\0", size=USUAL.page_bytes)], 0)
    [request] = state.plan(1)
    topic.acknowledge(stalled)
    topic.resume_partitions()
    state.receive(request, [row(3, b"\0")], 0)
    assert taken(state) == []
    [request] = state.plan(1)
    assert (request.cursor, request.known) == (1, [])


def test_stuck_topics_together_cannot_fill_memory():
    state = buffer.Buffer(USUAL)
    for number in range(1, 300):
        state.discovered([f"t{number}"], new_watermark=1000)
        for request in state.plan(1):
            state.receive(request, [row(number, None, size=1_000_000)], 0)
    assert USUAL.buffer_bytes < state.bytes() <= buffer.HARD_LIMIT * USUAL.buffer_bytes
