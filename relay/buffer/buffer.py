"""Everything that the relay has in memory, and what to read next. No I/O and no locks."""

from typing import NamedTuple

from outbox.relay.buffer.row import Row
from outbox.relay.buffer.topic import TopicBuffer
from outbox.relay.tuning import Tuning

# A page can bring one event of each topic, however large. With more topics, each one's batch to Kafka would be tiny.
TOPICS_PER_PAGE = 16
# A stuck topic keeps what it loaded when its share was larger. Reading stops when that adds up to this many buffers.
HARD_LIMIT = 6


class Request(NamedTuple):
    """One topic's part of a page: up to so many rows and bytes, from above the stamp `cursor`."""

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
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self.topics: dict[str, TopicBuffer] = {}
        self.watermark = 0  # every pending row up to this stamp is loaded, or above its topic's cursor
        self.highest = 0  # no relay, this or an earlier one, has read a higher stamp
        self.has_long_pages = False
        self.acknowledged: list[tuple[TopicBuffer, list[Row]]] = []  # by Kafka, for the marker
        # For the reader to move to the held table. Until it has, a refused event's key counts as in flight.
        self.refused: list[RefusedEvent] = []
        self.expired: list[tuple[TopicBuffer, list[Row]]] = []

    def topic(self, name: str) -> TopicBuffer:
        if name not in self.topics:
            self.topics[name] = TopicBuffer(name, self.highest, self._tuning.check_cancellations_every)
        return self.topics[name]

    def discovered(self, names: list[str], *, new_watermark: int) -> None:
        """Take all the topics with rows above the old watermark, from a snapshot that is later than the new one."""
        for topic in map(self.topic, names):
            topic.read_from(self.watermark)
        self.watermark = new_watermark

    def rescanned(self, first_stamps: dict[str, int]) -> None:
        """Go back for any row that came without a new stamp, as in a restore into a live database."""
        for name, stamp in first_stamps.items():
            topic = self.topic(name)
            if not (topic.stuck or topic.cancelling):  # such a topic's first rows are ones that it skips on purpose
                topic.read_from(stamp - 1)

    def plan(self, now: float) -> list[Request]:
        """What to read next. Topics take turns."""
        self.topics = {name: topic for name, topic in self.topics.items() if not topic.is_idle(now)}
        everything, tuning = self.topics.values(), self._tuning
        if self.rows() >= HARD_LIMIT * tuning.buffer_rows or self.bytes() >= HARD_LIMIT * tuning.buffer_bytes:
            return []
        busy = sum(1 for topic in everything if topic.loaded or topic.cursor is not None)
        rooms = [(topic, room) for topic in everything if (room := self._room(topic, busy, now))][:TOPICS_PER_PAGE]
        requests = []
        for topic, (cursor, rows, size) in rooms:
            cursor = min(cursor, self.watermark)  # above the watermark, a lower stamp may yet appear
            self.topics[topic.name] = self.topics.pop(topic.name)  # to the back of the line
            rows, size = min(rows, self._page_rows() // len(rooms)), min(size, tuning.page_bytes // len(rooms))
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
        topic.admit([row for row in rows if not row.hold], now)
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
        """Whether the reader should wait. Rows that wait long for the publisher leave the CPU's cache, and slow it."""
        return self.untaken() > self._page_rows()

    def has_more_to_read(self) -> bool:
        return any(topic.cursor is not None for topic in self.topics.values())

    def waits_for_marks(self) -> bool:
        """Whether marking would make room for rows that wait to be read. Large rows free theirs when acknowledged."""
        return self.has_more_to_read() and any(rows[0].size for _, rows in self.acknowledged)

    def troubles(self) -> dict[str, str]:
        return {name: topic.trouble for name, topic in self.topics.items() if topic.trouble}

    def _page_rows(self) -> int:
        return self._tuning.long_page_rows if self.has_long_pages else self._tuning.page_rows

    def _room(self, topic: TopicBuffer, busy: int, now: float) -> tuple[int, int, int] | None:
        """From where, and how many rows and bytes, the topic may read. None until a quarter of its share is free."""
        tuning = self._tuning
        if topic.cursor is None or now < topic.paused_until or topic.is_wholly_stuck():
            return None
        # The cursor cannot pass the watermark, which a slow commit keeps down, so every query would list more to skip.
        if len(topic.skipped) > tuning.buffer_rows and topic.cursor >= self.watermark:
            return None
        share_rows, share_bytes = max(1, tuning.buffer_rows // busy), tuning.buffer_bytes // busy
        rows, size = topic.load()
        if rows > share_rows * 3 // 4 or size > share_bytes * 3 // 4:
            return None
        return topic.cursor, share_rows - rows, share_bytes - size
