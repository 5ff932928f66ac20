"""Which consumers the database expects, and what each handles. They stay listed while they are not running."""

from collections.abc import Iterable
from datetime import timedelta

from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.monitoring.heartbeat import SILENT_AFTER
from outbox.settings import Settings

# This upsert locks the consumer's row, so two processes that start together replace its subscriptions one at a time.
_REGISTER = """
INSERT INTO {schema}.consumers (name, keep_processed) VALUES (%(name)s, %(keep)s::interval)
ON CONFLICT (name) DO UPDATE SET keep_processed = excluded.keep_processed"""
_SUBSCRIBE = """
WITH given AS (
    SELECT * FROM unnest(%(topics)s::text[], %(types)s::text[]) AS given (topic, type)
), dropped AS (
    DELETE FROM {schema}.subscriptions WHERE consumer = %(name)s AND (topic, type) NOT IN (SELECT * FROM given)
)
INSERT INTO {schema}.subscriptions (consumer, topic, type) SELECT %(name)s, * FROM given ON CONFLICT DO NOTHING"""

_RUNNING = """
SELECT name FROM {schema}.processes WHERE consumer = %(name)s AND NOT stopped AND seen_at > now() - %(silence)s"""
# Its positions stay with its processed events, so that it misses nothing if it ever runs again.
_FORGET = """
WITH processes AS (
    DELETE FROM {schema}.processes WHERE consumer = %(name)s
), unhandled_types AS (
    DELETE FROM {schema}.unhandled_types WHERE consumer = %(name)s
), incidents AS (
    DELETE FROM {schema}.incidents WHERE consumer = %(name)s RETURNING topic
), subscriptions AS (
    DELETE FROM {schema}.subscriptions WHERE consumer = %(name)s RETURNING topic
)
SELECT topic FROM subscriptions UNION SELECT topic FROM incidents"""


def matches(pattern: str, type: str) -> bool:
    """Whether a subscription covers an event's type. '' covers every type, and a trailing `*` those that begin so."""
    if pattern.endswith("*"):
        return type.startswith(pattern[:-1])
    return pattern in ("", type)


def register(rows: Rows, name: str, routes: Iterable[tuple[str, str]], settings: Settings) -> None:
    """`routes` are topics and types. Call it inside a transaction."""
    topics, types = zip(*routes, strict=True)
    rows(_REGISTER, name=name, keep=None if settings.keep_processed == "forever" else settings.keep_processed)
    rows(_SUBSCRIBE, name=name, topics=list(topics), types=list(types))


def forget(rows: Rows, name: str) -> None:
    if rows(_RUNNING, name=name, silence=timedelta(seconds=SILENT_AFTER)):
        raise OutboxError(f"Consumer {name!r} is running. Stop it first.")
    if not rows(_FORGET, name=name):
        raise OutboxError(f"No consumer is named {name!r}. See `outbox status`.")
