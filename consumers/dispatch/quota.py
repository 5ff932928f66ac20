"""The cap on what a consumer keeps in the parked table."""

import logging
import time

from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.storage.store import Store

log = logging.getLogger("outbox.consumers")

MEASURE_EVERY = 1.0
MEASURING_SHARE = 0.02  # of the time, at most, since measuring reads an index entry for every parked event

_BYTES = """
SELECT coalesce(sum(size), 0) FROM {schema}.parked
WHERE state IN ('waiting', 'retrying', 'dead') AND consumer = %(consumer)s"""


class Quota:
    def __init__(self, dispatcher: Dispatcher, store: Store, consumer: str, limit: int) -> None:
        self._dispatcher, self._store, self._consumer, self._limit = dispatcher, store, consumer, limit
        self._measured = 0
        self._added = 0  # by this process since, which errs on the high side
        self._reserved = 0  # about to be added, so a measurement may not see it yet
        self._measure_at = float("-inf")

    @property
    def room(self) -> int:
        return self._limit - self._measured - self._added - self._reserved

    def reserve(self, size: int) -> None:
        """Before parking that much. Call it, and `spend`, with the dispatcher's lock held."""
        self._reserved += size
        self.spend(0)

    def spend(self, size: int, *, reserved: bool = False) -> None:
        """After parking that much."""
        self._added += size
        self._reserved -= size * reserved
        if self.room <= 0 and self._dispatcher.scheduler.fresh_allowed:
            self._dispatcher.scheduler.fresh_allowed = False
            self._measure_at = float("-inf")

    def measure_if_due(self) -> None:
        started, added = time.monotonic(), self._added
        if started < self._measure_at:
            return
        measured = int(self._store.rows(_BYTES, consumer=self._consumer)[0][0])
        was_full, is_full = self._measured >= self._limit, measured >= self._limit
        with self._dispatcher.lock:
            self._measured, self._added = measured, self._added - added
            self._measure_at = started + max(MEASURE_EVERY, (time.monotonic() - started) / MEASURING_SHARE)
            self._dispatcher.scheduler.fresh_allowed = self.room > 0
            self._dispatcher.dispatch()
        if is_full and not was_full:
            log.error(
                "Consumer %r is paused: it has %s bytes parked, and max_parked_bytes is %s. New events wait in Kafka "
                "until retries succeed, or dead letters are replayed or discarded. See `outbox dead list`.",
                self._consumer,
                f"{measured:,}",
                f"{self._limit:,}",
            )
        elif was_full and not is_full:
            log.info("Consumer %r is under max_parked_bytes again, and resumes.", self._consumer)
