"""When an event is due, and when it expires: an instant, or seconds for the database to add to its own clock."""

import re
from datetime import UTC, datetime, timedelta

from outbox.errors import InvalidEventError

When = tuple[datetime | None, float | None]  # an instant or a number of seconds from now, never both

_NEVER = (None, None)
UNTIMED = (*_NEVER, *_NEVER)
_SPELLINGS = {
    0.001: "ms millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}
_UNITS = {name: seconds for seconds, names in _SPELLINGS.items() for name in names.split()}
_READABLE = ((86_400, "d"), (3600, "h"), (60, "min"))

SPAN_HINT = "a number and a unit, such as 90s, 15 min, 2h or 7 days"


def span_of(given: object) -> object:
    """Text such as 90s, 15 min or 7 days as a timedelta, and anything else as it is. It reads what `duration` writes.

    Case does not matter, but a lone M is not read: many take it for months.
    """
    span = re.fullmatch(r"(\d{1,8}(?:\.\d+)?)\s*([A-Za-z]+)", given.strip()) if isinstance(given, str) else None
    if span and span[2] != "M" and (unit := _UNITS.get(span[2].lower())):
        return timedelta(seconds=float(span[1]) * unit)
    return given


def duration(seconds: float) -> str:
    """A length of time for a person to read, such as 250 ms or 3.5 h."""
    if seconds < 1:
        return f"{round(seconds * 1000, 2 if seconds < 0.001 else 1 if seconds < 0.01 else 0):g} ms"
    length, unit = next(((size, unit) for size, unit in _READABLE if seconds >= 2 * size), (1, "s"))
    return f"{seconds / length:.{int(seconds < 10 * length)}f}".removesuffix(".0") + f" {unit}"


def times(delay: object, at: object, deadline: object) -> tuple[*When, *When]:
    """Check those arguments of `record`, and return the due time and then the deadline."""
    if delay is None and at is None and deadline is None:
        return UNTIMED
    try:
        due = _due(delay, at)
        return *due, *_deadline(deadline, *due)
    except OverflowError:
        raise InvalidEventError("The due time or the deadline is outside the years 1 to 9999.") from None


def _due(delay: object, at: object) -> When:
    if delay is None:
        return _NEVER if at is None else _instant(at, "at must be a datetime with a time zone, not a naive one.")
    if at is not None:
        raise InvalidEventError("Both delay and at are given. Give one of them.")
    if not isinstance(delay, timedelta):
        raise InvalidEventError(
            f"delay must be a timedelta, such as timedelta(seconds=30), not {type(delay).__name__}."
        )
    return _span(delay)


def _deadline(deadline: object, due_at: datetime | None, due_in: float | None) -> When:
    if deadline is None:
        return _NEVER
    if isinstance(deadline, timedelta):
        return (due_at + deadline, None) if due_at else _span(timedelta(seconds=due_in or 0) + deadline)
    return _instant(deadline, "The deadline must be a timedelta or a datetime with a time zone, not a naive one.")


def _instant(given: object, rule: str) -> When:
    if not isinstance(given, datetime) or given.utcoffset() is None:
        raise InvalidEventError(rule)
    return given.astimezone(UTC), None


def _span(span: timedelta) -> When:
    datetime.now(UTC) + span  # raises past the year 9999, which the database would store and Python could not read
    return None, span.total_seconds()
