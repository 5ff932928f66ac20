"""What the application has declared of a consumer."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypedDict

from outbox.consumers.retry import Duration, count, seconds
from outbox.consumers.routes import Routes
from outbox.consumers.transactions.interface import Backend
from outbox.errors import ConfigurationError
from outbox.message import is_topic

Start = Literal["earliest", "now"] | datetime
Middleware = Callable[[Any], AbstractContextManager[object]]


class ConsumerOptions(TypedDict, total=False):
    start: Start
    """Where a new consumer begins in each topic. The default is "earliest"."""
    middleware: Iterable[Middleware]
    """Each takes the event, or a batch's list, and returns a context manager that is entered around the call."""
    concurrency: int | None
    """The most calls at once of all handlers together, and each one's default."""
    max_parked_bytes: int
    """The consumer pauses while its parked events are larger than this, 256 MB by default."""
    stuck_after: Duration
    """A call that is still running this long after its timeout, 30 s by default, makes `run` raise."""


@dataclass(frozen=True)
class Definition:
    name: str
    routes: Routes
    backend: Backend
    start: Start
    middleware: tuple[Middleware, ...]
    concurrency: int | None
    max_parked_bytes: int
    stuck_after: float


def define(name: str, backend: Backend, options: ConsumerOptions) -> Definition:
    known = ConsumerOptions.__annotations__
    if unknown := options.keys() - known:
        raise ConfigurationError(f"A consumer has no option {min(unknown)}. Its options are {', '.join(known)}.")
    if not is_topic(name):
        raise ConfigurationError("A consumer's name is 1 to 249 ASCII letters, digits, '.', '_' or '-'.")
    concurrency = options.get("concurrency")
    return Definition(
        name=str.__str__(name),
        routes=Routes(),
        backend=backend,
        start=_start(options.get("start", "earliest")),
        middleware=_middleware(options.get("middleware", ())),
        concurrency=None if concurrency is None else count(concurrency, "concurrency"),
        max_parked_bytes=count(options.get("max_parked_bytes", 256_000_000), "max_parked_bytes"),
        stuck_after=seconds(options.get("stuck_after", 30), "stuck_after"),
    )


def _start(given: Start) -> Start:
    if given in ("earliest", "now") or (isinstance(given, datetime) and given.utcoffset() is not None):
        return given
    raise ConfigurationError('start must be "earliest", "now", or a datetime with a time zone.')


def _middleware(given: Iterable[Middleware]) -> tuple[Middleware, ...]:
    if isinstance(given, Iterable) and all(map(callable, functions := tuple(given))):
        return functions
    raise ConfigurationError("middleware must be a list of functions that take the event and return a context manager.")
