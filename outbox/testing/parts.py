"""Where a consumer under test departs from the real one. The private methods that we override are all here."""

import asyncio
import threading
from collections.abc import Callable
from itertools import takewhile
from typing import Any, cast

from sqlalchemy import Connection

from outbox.consumers.dispatch.retry_loader import RetryLoader
from outbox.consumers.processing.attempt import Attempts
from outbox.consumers.processing.event_loop import EventLoop
from outbox.consumers.processing.processor import Processor
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.offsets import Partition
from outbox.consumers.scheduling.scheduler import Job
from outbox.consumers.storage.claims import Verdict
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.failures import HandlerFailed
from outbox.consumers.storage.progress import ProgressReporter
from outbox.consumers.storage.store import Store
from outbox.consumers.transactions import sessions

Observer = Callable[[Delivery, Verdict | BaseException], None]

_OTHER_LANES = """
SELECT lane FROM {schema}.parked_keys WHERE consumer = %(consumer)s AND lane <> ALL (%(lanes)s::bigint[])"""


class WatchedAttempts(Attempts):
    """Tells `observer` each event's verdict, or the exception that its handler raised."""

    def __init__(
        self, consumer: str, store: Store, factory: sessions.SessionFactory, stop: threading.Event, observer: Observer
    ) -> None:
        super().__init__(consumer, store, factory, stop)
        self._observer = observer
        self._lines: list[_DeferredReporter] = []

    def make(self, job: Job) -> list[Verdict]:
        try:
            verdicts = super().make(job)
        except HandlerFailed as failed:
            if len(job.deliveries) == 1:  # a batch is halved until it is known whose failure this is
                self._observer(job.deliveries[0], failed.error)
            raise
        finally:
            while self._lines:
                self._lines.pop().flush()
        for delivery, verdict in zip(job.deliveries, verdicts, strict=True):
            self._observer(delivery, verdict)
        return verdicts

    def _reporter(self, delivery: Delivery) -> ProgressReporter:
        scope = self._consumer, delivery.envelope.source, delivery.envelope.id
        self._lines.append(_DeferredReporter(self._store, scope, delivery.attempts + 1))
        return self._lines[-1]


class _DeferredReporter(ProgressReporter):
    """Writes progress once the call has ended. A timer would use the test's connection behind its back."""

    def flush(self) -> None:
        if self._unsent is not None:
            self._write_latest()

    def is_cancelled(self) -> bool:
        self._asked_at = float("-inf")
        return super().is_cancelled()

    def _send(self) -> None:
        pass


class ImpatientProcessor(Processor):
    def _sit_out(self, error: BaseException) -> None:
        raise error


class SoleOwner(CrashDetector):
    """There is no group, and a row in partition_owners would make tests that share a database wait for each other."""

    def keep(self, partition: Partition, connection: Connection) -> None:
        pass


class RetriesOnDemand(RetryLoader):
    """Loads only the test's own parked events. The table may also hold an earlier run's, or another process's."""

    def load(self, own: list[Any]) -> None:
        """`own` has the lane and place of each."""
        self._places = {row.place for row in own}
        store = self._store
        self._store = cast(Store, _WithinLanes(store, [row.lane for row in own]))
        try:
            self._load()
        finally:
            self._store = store

    def _run_of(self, rows: list[Any], *arguments: Any) -> list[Delivery]:
        return super()._run_of(list(takewhile(lambda row: row.place in self._places, rows)), *arguments)


class _WithinLanes:
    """Has the queries for retries pass over other lanes as already loaded, so that those cannot fill the page."""

    def __init__(self, store: Store, lanes: list[int]) -> None:
        self._store, self._lanes, self.transaction = store, lanes, store.transaction

    def run(self, connection: Connection, statement: str, /, *, loaded: list[int], **values: object) -> list[Any]:
        others = self._store.run(connection, _OTHER_LANES, consumer=values["consumer"], lanes=self._lanes)
        return self._store.run(connection, statement, loaded=[*loaded, *(row.lane for row in others)], **values)


class LoopOfTest(EventLoop):
    """An async test's clients and pools belong to its own loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._theirs = loop

    def _started(self) -> asyncio.AbstractEventLoop:
        return self._theirs
