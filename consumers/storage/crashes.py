"""Find an event that kills its process, at no cost to a process that is healthy.

After an unclean stop, a partition's next calls are written down before they are made. An event that is found there
later runs alone, and is blamed only once it has died alone twice.

An unclean stop shows as a row left in the table of partitions' owners. That table also tells a process that another
has taken its partition, before Kafka does.
"""

from collections.abc import Collection

from sqlalchemy import Connection

from outbox.consumers.scheduling.jobs import Job
from outbox.consumers.scheduling.partitions import Partition, PartitionName
from outbox.consumers.storage.store import Store, as_json
from outbox.db.database import Rows

FATAL_CRASHES = 3
# How long calls are written down for. A guilty event that comes later causes another unclean stop, which starts anew.
TRACKED_CALLS, TRACKED_SECONDS = 1000, 300

_ABANDONED = """
SELECT topic, kafka_partition FROM json_to_recordset(%(given)s::json) AS given (topic text, kafka_partition integer)
JOIN {schema}.partition_owners USING (topic, kafka_partition) WHERE consumer = %(consumer)s AND owner <> %(owner)s"""
_SUSPECTS = """
SELECT topic, kafka_partition, kafka_offset, times
FROM json_to_recordset(%(given)s::json) AS given (topic text, kafka_partition integer)
JOIN {schema}.unfinished_calls USING (topic, kafka_partition) WHERE consumer = %(consumer)s"""
_OWN = """
INSERT INTO {schema}.partition_owners (consumer, topic, kafka_partition, owner)
SELECT %(consumer)s, *, %(owner)s FROM json_to_recordset(%(given)s::json) AS given (topic text, kafka_partition integer)
ON CONFLICT (consumer, topic, kafka_partition) DO UPDATE SET owner = excluded.owner"""
_DISOWN = """
DELETE FROM {schema}.partition_owners
WHERE consumer = %(consumer)s AND owner = %(owner)s AND (topic, kafka_partition) IN (
    SELECT * FROM json_to_recordset(%(given)s::json) AS given (topic text, kafka_partition integer)
)"""
_STILL_OWNED = """
SELECT 1 FROM {schema}.partition_owners
WHERE (consumer, topic, kafka_partition, owner) = (%(consumer)s, %(topic)s, %(number)s, %(owner)s) FOR SHARE"""
_BEGIN = """
INSERT INTO {schema}.unfinished_calls (consumer, topic, kafka_partition, kafka_offset, times)
SELECT %(consumer)s, * FROM json_to_recordset(%(given)s::json)
    AS given (topic text, kafka_partition integer, kafka_offset bigint, times integer)
ON CONFLICT (consumer, topic, kafka_partition, kafka_offset) DO UPDATE SET times = excluded.times"""
_END = """
DELETE FROM {schema}.unfinished_calls WHERE consumer = %(consumer)s AND (topic, kafka_partition, kafka_offset) IN (
    SELECT * FROM json_to_recordset(%(given)s::json) AS given (topic text, kafka_partition integer, kafka_offset bigint)
)"""
_FORGET = """
DELETE FROM {schema}.unfinished_calls
WHERE (consumer, topic, kafka_partition) = (%(consumer)s, %(topic)s, %(number)s)"""


class CrashDetector:
    """`owner` names this process in the table of partitions' owners. With None, it is taken to own them all."""

    def __init__(self, store: Store, consumer: str, owner: str | None) -> None:
        self._store, self._names = store, {"consumer": consumer, "owner": owner}

    def take_over(self, partitions: list[Partition], now: float) -> None:
        """Note in newly assigned partitions what their last owners left behind."""
        by_name = {partition.name: partition for partition in partitions}
        values = self._names | {"given": _partitions(by_name)}
        with self._store.statements() as rows:
            for topic, number in rows(_ABANDONED, **values):
                partition = by_name[topic, number]
                partition.tracked_calls, partition.tracked_until = TRACKED_CALLS, now + TRACKED_SECONDS
            for topic, number, offset, times in rows(_SUSPECTS, **values):
                by_name[topic, number].crashes[offset] = times
            rows(_OWN, **values)

    def hand_over(self, names: Collection[PartitionName]) -> None:
        if names:
            self._store.rows(_DISOWN, **self._names, given=_partitions(names))

    def forget(self, rows: Rows, partition: Partition) -> None:
        """The partition's offsets now belong to other messages, which must not be blamed."""
        rows(_FORGET, **self._names, topic=partition.topic, number=partition.number)
        partition.crashes.clear()

    def still_owns(self, partition: Partition, connection: Connection) -> bool:
        """If it does, no other process can take the partition over until this transaction ends."""
        values = self._names | {"topic": partition.topic, "number": partition.number}
        return self._names["owner"] is None or bool(self._store.run(connection, _STILL_OWNED, **values))

    def begin(self, job: Job) -> None:
        self._store.rows(_BEGIN, **self._names, given=_calls(job))

    def end(self, job: Job) -> None:
        self._store.rows(_END, **self._names, given=_calls(job))


def _partitions(names: Collection[PartitionName]) -> str:
    return as_json([{"topic": topic, "kafka_partition": number} for topic, number in names])


def _calls(job: Job) -> str:
    times = {(*each.partition.name, each.envelope.offset): each.crashes + 1 for each in job.deliveries}
    columns = ("topic", "kafka_partition", "kafka_offset", "times")
    return as_json([dict(zip(columns, (*place, count), strict=True)) for place, count in sorted(times.items())])
