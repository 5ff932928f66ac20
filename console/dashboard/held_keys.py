"""The keys whose new events must wait, at a consumer or at the relay, each with the event at its head."""

from typing import Any

from outbox.console.dashboard.filters import Filter
from outbox.db.database import Rows

# A parked event need not have failed to hold its key: one that is replayed does so until its consumer has run it.
# Only the keys on the page are looked up in full.
_HELD_KEYS = """
WITH keys AS (
    SELECT consumer, lane, NULL AS topic, NULL::bytea AS key_hash, count(*) AS events, min(parked_at) AS since
    FROM {schema}.parked
    WHERE holds AND key IS NOT NULL AND NOT %(relay)s AND (%(consumer)s::text IS NULL OR consumer = %(consumer)s)
      AND (%(topic)s::text IS NULL OR topic = %(topic)s) AND (%(key)s::bytea IS NULL OR key = %(key)s)
      AND (%(digest)s::bytea IS NULL OR sha256(key) = %(digest)s)
    GROUP BY lane, consumer
    UNION ALL
    SELECT NULL, NULL, topic, key_hash, count(*), min(held_at)
    FROM {schema}.held
    WHERE holds AND key_hash IS NOT NULL AND %(consumer)s::text IS NULL
      AND (%(topic)s::text IS NULL OR topic = %(topic)s) AND (%(key)s::bytea IS NULL OR key_hash = sha256(%(key)s))
      AND (%(digest)s::bytea IS NULL OR key_hash = %(digest)s)
    GROUP BY topic, key_hash
), page AS (
    SELECT *, count(*) OVER () AS total FROM keys
    ORDER BY events DESC, since, lane, consumer, topic, key_hash LIMIT %(limit)s OFFSET %(skip)s
)
SELECT page.consumer, page.events - 1 AS waiting, page.since, page.total, head.* FROM page, LATERAL (
    (SELECT topic, key, event_id, state, attempts, next_attempt_at, error_class, CASE WHEN %(reveal)s THEN error END
     FROM {schema}.parked WHERE lane = page.lane AND consumer = page.consumer AND holds ORDER BY place LIMIT 1)
    UNION ALL
    (SELECT topic, (SELECT key FROM {schema}.events WHERE id = event_id), event_id::text, state, NULL, NULL,
            error_class, CASE WHEN %(reveal)s THEN error END
     FROM {schema}.held WHERE topic = page.topic AND key_hash = page.key_hash AND holds
     ORDER BY state = 'waiting', stamp LIMIT 1)
) AS head (topic, key, id, state, attempts, next_attempt_at, error_class, error)
ORDER BY page.events DESC, page.since, page.lane, page.consumer, page.topic, page.key_hash"""


def held_keys(rows: Rows, wanted: Filter, page: int, size: int, *, reveal: bool) -> list[Any]:
    """The longest queue first. Each row has the `total` of all pages."""
    where = {"consumer": wanted.consumer, "relay": wanted.relay, "topic": wanted.topic}
    key = {"key": wanted.key_bytes, "digest": wanted.key_digest}
    return rows(_HELD_KEYS, **where, **key, limit=size, skip=size * (page - 1), reveal=reveal)
