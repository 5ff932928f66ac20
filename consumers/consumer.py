"""A named set of handlers, as the application declares it."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, overload

from outbox.consumers import signatures
from outbox.consumers.definition import ConsumerOptions
from outbox.consumers.handlers import Options
from outbox.consumers.running import BaseConsumer
from outbox.consumers.transactions.backend import AnySessionFactory, SQLAlchemyBackend

T = TypeVar("T")


class Consumer(BaseConsumer):
    """`name` is the Kafka group, and the scope of deduplication: a new name handles every event again.

    `session_factory` makes the handlers' sessions, and its engine must reach the outbox tables.
    """

    def __init__(
        self, name: str, *, session_factory: "AnySessionFactory | None" = None, **options: Unpack[ConsumerOptions]
    ) -> None:
        super().__init__(name, SQLAlchemyBackend(session_factory), options)

    @overload
    def handler(self, topic: str, **options: Unpack[Options]) -> signatures.TopicHandler: ...
    @overload
    def handler(self, topic: type[T], **options: Unpack[Options]) -> signatures.ClassHandler[T]: ...
    def handler(self, topic: str | type, **options: Unpack[Options]) -> Callable[..., Any]:
        """Register `function(event, session)` for a topic or an event class.

        Its writes commit once, together with the event's claim. We commit when it returns, and roll back if it raises.
        """
        return self._registrar("handler", topic, 1, options)

    @overload
    def batch(self, topic: str, *, size: int = 500, **options: Unpack[Options]) -> signatures.TopicBatch: ...
    @overload
    def batch(self, topic: type[T], *, size: int = 500, **options: Unpack[Options]) -> signatures.ClassBatch[T]: ...
    def batch(self, topic: str | type, *, size: int = 500, **options: Unpack[Options]) -> Callable[..., Any]:
        """Register `function(events, session)`: `handler` for up to `size` events in one transaction.

        If it raises, it is called with ever smaller parts, until only the guilty event fails.
        """
        return self._registrar("batch", topic, size, options)
