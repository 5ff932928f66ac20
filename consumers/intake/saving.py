"""Store each partition's position as its events are finished, and then commit the same offset to Kafka."""

from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress

import confluent_kafka
from confluent_kafka import KafkaException

from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.intake.assignment import Assignment, Update
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage import incidents, positions, unhandled
from outbox.consumers.storage.positions import Advance
from outbox.consumers.storage.store import Store, is_another_instance, is_outage
from outbox.consumers.tuning import Tuning
from outbox.lifecycle import in_background

QUIET_SECONDS = 5.0  # between writes that have nothing new, which only look for a restore
LAST_WRITE_SECONDS = 2.0


class PositionSaver:
    """The poller calls it. Each write runs on its own thread, so that a slow database does not stop the polling."""

    def __init__(
        self,
        consumer: str,
        alias: str | None,
        store: Store,
        dispatcher: Dispatcher,
        client: confluent_kafka.Consumer,
        tuning: Tuning,
    ) -> None:
        self._consumer, self._store, self._dispatcher, self._client = consumer, store, dispatcher, client
        self._alias, self._clock, self._every = alias, tuning.clock, tuning.save_seconds
        self._writing: tuple[dict[Assignment, Update], Future[set[PartitionName]]] | None = None
        self.refusals = 0  # writes that found a row to be no longer ours. The poller resets it
        self._looked_at = self._written_at = self._clock()

    def tick(self, assignments: Collection[Assignment]) -> None:
        self._finish_writing(0)
        if self._writing is None and self._clock() - self._looked_at >= self._every:
            self._looked_at = self._clock()
            self._commit(assignments)  # in case Kafka has refused the last
            self._write(assignments, even_unchanged=self._clock() - self._written_at >= QUIET_SECONDS)

    def save_now(self, assignments: Collection[Assignment]) -> None:
        """Before giving partitions up. If this fails, the next owner only meets more duplicates."""
        if self._finish_writing(LAST_WRITE_SECONDS):
            self._write(assignments, even_unchanged=False)
            self._finish_writing(LAST_WRITE_SECONDS)

    def _write(self, assignments: Collection[Assignment], *, even_unchanged: bool) -> None:
        unfinished = self._dispatcher.first_unfinished([it.partition for it in assignments])
        updates = {it: it.update(offset) for it, offset in zip(assignments, unfinished, strict=True)}
        if updates and (even_unchanged or any(it.is_news(update) for it, update in updates.items())):
            advances = [Advance(it.name, it.owner, new.position, it.stored.next_offset) for it, new in updates.items()]
            self._writing = updates, in_background(lambda: self._transact(updates, advances), "outbox-positions")
            self._written_at = self._clock()

    def _transact(self, updates: dict[Assignment, Update], advances: list[Advance]) -> set[PartitionName]:
        """Returns the partitions that it has stored. All of a process's live assignments have one database instance."""
        with self._store.statements(next(iter(updates)).partition.instance) as rows:
            stored = positions.advance(rows, self._consumer, advances)
            for name, update in [(it.name, update) for it, update in updates.items() if it.name in stored]:
                incidents.report(rows, self._consumer, name, update.incidents)
                unhandled.forget(rows, self._consumer, name, update.read_back)
                unhandled.add(rows, self._consumer, name, update.passed_over)
        return stored

    def _finish_writing(self, seconds: float) -> bool:
        """Returns False if a write is still in progress."""
        if self._writing is None:
            return True
        updates, future = self._writing
        if not wait([future], seconds).done:
            return False
        self._writing = None
        try:
            stored = future.result()
            self.refusals += len(stored) < len(updates)
        except Exception as error:
            if is_outage(error):  # the next write has all that this one had
                return True
            if not is_another_instance(error):
                raise
            stored = set()
        for it, update in updates.items():
            if it.name in stored:
                it.confirm(update)
        # The database has gone back, or another process has taken the row. The poller loads these partitions again.
        self._dispatcher.drop([it.partition for it in updates if it.name not in stored])
        self._commit([it for it in updates if it.name in stored])
        return True

    def _commit(self, assignments: Collection[Assignment]) -> None:
        wanted = {it: it.stored.commit(self._alias) for it in assignments}
        if commits := [commit.for_kafka(*it.name) for it, commit in wanted.items() if it.committed != commit]:
            with suppress(KafkaException):
                self._client.commit(offsets=commits, asynchronous=True)
