"""Waiting between tries."""

import logging
import threading
from collections.abc import Callable

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential, wait_random

from outbox.db.database import describe

log = logging.getLogger("outbox")


class Interrupted(Exception):
    """A wait for a service to come back was ended by a request to stop."""


def delay(failures: int, initial: float, maximum: float, *, factor: float = 2) -> float:
    """Seconds to wait after so many failures: `initial`, growing to `maximum`, less up to a fifth of jitter."""
    state = RetryCallState(Retrying(), None, (), {})
    state.attempt_number = failures
    fixed = wait_exponential(multiplier=initial, max=maximum, exp_base=factor)(state)
    return wait_random(0.8 * fixed, fixed)(state)


def until_it_works(what: str, passing: Callable[[BaseException], bool], stop: threading.Event) -> Retrying:
    """Retry through an outage, for as long as it lasts. Raises `Interrupted` once `stop` is set."""

    def report(state: RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        if error:
            log.warning("%s: %s. Trying again in %.1f s.", what, describe(error), state.upcoming_sleep)

    def sleep(seconds: float) -> None:
        if stop.wait(seconds):
            raise Interrupted

    return Retrying(
        retry=retry_if_exception(passing),
        wait=lambda state: delay(state.attempt_number, 0.1, 3),
        before_sleep=report,
        sleep=sleep,
    )
