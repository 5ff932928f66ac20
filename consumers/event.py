"""An event as a handler sees it."""

import uuid
from dataclasses import InitVar, dataclass, field
from datetime import datetime
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from outbox import wire

T_co = TypeVar("T_co", default=Any, covariant=True)

_NAMESPACE = uuid.UUID("6f7b0b0c-5a0e-4d55-9d0b-3c1f6f1f8a42")  # changing it would change every idempotency key


class Reporter(Protocol):
    def report(self, done: float, total: float | None, message: str | None) -> None: ...

    def is_cancelled(self) -> bool: ...


class RawMessage(Protocol):
    @property
    def key(self) -> bytes | None: ...

    def header(self, name: str) -> bytes | None: ...

    def header_bytes(self) -> dict[str, bytes]: ...


class MessageProperties:
    """What an event reads from its Kafka message only when it is asked."""

    __slots__ = ()
    _message: RawMessage
    headers: dict[str, str]

    @property
    def key_bytes(self) -> bytes | None:
        """The key exactly as Kafka has it. `key` escapes whatever is not UTF-8."""
        return self._message.key

    @property
    def header_bytes(self) -> dict[str, bytes]:
        """`headers`, with each value exactly as Kafka has it."""
        return self._message.header_bytes()

    @property
    def content_type(self) -> str | None:
        given = self._message.header(wire.CONTENT_TYPE)
        return given.decode(errors="backslashreplace") if given else None

    @property
    def subject(self) -> str | None:
        return self.headers.get(wire.SUBJECT)

    @property
    def dataschema(self) -> str | None:
        return self.headers.get(wire.DATA_SCHEMA)


class _Connected(MessageProperties):
    """Keeps these two out of the dataclass's fields, so that `asdict` and `==` see only the event."""

    __slots__ = ("_message", "_reporter")

    def __post_init__(self, reporter: Reporter, message: RawMessage) -> None:
        self._reporter, self._message = reporter, message


@dataclass(slots=True)
class Event(_Connected, Generic[T_co]):
    """`data` is decoded to the `T` of the handler's `Event[T]` annotation. `attempt` starts at 1."""

    id: str
    topic: str
    key: str | None
    type: str
    time: datetime
    headers: dict[str, str] = field(repr=False)  # an event may be logged, and its content must not be
    data: T_co = field(repr=False)
    attempt: int
    deadline: datetime | None
    scheduled_for: datetime | None  # the instant that a schedule fired it for
    partition: int
    offset: int
    _scope: tuple[str, str, str] = field(repr=False)  # the consumer, and the source and id that it deduplicates on
    reporter: InitVar[Reporter]
    message: InitVar[RawMessage]

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same on every retry and replay, and differs between consumers."""
        return str(uuid.uuid5(_NAMESPACE, "\n".join(self._scope)))

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Tell `outbox.status` how far the handler has come. It shows within 0.1 s, outside any transaction."""
        self._reporter.report(done, total, message)

    def cancel_requested(self) -> bool:
        """Whether `outbox.cancel` has been committed for this event. Return, or `raise RetryLater(0)` to roll back."""
        return self._reporter.is_cancelled()
