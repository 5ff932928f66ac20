"""Whether each sequence counts in order, and is ahead of the rows.

One that has started again, as after logical replication, jumps to the server's clock when it is next used: see
migrations/functions/advance_sequences.sql. So it is at fault only if it will not jump, or not far enough.
"""

from typing import NamedTuple

import psycopg

from outbox.console.doctor import schema
from outbox.console.doctor.findings import Findings, failure, ok, unchecked
from outbox.console.doctor.installation import Installation


class Sequence(NamedTuple):
    name: str
    harm: str  # of being behind
    floor: str  # the least that it may be
    safe: str | None = None  # a value to set it to, if `floor` only samples the rows
    will_jump: str = "last_value < {schema}.sequence_floor()"


def _highest(*tables: str) -> str:
    return "greatest(" + ", ".join(f"(SELECT max(stamp) FROM {table})" for table in tables) + ")"


_QUEUES = ("{schema}.pending", "{schema}.scheduled", "{schema}.held")
_LATELY_SENT = "(SELECT stamp FROM {schema}.sent ORDER BY sent_at DESC LIMIT 20000) AS latest"  # no index on stamp
_ANY_STAMP = _highest(*_QUEUES, "{schema}.sent")

_SEQUENCES = (
    Sequence("stamps", "new events can overtake earlier ones", _highest(*_QUEUES, _LATELY_SENT), _ANY_STAMP),
    Sequence(
        "read_up_to",
        "cancel() can return True for an event that is in Kafka",
        _highest("{schema}.held", _LATELY_SENT),
        _ANY_STAMP,  # a relay may have read any of them
        will_jump="NOT is_called AND (SELECT last_value FROM {schema}.stamps) < {schema}.sequence_floor()",
    ),
    Sequence("call_ids", "handlers' transactions fail on a duplicate key", "(SELECT max(id) FROM {schema}.calls)"),
    Sequence("parked_place_seq", "parked events can run out of order", "(SELECT max(place) FROM {schema}.parked)"),
)
_ORDERING = ["stamps", "parked_place_seq"]

_DISORDERLY = """
SELECT sequencename AS name, cache_size, increment_by, cycle FROM pg_sequences
WHERE schemaname = %(schema)s AND sequencename = ANY (%(names)s) AND (cache_size > 1 OR increment_by <> 1 OR cycle)
ORDER BY 1"""
_POSITION = """
SELECT CASE WHEN {will_jump} THEN (date_part('epoch', clock_timestamp()) * 1000000)::bigint
            ELSE last_value - (NOT is_called)::integer END,
       {floor}
FROM {source}"""


def check(installation: Installation) -> Findings:
    schema.require(installation)
    for it in installation.database.rows(_DISORDERLY, schema=installation.settings.schema, names=_ORDERING):
        yield failure(
            f"{it.name} has CACHE {it.cache_size} INCREMENT {it.increment_by}{' CYCLE' * it.cycle}. "
            "A key's order needs it to count up by one, with no cache.",
            "Run this as its owner.",
            installation.settings.qualify(f"ALTER SEQUENCE {{schema}}.{it.name} CACHE 1 INCREMENT 1 NO CYCLE;"),
        )
    for sequence in _SEQUENCES:
        try:
            yield from _position(installation, sequence)
        except (psycopg.ProgrammingError, psycopg.errors.QueryCanceled) as error:
            yield unchecked(error, sequence.name)
    yield ok("They count in order, and each goes on from above the stored rows.")


def _position(installation: Installation, it: Sequence) -> Findings:
    # A sequence is read as it is now, and the rows as they were when the statement began, so traffic cannot mislead.
    source = f"{{schema}}.{it.name}"
    ((value, floor),) = installation.database.rows(
        _POSITION.format(will_jump=it.will_jump, floor=it.floor, source=source)
    )
    if floor is not None and value < floor:
        yield failure(
            f"{it.name} goes on from {max(value, 0):,} and the stored rows reach {floor:,}, so {it.harm}.",
            "Stop the application, relays and consumers, and run this as its owner.",
            installation.settings.qualify(
                f"SELECT setval('{source}', greatest(last_value, {it.safe or it.floor})) FROM {source};"
            ),
        )
