"""A handler's transaction on a synchronous SQLAlchemy engine."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from outbox.consumers.transactions import sessions
from outbox.consumers.transactions.checkout import dropped_if_read_only, end_autocommit
from outbox.consumers.transactions.connection import HandlerConnection
from outbox.db import database


class SessionTransactions:
    def __init__(self, engine: Engine, factory: sessions.SessionFactory) -> None:
        self._engine, self._factory = engine, factory

    @contextmanager
    def begin(self) -> Iterator["_Transaction"]:
        connection = HandlerConnection(self._engine)
        with connection, dropped_if_read_only(connection):
            end_autocommit(connection)
            yield _Transaction(connection, self._factory)


class _Transaction:
    def __init__(self, connection: HandlerConnection, factory: sessions.SessionFactory) -> None:
        self._connection, self._factory = connection, factory
        self._root, self._driver = connection.begin(), connection.driver

    def claim(self, statement: str, values: Mapping[str, object]) -> list[Any]:
        rows = self._connection.claim(statement, values)
        self._connection.guard()
        return rows

    def session(self) -> AbstractContextManager[Session]:
        return sessions.joined(self._factory, self._connection)

    def commit(self) -> None:
        self._connection.conclude(self._root)

    def run_commit_listeners(self) -> list[BaseException]:
        return []

    def abort(self) -> bool:
        self._connection.abandon()
        return bool(self._driver.closed)

    def cut(self) -> None:
        database.cut(self._driver)
