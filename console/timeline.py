"""An event's life in words, for `outbox trace` and the dashboard: its moments, and then what it is waiting for."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from outbox import ConsumerStatus
from outbox.monitoring.incidents import counted
from outbox.monitoring.trace import Blocker, FailedAttempt, Trace
from outbox.timing import duration

_ABSENCES = {
    "not handled yet": "not handled yet",
    "no handler": "no handler for this type",
    "skipped": "skipped, because it began after this event, or was moved past it by a seek",
    "no record": "no record. It has read past this event, and may have pruned its record of it",
}


class Moment(NamedTuple):
    at: datetime
    what: str
    state: str | None  # that the event came into, where it did


class Remark(NamedTuple):
    """Something that is so now, and has no moment."""

    what: str
    state: str
    blocker: Blocker | None = None


_Entry = tuple[datetime | None, str, str | None]


def timeline(trace: Trace) -> list[Moment]:
    """The earliest first. Some may be in the future."""
    return sorted((Moment(at, what, state) for at, what, state in _moments(trace) if at), key=lambda it: it.at)


def remarks(trace: Trace) -> list[Remark]:
    return [*_relay_remarks(trace), *_consumer_remarks(trace)]


def failures(attempts: list[FailedAttempt]) -> Iterator[tuple[FailedAttempt, str]]:
    """Each with its words. The numbers start again after a replay."""
    last: dict[str, int] = {}
    for it in attempts:
        again = ", after a replay," if it.attempt <= last.get(it.consumer, 0) else ""
        last[it.consumer] = it.attempt
        yield it, f"attempt {it.attempt}{again} failed: {it.error_class}" + (f": {it.error}" if it.error else "")


def waiting_behind(it: Blocker) -> str:
    error = f" with {it.error_class}" if it.error_class and it.state != "waiting" else ""
    return f"waits behind {counted(it.ahead, 'event')} of its key. The first, {it.id}, is {it.state}{error}"


def _moments(trace: Trace) -> Iterator[_Entry]:
    it = trace.status
    cancelled = it.state == "cancelled"
    yield it.recorded_at, "recorded", None
    yield it.due_at, "would have been due" if cancelled else "due", None
    yield it.deadline, "deadline", None
    yield it.cancel_requested_at, "cancelled" if cancelled else "cancellation requested", None
    yield it.erased_at, "erased", "erased"
    if it.held_at != it.erased_at:
        yield it.held_at, f"set aside by the relay: {it.error or it.state}", it.state
    yield it.sent_at, f"marked sent: partition {it.partition}, offset {it.offset}", "sent"
    for each, what in failures(trace.failed_attempts):
        yield each.failed_at, f"{trace.name_of(each.consumer)}: {what}", "failed"
    for name, consumer in it.consumers.items():
        is_error_listed = any(
            each.consumer == name and (consumer.last_error or "").startswith(each.error_class)
            for each in trace.failed_attempts
        )
        for at, what, state in _consumer_moments(consumer, is_error_listed):
            yield at, f"{trace.name_of(name)}: {what}", state


def _consumer_moments(it: ConsumerStatus, is_error_listed: bool) -> Iterator[_Entry]:
    if it.duration is not None:
        yield it.changed_at - it.duration, f"attempt {it.attempts} began", None
    if told := it.progress:
        total = "" if told.total is None else f" of {told.total:,.10g}"
        yield told.reported_at, f"progress {told.done:,.10g}{total} {told.message or ''}".rstrip(), None
    took = "" if it.duration is None else f" in {duration(it.duration.total_seconds())}"
    attempts = f" after {counted(it.attempts, 'attempt')}" if it.attempts and not took else ""
    error = f". Last error: {it.last_error}" if it.last_error and not is_error_listed else ""
    outcome = "replayed, and waiting" if it.outcome == "waiting" and it.last_error else it.outcome
    yield it.changed_at, f"{outcome}{took}{attempts}{error}", it.outcome
    yield it.next_attempt_at, "next attempt", None


def _relay_remarks(trace: Trace) -> Iterator[Remark]:
    if trace.late_seconds:
        yield Remark(f"late: it has been due for {duration(trace.late_seconds)}, and is not sent", "late")
    if trace.status.state in ("scheduled", "pending", "held") and not trace.is_relay_active:
        yield Remark("no relay is active. Start `outbox relay`", "late")
    yield from (Remark(f"relay: {waiting_behind(it)}", "held", it) for it in trace.blockers if it.consumer is None)


def _consumer_remarks(trace: Trace) -> Iterator[Remark]:
    def remark(name: str, what: str, state: str, blocker: Blocker | None = None) -> Remark:
        why = trace.hindrances.get(name) if state in ("waiting", "not handled yet") else None
        return Remark(f"{trace.name_of(name)}: {what}" + (f". The consumer is {why}" if why else ""), state, blocker)

    blockers = {it.consumer: it for it in trace.blockers}
    for name, it in trace.status.consumers.items():
        if blocker := blockers.get(name):
            yield remark(name, waiting_behind(blocker), "waiting", blocker)
        elif it.outcome == "waiting" or (it.outcome in ("retrying", "running") and name in trace.hindrances):
            yield remark(name, "it is the next of its key to run", "waiting")
    yield from (remark(name, _ABSENCES[why], why) for name, why in trace.absent.items())
