"""Each topic's number of partitions and its earlier ones, as the database keeps them for the next relay."""

from typing import NamedTuple

import msgspec

from outbox.db.connection import DatabaseConnection
from outbox.relay.lease import Lease, LeaseLost

_LOAD = "SELECT topic_id, partitions, old_ends FROM {schema}.partitionings WHERE topic = %(topic)s"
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


def load(connection: DatabaseConnection, topic: str) -> StoredPartitioning | None:
    return next((StoredPartitioning(*row) for row in connection.rows(_LOAD, topic=topic)), None)


def store(connection: DatabaseConnection, lease: Lease, topic: str, it: StoredPartitioning) -> None:
    """Call this before any event is sent by it. The commit is durable."""
    values = it._asdict() | {"old_ends": msgspec.json.encode(it.old_ends).decode()}
    if not connection.scalar(_STORE, term=lease.term, topic=topic, **values):
        raise LeaseLost
