"""An event as a handler sees it."""

import uuid
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic

from typing_extensions import TypeVar

T = TypeVar("T", default=Any)

_NAMESPACE = uuid.UUID("6f7b0b0c-5a0e-4d55-9d0b-3c1f6f1f8a42")  # changing it would change every idempotency key


@dataclass(slots=True, kw_only=True)
class Event(Generic[T]):
    """`data` is decoded to the `T` of the handler's `Event[T]` annotation. `attempt` starts at 1."""

    id: str
    topic: str
    key: str | None
    type: str
    time: datetime
    headers: dict[str, str] = field(repr=False)  # an event may be logged, and its content must not be
    data: T = field(repr=False)
    attempt: int
    deadline: datetime | None
    partition: int
    offset: int
    _scope: tuple[str, str, str] = field(repr=False)  # the consumer, and the source and id that it deduplicates on

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same on every retry and replay, and differs between consumers."""
        return str(uuid.uuid5(_NAMESPACE, "\n".join(self._scope)))
