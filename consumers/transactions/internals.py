"""Every use that a handler's transaction makes of SQLAlchemy's undocumented names, each with its reason."""

from collections.abc import Callable, Iterator
from typing import Any, cast

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, SessionTransaction

Listener = Callable[[Session], object]


def announce_commit(connection: Connection) -> None:
    """Call the engine's "commit" listeners now, and not again when SQLAlchemy is told of the commit.

    `Transaction.commit` calls them and then has the driver commit, with no hook in between. We need to act in between,
    because a listener may still write, or abort the transaction.
    """
    if listeners := connection.dispatch.commit:
        listeners(connection)
        connection.dispatch.commit = lambda _: None  # type: ignore[attr-defined]


def copy_connection(original: Connection, copy: Connection) -> None:
    """Have `copy` use the same pooled connection and root transaction, with its own savepoints and options.

    Connection's constructor would run the "engine_connect" listeners, which set an isolation level and so fail once a
    transaction has begun.
    """
    vars(copy).update(vars(original))


def replace_driver(connection: Connection, stand_in: Any) -> Callable[[], None]:
    """Have this checkout of the pooled connection use `stand_in` as the driver's connection. Returns how to undo that.

    The attribute is documented for reading only. No event lets us choose the cursor on which a statement is run.
    """
    pooled: Any = connection.connection
    original, pooled.dbapi_connection = pooled.dbapi_connection, stand_in

    def restore() -> None:
        if pooled.dbapi_connection is stand_in:  # it is None once the connection has been invalidated
            pooled.dbapi_connection = original

    return restore


def choose_connections(
    transaction: SessionTransaction, connect: Callable[[Engine | Connection, Callable[[Any], Connection]], Connection]
) -> None:
    """Have the transaction get each connection from `connect(bind, usual)`, where `usual(bind)` is its own way.

    No event comes between a new session's call to `get_bind` and its connecting. If SQLAlchemy renames this method,
    sessions stop joining, and their writes are refused.
    """
    usual = transaction._connection_for_bind

    def replacement(bind: Engine | Connection, execution_options: Any) -> Connection:
        return connect(bind, lambda chosen: usual(chosen, execution_options))

    vars(transaction)["_connection_for_bind"] = replacement


class AfterCommitTap:
    """Until `remove_tap`, the session calls `instead(listeners)` where it would call its "after_commit" listeners.

    SQLAlchemy has no public way to list listeners or to put them off. They can still be added and removed meanwhile.
    """

    def __init__(self, session: Session, instead: Callable[[list[Listener]], None]) -> None:
        self._dispatch = dispatch = cast(Any, session.dispatch)
        self._listeners, self._instead = dispatch.after_commit, instead
        dispatch.after_commit = self

    def __call__(self, session: Session) -> None:
        self._instead(list(self._listeners))

    def __iter__(self) -> Iterator[Listener]:
        yield from self._listeners

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)

    def for_modify(self, dispatch: Any) -> Any:
        """`event.listen` calls this for the session's own collection of listeners, which is made on first use."""
        self.remove_tap()
        self._listeners, dispatch.after_commit = self._listeners.for_modify(dispatch), self
        return self._listeners

    def remove_tap(self) -> None:
        self._dispatch.after_commit = self._listeners
