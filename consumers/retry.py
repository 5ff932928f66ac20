"""When a failed event is tried again, and how a handler overrules that."""

from dataclasses import dataclass
from datetime import timedelta

from outbox import backoff
from outbox.errors import ConfigurationError, OutboxError

Duration = float | timedelta

YEAR = 365 * 86_400
GROWTH = 3


def seconds(value: object, name: str, *, least: float = 0, most: float = YEAR) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not least <= number <= most:
        raise ConfigurationError(f"{name} must be a timedelta or a number of seconds, from {least:g} to {most:,.0f}.")
    return number


def count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigurationError(f"{name} must be a whole number, 1 or more.")
    return value


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """`attempts` counts the first call too. Waits start at `initial` and triple up to `maximum`, with jitter."""

    attempts: int = 8
    initial: Duration = 5
    maximum: Duration = 3600

    def __post_init__(self) -> None:
        count(self.attempts, "attempts")
        self.wait_after(1)

    def wait_after(self, failures: int) -> float:
        initial, maximum = seconds(self.initial, "initial"), seconds(self.maximum, "maximum")
        return backoff.delay(failures, initial, maximum, factor=GROWTH)


class PermanentError(OutboxError):
    """Raise this in a handler to make the event a dead letter at once."""


class RetryLater(OutboxError):
    """Raise this in a handler to postpone the event, and its key, without using an attempt."""

    after: float = 5  # for a subclass with a constructor of its own

    def __init__(self, after: Duration) -> None:
        # A wait computed from a time that has just passed means now.
        passed = after < timedelta(0) if isinstance(after, timedelta) else isinstance(after, int | float) and after < 0
        self.after = 0 if passed else seconds(after, "RetryLater's wait")
        super().__init__(f"The handler asked to wait {self.after:g} s.")
