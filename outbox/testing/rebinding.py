"""Point the application's sessions at the test's database."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session

from outbox.consumers.transactions import sessions


def rebound(factory: sessions.SessionFactory | None, engine: Engine) -> sessions.SessionFactory:
    """The application's own sessions, with the test's database in the place of their default one."""

    @contextmanager
    def opened() -> Iterator[Session]:
        with sessions.opened(factory or Session) as session:
            # `sessions.joined` wraps it, and removes it after the call.
            vars(session)["get_bind"] = _replacing_default(session.get_bind, engine)
            yield session

    return opened


def _replacing_default(own_get_bind: Callable[..., Engine | Connection], engine: Engine) -> Callable[..., Engine]:
    def own_engine(*arguments: Any, **keywords: Any) -> Engine | None:
        with suppress(UnboundExecutionError):
            return own_get_bind(*arguments, **keywords).engine
        return None

    default = own_engine()

    def get_bind(*arguments: Any, **keywords: Any) -> Engine:
        chosen = own_engine(*arguments, **keywords)
        return engine if chosen is None or chosen is default else chosen

    return get_bind
