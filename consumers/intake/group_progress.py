"""Find out how far the whole group has come in some partitions, whichever of its processes reads them."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import confluent_kafka
from confluent_kafka import KafkaException

from outbox.consumers.intake.assignment import Assignment
from outbox.consumers.intake.client import group_commits
from outbox.consumers.intake.loading import has_handler
from outbox.consumers.intake.logs import LogInspector, LogState
from outbox.consumers.intake.starting import choose_read_back, choose_start
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage import positions, unhandled
from outbox.consumers.storage.positions import Position
from outbox.consumers.storage.store import Store
from outbox.kafka.commits import Commit
from outbox.wire import OldPlace


class Progress(NamedTuple):
    """The group's, in one partition."""

    finished_below: int  # every message below it is processed, parked or passed over
    log_end: int | None = None  # known only if the log is shorter than a header has said
    unread_from: int | None = None  # of passed-over events that this process would read back, and that none is yet


class GroupProgress(NamedTuple):
    """By the partitions' numbers, in one topic."""

    progress: dict[int, Progress]  # of those that were asked for
    positions: dict[int, Position]  # of all, from one snapshot of the database


class ProgressReader:
    def __init__(
        self, consumer: str, routes: Routes, store: Store, client: confluent_kafka.Consumer, inspector: LogInspector
    ) -> None:
        self._consumer, self._routes, self._store = consumer, routes, store
        self._client, self._inspector = client, inspector

    def stored_positions(self, askers: Collection[Assignment]) -> dict[PartitionName, Position]:
        """Those of the askers' topics, unchecked against Kafka."""
        return positions.load(self._store.rows, self._consumer, sorted({it.name[0] for it in askers}))

    def read(self, asker: Assignment, places: Collection[OldPlace]) -> GroupProgress:
        """Where Kafka does not answer, the stored position is taken at its word."""
        topic, topic_id = asker.name[0], asker.stored.topic_id
        count = self._inspector.partition_count(topic)
        existing = sorted(place for place in places if count is None or place.partition < count)
        ends = {(topic, place.partition): place.end for place in existing}  # the highest that is asked of each
        commits: dict[PartitionName, Commit | None] = {}
        with suppress(KafkaException):
            commits = group_commits(self._client, ends) if count and ends else {}
        with self._store.statements(asker.partition.instance) as rows:
            database = positions.database_state(rows, self._consumer)
            stored = positions.load(rows, self._consumer, [topic])
            passed_over = unhandled.load(rows, self._consumer, [topic])
            without_positions = positions.read_without_positions(rows, self._consumer, topic)
        # A row that still has an earlier topic's id is about other messages. Its partition has yet to be loaded again.
        stored = {name: it for name, it in stored.items() if not topic_id or it.topic_id in (None, topic_id)}

        logs = self._inspector.inspect({name: stored[name].samples if name in stored else () for name in commits})
        log_ends = self._inspector.high_watermarks([name for name, log in logs.items() if log.end < ends[name]])
        committed = self._committed_progress({name: commits[name] for name in logs.keys() & without_positions}, logs)
        progress = {place.partition: Progress(0, log_end=0) for place in places}  # unless the partition exists
        for name in ends:
            position, finished_below, unread_from = stored.get(name), 0, None
            if name in committed:
                finished_below = committed[name]
            elif position:
                log = logs.get(name, LogState(0, position.next_offset))._replace(has_absent_sample=False)
                start = choose_start(position, commits.get(name), log)
                if not (start.has_new_offsets or start.is_moved_back):  # or else its owner is about to go back
                    handles = partial(has_handler, self._routes, self._store, topic, database)
                    choose_read_back(start, passed_over.get(name, []), handles, log, database)
                    finished_below = position.finished_below
                    unread_from = start.position.read_back_offset if position.read_back_offset is None else None
            progress[name[1]] = Progress(finished_below, log_ends.get(name), unread_from)
        return GroupProgress(progress, {number: it for (_, number), it in stored.items()})

    def _committed_progress(
        self, commits: dict[PartitionName, Commit | None], logs: dict[PartitionName, LogState]
    ) -> dict[PartitionName, int]:
        """For partitions whose owner is of the release that stored no positions, and only commits to Kafka.

        It commits the offset after a message, and so never passes the markers and aborted messages at a log's end.
        """
        offsets = {name: max(commit.offset if commit else 0, logs[name].start) for name, commit in commits.items()}
        return offsets | self._inspector.next_offsets({name: it for name, it in offsets.items() if it < logs[name].end})
