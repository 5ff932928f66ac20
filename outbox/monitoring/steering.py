"""What operators have done to consumers that is still in force: pauses, recent seeks and new names."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from outbox.db.database import Rows

_PAUSES = """
SELECT consumer, nullif(topic, '') AS topic, id::text, paused_at, who, reason, is_for_seek FROM {schema}.pauses
WHERE (ends_at > now()) IS NOT FALSE ORDER BY pauses.topic, is_for_seek"""
_SEEKS = """
SELECT consumer, topic, max(sought_at), coalesce(sum(greatest(again_until - next_offset, 0)), 0)::bigint
FROM {schema}.positions WHERE sought_at > now() - interval '1 day' OR again_until > next_offset
GROUP BY consumer, topic ORDER BY topic"""
_NAMES = "SELECT DISTINCT ON (consumer) consumer, name FROM {schema}.consumer_names ORDER BY consumer, named_at DESC"


@dataclass(frozen=True)
class Pause:
    consumer: str
    topic: str | None  # None for all
    paused_at: datetime
    who: str
    reason: str | None
    is_for_seek: bool  # it ends by itself within seconds
    state: Literal["paused", "pausing", "ignored"]  # a process may still be in a call, or be too old to know of pauses

    def covers(self, consumer: str, topic: str) -> bool:
        return self.consumer == consumer and self.topic in (None, topic)


@dataclass(frozen=True)
class Seek:
    """The latest of a topic, if it was within a day or its events are still being run again."""

    consumer: str
    topic: str
    sought_at: datetime
    to_run_again: int  # messages


def pauses(rows: Rows, alive: list[Any]) -> list[Pause]:
    """`alive` has the rows of the live processes."""
    found = []
    for it in rows(_PAUSES):
        obeyed = [process.report.get("obeyed") for process in alive if process.consumer == it.consumer]
        state: Any = "ignored" if None in obeyed else "paused" if all(it.id in ids for ids in obeyed) else "pausing"
        found.append(Pause(it.consumer, it.topic, it.paused_at, it.who, it.reason, it.is_for_seek, state))
    return found


def seeks(rows: Rows) -> list[Seek]:
    return [Seek(*row) for row in rows(_SEEKS)]


def present_names(rows: Rows) -> dict[str, str]:
    """Of the consumers that have been renamed, by the first name, which the tables and Kafka go on using."""
    return dict(rows(_NAMES))
