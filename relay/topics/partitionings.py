"""Each topic's number of partitions and its earlier ones, as the database keeps them for the next relay."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from outbox.db.connection import DatabaseConnection
from outbox.relay.lease import Lease, LeaseLost
from outbox.relay.topics.cluster import Description

# The last SELECT does not see what the INSERT adds, so each topic comes once.
_LOAD_OR_ADD = """
WITH given AS (
    SELECT * FROM json_to_recordset(%(topics)s::json) AS given (topic text, topic_id text, partitions integer)
), added AS (
    INSERT INTO {schema}.partitionings (topic, topic_id, partitions, old_ends)
    SELECT *, '[]' FROM given WHERE EXISTS (SELECT FROM {schema}.lease WHERE term = %(term)s FOR SHARE)
    ON CONFLICT (topic) DO NOTHING
    RETURNING topic, topic_id, partitions, old_ends
)
SELECT * FROM added
UNION ALL
SELECT topic, topic_id, partitions, old_ends FROM {schema}.partitionings
WHERE topic = ANY (ARRAY(SELECT topic FROM given))"""
_STORE = """
INSERT INTO {schema}.partitionings (topic, topic_id, partitions, old_ends)
SELECT %(topic)s, %(topic_id)s, %(partitions)s, %(old_ends)s FROM {schema}.lease WHERE term = %(term)s FOR SHARE
ON CONFLICT (topic) DO UPDATE
SET topic_id = excluded.topic_id, partitions = excluded.partitions, old_ends = excluded.old_ends
RETURNING true"""


class StoredPartitioning(NamedTuple):
    topic_id: str | None
    partitions: int
    old_ends: list[list[int]]  # as in `Partitioning`


def load_or_add(
    connection: DatabaseConnection, lease: Lease, found: Mapping[str, Description]
) -> dict[str, StoredPartitioning]:
    """What is stored for these topics. Those that are new are stored as they were found, in one durable commit."""
    given = [{"topic": name, "topic_id": it.topic_id, "partitions": it.partitions} for name, it in found.items()]
    rows = connection.often(_LOAD_OR_ADD, term=lease.term, topics=msgspec.json.encode(given).decode())
    if len(rows) < len(found):
        raise LeaseLost
    return {name: StoredPartitioning(*rest) for name, *rest in rows}


def store(connection: DatabaseConnection, lease: Lease, topic: str, it: StoredPartitioning) -> None:
    """Call this before any event is sent by it. The commit is durable."""
    values = it._asdict() | {"old_ends": msgspec.json.encode(it.old_ends).decode()}
    if not connection.scalar(_STORE, term=lease.term, topic=topic, **values):
        raise LeaseLost
