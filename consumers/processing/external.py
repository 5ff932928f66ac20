"""What stands in for the claim around an `@external` call: ask before it, and mark the event as processed after it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from outbox import backoff
from outbox.consumers.processing.batcher import Batcher
from outbox.consumers.scheduling.jobs import Verdict
from outbox.consumers.storage.claims import Candidate, Claims, Ended, Identity
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store, is_outage

RESERVE_SECONDS = 0.25  # after which other keys get the thread


class ExternalClaims:
    """A hundred calls can run at once, so their questions share round trips, and so do their marks."""

    def __init__(self, store: Store, consumer: str, ended: threading.Event) -> None:
        self._store, self._ended = store, ended
        self._claims, self._parked = Claims(store, consumer), ParkedEvents(store, consumer)
        self.ask, self.mark = Batcher(self._ask_together), Batcher(self._mark_together)
        self._reserved: set[Identity] = set()
        self._freed = threading.Condition()

    @contextmanager
    def reserving(self, business_id: Identity | None) -> Iterator[bool]:
        """Events of different keys can share a business id. Yields False if another call in this process has it."""
        if business_id is None:
            yield True
            return
        with self._freed:
            if is_ours := self._freed.wait_for(lambda: business_id not in self._reserved, RESERVE_SECONDS):
                self._reserved.add(business_id)
        try:
            yield is_ours
        finally:
            if is_ours:
                with self._freed:
                    self._reserved.remove(business_id)
                    self._freed.notify_all()

    def _ask_together(self, candidates: list[Candidate]) -> list[Verdict]:
        with self._store.connection() as connection:
            return self._claims.ask(connection, candidates)

    def _mark_together(self, calls: list[Ended]) -> list[None]:
        # The calls have been made, so through an outage only this is repeated, even if the database has gone back.
        backoff.until_it_works("Cannot mark events as processed", is_outage, self._ended)(self._write_marks, calls)
        return [None] * len(calls)

    def _write_marks(self, calls: list[Ended]) -> None:
        parked = [call.candidate.delivery.envelope for call in calls if call.candidate.delivery.parked]
        with self._parked.changing(each.lane for each in parked) if parked else self._store.transaction() as connection:
            self._claims.mark(connection, calls)
            if parked:
                self._parked.remove_processed(connection, parked)
