"""The forms of a database handler, behind one interface, so that each promise is tested once for all of them.

A test writes `body(event, db)` as plain code. `db` does each thing in the way that is usual for the form.
"""

import asyncio
import time

from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.util import await_only

import outbox
from outbox.consumers import Consumer
from tests.consumers.rig import write


class SessionDb:
    def __init__(self, session, sleep):
        self._session, self.sleep = session, sleep

    def write(self, name):
        write(self._session, name)

    def sql(self, statement):
        result = self._session.execute(text(statement))
        return result.all() if result.returns_rows else None

    def record(self, topic, data, **options):
        outbox.record(self._session, topic, data, **options)

    def savepoint(self):
        return self._session.begin_nested()

    def write_in_a_transaction_of_its_own(self, name):
        """As a function does that was written for the rest of the application."""
        with Session(self._session.get_bind().engine) as other, other.begin():
            write(other, name)

    def write_on_another_connection(self, name):
        with self._session.get_bind().engine.begin() as connection:
            write(connection, name)

    def after_commit(self, function):
        event.listen(self._session, "after_commit", lambda _: function())


class SQLAlchemyForm:
    def __init__(self, driver, settings):
        self.engine = create_engine(make_url(settings.database_url).set(drivername=f"postgresql+{driver}"))

    def consumer(self, name, **options):
        return Consumer(name, session_factory=sessionmaker(self.engine), **options)

    def handler(self, body):
        return lambda event, session: body(event, SessionDb(session, time.sleep))

    def close(self):
        self.engine.dispose()


class AsyncForm:
    def __init__(self, driver, settings):
        self.engine = create_async_engine(make_url(settings.database_url).set(drivername=f"postgresql+{driver}"))

    def consumer(self, name, **options):
        return Consumer(name, session_factory=async_sessionmaker(self.engine), **options)

    def handler(self, body):
        async def handle(event, session):
            await session.run_sync(lambda inner: body(event, SessionDb(inner, lambda s: await_only(asyncio.sleep(s)))))

        return handle

    def close(self):
        """`run` has closed the connections, which were tied to its loop."""


FORMS = {
    "psycopg": lambda settings: SQLAlchemyForm("psycopg", settings),
    "async psycopg": lambda settings: AsyncForm("psycopg", settings),
    "asyncpg": lambda settings: AsyncForm("asyncpg", settings),
}
