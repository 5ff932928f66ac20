"""Enforce handlers' timeouts. A thread cannot be killed, so a late call's connection is cut and it cannot commit."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable

from outbox.consumers.event_loop import running_loop
from outbox.consumers.processing.errors import HandlerFailed, HandlerTimeout
from outbox.consumers.scheduling.jobs import Job

log = logging.getLogger("outbox.consumers")


class Call:
    """A block of the application's code. Leaving it raises `HandlerFailed` if the block has raised or ends late.

    If it does neither, the connection was not cut.
    """

    seconds: float = 0  # once it has ended
    stack: str | None = None  # where it was when its time ran out

    def __init__(self, job: Job, cut: Callable[[], None] | None, running: set["Call"], lock: threading.Lock) -> None:
        self.job, self.cut, self._running, self._lock = job, cut, running, lock
        self.thread, self.started_at = threading.get_ident(), time.monotonic()
        self._task = asyncio.current_task() if running_loop() else None
        self.deadline = self.started_at + job.handler.timeout

    def __enter__(self) -> "Call":
        with self._lock:
            self._running.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._lock:
            self._running.remove(self)
        now = time.monotonic()
        self.seconds = now - self.started_at
        if now >= self.deadline:
            late = self.timeout()
            late.__context__, error = error, late
        if error is not None:  # of any class: sys.exit() in a handler is that event's failure
            raise HandlerFailed(error, self.seconds)

    def where(self) -> str:
        """While a task waits, its thread's stack is the event loop's, or another task's."""
        frames, waiting = [], self._task and self._task.get_coro()
        while (frame := getattr(waiting, "cr_frame", None)) and not getattr(waiting, "cr_running", True):
            frames.append((frame, frame.f_lineno))
            waiting = getattr(waiting, "cr_await", None)
        if frames:
            return "".join(traceback.StackSummary.extract(iter(frames)).format())
        return "".join(traceback.format_stack(sys._current_frames()[self.thread], limit=20))

    def timeout(self) -> HandlerTimeout:
        error = HandlerTimeout(f"The call ran past its timeout of {self.job.handler.timeout:g} s.")
        if self.stack:
            error.add_note(f"It was here:\n{self.stack}")
        return error


class Watchdog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: set[Call] = set()

    def watching(self, job: Job, cut: Callable[[], None] | None = None) -> Call:
        """`cut` breaks the connection of the call's transaction."""
        return Call(job, cut, self._calls, self._lock)

    def running(self) -> list[Call]:
        with self._lock:
            return list(self._calls)

    def cut_overdue(self) -> None:
        with self._lock:
            now = time.monotonic()
            for call in self._calls:
                if call.stack is None and now >= call.deadline:
                    call.stack = call.where()
                    if call.cut:
                        call.cut()
                    log.warning(
                        "%s has run past its timeout on event %s. The key waits until the call returns.",
                        call.job.handler.name,
                        call.job.deliveries[0].envelope.id,
                    )
