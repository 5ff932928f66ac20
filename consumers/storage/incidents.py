"""Write down what a consumer could not read, or had to go back for, so that `outbox status` can show it."""

import logging
from typing import NamedTuple

from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage.store import as_json
from outbox.db.database import Rows
from outbox.incidents import IncidentKind

# An incident that grows is reported again with its new totals. Only the failures of listeners are added up here.
_REPORT = f"""
INSERT INTO {{schema}}.incidents AS known
    (consumer, topic, kafka_partition, kind, subject, first_offset, last_offset, events, overtaken_keys)
SELECT %(consumer)s, %(topic)s, %(number)s, * FROM json_to_recordset(%(given)s::json)
    AS given (kind text, subject text, first_offset bigint, last_offset bigint, events bigint, overtaken_keys bigint)
ON CONFLICT (consumer, topic, kafka_partition, kind, subject, first_offset) DO UPDATE
SET last_offset = excluded.last_offset, overtaken_keys = excluded.overtaken_keys, happened_at = now(),
    events = excluded.events + CASE known.kind WHEN '{IncidentKind.LISTENER_FAILED}' THEN known.events ELSE 0 END"""

_REPAIRED = f"""
DELETE FROM {{schema}}.incidents
WHERE (consumer, topic, kafka_partition) = (%(consumer)s, %(topic)s, %(number)s) AND first_offset >= %(offset)s
  AND kind IN ('{IncidentKind.TYPE_MISSED}', '{IncidentKind.NOT_REREAD}', '{IncidentKind.SEEK_LOST}')"""


class Incident(NamedTuple):
    kind: IncidentKind
    first_offset: int
    last_offset: int
    subject: str = ""
    events: int | None = None
    overtaken_keys: int = 0


def report(rows: Rows, consumer: str, partition: PartitionName, incidents: list[Incident]) -> None:
    if incidents:
        latest = {(each.kind, each.subject, each.first_offset): each._asdict() for each in incidents}
        rows(_REPORT, consumer=consumer, topic=partition[0], number=partition[1], given=as_json([*latest.values()]))


def log(consumer: str, partition: PartitionName, incidents: list[Incident]) -> None:
    for it in incidents:
        message = "Consumer %r, topic %r, partition %d, offsets %d to %d: %s. See `outbox status`."
        logging.getLogger("outbox.consumers").warning(
            message, consumer, *partition, it.first_offset, it.last_offset, it.kind
        )


def repaired_from(rows: Rows, consumer: str, partition: PartitionName, offset: int) -> None:
    """Somebody has asked for everything from this offset on to be read, which includes what we had left out."""
    rows(_REPAIRED, consumer=consumer, topic=partition[0], number=partition[1], offset=offset)
