"""Write a running handler's progress, and read requests to cancel it, outside the handler's own transaction.

Both can be used in a tight loop, since each goes to the database at most once in `PAUSE_SECONDS`. Neither fails the
handler when the database does not answer. Neither blocks an event loop: there a thread does the work, and
`is_cancelled` gives the last answer that has come.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from sqlalchemy import exc

from outbox.consumers.event_loop import running_loop
from outbox.consumers.storage.store import Store
from outbox.lifecycle import in_background

PAUSE_SECONDS = 0.05
LONGEST_MESSAGE = 2_000

_REPORT = """
INSERT INTO {schema}.progress (event_id, consumer, source, attempt, done, total, message)
VALUES (%(id)s, %(consumer)s, %(source)s, %(attempt)s, %(done)s, %(total)s, %(message)s)
ON CONFLICT (event_id, consumer, source) DO UPDATE
SET reported_at = now(), attempt = excluded.attempt, done = excluded.done, total = excluded.total,
    message = excluded.message"""
_CANCELLED = "SELECT 1 FROM {schema}.cancellations WHERE event_id = %(id)s"

Defer = Callable[[Callable[[], object]], None]

_reports = threading.Lock()  # protects every reporter's `_unsent`


class ProgressReporter(msgspec.Struct, eq=False, gc=False):
    """With `_defer`, nothing depends on time: each write is handed to it, and each question goes to the database."""

    _store: Store
    scope: tuple[str, str, str]  # the consumer, and the event's source and id
    _attempt: int
    _defer: Defer | None
    _unsent: dict[str, object] | None = None  # while it is set, one write is under way or waiting for its timer
    _reported_at: float = -math.inf
    _asked_at: float = -math.inf
    _cancelled: bool = False

    def report(self, done: float, total: float | None, message: str | None) -> None:
        text = None if message is None else self._store.text(str(message), LONGEST_MESSAGE)
        values = {"done": _finite(done), "total": None if total is None else _finite(total), "message": text}
        with _reports:
            busy, self._unsent = self._unsent is not None, dict(values)
        if not busy and self._defer:
            self._defer(self._write_latest)
        elif not busy and running_loop():
            in_background(self._send)
        elif not busy:
            self._send()

    def is_cancelled(self) -> bool:
        if not self._cancelled and (self._defer or time.monotonic() - self._asked_at > PAUSE_SECONDS):
            if running_loop() and not self._defer:
                self._asked_at = math.inf  # so that no other question is sent until this one has its answer
                in_background(self._ask)
            else:
                self._ask()
        return self._cancelled

    def _ask(self) -> None:
        with suppress(exc.SQLAlchemyError):
            self._cancelled = bool(self._store.rows(_CANCELLED, id=self.scope[2]))
        self._asked_at = time.monotonic()

    def _send(self) -> None:
        if time.monotonic() - self._reported_at >= PAUSE_SECONDS and self._write_latest():
            return
        timer = threading.Timer(PAUSE_SECONDS, self._send)
        timer.daemon = True
        timer.start()

    def _write_latest(self) -> bool:
        """Return False if a newer report has come meanwhile."""
        values, names = self._unsent, dict(zip(("consumer", "source", "id"), self.scope, strict=True))
        with suppress(exc.SQLAlchemyError):
            self._store.rows(_REPORT, **names, attempt=self._attempt, **values or {})
        self._reported_at = time.monotonic()
        with _reports:
            if self._unsent is values:
                self._unsent = None
            return self._unsent is None


def _finite(number: float) -> float:
    if not math.isfinite(number):
        raise ValueError("Progress takes finite numbers. Pass total=None if it is not known.")
    return float(number)
