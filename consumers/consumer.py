"""A named set of handlers, as the application declares and runs it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar, Unpack

from outbox.consumers import handlers
from outbox.consumers.counts import Counts
from outbox.consumers.handlers import Kind, Options
from outbox.consumers.retry import Duration, count, seconds
from outbox.consumers.routes import Routes
from outbox.consumers.service import ConsumerService, Definition
from outbox.consumers.transactions.sessions import SessionFactory
from outbox.consumers.tuning import Tuning
from outbox.errors import ConfigurationError
from outbox.lifecycle import require_real_threads, stop_on_signals
from outbox.message import is_topic
from outbox.settings import Settings, current

log = logging.getLogger("outbox.consumers")

F = TypeVar("F", bound=Callable[..., Any])


class Consumer:
    """`name` is the Kafka group, and the scope of deduplication: a new name handles every event again.

    `session_factory` makes the handlers' sessions, and its engine must reach the outbox tables. `concurrency` bounds
    the calls of all handlers together, and is each one's default. Past `max_parked_bytes` the consumer pauses.
    A call that is still running `stuck_after` its timeout makes `run` raise.
    """

    def __init__(
        self,
        name: str,
        *,
        session_factory: SessionFactory | None = None,
        concurrency: int | None = None,
        max_parked_bytes: int = 256_000_000,
        stuck_after: Duration = 30,
    ) -> None:
        if not is_topic(name):
            raise ConfigurationError("A consumer's name is 1 to 249 ASCII letters, digits, '.', '_' or '-'.")
        if session_factory is not None and not callable(session_factory):
            raise ConfigurationError("session_factory must make sessions. Pass a sessionmaker or a scoped_session.")
        self.name = str.__str__(name)
        self.counts = Counts()
        self.definition = Definition(
            self.name,
            Routes(),
            session_factory,
            None if concurrency is None else count(concurrency, "concurrency"),
            count(max_parked_bytes, "max_parked_bytes"),
            seconds(stuck_after, "stuck_after"),
        )
        self._stop = threading.Event()
        self._running = threading.Lock()

    def handler(self, topic: str, **options: Unpack[Options]) -> Callable[[F], F]:
        """Register `function(event, session)`. Its writes commit once, together with the event's claim.

        We commit when it returns, and roll back if it raises.
        """
        return self._registrar("handler", topic, 1, options)

    def batch(self, topic: str, *, size: int = 500, **options: Unpack[Options]) -> Callable[[F], F]:
        """Register `function(events, session)`: `handler` for up to `size` events in one transaction.

        If it raises, it is called with ever smaller parts, until only the guilty event fails.
        """
        return self._registrar("batch", topic, size, options)

    def external(self, topic: str, **options: Unpack[Options]) -> Callable[[F], F]:
        """Register `function(event)`, which may be async. It is called at least once, with no transaction open.

        Pass `event.idempotency_key` to the other side, so that it can tell a repeat.
        """
        return self._registrar("external", topic, 1, options)

    def run(self, settings: Settings | None = None, *, tuning: Tuning | None = None) -> None:
        """Handle events until `stop`, SIGTERM or SIGINT, through outages of Kafka and PostgreSQL of any length."""
        if not self.definition.routes.topics:
            raise ConfigurationError(f"Consumer {self.name!r} has no handlers. Import the module that registers them.")
        require_real_threads("A consumer")
        if not self._running.acquire(blocking=False):
            raise ConfigurationError(f"Consumer {self.name!r} is already running. For more, start another process.")
        try:
            with stop_on_signals(self._stop):
                ConsumerService(
                    self.definition, settings or current(), self.counts, self._stop, tuning or Tuning()
                ).run()
        finally:
            self._stop.clear()
            self._running.release()
        summary = ", ".join(f"{number:,} {name}" for name, number in asdict(self.counts).items())
        log.info("Consumer %r has stopped: %s.", self.name, summary)

    def stop(self) -> None:
        """Have `run` finish the calls that are running, and return. Safe from any thread, and from a handler."""
        self._stop.set()

    def _registrar(self, kind: Kind, topic: str, size: int, options: Options) -> Callable[[F], F]:
        if callable(topic):
            raise ConfigurationError(f'@{kind} needs a topic, as in @consumer.{kind}("orders").')
        if self.definition.concurrency:
            options.setdefault("concurrency", self.definition.concurrency)

        def register(function: F) -> F:
            if self._running.locked():
                raise ConfigurationError(f"Consumer {self.name!r} is running. Register its handlers before run().")
            self.definition.routes.add(handlers.build(kind, function, topic, size, options))
            return function

        return register
