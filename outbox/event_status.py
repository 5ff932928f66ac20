"""What has become of an event, as the database's status() function tells it."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal
from uuid import UUID

import msgspec

State = Literal["scheduled", "pending", "held", "sent", "dead", "discarded", "cancelled", "expired", "erased"]
Outcome = Literal["running", "processed", "cancelled", "waiting", "retrying", "dead", "discarded", "expired"]


@dataclass(frozen=True)
class Progress:
    done: float
    total: float | None
    message: str | None
    reported_at: datetime


@dataclass(frozen=True)
class ConsumerStatus:
    """`wait` runs from when the event was due to the start of the call that ended it, and `duration` is that call's."""

    outcome: Outcome
    attempts: int
    last_error: str | None
    next_attempt_at: datetime | None
    wait: timedelta | None
    duration: timedelta | None
    progress: Progress | None
    changed_at: datetime


@dataclass(frozen=True)
class Status:
    """`state` is how far the relay has got. `consumers` has each on this database that has a row for the event."""

    id: UUID
    topic: str
    key: str | None
    type: str
    state: State
    error: str | None  # why the relay could not publish it
    recorded_at: datetime
    due_at: datetime | None
    deadline: datetime | None
    held_at: datetime | None
    sent_at: datetime | None
    partition: int | None
    offset: int | None
    cancel_requested_at: datetime | None
    consumers: dict[str, ConsumerStatus]
    erased_at: datetime | None = None

    @property
    def cancel_requested(self) -> bool:
        return self.cancel_requested_at is not None


def decode(answer: str) -> Status:
    """The function gives the key in hexadecimal, because a key can be any bytes and JSON has only text."""
    found = msgspec.json.decode(answer)
    if found["key"] is not None:
        found["key"] = bytes.fromhex(found["key"]).decode(errors="backslashreplace")
    if found.get("erased_at"):  # the function cannot say so itself, because an older release would refuse the state
        found["state"] = "erased"
    return msgspec.convert(found, Status, strict=False)
