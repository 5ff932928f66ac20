"""How the topics share the buffer and each page. No I/O and no locks."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from outbox.relay.buffer.topic import TopicBuffer
from outbox.relay.tuning import Tuning

# A page can bring one event of each topic, however large. With more topics, each one's batch to Kafka would be tiny.
TOPICS_PER_PAGE = 16
# With more topics than this, equal shares of the buffer would make tiny batches. Backlogs then take turns to have one
# of this many shares.
TURNS = 32
# A stuck topic keeps what it loaded when its share was larger. Reading stops when that adds up to this many buffers.
HARD_LIMIT = 6

_Room = tuple[TopicBuffer, int, int]  # a topic, and the rows and bytes that it may read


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
    """A page for the first topics that have rows to read and room for them. Backlogs never crowd out the others."""
    if _fill(size_of(topics), tuning) >= HARD_LIMIT:
        return []
    readable = [topic for topic in topics if _is_readable(topic, watermark, tuning, now)]
    busy = max(1, sum(1 for topic in topics if topic.rows or topic.cursor is not None))
    keeping_up = _with_room((topic for topic in readable if not topic.has_backlog), busy, tuning)
    backlogs = _backlogs([topic for topic in readable if topic.has_backlog], topics, busy, tuning)
    fresh = list(islice(keeping_up, TOPICS_PER_PAGE))
    behind = list(islice(backlogs, max(1, page_rows * TURNS // tuning.buffer_rows - bool(fresh))))
    requests = []
    for group, parts in ((fresh, len(fresh) + len(behind)), (behind, len(behind) + bool(fresh))):
        for topic, rows, size in group:
            cursor = min(topic.cursor or 0, watermark)  # above the watermark, a lower stamp may yet appear
            rows, size = min(rows, max(1, page_rows // parts)), min(size, tuning.page_bytes // parts)
            requests.append(Request(topic.name, topic.generation, cursor, rows, size, topic.known(cursor)))
    return requests


def _backlogs(
    readable: list[TopicBuffer], topics: Collection[TopicBuffer], busy: int, tuning: Tuning
) -> Iterator[_Room]:
    """Where there are turns, the next starts when the topics that Kafka is taking have less than a buffer loaded.

    A topic that is stuck keeps its turn's rows. Once those fill a second buffer, the shares are equal again.
    """
    if busy <= TURNS or _fill(size_of(topics), tuning) >= 2:
        return _with_room(readable, busy, tuning)
    must_wait = _fill(size_of([topic for topic in topics if topic.destination and not topic.trouble]), tuning) >= 1
    return _with_room([] if must_wait else readable, TURNS, tuning)


def _fill(size: tuple[int, int], tuning: Tuning) -> float:
    """How many buffers so many rows and bytes take."""
    return max(size[0] / tuning.buffer_rows, size[1] / tuning.buffer_bytes)


def _is_readable(topic: TopicBuffer, watermark: int, tuning: Tuning, now: float) -> bool:
    if topic.cursor is None or now < topic.paused_until or topic.is_wholly_stuck():
        return False
    # The cursor cannot pass the watermark, which a slow commit keeps down, so every query would list more to skip.
    return len(topic.skipped) <= tuning.buffer_rows or topic.cursor < watermark


def _with_room(topics: Iterable[TopicBuffer], shares: int, tuning: Tuning) -> Iterator[_Room]:
    """A topic reads once a quarter of its share is free."""
    share_rows, share_bytes = max(1, tuning.buffer_rows // shares), tuning.buffer_bytes // shares
    for topic in topics:
        rows, size = topic.load()
        if rows <= share_rows * 3 // 4 and size <= share_bytes * 3 // 4:
            yield topic, share_rows - rows, share_bytes - size
