"""A handler's exception, in the form that the parked table stores."""

import traceback
from hashlib import blake2b
from typing import NamedTuple


class Failure(NamedTuple):
    attempts: int
    wait: float | None  # until the next attempt; None for a dead letter
    holds: bool
    error_class: str
    error: str
    traceback: str
    frames_hash: str  # the same for errors that were raised through the same lines

    @classmethod
    def of(cls, error: BaseException, attempts: int, wait: float | None, *, holds: bool = True) -> "Failure":
        try:
            report = traceback.TracebackException.from_exception(error, limit=-100)
            message, trace = str(report), list(report.format())
        except Exception:  # the application's class may raise on any attribute
            message, trace = "The error cannot be described.", traceback.format_tb(error.__traceback__, limit=-100)
        return cls(attempts, wait, holds, type(error).__name__, message, "".join(trace), _frames_hash(error))


def _frames_hash(error: BaseException) -> str:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return blake2b(ascii(lines).encode(), digest_size=8).hexdigest()
