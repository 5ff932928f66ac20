"""What the handlers' decorators accept, for type checkers. None of this runs.

A decorator that is given a topic checks the number of arguments and the first one, and keeps the function's own type.
One that is given an event class also checks the payload's class and the session's. It takes `Event[T | Others]`, so
that decorators for several classes can be stacked.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from sqlalchemy.orm import Session

from outbox.consumers.event import Event

if TYPE_CHECKING:  # importing it needs greenlet, which a synchronous application may lack
    from sqlalchemy.ext.asyncio import AsyncSession

T_co = TypeVar("T_co", covariant=True)
Others = TypeVar("Others")
Result = TypeVar("Result")
Later = TypeVar("Later", bound=Awaitable[object])
# A session factory may make a subclass, as SQLModel's does, and a handler may declare that.
Sync = TypeVar("Sync", bound=Session)
Async = TypeVar("Async", bound="AsyncSession")

OfEvent = TypeVar("OfEvent", bound=Callable[[Event[Any]], object])
OfEvents = TypeVar("OfEvents", bound=Callable[[list[Event[Any]]], object])
# A bound cannot say "any subclass of Session", and overloads would make a function with a plain `Event` untyped.
OfEventAndSession = TypeVar("OfEventAndSession", bound=Callable[[Event[Any], Any], object])
OfEventsAndSession = TypeVar("OfEventsAndSession", bound=Callable[[list[Event[Any]], Any], object])


class TopicHandler(Protocol):
    def __call__(self, function: OfEventAndSession, /) -> OfEventAndSession: ...


class TopicBatch(Protocol):
    def __call__(self, function: OfEventsAndSession, /) -> OfEventsAndSession: ...


class TopicHandlerWithoutSession(Protocol):
    def __call__(self, function: OfEvent, /) -> OfEvent: ...


class TopicBatchWithoutSession(Protocol):
    def __call__(self, function: OfEvents, /) -> OfEvents: ...


# A synchronous function must return None here. That is the only way to refuse an `async def` that declares a Session.


class ClassHandler(Protocol[T_co]):
    @overload
    def __call__(
        self, function: Callable[[Event[T_co | Others], Sync], None], /
    ) -> Callable[[Event[T_co | Others], Sync], None]: ...
    @overload
    def __call__(
        self, function: Callable[[Event[T_co | Others], Async], Later], /
    ) -> Callable[[Event[T_co | Others], Async], Later]: ...


class ClassBatch(Protocol[T_co]):
    @overload
    def __call__(
        self, function: Callable[[list[Event[T_co | Others]], Sync], None], /
    ) -> Callable[[list[Event[T_co | Others]], Sync], None]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Event[T_co | Others]], Async], Later], /
    ) -> Callable[[list[Event[T_co | Others]], Async], Later]: ...


class ClassHandlerWithoutSession(Protocol[T_co]):
    def __call__(
        self, function: Callable[[Event[T_co | Others]], Result], /
    ) -> Callable[[Event[T_co | Others]], Result]: ...


class ClassBatchWithoutSession(Protocol[T_co]):
    def __call__(
        self, function: Callable[[list[Event[T_co | Others]]], Result], /
    ) -> Callable[[list[Event[T_co | Others]]], Result]: ...
