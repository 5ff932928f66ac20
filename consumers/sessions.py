"""The transaction that a handler shares with its claim, and that only we can end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, exc
from sqlalchemy.orm import Session

from outbox.errors import ConfigurationError, TransactionError

SessionFactory = Callable[[], Session]

_IN_TRANSACTION = 2  # libpq's PQTRANS_INTRANS
_ALREADY_BEGUN = "session_factory must return a session with no transaction. Set it up in an after_begin listener."


class HandlerConnection(Connection):
    def commit(self) -> NoReturn:
        raise TransactionError("A handler's connection commits when it returns. Use session.commit(), or nothing.")

    def rollback(self) -> NoReturn:
        raise TransactionError("A handler's connection rolls back if it raises. Use session.rollback(), or raise.")


def engine_of(factory: SessionFactory) -> Engine:
    session = factory()
    if not isinstance(session, Session):
        raise ConfigurationError(f"session_factory must return a Session, not {type(session).__name__}.")
    with session:
        if session.in_transaction():
            raise ConfigurationError(_ALREADY_BEGUN)
        try:
            bind = session.get_bind()
        except exc.UnboundExecutionError:
            bind = None
    if not isinstance(bind, Engine):
        raise ConfigurationError("session_factory's sessions need a default engine: use sessionmaker(bind=engine).")
    return bind


@contextmanager
def joined(factory: SessionFactory, connection: Connection) -> Iterator[Session]:
    """A session whose commits and rollbacks are savepoints in the connection's transaction.

    If the block ends without an exception, the session's work is in that transaction, and COMMIT cannot fail silently.
    """
    session = factory()
    if session.in_transaction():
        session.close()
        raise TransactionError(_ALREADY_BEGUN)
    own_get_bind, own_mode = session.get_bind, session.join_transaction_mode

    def get_bind(*arguments: Any, **keywords: Any) -> Connection:
        bind = own_get_bind(*arguments, **keywords)
        if bind is not connection and bind is not connection.engine:
            raise TransactionError(
                "A handler's session can use only its default engine, because work on another "
                "would not commit together with the event. Open a separate session for that one."
            )
        return connection

    # On the instance, so that it also holds for a subclass with its own routing and for a scoped_session.
    vars(session).update(get_bind=get_bind, join_transaction_mode="create_savepoint")
    try:
        yield session
        session.commit()
        if driver_connection(connection).info.transaction_status != _IN_TRANSACTION:
            raise TransactionError("The handler hid an SQL error, or ended its transaction. Let the error be raised.")
    finally:
        with suppress(exc.SQLAlchemyError):  # the connection may have been cut
            session.close()
        del vars(session)["get_bind"]
        session.join_transaction_mode = own_mode


def driver_connection(connection: Connection) -> Any:
    return connection.connection.dbapi_connection
