"""Every kind of session and connection that `record` takes, behind one synchronous face."""

import asyncio
import inspect
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import scoped_session, sessionmaker

import outbox

OPENERS = {
    "Session": lambda engine: sessionmaker(engine)(),
    "scoped_session": lambda engine: scoped_session(sessionmaker(engine)),
    "Connection": lambda engine: engine.connect(),
    "AsyncSession": lambda engine: async_sessionmaker(engine)(),
    "async_scoped_session": lambda engine: async_scoped_session(async_sessionmaker(engine), lambda: "one scope"),
    "AsyncConnection": lambda engine: engine.connect().start(),
}


def is_async(kind):
    return kind.lower().startswith("async")


def kinds(*names):
    return [name if name.endswith("plain") else pytest.param(name, marks=pytest.mark.sqlalchemy) for name in names]


KINDS = kinds(
    *(f"{name}-{driver}" for name in OPENERS for driver in ("psycopg", "asyncpg" if is_async(name) else "psycopg2")),
    "Connection-plain",
    "AsyncConnection-plain",
)
ONE_PER_DRIVER = kinds(
    "Session-psycopg",
    "Session-psycopg2",
    "AsyncSession-psycopg",
    "AsyncSession-asyncpg",
    "Connection-plain",
    "AsyncConnection-plain",
)


def url_for(driver, database_url):
    return make_url(database_url).set(drivername=f"postgresql+{driver}")


class Writer:
    """`options` go to `create_engine`, or to `connect` for plain psycopg."""

    def __init__(self, kind, database_url, **options):
        name, driver = kind.split("-")
        self.is_async, self.engine = is_async(kind), None
        self._loop = asyncio.Runner()
        if driver == "plain":
            self.target = self.finish(getattr(psycopg, name).connect(database_url, **options))
        else:
            create = create_async_engine if self.is_async else create_engine
            self.engine = create(url_for(driver, database_url), **options)
            self.target = self.finish(OPENERS[name](self.engine))

    def finish(self, result):
        return self._loop.run(result) if inspect.iscoroutine(result) else result

    def record(self, *arguments, **options):
        return self.finish((outbox.arecord if self.is_async else outbox.record)(self.target, *arguments, **options))

    def record_many(self, messages):
        return self.finish((outbox.arecord_many if self.is_async else outbox.record_many)(self.target, messages))

    def execute(self, statement):
        return self.finish(self.target.execute(text(statement) if self.engine else statement))

    def commit(self):
        self.finish(self.target.commit())

    def rollback(self):
        self.finish(self.target.rollback())

    @contextmanager
    def block(self):
        """A savepoint; or a transaction, on a plain connection that has none."""
        block = self.target.begin_nested() if self.engine else self.target.transaction()
        self.finish(block.__aenter__() if self.is_async else block.__enter__())
        leave = block.__aexit__ if self.is_async else block.__exit__
        try:
            yield
        except Exception as error:
            self.finish(leave(type(error), error, error.__traceback__))
            raise
        self.finish(leave(None, None, None))

    def close(self):
        self.finish(self.target.close())
        if self.engine:
            self.finish(self.engine.dispose())
        self._loop.close()
