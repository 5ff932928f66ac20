"""Run and stop a consumer, whichever library its handlers write with."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from outbox.consumers import handlers
from outbox.consumers.counts import Counts
from outbox.consumers.definition import ConsumerOptions, define
from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Kind, Options
from outbox.consumers.service import ConsumerService
from outbox.consumers.transactions.interface import Backend
from outbox.consumers.tuning import Tuning
from outbox.errors import ConfigurationError, OutboxError
from outbox.lifecycle import in_background, require_real_threads, stop_on_signals
from outbox.settings import Settings, current

log = logging.getLogger("outbox.consumers")

F = TypeVar("F", bound=Callable[..., Any])


class BaseConsumer:
    """A subclass adds the decorators, whose types depend on the backend."""

    def __init__(self, name: str, backend: Backend, options: ConsumerOptions) -> None:
        self.definition = define(name, backend, options)
        self.name = self.definition.name
        self.counts = Counts()
        self._stop = threading.Event()
        self._running = threading.Lock()

    def run(self, settings: Settings | None = None, *, tuning: Tuning | None = None) -> None:
        """Handle events until `stop`, SIGTERM or SIGINT, through outages of Kafka and PostgreSQL of any length."""
        with self._started(), stop_on_signals(self._stop):
            self._serve(settings or current(), tuning, EventLoop())

    async def arun(self, settings: Settings | None = None, *, tuning: Tuning | None = None) -> None:
        """`run` inside an application's event loop, on which the async handlers then run. It leaves signals alone.

        When it is cancelled it stops as for `stop`, and ends once the calls that are running have finished.
        """
        with self._started():
            serve = partial(self._serve, settings or current(), tuning, EventLoop(asyncio.get_running_loop()))
            ended, cancellation = asyncio.wrap_future(in_background(serve, "outbox-supervisor")), None
            while not ended.done():
                try:
                    await asyncio.wait([ended])
                except asyncio.CancelledError as error:
                    cancellation = error
                    self.stop()
            if failure := ended.exception():
                # An application may not look at this task until it shuts down. Only our own errors hold no payload.
                reason = failure if isinstance(failure, OutboxError) else type(failure).__name__
                log.error("Consumer %r has failed, and handles no more events: %s", self.name, reason)
                raise failure
            if cancellation:
                raise cancellation

    def stop(self) -> None:
        """Have `run` finish the calls that are running, and return. Safe from any thread, and from a handler."""
        self._stop.set()

    @contextmanager
    def _started(self) -> Iterator[None]:
        if not self.definition.routes.topics:
            raise ConfigurationError(f"Consumer {self.name!r} has no handlers. Import the module that registers them.")
        require_real_threads("A consumer")
        if not self._running.acquire(blocking=False):
            raise ConfigurationError(f"Consumer {self.name!r} is already running. For more, start another process.")
        try:
            yield
        finally:
            self._stop.clear()
            self._running.release()

    def _serve(self, settings: Settings, tuning: Tuning | None, loop: EventLoop) -> None:
        ConsumerService(self.definition, settings, self.counts, self._stop, tuning or Tuning(), loop).run()
        summary = ", ".join(f"{number:,} {name}" for name, number in asdict(self.counts).items())
        log.info("Consumer %r has stopped: %s.", self.name, summary)

    def _registrar(self, kind: Kind, topic: str | type, size: int, options: Options) -> Callable[[F], F]:
        if callable(topic) and not isinstance(topic, type):
            raise ConfigurationError(f'@{kind} needs a topic or an event class, as in @consumer.{kind}("orders").')
        if self.definition.concurrency:
            options.setdefault("concurrency", self.definition.concurrency)

        def register(function: F) -> F:
            if self._running.locked():
                raise ConfigurationError(f"Consumer {self.name!r} is running. Register its handlers before run().")
            backend = self.definition.backend
            handler = handlers.build(kind, function, topic, size, options, backend.takes_session)
            backend.check(handler)
            self.definition.routes.add(handler)
            return function

        return register
