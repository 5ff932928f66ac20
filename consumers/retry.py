"""When a failed event is tried again, how a handler overrules that, and the decision itself. No I/O."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from outbox import backoff
from outbox.errors import ConfigurationError, OutboxError
from outbox.schema_registry import RegistryUnavailableError

Duration = float | timedelta

YEAR = 365 * 86_400
GROWTH = 3
FREE_RETRIES = 10  # beyond these, it must be the event that keeps breaking the connection or causing the deadlock
REGISTRY_WAIT = 5  # the most seconds between tries while the schema registry is down
FREE_PROBES = 4  # for each attempt. If all were free, a poison event at the head of every key would stay for ever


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


class History(NamedTuple):
    """How an event has fared. Only `attempts` is stored: the other two count from when it was last loaded."""

    attempts: int = 0
    free_retries: int = 0  # failures that were put down to the database, or to losing the partition
    failed_probes: int = 0

    @property
    def has_free_retries(self) -> bool:
        return self.free_retries < FREE_RETRIES

    def with_free_retry(self) -> "History":
        return self._replace(free_retries=self.free_retries + 1)


class FailedCall(NamedTuple):
    error: BaseException
    policy: RetryPolicy
    events: int
    is_databases_fault: bool  # such as a deadlock or a lost connection
    was_probe: bool


@dataclass(frozen=True)
class Again:
    """Try it again from memory, and use no attempt."""

    history: History
    pause: bool = False


@dataclass(frozen=True)
class Split:
    """Try the batch again in halves, to find the event that fails it."""


@dataclass(frozen=True)
class Park:
    """Store the event for a later attempt. `attempts` is how many it has now used."""

    attempts: int
    asked_wait: float | None = None

    def wait(self, policy: RetryPolicy) -> float:
        return policy.wait_after(self.attempts) if self.asked_wait is None else self.asked_wait


@dataclass(frozen=True)
class Dead:
    attempts: int


def decide(failure: FailedCall, history: History, *, breaker_open: bool, revoked: bool) -> Again | Split | Park | Dead:
    """`history` is that of the call's first event. `breaker_open` is as it was before this failure."""
    if _earns_free_retry(failure, history):
        return Again(history.with_free_retry(), pause=True)
    if failure.events > 1:
        return Split()
    if breaker_open and counts_for_breaker(failure, history):  # every event is failing, so this one is not to blame
        if _is_registry_outage(failure.error):
            return Again(history)
        history = history._replace(failed_probes=history.failed_probes + failure.was_probe)
        if history.failed_probes <= FREE_PROBES:
            return Again(history)
    if revoked:  # the partition's next owner may be handling the event already
        return Again(history)
    return count_attempt(failure.error, history, failure.policy)


def counts_for_breaker(failure: FailedCall, history: History) -> bool:
    """Whether the failure may be a sign that something the handler depends on is down."""
    return failure.events == 1 and not (_is_deliberate(failure.error) or _earns_free_retry(failure, history))


def count_attempt(error: BaseException, history: History, policy: RetryPolicy) -> Park | Dead:
    if isinstance(error, RetryLater):
        return Park(history.attempts, error.after)
    if _is_registry_outage(error):
        return Park(history.attempts, min(policy.wait_after(1), REGISTRY_WAIT))
    attempts = history.attempts + 1
    return Dead(attempts) if isinstance(error, PermanentError) or attempts >= policy.attempts else Park(attempts)


def _earns_free_retry(failure: FailedCall, history: History) -> bool:
    return failure.is_databases_fault and history.has_free_retries and not _is_deliberate(failure.error)


def _is_deliberate(error: BaseException) -> bool:
    return isinstance(error, PermanentError | RetryLater)


def _is_registry_outage(error: BaseException) -> bool:
    """A registry that hangs may outlast the handler's timeout, whose error then has the outage as its context."""
    return not _is_deliberate(error) and any(
        isinstance(each, RegistryUnavailableError) for each in (error, error.__context__)
    )
