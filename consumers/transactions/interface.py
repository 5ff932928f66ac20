"""What the rest of the consumer needs from a handler's transaction, whichever library the handler writes with.

The methods are plain ones. An asynchronous implementation runs them on its event loop under a greenlet, as SQLAlchemy's
`run_sync` does, so the steps of an attempt are written once.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, TypeVar

from sqlalchemy import Engine

from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Handler
from outbox.settings import Settings

Result = TypeVar("Result")


class HandlerTransaction(Protocol):
    """Its methods are called in the order in which they stand here, and all but `cut` on the handler's thread."""

    def claim(self, expression: str, values: Mapping[str, object], *, confidential: bool = False) -> str:
        """Begin the transaction by evaluating this SQL of type text, which has psycopg's named placeholders.

        To save round trips, the values may be written into the SQL, which the server can log. If they are
        `confidential`, they travel apart from it wherever the driver can do that.
        """

    def handling(self) -> AbstractContextManager[tuple[object, ...]]:
        """The block in which the handler runs. It gives the handler's arguments after the event, such as a session.

        Leaving the block raises unless all of the handler's work is ready to commit.
        """

    def commit(self) -> None:
        """Commit the claim together with the handler's work, or roll both back and raise."""

    def run_commit_listeners(self) -> list[BaseException]:
        """After `commit`, call the application's listeners that were kept waiting for it. Returns what they raised."""

    def abort(self) -> bool:
        """Roll back. Returns whether the connection had been lost."""

    def cut(self) -> None:
        """From any thread: break the connection, so that the transaction can never commit."""


class ExternalCalls:
    """What a library needs done around an `@external` call, which may use its connections. SQLAlchemy needs nothing."""

    def around(self) -> AbstractContextManager[object]:
        """Entered on the worker's thread."""
        return nullcontext()

    def awaited(self, call: Awaitable[object]) -> Awaitable[object]:
        """What to await in place of an async handler's result."""
        return call


class Transactions(Protocol):
    """The handlers' database, for one run of a consumer."""

    @property
    def external(self) -> ExternalCalls: ...

    @property
    def engine(self) -> Engine:
        """It reaches the same database. The consumer's own statements, such as those that park an event, use it."""

    def run(self, handler: Handler, work: Callable[[HandlerTransaction], Result]) -> Result:
        """Call `work` with a new transaction, and then roll back whatever it has not committed.

        A database error outside the handler's block is raised as SQLAlchemy's, by which an outage is recognised.
        """


class Backend(Protocol):
    """The library that a consumer's handlers write with, as the application has set it up."""

    takes_session: bool  # whether a database handler's arguments are (event, session), or only the event

    def check(self, handler: Handler) -> None:
        """Raise ConfigurationError if the handler, which is being registered, could not run."""

    def open(
        self, settings: Settings, handlers: Iterable[Handler], connections: int, loop: EventLoop
    ) -> AbstractContextManager[Transactions]:
        """It must not connect, since the database may be down. A pool that it makes needs room for `connections`."""
