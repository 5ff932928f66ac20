"""Take partitions over: load their positions, compare those with Kafka, and store where reading starts."""

import secrets
from functools import partial

import confluent_kafka

from outbox.consumers.intake.assignment import OTHER_TYPES, Assignment
from outbox.consumers.intake.client import group_commits
from outbox.consumers.intake.first_offsets import FirstOffsets
from outbox.consumers.intake.logs import LogInspector, LogState
from outbox.consumers.intake.screening import Screening
from outbox.consumers.intake.starting import Start, choose_read_back, choose_start
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.partitions import Partition, PartitionName
from outbox.consumers.storage import incidents, positions, unhandled
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.positions import DatabaseState
from outbox.consumers.storage.store import Store
from outbox.consumers.storage.unhandled import PassedOver
from outbox.db.database import Rows
from outbox.monitoring import subscriptions
from outbox.pacing import Clock


def has_handler(routes: Routes, store: Store, topic: str, database: DatabaseState, it: PassedOver) -> bool:
    if it.type == OTHER_TYPES:  # which types it stands for is not known, so any newer handler may be for one
        return database.subscribed_at is not None and database.subscribed_at > it.first_event_at
    patterns = [store.name(handler.type or "") for handler in routes if handler.topic == topic]
    return any(subscriptions.matches(pattern, it.type) for pattern in patterns)


class PositionLoader:
    def __init__(
        self,
        consumer: str,
        routes: Routes,
        store: Store,
        crashes: CrashDetector,
        client: confluent_kafka.Consumer,
        inspector: LogInspector,
        screening: Screening,
        clock: Clock,
    ) -> None:
        self._consumer, self._routes, self._store, self._crashes = consumer, routes, store, crashes
        self._client, self._inspector, self._screening, self._clock = client, inspector, screening, clock
        self._partitions: dict[PartitionName, Partition] = {}  # taken over, and not yet loaded
        self.first_offsets = FirstOffsets(consumer, store, client, inspector)

    def load(self, names: list[PartitionName]) -> list[Assignment]:
        """A partition that cannot be loaded yet is left out. It is safe to try again after any error."""
        # Before the positions, since a commit that is newer than they are would look as if the database had gone back.
        commits = group_commits(self._client, names)
        # A second try would find this process to be the last owner, so it keeps what the first has learnt of a crash.
        partitions = self._partitions = {name: self._partitions.get(name) or Partition(*name) for name in names}
        # From here on, the last owner cannot pass over a parked event without our seeing it below.
        self._crashes.take_over(list(partitions.values()), self._clock())
        topics = list({topic for topic, _ in names})
        with self._store.statements() as rows:
            database = positions.database_state(rows, self._consumer)
            stored = positions.load(rows, self._consumer, topics)
            passed_over = unhandled.load(rows, self._consumer, topics)

        now = self._clock()
        logs = self._inspector.inspect({name: stored[name].samples if name in stored else () for name in commits})
        unread = {name: log for name, log in logs.items() if not (name in stored or commits[name])}
        first_offsets = self.first_offsets.find(unread, database.now)
        starts = {
            name: choose_start(stored.get(name), commits[name], log, first_offsets.get(name, 0))
            for name, log in logs.items()
            if name not in unread or name in first_offsets
        }
        for name, start in starts.items():
            handles = partial(has_handler, self._routes, self._store, name[0], database)
            choose_read_back(start, passed_over.get(name, []), handles, logs[name], database)
        self._add_first_samples(starts, logs)

        for name in (name for name, start in starts.items() if start.has_lost_revision):
            self._screening.screen_parked(name, logs[name].partitions, database.instance)

        owner = secrets.token_hex(8)  # new each time, so that a write that is late from an earlier assignment fails
        with self._store.statements(database.instance) as rows:
            taken = positions.take(rows, self._consumer, owner, {name: it.position for name, it in starts.items()})
            starts = {name: start for name, start in starts.items() if name in taken}
            for name, start in starts.items():
                self._store_start(rows, partitions[name], start, passed_over.get(name, []), logs[name])
        for name, start in starts.items():
            partitions[name].instance, partitions[name].rerun = database.instance, start.position.rerun
            incidents.log(self._consumer, name, start.incidents)
        self._partitions = {name: it for name, it in partitions.items() if name not in starts}
        return [Assignment(partitions[name], owner, it, database, self._store.name, now) for name, it in starts.items()]

    def _add_first_samples(self, starts: dict[PartitionName, Start], logs: dict[PartitionName, LogState]) -> None:
        """A consumer that goes on from a group's offset has read nothing yet, by which to tell that the log changes."""
        wanted = {
            name: start.position.next_offset - 1
            for name, start in starts.items()
            if not start.position.samples and start.position.next_offset > logs[name].start
        }
        for name, sample in (self._inspector.fetch(wanted) if wanted else {}).items():
            starts[name].position = starts[name].position._replace(samples=(sample,) if sample else ())

    def _store_start(
        self, rows: Rows, partition: Partition, start: Start, passed_over: list[PassedOver], log: LogState
    ) -> None:
        consumer, name, kept = self._consumer, partition.name, start.unhandled + start.read_back
        if start.is_moved_back:
            incidents.repaired_from(rows, consumer, name, start.position.next_offset)
        incidents.report(rows, consumer, name, start.incidents)
        unhandled.forget(rows, consumer, name, [it.type for it in passed_over if it not in kept])
        unhandled.add(rows, consumer, name, [it for it in kept if it not in passed_over])
        if start.read_back:
            since = min(it.first_event_at for it in start.read_back)
            start.has_grown = positions.has_grown(rows, consumer, partition.topic, log.partitions, since)
        if start.has_new_offsets:
            self._crashes.forget(rows, partition)
        if partition.number == 0:
            partition.adopted = range(log.partitions, positions.highest_partition(rows, consumer, partition.topic) + 1)
