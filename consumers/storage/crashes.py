"""Find an event that kills its process, at no cost to a process that is healthy.

After an unclean stop, a partition's next calls are written down before they are made. An event that is found there
later runs alone, and is blamed only once it has died alone twice.
"""

import time

import msgspec
from sqlalchemy import Connection

from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.offsets import Partition
from outbox.consumers.scheduling.scheduler import Job
from outbox.consumers.storage.failures import Busy
from outbox.consumers.storage.store import Store
from outbox.lifecycle import process_name

FATAL_CRASHES = 3
TRACKED_CALLS, TRACKED_SECONDS = 1000, 300  # a culprit that comes later causes another unclean stop, nearer to it

_GIVEN = """
json_to_recordset(%(given)s::json) AS given (topic text, kafka_partition integer, kafka_offset bigint, times integer)"""

_ABANDONED = f"""
SELECT topic, kafka_partition FROM {_GIVEN} JOIN {{schema}}.partition_owners USING (topic, kafka_partition)
WHERE consumer = %(consumer)s AND owner <> %(owner)s"""
_SUSPECTS = f"""
SELECT topic, kafka_partition, calls.kafka_offset, calls.times
FROM {_GIVEN} JOIN {{schema}}.unfinished_calls AS calls USING (topic, kafka_partition) WHERE consumer = %(consumer)s"""
_OWN = f"""
INSERT INTO {{schema}}.partition_owners (consumer, topic, kafka_partition, owner)
SELECT %(consumer)s, topic, kafka_partition, %(owner)s FROM {_GIVEN}
ON CONFLICT (consumer, topic, kafka_partition) DO UPDATE SET owner = excluded.owner"""
_DISOWN = f"""
DELETE FROM {{schema}}.partition_owners AS owners USING {_GIVEN}
WHERE (consumer, owner, owners.topic, owners.kafka_partition)
    = (%(consumer)s, %(owner)s, given.topic, given.kafka_partition)"""
_STILL_OWNED = f"""
SELECT 1 FROM {_GIVEN} JOIN {{schema}}.partition_owners AS owners USING (topic, kafka_partition)
WHERE consumer = %(consumer)s AND owner = %(owner)s FOR SHARE OF owners"""
_BEGIN = f"""
INSERT INTO {{schema}}.unfinished_calls (consumer, topic, kafka_partition, kafka_offset, times)
SELECT %(consumer)s, * FROM {_GIVEN}
ON CONFLICT (consumer, topic, kafka_partition, kafka_offset) DO UPDATE SET times = excluded.times"""
_END = f"""
DELETE FROM {{schema}}.unfinished_calls AS calls USING {_GIVEN}
WHERE (consumer, calls.topic, calls.kafka_partition, calls.kafka_offset)
    = (%(consumer)s, given.topic, given.kafka_partition, given.kafka_offset)"""


class CrashDetector:
    def __init__(self, store: Store, consumer: str) -> None:
        self._store = store
        self._names = {"consumer": consumer, "owner": process_name()}

    def take_over(self, partitions: list[Partition]) -> None:
        """Learn what the last owners of newly assigned partitions left behind."""
        by_name = {(partition.topic, partition.number): partition for partition in partitions}
        values = self._names | _partitions(partitions)
        with self._store.transaction() as connection:
            for topic, number in self._store.run(connection, _ABANDONED, **values):
                partition = by_name[topic, number]
                partition.tracked_calls, partition.tracked_until = TRACKED_CALLS, time.monotonic() + TRACKED_SECONDS
            for topic, number, offset, times in self._store.run(connection, _SUSPECTS, **values):
                by_name[topic, number].crashes[offset] = times
            self._store.run(connection, _OWN, **values)

    def hand_over(self, partitions: list[Partition]) -> None:
        self._write(_DISOWN, _partitions(partitions))

    def keep(self, partition: Partition, connection: Connection) -> None:
        """Raise if another process has taken the partition over. None can until this transaction ends."""
        if not self._store.run(connection, _STILL_OWNED, **self._names, **_partitions([partition])):
            raise Busy

    def covers(self, job: Job) -> bool:
        now = time.monotonic()
        return job.alone or any(
            each.partition.tracked_calls > 0 and now < each.partition.tracked_until for each in job.deliveries
        )

    def begin(self, job: Job) -> None:
        self._write(_BEGIN, _calls(job.deliveries))

    def end(self, job: Job) -> None:
        self._write(_END, _calls(job.deliveries))
        for delivery in job.deliveries:
            delivery.crashes = 0
            delivery.partition.crashes.pop(delivery.envelope.offset, None)
            delivery.partition.tracked_calls -= bool(job.called)

    def _write(self, statement: str, values: dict[str, str]) -> None:
        self._store.rows(statement, **self._names, **values)


def _partitions(partitions: list[Partition]) -> dict[str, str]:
    return _given([{"topic": each.topic, "kafka_partition": each.number} for each in partitions])


def _calls(deliveries: list[Delivery]) -> dict[str, str]:
    times = {
        (each.envelope.topic, each.envelope.partition, each.envelope.offset): each.crashes + 1 for each in deliveries
    }
    columns = ("topic", "kafka_partition", "kafka_offset", "times")
    return _given([dict(zip(columns, (*place, count), strict=True)) for place, count in sorted(times.items())])


def _given(rows: list[dict[str, object]]) -> dict[str, str]:
    return {"given": msgspec.json.encode(rows).decode()}
