"""The session that a handler is given, in the transaction of its claim."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from sqlalchemy import Engine, exc
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from outbox.consumers.transactions.commit_listeners import Info
from outbox.consumers.transactions.connection import SessionConnection
from outbox.consumers.transactions.replicas import Bind, PrimaryFinder
from outbox.consumers.transactions.scope import Scope, current, independent
from outbox.db.transactions import write_bind
from outbox.errors import ConfigurationError, TransactionError
from outbox.imports import is_instance

SessionFactory = Callable[[], Session | AbstractContextManager[Session]]

_ALREADY_BEGUN = "session_factory must return a session with no transaction. Set it up in an after_begin listener."
_OTHER_ENGINE = (
    "A handler's session can use only its default engine, because work on another "
    "would not commit together with the event. Open a separate session for that one."
)
_SHARED = (
    "session_factory gave one session to two calls at once. Have it make a new session each time, or give a scoped "
    "session a scopefunc that tells calls apart, such as asyncio.current_task for async handlers."
)
_NEEDS_FLASK = (
    "Flask-SQLAlchemy's db.session needs an app context. "
    "Pass session_factory=flask_sessions(app), from outbox.consumers.flask."
)

_users: dict[Session, Scope] = {}  # the call that has each session


def engine_of(factory: SessionFactory) -> Engine:
    """The engine that the factory's sessions write to, which is the primary if they read from a replica."""
    # Flask-SQLAlchemy's own db.session may work on this thread, but a handler's thread has no app context.
    if isinstance(factory, scoped_session) and is_instance(
        getattr(factory.session_factory, "kw", {}).get("db"), "flask_sqlalchemy", "SQLAlchemy"
    ):
        raise ConfigurationError(_NEEDS_FLASK)
    with opened(factory) as session, session:
        if session.in_transaction():
            raise ConfigurationError(_ALREADY_BEGUN)
        bind = default_bind(session)
    if not isinstance(bind, Engine):
        raise ConfigurationError("session_factory's sessions need a default engine: use sessionmaker(bind=engine).")
    return bind


def default_bind(session: Session) -> Bind | None:
    was_idle = not session.in_transaction()
    try:
        with independent():
            return write_bind(session)
    except exc.UnboundExecutionError:
        return None
    finally:
        if was_idle:  # `write_bind` may have had to ask a server which of two is the replica
            session.rollback()


def enlist(session: Session, factory: SessionFactory, scope: Scope) -> SessionConnection:
    """Until the call ends, send the factory's session's work to the handler's transaction. Then close the session."""
    reserve(session)
    scope.at_end.append(partial(_quietly, session.close))  # and not sooner: the factory's exit code may write too
    if session.in_transaction():
        raise TransactionError(_ALREADY_BEGUN)
    connection, home = scope.connect(), scope.home
    if home is not None:
        connection.engine = home.engine

    def is_ours(bind: Bind) -> bool:
        return bind is connection or bind is home or bind is connection.engine

    def get_bind(*arguments: Any, **keywords: Any) -> Bind:
        bind = finder(*arguments, **keywords)
        if finder.is_asking:
            return bind
        if not is_ours(bind):
            raise TransactionError(_OTHER_ENGINE)
        return connection

    finder = PrimaryFinder(session, is_ours)
    scope.sessions[session] = None
    scope.replace(session, get_bind=get_bind, bind=connection, join_transaction_mode="create_savepoint")
    scope.at_end.append(scope.listeners.watch(session, lambda: True))
    if not isinstance(factory, sessionmaker):  # any other factory may give the same session again
        scope.listeners.reset_on_failure(session, Info(session))
    return connection


def reserve(session: Session) -> None:
    """Refuse a session that another call is using. It must come before anything that closes or forgets the session.

    That would drop the other call's pending objects, and its claim would commit without them. The factory's own exit
    code may still close the session, so the other call fails too.
    """
    if (scope := current()) is None or _users.get(session) is scope:
        return
    if (user := _users.setdefault(session, scope)) is not scope:
        user.guard.shut(_SHARED)
        raise TransactionError(_SHARED)
    scope.at_end.append(partial(_users.__delitem__, session))


def opened(factory: SessionFactory) -> AbstractContextManager[Session]:
    """The factory's session, or the one that its context manager gives."""
    made = factory()
    # Otherwise the thread's next event would get the same session, with this one's `info` and one-off listeners.
    if isinstance(factory, scoped_session) and (scope := current()):
        reserve(factory())
        scope.at_end.append(partial(_quietly, factory.remove))
    return nullcontext(made) if isinstance(made, Session) else _entered(made)


@contextmanager
def _entered(made: object) -> Iterator[Session]:
    with ExitStack() as stack:
        if isinstance(made, AbstractContextManager):
            manager, made = made, made.__enter__()
            # The manager sees a handler's error but cannot swallow it, or the claim would commit without the work.
            stack.push(lambda *error: manager.__exit__(*error) and False)
        if not isinstance(made, Session):
            raise ConfigurationError(f"session_factory must return a Session, not {type(made).__name__}.")
        yield made


def _quietly(close: Callable[[], None]) -> None:
    with suppress(Exception):  # the connection may have been cut, and other sessions have yet to be ended
        close()
