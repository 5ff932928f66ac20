"""How the topics share the buffer and each page. No I/O and no locks."""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from outbox.relay.buffer.topic import TopicBuffer
from outbox.relay.tuning import Tuning

# A page can bring one event of each topic, however large. With more topics, each one's batch to Kafka would be tiny.
TOPICS_PER_PAGE = 16
# A stuck topic keeps what it loaded when its share was larger. Reading stops when that adds up to this many buffers.
HARD_LIMIT = 6


class Request(NamedTuple):
    """One topic's part of a page: up to so many rows and bytes, from above the stamp `cursor`."""

    topic: str
    generation: int
    cursor: int
    rows: int
    bytes: int
    known: list[str]  # events above the cursor that have been read already


def size_of(topics: Collection[TopicBuffer]) -> tuple[int, int]:
    return sum([topic.rows for topic in topics]), sum([topic.bytes for topic in topics])


def plan(topics: Collection[TopicBuffer], watermark: int, page_rows: int, tuning: Tuning, now: float) -> list[Request]:
    """A page for the first topics that have rows to read and room for them."""
    rows, size = size_of(topics)
    if rows >= HARD_LIMIT * tuning.buffer_rows or size >= HARD_LIMIT * tuning.buffer_bytes:
        return []
    busy = max(1, sum(1 for topic in topics if topic.rows or topic.cursor is not None))
    share = max(1, tuning.buffer_rows // busy), tuning.buffer_bytes // busy
    readable = (topic for topic in topics if _is_readable(topic, watermark, tuning, now))
    rooms = list(islice(((topic, room) for topic in readable if (room := _room(topic, *share))), TOPICS_PER_PAGE))
    requests = []
    for topic, (rows, size) in rooms:
        cursor = min(topic.cursor or 0, watermark)  # above the watermark, a lower stamp may yet appear
        rows, size = min(rows, page_rows // len(rooms)), min(size, tuning.page_bytes // len(rooms))
        requests.append(Request(topic.name, topic.generation, cursor, rows, size, topic.known(cursor)))
    return requests


def _is_readable(topic: TopicBuffer, watermark: int, tuning: Tuning, now: float) -> bool:
    if topic.cursor is None or now < topic.paused_until or topic.is_wholly_stuck():
        return False
    # The cursor cannot pass the watermark, which a slow commit keeps down, so every query would list more to skip.
    return len(topic.skipped) <= tuning.buffer_rows or topic.cursor < watermark


def _room(topic: TopicBuffer, share_rows: int, share_bytes: int) -> tuple[int, int] | None:
    """How many rows and bytes the topic may read. None until a quarter of its share is free."""
    rows, size = topic.load()
    if rows > share_rows * 3 // 4 or size > share_bytes * 3 // 4:
        return None
    return share_rows - rows, share_bytes - size
