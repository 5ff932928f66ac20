"""A handler's transaction on a synchronous SQLAlchemy engine."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from outbox.consumers.transactions import sessions
from outbox.consumers.transactions.checkout import dropped_if_read_only
from outbox.consumers.transactions.connection import HandlerConnection
from outbox.db import database


class SessionTransactions:
    def __init__(self, engine: Engine, factory: sessions.SessionFactory) -> None:
        self._engine, self._factory = engine, factory

    @contextmanager
    def begin(self) -> Iterator["_Transaction"]:
        connection = HandlerConnection(self._engine)
        with connection, dropped_if_read_only(connection):
            connection.start()
            yield _Transaction(connection, self._factory)


class _Transaction:
    def __init__(self, connection: HandlerConnection, factory: sessions.SessionFactory) -> None:
        self._connection, self._factory = connection, factory

    def claim(self, statement: str, values: Mapping[str, object], *, confidential: bool = False) -> list[Any]:
        return self._connection.claim(statement, values, confidential)

    def session(self) -> AbstractContextManager[Session]:
        return sessions.joined(self._factory, self._connection)

    def commit(self) -> None:
        try:
            self._connection.commit_claim()
        except BaseException:
            self._connection.abandon()
            raise

    def run_commit_listeners(self) -> list[BaseException]:
        return []

    def abort(self) -> bool:
        self._connection.abandon()
        return bool(self._connection.driver.closed)

    def cut(self) -> None:
        database.cut(self._connection.driver)
