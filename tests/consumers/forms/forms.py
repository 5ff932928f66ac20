"""The forms of a database handler, behind one interface, so that each promise is tested once for all of them.

A test writes `body(event, db)` as plain code. `db` does each thing in the way that is usual for the form.
"""

import asyncio
import time
from contextlib import ExitStack

from django.db import transaction
from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.util import await_only

import outbox
import outbox.django
from outbox.consumers import Consumer
from tests.consumers.rig import write
from tests.outbox.django import project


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


class DjangoDb:
    sleep, savepoint, after_commit = map(staticmethod, (time.sleep, transaction.atomic, transaction.on_commit))
    write, sql = staticmethod(project.write), staticmethod(project.execute)

    def record(self, topic, data, **options):
        outbox.django.record(topic, data, **options)

    def write_in_a_transaction_of_its_own(self, name):
        transaction.atomic(self.write)(name)

    def write_on_another_connection(self, name):
        self.write(name, using="same")


class DjangoForm:
    def __init__(self, driver, settings):
        self._project = ExitStack()
        self._project.enter_context(project.on(settings.database_url, driver))

    def consumer(self, name, **options):
        return outbox.django.Consumer(name, **options)

    def handler(self, body):
        return lambda event: body(event, DjangoDb())

    def close(self):
        self._project.close()


FORMS = {
    "psycopg": lambda settings: SQLAlchemyForm("psycopg", settings),
    "async psycopg": lambda settings: AsyncForm("psycopg", settings),
    "asyncpg": lambda settings: AsyncForm("asyncpg", settings),
    "Django": lambda settings: DjangoForm("psycopg", settings),
    "Django psycopg2": lambda settings: DjangoForm("psycopg2", settings),
}
