"""Enforce handlers' timeouts. A thread cannot be killed, so a late call's connection is cut and it cannot commit."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from outbox.consumers.processing.errors import HandlerFailed, HandlerTimeout
from outbox.consumers.scheduling.jobs import Job

log = logging.getLogger("outbox.consumers")


@dataclass(eq=False)
class Call:
    job: Job
    cut: Callable[[], None] | None  # breaks the connection of its transaction
    thread: int
    started_at: float
    seconds: float = 0  # once it has ended
    stack: str | None = None  # where it was when its time ran out

    @property
    def deadline(self) -> float:
        return self.started_at + self.job.handler.timeout

    def timeout(self) -> HandlerTimeout:
        error = HandlerTimeout(f"The call ran past its timeout of {self.job.handler.timeout:g} s.")
        if self.stack:
            error.add_note(f"It was here:\n{self.stack}")
        return error


class Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: set[Call] = set()

    @contextmanager
    def watching(self, job: Job, cut: Callable[[], None] | None = None) -> Iterator[Call]:
        """Raises `HandlerFailed` if the block raises or ends late. If it does neither, the connection was not cut."""
        call = Call(job, cut, threading.get_ident(), time.monotonic())
        with self._lock:
            self._calls.add(call)
        error = None
        try:
            yield call
        except BaseException as raised:  # sys.exit() in a handler is that event's failure
            error = raised
        with self._lock:
            self._calls.remove(call)
        now = time.monotonic()
        call.seconds = now - call.started_at
        if now >= call.deadline:
            late = call.timeout()
            late.__context__, error = error, late
        if error is not None:
            raise HandlerFailed(error, call.seconds)

    def running(self) -> list[Call]:
        with self._lock:
            return list(self._calls)

    def cut_overdue(self) -> None:
        with self._lock:
            now = time.monotonic()
            for call in self._calls:
                if call.stack is None and now >= call.deadline:
                    call.stack = "".join(traceback.format_stack(sys._current_frames()[call.thread], limit=20))
                    if call.cut:
                        call.cut()
                    log.warning(
                        "%s has run past its timeout on event %s. The key waits until the call returns.",
                        call.job.handler.name,
                        call.job.deliveries[0].envelope.id,
                    )
