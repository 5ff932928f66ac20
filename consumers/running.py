"""Run and stop a consumer, whichever library its handlers write with."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from outbox.consumers import handlers, signatures
from outbox.consumers.counts import Counts
from outbox.consumers.definition import ConsumerOptions, define
from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Kind, Options
from outbox.consumers.metrics_port import MetricsPort
from outbox.consumers.service import TICK_SECONDS, ConsumerService
from outbox.consumers.transactions.interface import Backend
from outbox.consumers.tuning import Tuning
from outbox.errors import ConfigurationError, OutboxError
from outbox.lifecycle import in_background, require_real_threads, stop_on_signals
from outbox.settings import Settings, current

log = logging.getLogger("outbox.consumers")

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class BaseConsumer:
    """A subclass adds the decorators `handler` and `batch`, whose types depend on the backend."""

    def __init__(self, name: str, backend: Backend, options: ConsumerOptions) -> None:
        self.definition = define(name, backend, options)
        self.name = self.definition.name
        self.counts = Counts()
        self._stop = threading.Event()
        self._running = threading.Lock()

    @overload
    def external(self, topic: str, **options: Unpack[Options]) -> signatures.TopicHandlerWithoutSession: ...
    @overload
    def external(self, topic: type[T], **options: Unpack[Options]) -> signatures.ClassHandlerWithoutSession[T]: ...
    def external(self, topic: str | type, **options: Unpack[Options]) -> Callable[..., Any]:
        """Register `function(event)`, which may be async. It is called at least once, with no transaction open.

        Pass `event.idempotency_key` to the other side, so that it can tell a repeat.
        """
        return self._registrar("external", topic, 1, options)

    def run(self, settings: Settings | None = None, *, tuning: Tuning | None = None) -> None:
        """Handle events until `stop`, SIGTERM or SIGINT, through outages of Kafka and PostgreSQL of any length."""
        with self._started(), stop_on_signals(self._stop), closing(EventLoop()) as loop:
            self._serve_alone(settings or current(), tuning, loop)

    async def arun(self, settings: Settings | None = None, *, tuning: Tuning | None = None) -> None:
        """`run` inside an application's event loop, on which the async handlers then run. It leaves signals alone.

        When it is cancelled it stops as for `stop`, and ends once the calls that are running have finished.
        """
        with self._started():
            serve = partial(self._serve_alone, settings or current(), tuning, EventLoop(asyncio.get_running_loop()))
            ended, cancellation = asyncio.wrap_future(in_background(serve, "outbox-supervisor")), None
            while not ended.done():
                try:
                    await asyncio.wait([ended])
                except asyncio.CancelledError as error:
                    cancellation = error
                    self.stop()
            if failure := ended.exception():
                self._log_failure(failure)  # an application may not look at this task until it shuts down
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

    def _log_failure(self, failure: BaseException) -> None:
        reason = failure if isinstance(failure, OutboxError) else type(failure).__name__  # only ours hold no payload
        log.error("Consumer %r has failed, and handles no more events: %s", self.name, reason)

    def _serve_alone(self, settings: Settings, tuning: Tuning | None, loop: EventLoop) -> None:
        with closing(MetricsPort(settings, [self.name])) as port:
            self._serve(settings, tuning, loop, port)

    def _serve(self, settings: Settings, tuning: Tuning | None, loop: EventLoop, port: MetricsPort) -> None:
        ConsumerService(self.definition, settings, self.counts, self._stop, tuning or Tuning(), loop).run(port)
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


def run_together(consumers: Sequence[BaseConsumer], settings: Settings | None = None) -> None:
    """Like `run`, with one metrics port. When any of them ends, the others stop too, and the first failure is raised.

    They have one event loop, because an async engine's connections work only on the loop that made them.
    """
    settings, names = settings or current(), [consumer.name for consumer in consumers]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigurationError(f"Consumer {repeated[0]!r} is given twice. For more of one, start another process.")
    ending = threading.Event()
    failures: list[BaseException] = []

    def serve(consumer: BaseConsumer) -> None:
        try:
            consumer._serve(settings, None, loop, port)
        except BaseException as failure:
            consumer._log_failure(failure)
            failures.append(failure)
        ending.set()

    with ExitStack() as stack:
        for consumer in consumers:
            stack.enter_context(consumer._started())
        stack.enter_context(stop_on_signals(ending))
        loop = stack.enter_context(closing(EventLoop()))
        port = stack.enter_context(closing(MetricsPort(settings, names)))
        served = [in_background(partial(serve, consumer), "outbox-supervisor") for consumer in consumers]
        # Python runs a signal's handler only when this thread wakes, and the signal may have come to another.
        while not ending.wait(TICK_SECONDS):
            pass
        for consumer in consumers:
            consumer.stop()
        wait(served)
    if failures:
        raise failures[0]
