"""The session that a handler is given, in the transaction of its claim."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, Engine, exc
from sqlalchemy.orm import Session, scoped_session

from outbox.consumers.transactions.connection import HandlerConnection
from outbox.errors import ConfigurationError, TransactionError
from outbox.imports import is_instance

SessionFactory = Callable[[], Session | AbstractContextManager[Session]]

_ALREADY_BEGUN = "session_factory must return a session with no transaction. Set it up in an after_begin listener."
_NEEDS_FLASK = (
    "Flask-SQLAlchemy's db.session needs an app context. "
    "Pass session_factory=flask_sessions(app), from outbox.consumers.flask."
)


def engine_of(factory: SessionFactory) -> Engine:
    # Even where this thread has an app context, those of the handlers have none.
    if isinstance(factory, scoped_session) and is_instance(
        getattr(factory.session_factory, "kw", {}).get("db"), "flask_sqlalchemy", "SQLAlchemy"
    ):
        raise ConfigurationError(_NEEDS_FLASK)
    with opened(factory) as session, session:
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
def joined(factory: SessionFactory, connection: HandlerConnection) -> Iterator[Session]:
    """A session whose commits and rollbacks are savepoints in the connection's transaction.

    If the block ends without an exception, the session's work is in that transaction, and COMMIT cannot fail silently.
    """
    with ExitStack() as binding:
        with opened(factory) as session:  # the factory's own exit code may write too, so it runs while bound
            binding.enter_context(_bound(session, connection))
            yield session
            session.commit()
        if not connection.is_sound():
            raise TransactionError("The handler hid an SQL error, or ended its transaction. Let the error be raised.")


@contextmanager
def opened(factory: SessionFactory) -> Iterator[Session]:
    """The factory's session, or the one that its context manager gives."""
    made = factory()
    with ExitStack() as stack:
        if isinstance(made, AbstractContextManager) and not isinstance(made, Session):
            manager, made = made, made.__enter__()
            # It sees a handler's error but cannot swallow it, or the claim would commit without the work.
            stack.push(lambda *error: manager.__exit__(*error) and False)
        if not isinstance(made, Session):
            raise ConfigurationError(f"session_factory must return a Session, not {type(made).__name__}.")
        yield made


@contextmanager
def _bound(session: Session, connection: Connection) -> Iterator[None]:
    if session.in_transaction():
        session.close()
        raise TransactionError(_ALREADY_BEGUN)
    own_get_bind, own_bind, own_mode = session.get_bind, session.bind, session.join_transaction_mode

    def get_bind(*arguments: Any, **keywords: Any) -> Connection:
        bind = own_get_bind(*arguments, **keywords)
        if bind is not connection and bind is not connection.engine:
            raise TransactionError(
                "A handler's session can use only its default engine, because work on another "
                "would not commit together with the event. Open a separate session for that one."
            )
        return connection

    # On the instance, so that it also holds for a subclass with its own routing and for a scoped_session.
    vars(session).update(get_bind=get_bind, bind=connection, join_transaction_mode="create_savepoint")
    try:
        yield
    finally:
        with suppress(exc.SQLAlchemyError):  # the connection may have been cut
            session.close()
        del vars(session)["get_bind"]
        session.bind, session.join_transaction_mode = own_bind, own_mode
