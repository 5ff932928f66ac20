"""What becomes of a parked event that is due, when this process has no handler for its type."""

from collections import defaultdict
from functools import partial
from typing import Any

from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.retry import PermanentError
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.partitions import Partition
from outbox.consumers.storage import unhandled
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.failures import Failure
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store
from outbox.consumers.storage.unhandled import LONGEST_DEPLOY, PassedOver
from outbox.consumers.tuning import Tuning

LOOK_AGAIN_SECONDS = 2.0  # which is also how long the newer process may have to wait once it has the partition


class NoHandler(PermanentError):
    """A parked event has outlived its handler."""


class UnroutedEvents:
    def __init__(self, consumer: str, routes: Routes, store: Store, crashes: CrashDetector, tuning: Tuning) -> None:
        self._consumer, self._routes, self._store, self._crashes = consumer, routes, store, crashes
        self._parked, self._patience = ParkedEvents(store, consumer), tuning.awaiting_seconds

    def settle(self, events: list[tuple[Any, Envelope, Partition]]) -> int:
        """Each is the head of its lane, with its row. Returns how many were passed over."""
        waiting, to_pass = [], defaultdict(list)
        for row, envelope, partition in events:
            if row.seconds_parked < self._patience and self._routes.is_handled_later(envelope):
                waiting.append(envelope)
            elif row.error is None and row.seconds_parked < LONGEST_DEPLOY.total_seconds():
                to_pass[partition].append(envelope)  # as if it had never been parked, so a handler can read it back
            else:
                error = NoHandler("This consumer no longer has a handler for the event's type.")
                self._parked.fail(envelope, Failure.of(error, row.attempts, None), parked=True)
        if waiting:
            self._parked.postpone(waiting, min(LOOK_AGAIN_SECONDS, self._patience))
        return sum(self._pass_over(partition, envelopes) for partition, envelopes in to_pass.items())

    def _pass_over(self, partition: Partition, envelopes: list[Envelope]) -> int:
        by_type = defaultdict(list)
        for envelope in sorted(envelopes, key=lambda each: each.offset):
            by_type[self._store.name(envelope.type)].append(envelope)
        passed = [
            PassedOver(name, it[0].offset, it[-1].offset, len(it), it[0].event_time) for name, it in by_type.items()
        ]
        with self._parked.changing(envelope.lane for envelope in envelopes) as connection:
            # A new owner has already loaded the types that were passed over, and would not read these back.
            if not self._crashes.still_owns(partition, connection):
                return 0
            self._parked.remove(connection, envelopes)
            unhandled.add(partial(self._store.run, connection), self._consumer, partition.name, passed)
        return len(envelopes)
