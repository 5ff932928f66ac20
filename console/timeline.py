"""An event's life as a list of moments, for `outbox trace` and the dashboard."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from outbox import ConsumerStatus, Status


class Moment(NamedTuple):
    at: datetime
    what: str
    state: str | None  # that the event came into, where it did


_Entry = tuple[datetime | None, str, str | None]


def timeline(status: Status) -> list[Moment]:
    """The earliest first. Some may be in the future."""
    return sorted((Moment(at, what, state) for at, what, state in _moments(status) if at), key=lambda it: it.at)


def _moments(it: Status) -> Iterator[_Entry]:
    cancelled = it.state == "cancelled"
    yield it.recorded_at, "recorded", None
    yield it.due_at, "would have been due" if cancelled else "due", None
    yield it.deadline, "deadline", None
    yield it.cancel_requested_at, "cancelled" if cancelled else "cancellation requested", None
    yield it.erased_at, "erased", "erased"
    yield (
        it.held_at if it.held_at != it.erased_at else None,
        f"set aside by the relay: {it.error or it.state}",
        it.state,
    )
    yield it.sent_at, f"marked sent: partition {it.partition}, offset {it.offset}", "sent"
    for name, consumer in it.consumers.items():
        yield from ((at, f"{name}: {what}", state) for at, what, state in _consumer_moments(consumer))


def _consumer_moments(it: ConsumerStatus) -> Iterator[_Entry]:
    if it.duration is not None:
        yield it.changed_at - it.duration, f"attempt {it.attempts} began", None
    if told := it.progress:
        total = "" if told.total is None else f" of {told.total:,.10g}"
        yield told.reported_at, f"progress {told.done:,.10g}{total} {told.message or ''}".rstrip(), None
    took = "" if it.duration is None else f" in {it.duration.total_seconds():.3f} s"
    attempts = f" after {it.attempts} attempt{'s' * (it.attempts > 1)}" if it.attempts and not took else ""
    error = f". Last error: {it.last_error}" if it.last_error else ""
    yield it.changed_at, f"{it.outcome}{took}{attempts}{error}", it.outcome
    yield it.next_attempt_at, "next attempt", None
