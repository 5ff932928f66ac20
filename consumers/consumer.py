"""A named set of handlers, as the application declares it."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from outbox.consumers.definition import ConsumerOptions
from outbox.consumers.handlers import Options
from outbox.consumers.running import BaseConsumer
from outbox.consumers.transactions.backend import AnySessionFactory, SQLAlchemyBackend

F = TypeVar("F", bound=Callable[..., Any])


class Consumer(BaseConsumer):
    """`name` is the Kafka group, and the scope of deduplication: a new name handles every event again.

    `session_factory` makes the handlers' sessions, and its engine must reach the outbox tables.
    """

    def __init__(
        self, name: str, *, session_factory: "AnySessionFactory | None" = None, **options: Unpack[ConsumerOptions]
    ) -> None:
        super().__init__(name, SQLAlchemyBackend(session_factory), options)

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
