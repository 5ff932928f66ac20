"""What a handler's exception means for its event."""

import traceback
from typing import NamedTuple

from outbox.consumers.retry import PermanentError, RetryLater
from outbox.consumers.scheduling.delivery import Delivery
from outbox.errors import OutboxError


class HandlerFailed(Exception):
    """Carries what the application's code raised, so that it is never mistaken for an error of ours."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.lost_database = False  # its connection broke, or its time ran out while the server was not answering


class Busy(Exception):
    """Somebody else has the event for now."""


class HandlerTimeout(OutboxError):
    """The call did not return in time. Its notes say where it was."""


class ProcessCrashed(PermanentError):
    """The process died each time that it handled the event."""


class NoHandler(PermanentError):
    """A parked event has outlived its handler."""


class Failure(NamedTuple):
    attempts: int
    wait: float | None  # until the next attempt; None for a dead letter
    holds: bool
    error_class: str
    error: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException, attempts: int, wait: float | None, *, holds: bool = True) -> "Failure":
        try:
            report = traceback.TracebackException.from_exception(error, limit=-100)
            message, trace = str(report), list(report.format())
        except Exception:  # the application's class may raise on any attribute
            message, trace = "The error cannot be described.", traceback.format_tb(error.__traceback__, limit=-100)
        return cls(attempts, wait, holds, type(error).__name__, message, "".join(trace))


def judge(delivery: Delivery, error: BaseException) -> Failure:
    handler, attempts = delivery.handler, delivery.attempts + 1
    if isinstance(error, RetryLater):
        return Failure.of(error, delivery.attempts, error.after)
    if isinstance(error, PermanentError) or attempts >= handler.retry.attempts:
        return Failure.of(error, attempts, None, holds=handler.dead_holds)
    return Failure.of(error, attempts, handler.retry.wait_after(attempts))


def outline(error: BaseException, function: object) -> str:
    """The class and the place, for a log. The message is left out: it may quote the payload."""
    own_file = getattr(getattr(function, "__code__", None), "co_filename", None)
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [f" at {file}:{line}" for file, line in frames if file == own_file]
    return type(error).__name__ + "".join(places[-1:])
