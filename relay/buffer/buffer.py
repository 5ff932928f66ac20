"""Everything that the relay has in memory, and what to read next. No I/O and no locks."""

from typing import NamedTuple

from outbox.relay.buffer.row import DOUBTFUL, Row
from outbox.relay.buffer.topic import TopicBuffer

BUFFER_ROWS, BUFFER_BYTES = 12_000, 12_000_000  # shared equally by the topics that have work
PAGE_ROWS, PAGE_BYTES = 1_000, 3_000_000  # the most that one query returns, so that a fresh event never waits long
LONG_PAGE_ROWS = 3_000  # where each query is costly whatever it returns
TOPICS_PER_PAGE = 16  # each may bring one event however large. More would make each one's request to Kafka too small
# A stuck topic keeps what it loaded when its share was larger. Reading stops when that adds up to this many buffers.
HARD_LIMIT = 6


class Request(NamedTuple):
    topic: TopicBuffer
    generation: int
    cursor: int
    rows: int
    bytes: int
    known: list[str]  # events above the cursor that have been read already


class RefusedEvent(NamedTuple):
    topic: TopicBuffer
    row: Row
    error_class: str
    error: str


class Buffer:
    def __init__(self) -> None:
        self.topics: dict[str, TopicBuffer] = {}
        self.watermark = 0  # every pending row up to this stamp is loaded, or above its topic's cursor
        self.highest = 0  # no relay has read a higher stamp
        self.has_long_pages = False
        self.acknowledged: list[tuple[TopicBuffer, list[Row]]] = []  # for the marker
        self.refused: list[RefusedEvent] = []  # for the reader to hold; their keys stay in flight until it has
        self.expired: list[tuple[TopicBuffer, list[Row]]] = []  # for the reader to hold

    def topic(self, name: str) -> TopicBuffer:
        if name not in self.topics:
            self.topics[name] = TopicBuffer(name, self.highest)
        return self.topics[name]

    def discovered(self, names: list[str], *, settled: int) -> None:
        """These are all the topics with rows above the watermark, in a snapshot taken after `settled` was."""
        for topic in map(self.topic, names):
            topic.read_from(self.watermark)
        self.watermark = settled

    def rescanned(self, first_stamps: dict[str, int]) -> None:
        """Go back for any row that came without a new stamp, as in a restore into a live database."""
        for name, stamp in first_stamps.items():
            if not ((topic := self.topic(name)).stuck or topic.doubt):  # which would only pass over its keys again
                topic.read_from(stamp - 1)

    def plan(self, now: float) -> list[Request]:
        """What to read next. Topics take turns."""
        self.topics = {name: topic for name, topic in self.topics.items() if not topic.is_idle(now)}
        everything = self.topics.values()
        if self.rows() >= HARD_LIMIT * BUFFER_ROWS or self.bytes() >= HARD_LIMIT * BUFFER_BYTES:
            return []
        busy = sum(1 for topic in everything if topic.loaded or topic.cursor is not None)
        rooms = [(topic, room) for topic in everything if (room := self._room(topic, busy, now))][:TOPICS_PER_PAGE]
        requests = []
        for topic, (cursor, rows, size) in rooms:
            cursor = min(cursor, self.watermark)  # above the watermark, a lower stamp may yet appear
            self.topics[topic.name] = self.topics.pop(topic.name)
            rows, size = min(rows, self._page_rows() // len(rooms)), min(size, PAGE_BYTES // len(rooms))
            requests.append(Request(topic, topic.generation, cursor, rows, size, topic.known(cursor)))
        return requests

    def receive(self, request: Request, rows: list[Row], now: float) -> None:
        """Take the answer to a request, in stamp order."""
        topic = request.topic
        if topic.generation != request.generation:
            return
        if len(rows) < request.rows and sum([row.size for row in rows]) < request.bytes:
            topic.cursor = None
        else:  # one below, because a restore can leave two events with one stamp
            topic.cursor = min(self.watermark, rows[-1].stamp - 1)
        topic.admit([row for row in rows if not row.hold or row.hold == DOUBTFUL], now)
        self.highest = max(self.highest, topic.highest)

    def take(self, now: float) -> list[tuple[TopicBuffer, list[Row]]]:
        """What to send now. An event whose deadline has passed since it was read goes to `expired` instead."""
        batches = []
        for topic in self.topics.values():
            rows = topic.take(now)
            if late := [row for row in rows if row.expires_at is not None and row.expires_at <= now]:
                topic.withdraw(late)
                self.expired.append((topic, late))
                rows = [row for row in rows if row.sent_at]
            if rows:
                batches.append((topic, rows))
        return batches

    def refuse(self, topic: TopicBuffer, row: Row, error_class: str, error: str) -> None:
        row.sent_at = 0  # no producer has it any more
        self.refused.append(RefusedEvent(topic, row, error_class, error))

    def restart(self, *, isolated: bool) -> None:
        """A producer has been discarded. Whatever it had not reported on is read and sent again, in order."""
        for topic in self.topics.values():
            topic.stop_pipelining()
            if unconfirmed := [row for row in topic.in_flight() if row.isolated == isolated]:
                topic.abandon(unconfirmed)

    def bytes(self) -> int:
        return sum(topic.bytes for topic in self.topics.values())

    def rows(self) -> int:
        return sum(len(topic.loaded) for topic in self.topics.values())

    def untaken(self) -> int:
        return sum(topic.untaken() for topic in self.topics.values())

    def is_ahead(self) -> bool:
        """Rows that wait long for the publisher leave the processor's cache, and then cost twice as much."""
        return self.untaken() > self._page_rows()

    def has_more_to_read(self) -> bool:
        return any(topic.cursor is not None for topic in self.topics.values())

    def waits_for_marks(self) -> bool:
        """Whether there is more to read, and acknowledged rows take room. `Topic.acknowledge` frees a large one's."""
        return self.has_more_to_read() and any(rows[0].size for _, rows in self.acknowledged)

    def troubles(self) -> dict[str, str]:
        return {name: topic.trouble for name, topic in self.topics.items() if topic.trouble}

    def _page_rows(self) -> int:
        return LONG_PAGE_ROWS if self.has_long_pages else PAGE_ROWS

    def _room(self, topic: TopicBuffer, busy: int, now: float) -> tuple[int, int, int] | None:
        """From where, and how many rows and bytes, the topic may read. It waits until that is worth a query."""
        if topic.cursor is None or now < topic.paused_until or topic.is_wholly_stuck():
            return None
        if (
            len(topic.skipped) > BUFFER_ROWS and topic.cursor >= self.watermark
        ):  # a slow commit is holding the watermark down
            return None
        share_rows, share_bytes = max(1, BUFFER_ROWS // busy), BUFFER_BYTES // busy
        rows, size = topic.load()
        if rows > share_rows * 3 // 4 or size > share_bytes * 3 // 4:
            return None
        return topic.cursor, share_rows - rows, share_bytes - size
