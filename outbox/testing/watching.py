"""The events of one test, as the test sees them."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, Unpack

from sqlalchemy import Connection, Engine
from sqlalchemy.util import greenlet_spawn

from outbox.consumers.running import BaseConsumer
from outbox.errors import ConfigurationError
from outbox.testing import binds
from outbox.testing.assertions import Match, Subject, Wanted
from outbox.testing.delivery import DeliveryOptions, DeliveryRun
from outbox.testing.leftovers import Leftovers
from outbox.testing.recorded import Checkpoint, Recorded
from outbox.testing.report import Report
from outbox.testing.runner import SentLog

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession, async_scoped_session

P = ParamSpec("P")
T = TypeVar("T")


class Events:
    """What has been recorded since `watch` began. Each call flushes the session, if it was given one."""

    def __init__(self, bind: binds.Bind) -> None:
        self._bind = bind
        self._logs: dict[str, SentLog] = defaultdict(SentLog)
        self._committing: Engine | None = None  # once the test has been seen outside a transaction
        self._checkpoint = Checkpoint.now(self._locate())
        self._leftovers = Leftovers()
        self._leftovers.start()

    def recorded(self, topic: Subject = None, **match: Unpack[Match]) -> list[Recorded]:
        """The matching events, in commit order. One that was rolled back or withdrawn by `cancel` is not there."""
        return Wanted(topic, match).among(self._read())

    def assert_recorded(self, topic: Subject = None, **match: Unpack[Match]) -> Recorded:
        """Fail unless exactly one event matches, and return it."""
        __tracebackhide__ = True
        return Wanted(topic, match).one(self._read())

    def assert_not_recorded(self, topic: Subject = None, **match: Unpack[Match]) -> None:
        """Fail if any event matches."""
        __tracebackhide__ = True
        Wanted(topic, match).none(self._read())

    def clear(self) -> None:
        """Forget the events so far, such as those of the test's set-up. Those not yet delivered never will be."""
        self._checkpoint = Checkpoint.now(self._flushed())

    def deliver(
        self,
        *consumers: BaseConsumer,
        twice: bool = False,
        retries: bool = True,
        delayed: bool = True,
        raises: bool = True,
        limit: int = 500,
    ) -> Report:
        """Send each consumer the events that it has not had, and those that handlers record, until all is at rest.

        Nothing waits: `retries` and `delayed` events come at once, or if False are left for a later call. `twice` sends
        a second copy of each event. If an event is left failed, `raises` raises its handler's exception. `limit` bounds
        the events that handlers record plus the rounds of retries.

        Handlers commit if the test's work is committed. Otherwise they work in savepoints of its transaction.
        """
        __tracebackhide__ = True
        _check(consumers)
        options = DeliveryOptions(twice=twice, retries=retries, delayed=delayed, limit=limit)
        delivery = DeliveryRun([(each, self._logs[each.name]) for each in consumers], self._checkpoint, options)
        try:
            delivery.run(self._flushed(), binds.django_of(self._bind))
        finally:
            # Reading an expired attribute under an AsyncSession raises, so there the test refreshes what it needs.
            if (session := binds.session_of(self._bind)) and not session.get_bind().dialect.is_async:
                session.expire_all()
        if raises and delivery.failure is not None:
            raise delivery.failure
        return delivery.report

    def _close(self) -> None:
        self._leftovers.stop()
        try:
            if self._committing:
                self._leftovers.remove(self._committing, {name: list(log.sent) for name, log in self._logs.items()})
        finally:
            if django := binds.django_of(self._bind):
                django.close()

    def _read(self) -> list[Recorded]:
        return self._checkpoint.events(self._flushed())

    def _flushed(self) -> Connection | Engine:
        if session := binds.session_of(self._bind):
            session.flush()  # a flush hook may record, and a handler may look for the rows
        return self._locate()

    def _locate(self) -> Connection | Engine:
        place = binds.locate(self._bind)
        if isinstance(place, Engine):
            self._committing = place
        return place


def _awaited(
    method: Callable[Concatenate[Events, P], T],
) -> Callable[Concatenate["AsyncEvents", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncEvents", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        __tracebackhide__ = True
        return await greenlet_spawn(lambda: method(self._events, *arguments, **keywords))

    return call


class AsyncEvents:
    """`Events`, with each method awaited."""

    def __init__(self, events: Events) -> None:
        self._events = events

    recorded = _awaited(Events.recorded)
    assert_recorded = _awaited(Events.assert_recorded)
    assert_not_recorded = _awaited(Events.assert_not_recorded)
    clear = _awaited(Events.clear)
    deliver = _awaited(Events.deliver)


@contextmanager
def watch(bind: binds.Given) -> Iterator[Events]:
    """Watch what is recorded from now on, as this session, connection or engine sees it. It never commits for you."""
    events = Events(binds.checked(bind))
    try:
        yield events
    finally:
        events._close()


@asynccontextmanager
async def awatch(
    bind: "AsyncSession | async_scoped_session[Any] | AsyncConnection | AsyncEngine",
) -> AsyncIterator[AsyncEvents]:
    """`watch`, for an asynchronous session, connection or engine."""
    events = await greenlet_spawn(Events, binds.sync_side(bind))
    try:
        yield AsyncEvents(events)
    finally:
        await greenlet_spawn(events._close)


def _check(consumers: tuple[BaseConsumer, ...]) -> None:
    if not consumers or not all(isinstance(each, BaseConsumer) for each in consumers):
        raise ConfigurationError("deliver() takes one or more Consumer objects, as in deliver(billing, shipping).")
    if len({each.name for each in consumers}) < len(consumers):
        raise ConfigurationError("Two of the consumers have one name, and would share its events. Pass each once.")
