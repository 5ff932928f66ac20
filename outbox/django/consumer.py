"""A named set of handlers that write with Django's ORM."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, overload

from django.db import DEFAULT_DB_ALIAS

from outbox.consumers import signatures
from outbox.consumers.definition import ConsumerOptions
from outbox.consumers.handlers import Options
from outbox.consumers.running import BaseConsumer
from outbox.django.backend import DjangoBackend

T = TypeVar("T")


class Consumer(BaseConsumer):
    """`name` is the Kafka group, and the scope of deduplication: a new name handles every event again.

    `using` names the entry of DATABASES that the handlers write to, which must have the outbox tables.
    """

    def __init__(self, name: str, *, using: str | None = None, **options: Unpack[ConsumerOptions]) -> None:
        super().__init__(name, DjangoBackend(using or DEFAULT_DB_ALIAS), options)

    @overload
    def handler(self, topic: str, **options: Unpack[Options]) -> signatures.TopicHandlerWithoutSession: ...
    @overload
    def handler(self, topic: type[T], **options: Unpack[Options]) -> signatures.ClassHandlerWithoutSession[T]: ...
    def handler(self, topic: str | type, **options: Unpack[Options]) -> Callable[..., Any]:
        """Register `function(event)` for a topic or an event class. It runs inside `transaction.atomic()`.

        Its writes commit once, together with the event's claim. We commit when it returns, and roll back if it raises.
        """
        return self._registrar("handler", topic, 1, options)

    @overload
    def batch(
        self, topic: str, *, size: int = 500, **options: Unpack[Options]
    ) -> signatures.TopicBatchWithoutSession: ...
    @overload
    def batch(
        self, topic: type[T], *, size: int = 500, **options: Unpack[Options]
    ) -> signatures.ClassBatchWithoutSession[T]: ...
    def batch(self, topic: str | type, *, size: int = 500, **options: Unpack[Options]) -> Callable[..., Any]:
        """Register `function(events)`: `handler` for up to `size` events in one transaction.

        If it raises, it is called with ever smaller parts, until only the guilty event fails.
        """
        return self._registrar("batch", topic, size, options)
