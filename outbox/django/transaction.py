"""A handler's transaction on one of Django's connections.

It is an outermost `atomic()` block, so the handler's own blocks are savepoints and its `on_commit` hooks wait. The
claim, the guard and the COMMIT are those of a SQLAlchemy handler, on the driver's connection under Django's.

Two attributes of the connection are used that Django does not document, though its TestCase relies on both:
`atomic_blocks`, the blocks that are open, and `run_on_commit`, the hooks that wait.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Self

from django.db import Error, transaction
from sqlalchemy import Engine, Pool, exc

from outbox.consumers.transactions import other_connections
from outbox.consumers.transactions.checkout import READ_ONLY
from outbox.consumers.transactions.commands import DriverCommands, as_sqlalchemys
from outbox.consumers.transactions.guard import HIDDEN_ERROR, TransactionGuard
from outbox.consumers.transactions.scope import BaseScope, of_any_kind
from outbox.db import database
from outbox.django.connections import Connections, Wrapper
from outbox.errors import sqlstate

_ENDED = "The handler ended its transaction, or tried to. Return to commit, and raise to roll back."
_CLOSED = (
    "The handler closed its connection, which would roll its work back. Remove the call to connection.close() or "
    "close_old_connections(): the consumer closes old connections after each call."
)
_MARKED = (
    "The handler's transaction is marked for rollback, by set_rollback(True) or by an error that the handler hid. "
    "Let the error be raised. To undo some work and go on, put that work in its own `with transaction.atomic():`."
)
_NOT_APART = (
    "independent() was entered in async code, but Django runs that code's queries on the handler's own connection, "
    "where they would not survive a rollback. Put `with independent():` in the plain function that makes the queries."
)
_LEFT_OPEN = "The handler returned inside an atomic() block that it never left. Use `with transaction.atomic():`."


class DjangoTransaction:
    """`wrapper` must be the thread's connection, because that is where `atomic()` looks."""

    def __init__(self, wrapper: Wrapper, connections: Connections, engine: Engine) -> None:
        self._wrapper, self._connections, self._engine = wrapper, connections, engine
        self._atomic = transaction.atomic(wrapper.alias)
        self._guard: TransactionGuard | None = None
        self._hooks: list[Callable[[], object]] = []
        self._context: Context | None = None  # as the handler left it
        self._has_ended = self._was_lost = False

    def __enter__(self) -> Self:
        try:
            self._atomic.__enter__()  # it may connect, but sends no BEGIN: the claim does
        except Error as error:
            with suppress(Error):
                self._wrapper.close()
            raise as_sqlalchemys(error.__cause__ or error, is_lost=False) from error
        self._commands = DriverCommands(self._wrapper.connection)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and sqlstate(error) == READ_ONLY:  # after a failover, it can stay open to a server that only reads
            self._commands.driver.close()
        self.abort()

    def claim(self, expression: str, values: Mapping[str, object], *, confidential: bool = False) -> str:
        answer = self._commands.claim(expression, values, confidential)
        guard = self._guard = TransactionGuard(self._commands.driver, _ENDED)
        # Django refuses the first two by itself, but a handler could swallow that. The third would hand a connection
        # that is still guarded, and that the watchdog may yet cut, to the pool.
        self._wrapper.__dict__.update(commit=guard.refuse, rollback=guard.refuse, close=partial(guard.shut, _CLOSED))
        return answer

    @contextmanager
    def handling(self) -> Iterator[tuple[()]]:
        assert self._guard is not None, "claim() comes first"
        other_connections.watch()
        with self._connections.noting_outages(), _Scope(self._commands, self._guard, self._connections, self._engine):
            yield ()
        if self._wrapper.run_on_commit:
            self._context = copy_context()

    def commit(self) -> None:
        wrapper = self._wrapper
        try:
            self._check()
            self._remove_guard()
            with self._djangos_errors():
                self._commands.commit()
        except BaseException:
            self.abort()
            raise
        # Left to Django, the first hook to raise would stop the others, and would look like a failure of the commit.
        self._hooks, wrapper.run_on_commit = [hook for _, hook, _ in wrapper.run_on_commit], []
        self._has_ended = True
        self._atomic.__exit__(None, None, None)  # which only tells Django, since the driver has nothing left to commit

    def run_commit_listeners(self) -> list[BaseException]:
        errors, context = [], self._context or copy_context()
        for hook in self._hooks:
            try:
                context.run(hook)
            except BaseException as error:  # as in a handler, sys.exit() must not end the consumer's thread
                errors.append(error)
        return errors

    def abort(self) -> bool:
        if self._has_ended:
            return self._was_lost
        self._has_ended, wrapper, driver = True, self._wrapper, self._commands.driver
        self._remove_guard()
        try:
            driver.rollback()
        except Exception:
            driver.close()
        self._was_lost = bool(driver.closed)
        if self._was_lost or len(wrapper.atomic_blocks) != 1:
            with suppress(Error):  # and the block is never left, because Django would connect again to leave it
                wrapper.close()
        else:
            wrapper.set_rollback(True)
            self._atomic.__exit__(None, None, None)
        return self._was_lost

    def cut(self) -> None:
        database.cut(self._commands.driver)

    def _check(self) -> None:
        """Raise unless all of the handler's work is ready to commit."""
        guard, wrapper = self._guard, self._wrapper
        assert guard is not None, "claim() comes first"
        if guard.is_shut:
            guard.refuse()
        if wrapper.get_rollback():
            guard.refuse(_MARKED)
        if not self._commands.is_sound:
            guard.refuse(HIDDEN_ERROR)
        if len(wrapper.atomic_blocks) != 1:
            guard.refuse(_LEFT_OPEN)

    @contextmanager
    def _djangos_errors(self) -> Iterator[None]:
        """Django defers its foreign keys, and a failure at COMMIT should be the IntegrityError that its users know."""
        try:
            yield
        except exc.DBAPIError as error:
            with self._wrapper.wrap_database_errors:
                raise error.orig or error from None

    def _remove_guard(self) -> None:
        if self._guard:
            self._guard.remove()
            self._guard = None
            for name in ("commit", "rollback", "close"):
                delattr(self._wrapper, name)


class _Scope(BaseScope):
    def __init__(
        self, commands: DriverCommands, guard: TransactionGuard, connections: Connections, engine: Engine
    ) -> None:
        super().__init__(commands, guard)
        self._connections, self._engine = connections, engine

    @property
    def engine(self) -> Engine:
        return self._engine

    def is_home(self, source: object) -> bool:
        return source == self._connections.alias

    def advice(self, source: object) -> str:
        if isinstance(source, Pool):
            return "SQLAlchemy cannot join Django's transaction: write with Django's ORM or its connection."
        return f"Write through the database {self._connections.alias!r}, on the handler's own thread."

    def apart(self) -> AbstractContextManager[object]:
        """The ORM takes the thread's connection, so the thread needs another."""
        if threading.get_ident() == self.thread:
            return self._connections.lent()
        self.guard.observer = self._refuse_if_independent  # sync_to_async can lead back to the handler's thread
        return nullcontext()

    def _refuse_if_independent(self, *_: object) -> None:
        if of_any_kind() is None:
            self.guard.refuse(_NOT_APART)
