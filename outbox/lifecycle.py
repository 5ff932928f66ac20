"""Threads and signals, as the relay and the consumers use them."""

import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from outbox.errors import ConfigurationError

Result = TypeVar("Result")


class ThreadGroup:
    """Threads that fail together: the first exception is kept for the owner, and ends them all."""

    def __init__(self) -> None:
        self.ended = threading.Event()
        self.error: BaseException | None = None
        self._threads: list[threading.Thread] = []

    def start(self, name: str, work: Callable[[], object]) -> threading.Thread:
        # Daemons, because a thread stuck in a call that never returns must not keep the process alive.
        thread = threading.Thread(target=self._run, args=(work,), name=f"outbox-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def fail(self, error: BaseException) -> None:
        if not self.ended.is_set():
            self.error = error
            self.ended.set()

    def join(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in list(self._threads):
            thread.join(max(0, deadline - time.monotonic()))

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self.fail(error)


def in_background(work: Callable[[], Result], name: str | None = None) -> Future[Result]:
    """On a daemon thread, unlike an executor's, so that work that hangs cannot keep the process alive."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


@contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Set `stop` on SIGTERM or SIGINT. Only the main thread gets signals, so elsewhere this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: object) -> None:
        threading.Thread(target=stop.set).start()  # the interrupted code may be holding the event's own lock

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def require_real_threads(what: str) -> None:
    """The Kafka client blocks in C, which would stop every greenlet."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        raise ConfigurationError(
            f"{what} cannot run in a process that gevent has patched. "
            "Run it in a process of its own, and keep monkey.patch_all() out of the modules that it imports."
        )


def process_name() -> str:
    """A name for operators that is unique even where containers share a host name and process id."""
    return f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
