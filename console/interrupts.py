"""End a command that has servers or child processes to clean up, on any signal that asks it to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

# Every command imports this module, also on Windows, which has no SIGHUP.
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def until_interrupted() -> Iterator[None]:
    """The first signal unwinds the block as Ctrl-C does, and the command goes on after it."""
    with suppress(KeyboardInterrupt):
        for number in STOP_SIGNALS:
            signal.signal(number, _interrupt_once)
        yield


def _interrupt_once(*_: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
