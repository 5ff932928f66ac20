"""Turn a consumer's `start` into offsets, for the partitions that it has never read."""

from datetime import datetime

import confluent_kafka

from outbox.consumers.intake.client import group_commits
from outbox.consumers.intake.logs import LogInspector, LogState
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage import starts
from outbox.consumers.storage.store import Store


class FirstOffsets:
    def __init__(self, consumer: str, store: Store, client: confluent_kafka.Consumer, inspector: LogInspector) -> None:
        self._consumer, self._store, self._client, self._inspector = consumer, store, client, inspector
        self.too_early: set[PartitionName] = set()  # of those last asked for, the ones whose start is yet to come

    def find(self, logs: dict[PartitionName, LogState], now: datetime) -> dict[PartitionName, int]:
        """A partition is left out if it is too early, or if Kafka does not answer for it."""
        topics = sorted({topic for topic, _ in logs})
        stored = starts.load(self._store.rows, self._consumer, topics) if topics else {}
        offsets = {name: log.start for name, log in logs.items() if name[0] not in stored}
        self.too_early = {name for name in logs if name[0] in stored and stored[name[0]].at > now}
        for topic, start in stored.items():
            ours = {name: log for name, log in logs.items() if name[0] == topic and name not in self.too_early}
            count = start.partitions
            if ours and count is None:
                count = self._settle(topic, max(log.partitions for log in ours.values()))
            if count is not None:
                offsets |= {name: log.start for name, log in ours.items() if name[1] >= count}
                offsets |= self._inspector.offsets_at({name: ours[name] for name in ours if name[1] < count}, start.at)
        return offsets

    def _settle(self, topic: str, partitions: int) -> int | None:
        """If the group has read any of the topic, the consumer is not new there, whatever this database remembers."""
        commits = group_commits(self._client, [(topic, number) for number in range(partitions)])
        if len(commits) < partitions:
            return None
        return starts.settle(self._store.rows, self._consumer, topic, 0 if any(commits.values()) else partitions)
