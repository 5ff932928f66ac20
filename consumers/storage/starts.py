"""The instant from which a consumer reads each topic. It is stored once, when it first has a handler there."""

from datetime import datetime
from typing import Literal, NamedTuple

from outbox.db.database import Rows

# A consumer that has had the topic before must miss nothing of it, whatever its `start` says now.
_REGISTER = """
INSERT INTO {schema}.starts (consumer, topic, start_at)
SELECT %(consumer)s::text, given.topic, CASE
    WHEN EXISTS (
        SELECT FROM {schema}.subscriptions WHERE consumer = %(consumer)s::text AND topic = given.topic
        UNION ALL
        SELECT FROM {schema}.positions WHERE consumer = %(consumer)s::text AND topic = given.topic
    ) THEN NULL
    WHEN %(is_now)s::boolean THEN now()
    ELSE %(at)s::timestamptz
END
FROM unnest(%(topics)s::text[]) AS given (topic) ORDER BY given.topic
ON CONFLICT DO NOTHING"""

_LOAD = """
SELECT topic, start_at, partitions FROM {schema}.starts
WHERE consumer = %(consumer)s AND topic = ANY (%(topics)s::text[]) AND start_at IS NOT NULL"""

_SETTLE = """
UPDATE {schema}.starts SET partitions = coalesce(partitions, %(partitions)s::integer)
WHERE consumer = %(consumer)s AND topic = %(topic)s RETURNING partitions"""


class TopicStart(NamedTuple):
    at: datetime
    partitions: int | None  # how many it applies to. None until a process has asked Kafka


def register(rows: Rows, consumer: str, topics: list[str], start: Literal["earliest", "now"] | datetime) -> None:
    """Call it before the consumer's subscriptions are replaced."""
    at = start if isinstance(start, datetime) else None
    rows(_REGISTER, consumer=consumer, topics=topics, is_now=start == "now", at=at)


def load(rows: Rows, consumer: str, topics: list[str]) -> dict[str, TopicStart]:
    """Topics that are read from their earliest message are left out."""
    return {topic: TopicStart(at, count) for topic, at, count in rows(_LOAD, consumer=consumer, topics=topics)}


def settle(rows: Rows, consumer: str, topic: str, partitions: int) -> int:
    """Store how many partitions the start applies to, unless another process has. Returns what is stored."""
    found = rows(_SETTLE, consumer=consumer, topic=topic, partitions=partitions)
    return int(found[0][0]) if found else 0
