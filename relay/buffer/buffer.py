"""The one owner of everything that the relay has in memory. Its threads share nothing else, and only it has a lock.

Each method does no I/O, and wakes the threads to which it has given work. A thread clears its own event before it asks
for work, so a change that is made meanwhile wakes it again.
"""

import threading
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from outbox.relay.buffer import planning
from outbox.relay.buffer.chunk import Chunk, Route
from outbox.relay.buffer.destination import Destination
from outbox.relay.buffer.planning import Request
from outbox.relay.buffer.row import Row
from outbox.relay.buffer.topic import TopicBuffer
from outbox.relay.buffer.wakeup import Wakeup
from outbox.relay.tuning import Tuning

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_Method = Callable[Concatenate["Buffer", Arguments], Result]


class Blame(Enum):
    """What a failure to send is about."""

    EVENT = auto()  # some event of the batch, as one that is invalid
    SIZE = auto()  # some event of the batch, or the batch as a whole
    TOPIC = auto()
    PRODUCER = auto()


class Failure(NamedTuple):
    chunk: Chunk
    blame: Blame
    error_class: str
    error: str


def _locked(method: _Method[Arguments, Result]) -> _Method[Arguments, Result]:
    @wraps(method)
    def call(buffer: "Buffer", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        with buffer._lock:
            return method(buffer, *arguments, **named)

    return call


class Buffer:
    def __init__(self, tuning: Tuning) -> None:
        self.wake_reader, self.wake_describer, self.wake_marker = Wakeup(), threading.Event(), threading.Event()
        self.wake_publisher, self.wake_fenced_publisher = threading.Event(), threading.Event()
        self._tuning, self._clock, self._lock = tuning, tuning.clock, threading.Lock()
        self._topics: dict[str, TopicBuffer] = {}  # those with work, in the order of their turns to be read
        self._destinations: dict[str, Destination] = {}  # these outlast a topic's work
        self._can_fence = True
        self._watermark = 0  # every pending row up to this stamp is loaded, or above its topic's cursor
        self._highest = 0  # no relay, this or an earlier one, has read a higher stamp
        self._page_rows = tuning.page_rows
        self._unseen_rows = 0  # read since the publisher last asked for work
        self._confirmed: list[Chunk] = []  # by Kafka, and not yet marked
        self._refused: list[Failure] = []  # these two are not yet in the held table
        self._expired: list[Chunk] = []

    def wake_all(self) -> None:
        publishers = self.wake_publisher, self.wake_fenced_publisher
        for event in (self.wake_reader, self.wake_describer, *publishers, self.wake_marker):
            event.set()

    # For the reader

    @_locked
    def start_above(self, read_up_to: int) -> None:
        """Earlier relays may have read up to this stamp."""
        self._highest = read_up_to

    @_locked
    def discovered(self, names: list[str], *, new_watermark: int) -> None:
        """Take all the topics with rows above the old watermark, from a snapshot that is later than the new one."""
        for topic in map(self._topic, names):
            topic.read_from(self._watermark)
        self._watermark = new_watermark

    @_locked
    def rescanned(self, first_stamps: dict[str, int]) -> None:
        """Go back for any row that came without a new stamp, as in a restore into a live database."""
        for name, stamp in first_stamps.items():
            topic = self._topic(name)
            if not (topic.stuck or topic.cancelling):  # such a topic's first rows are ones that it skips on purpose
                topic.go_back_to(stamp)
                self.wake_reader.set()

    @_locked
    def is_ahead(self) -> bool:
        """Whether the reader should wait. Rows that wait long for the publisher leave the CPU's cache, and slow it."""
        return self._unseen_rows > self._page_rows

    @_locked
    def plan(self, page_rows: int) -> list[Request]:
        """What to read next. Topics take turns."""
        now = self._clock()
        self._topics = {name: topic for name, topic in self._topics.items() if not topic.is_idle(now)}
        # A topic that is keeping up may have a fresh event at any moment, which waits for the pages ahead of it.
        self._page_rows = page_rows if all(topic.has_backlog for topic in self._topics.values()) else page_rows // 2
        requests = planning.plan(self._topics.values(), self._watermark, self._page_rows, self._tuning, now)
        for request in requests:
            self._topics[request.topic] = self._topics.pop(request.topic)  # to the back of the line
        return requests

    @_locked
    def receive(self, requests: list[Request], pages: list[list[Row]]) -> bool:
        """Take each request's rows, in stamp order. Returns whether any topic has more."""
        for request, rows in zip(requests, pages, strict=True):
            topic = self._topics[request.topic]
            if topic.generation != request.generation:
                continue
            topic.has_backlog = len(rows) >= request.rows or sum([row.size for row in rows]) >= request.bytes
            # One below the last stamp, because a restore can leave two events with one stamp.
            topic.cursor = min(self._watermark, rows[-1].stamp - 1) if topic.has_backlog else None
            topic.admit([row for row in rows if not row.hold], self._clock() + self._tuning.check_cancellations_every)
            self._highest = max(self._highest, topic.highest)
            if rows:
                self._unseen_rows += 0 if self._is_fenced(topic) else len(rows)
                self._wake_publisher_of(topic)
        return self._has_more_to_read()

    @_locked
    def to_hold(self) -> tuple[list[Failure], list[Chunk]]:
        """The refused and the expired events. The caller moves them to the held table, and then calls `unload`."""
        found = self._refused, self._expired
        self._refused, self._expired = [], []
        return found

    @_locked
    def unload(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._topics[chunk.topic].unload(chunk)

    @_locked
    def released(self, first_stamps: dict[str, int]) -> None:
        """Events have come back from the held table, under their old stamps."""
        for name, stamp in first_stamps.items():
            self._topic(name).rewind(stamp)

    @_locked
    def cancellations_to_check(self) -> dict[str, list[int]]:
        """By topic, the stamps of events that an open transaction was cancelling some time ago."""
        now, found = self._clock(), ((name, topic.cancelling) for name, topic in self._topics.items())
        return {name: list(it.stamps) for name, it in found if it and now >= it.check_at}

    @_locked
    def reconsider(self, name: str, still_open: set[int]) -> None:
        self._topics[name].reconsider(still_open, self._clock() + self._tuning.check_cancellations_every)

    # For the describer

    @_locked
    def active_topics(self) -> list[str]:
        return list(self._topics)

    @_locked
    def suspend(self, name: str) -> bool:
        """Send nothing more of this topic until `send_to` is called. Returns whether its keys can be moved now."""
        topic = self._topic(name)
        topic.is_suspended = True
        return topic.is_at_rest()

    @_locked
    def send_to(self, name: str, destination: Destination) -> None:
        """To change the number of partitions, first call `suspend` until it returns True."""
        self._destinations[name] = destination
        if topic := self._topics.get(name):
            topic.use(destination)
            self._wake_publisher_of(topic)
            self.wake_reader.set()

    # For the publishers

    @_locked
    def take(self, *, is_fenced: bool) -> list[Chunk]:
        """What to send now, in order. Each chunk is in flight until it is confirmed, has failed or is abandoned."""
        now, taken = self._clock(), []
        for topic in self._topics.values():
            if expired := topic.take_expired(now):
                self._expired += expired
                self.wake_reader.set()
            if self._is_fenced(topic) == is_fenced:
                taken.append(topic.take(now, is_fenced=is_fenced))
        if not is_fenced:
            if self._unseen_rows > self._page_rows:
                self.wake_reader.set()
            self._unseen_rows = 0
        taken.sort(key=lambda chunks: sum([len(chunk.rows) for chunk in chunks]))  # a fresh event before a backlog
        return [chunk for chunks in taken for chunk in chunks]

    @_locked
    def with_more_to_read(self) -> set[str]:
        return {name for name, topic in self._topics.items() if topic.cursor is not None}

    @_locked
    def confirm(self, chunks: list[Chunk]) -> None:
        now = self._clock()
        for chunk in chunks:
            topic = self._topics[chunk.topic]
            topic.confirm(chunk, now)
            if chunk.has_large_rows and topic.cursor is not None:
                self.wake_reader.set()
            if self._is_fenced(topic) != chunk.route.is_fenced:  # the other publisher has waited for this
                self._wake_publisher_of(topic)
        self._confirmed += chunks
        self.wake_marker.set()

    @_locked
    def fail(self, failures: list[Failure]) -> None:
        """A broker refuses a whole batch, so an event is a dead letter only if it was refused in isolation."""
        now = self._clock()
        for failure in failures:
            chunk, blame, topic = failure.chunk, failure.blame, self._topics[failure.chunk.topic]
            if blame in (Blame.EVENT, Blame.SIZE) and chunk.route.is_isolated:
                topic.refuse(chunk)
                self._refused.append(failure)
            else:
                topic.retry(chunk)
            if blame is Blame.TOPIC:
                topic.pause(f"{failure.error_class}: {failure.error}", now)
            if not (blame is Blame.PRODUCER or (blame is Blame.SIZE and topic.shrink_batches(chunk))):
                topic.isolate(now)
        self.wake_reader.set()

    @_locked
    def abandon(self, route: Route) -> None:
        """Whatever that route's producer has not reported on is to be read and sent again, in order."""
        for topic in self._topics.values():
            topic.abandon(route)
        self.wake_reader.set()

    @_locked
    def stalled(self, sent_before: float) -> list[Chunk]:
        """The unfenced chunks that are still in flight. The fenced publisher watches its own."""
        in_flight = (chunk for topic in self._topics.values() for chunk in topic.in_flight())
        return [chunk for chunk in in_flight if chunk.sent_at < sent_before and not chunk.route.is_fenced]

    @_locked
    def not_set_aside(self, chunks: list[Chunk]) -> list[Chunk]:
        return [chunk for chunk in chunks if chunk.partition not in self._topics[chunk.topic].stuck]

    @_locked
    def set_aside(self, stalled: list[Chunk]) -> None:
        """Leave the rows of these chunks' partitions in the database, so that the other partitions can flow."""
        for chunk in stalled:
            if chunk.partition not in (topic := self._topics[chunk.topic]).stuck:
                topic.set_aside(chunk.partition, self._clock(), is_fenced=chunk.route.is_fenced)
                self.wake_reader.set()

    @_locked
    def resume_partitions(self) -> None:
        for topic in self._topics.values():
            if topic.stuck:
                topic.resume_partitions(self._clock())
                self.wake_reader.set()

    @_locked
    def allow_fencing(self, can_fence: bool) -> None:
        """While Kafka gives the relay no transactions, the topics that should be fenced are sent like any other."""
        self._can_fence = can_fence
        self.wake_all()

    @_locked
    def note_trouble(self, names: Iterable[str], trouble: str) -> None:
        """It stands until Kafka confirms something of that topic."""
        for name in self._topics.keys() & names:
            self._topics[name].trouble = trouble

    # For the marker

    @_locked
    def confirmed(self) -> list[Chunk]:
        """They stay listed until `marked`, so that the next leadership can mark them if this one ends first."""
        return self._confirmed.copy()

    @_locked
    def waits_for_marks(self) -> bool:
        """Whether marking would make room for rows that wait to be read."""
        return self._has_more_to_read() and not all(chunk.has_large_rows for chunk in self._confirmed)

    @_locked
    def marked(self, chunks: list[Chunk]) -> None:
        del self._confirmed[: len(chunks)]
        for chunk in chunks:
            self._topics[chunk.topic].unload(chunk)
        if self._has_more_to_read():
            self.wake_reader.set()

    # For anybody

    @_locked
    def size(self) -> tuple[int, int]:
        """The rows and bytes that are loaded."""
        return planning.size_of(self._topics.values())

    @_locked
    def troubles(self) -> dict[str, str]:
        """Why each topic that is waiting cannot be published."""
        return {name: topic.trouble for name, topic in self._topics.items() if topic.trouble}

    def _topic(self, name: str) -> TopicBuffer:
        if name not in self._topics:
            self._topics[name] = TopicBuffer(name, self._destinations.get(name), self._highest)
            if name not in self._destinations:
                self.wake_describer.set()
        return self._topics[name]

    def _has_more_to_read(self) -> bool:
        return any(topic.cursor is not None for topic in self._topics.values())

    def _is_fenced(self, topic: TopicBuffer) -> bool:
        return self._can_fence and topic.destination is not None and topic.destination.is_fenced

    def _wake_publisher_of(self, topic: TopicBuffer) -> None:
        (self.wake_fenced_publisher if self._is_fenced(topic) else self.wake_publisher).set()
