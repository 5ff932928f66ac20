"""The ways in which an attempt ends early."""

import traceback

from outbox.consumers.retry import PermanentError
from outbox.errors import OutboxError


class HandlerFailed(Exception):
    """Carries what the application's code raised, so that it is never mistaken for an error of ours."""

    def __init__(self, error: BaseException, seconds: float) -> None:
        self.error, self.seconds = error, seconds


class HandlerTimeout(OutboxError):
    """The call did not return in time. Its notes say where it was."""


class ProcessCrashed(PermanentError):
    """The process died each time that it handled the event."""


def outline(error: BaseException, function: object) -> str:
    """The class, and the last line in the function's file, for a log. The message could quote the payload."""
    own_file = getattr(getattr(function, "__code__", None), "co_filename", None)
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [f" at {file}:{line}" for file, line in frames if own_file in (file, None)]
    return type(error).__name__ + "".join(places[-1:])
