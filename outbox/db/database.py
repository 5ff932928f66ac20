"""The services' own connections to PostgreSQL. `record()` uses none of this."""

import os
import socket
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import psycopg

from outbox.db import urls
from outbox.imports import is_instance
from outbox.settings import Settings

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

_ENGINE_OPTIONS: dict[str, Any] = {
    "isolation_level": "READ COMMITTED",
    "hide_parameters": True,
    "use_native_hstore": False,
}


class Rows(Protocol):
    def __call__(self, statement: str, /, **values: Any) -> list[Any]:
        """Run one statement, with `{schema}` and psycopg's named placeholders, and return its rows."""


def connect(settings: Settings, **options: Any) -> psycopg.Connection[Any]:
    """Open a connection that keeps no state on the server, so that it works through PgBouncer."""
    connection = psycopg.connect(**urls.parameters(settings), prepare_threshold=None, **options)
    # psycopg can read times in no other style. PgBouncer keeps this setting apart for each of its clients.
    if not (connection.info.parameter_status("DateStyle") or "ISO").startswith("ISO"):
        connection.execute("SET DateStyle = ISO")
        connection.commit()
    return connection


def engine(settings: Settings, **options: Any) -> "Engine":
    from sqlalchemy import create_engine  # the relay and most commands do without it, and start sooner

    urls.parameters(settings)  # a bad URL is reported now, not on first use
    return create_engine("postgresql+psycopg://", creator=lambda: connect(settings), **_ENGINE_OPTIONS, **options)


def async_engine(settings: Settings, **options: Any) -> "AsyncEngine":
    from sqlalchemy.ext.asyncio import create_async_engine

    creator = partial(psycopg.AsyncConnection.connect, **urls.parameters(settings), prepare_threshold=None)
    return create_async_engine("postgresql+psycopg://", async_creator=creator, **_ENGINE_OPTIONS, **options)


def cut(connection: Any) -> None:
    """Break a driver's connection from another thread. Its open transaction can no longer commit."""
    with suppress(Exception), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:  # it may be closed
        duplicate.shutdown(socket.SHUT_RDWR)


def is_database_error(error: BaseException) -> bool:
    return isinstance(error, psycopg.Error) or _is_wrapped(error)


def describe(error: BaseException) -> str:
    """One line for a log. PostgreSQL's further lines can quote rows, and SQLAlchemy's can quote parameters."""
    cause = getattr(error, "orig", error) if _is_wrapped(error) else error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def _is_wrapped(error: BaseException) -> bool:
    return is_instance(error, "sqlalchemy.exc", "DBAPIError")
