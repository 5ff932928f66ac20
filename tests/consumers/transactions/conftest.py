"""An application whose handlers run through `outbox.testing`, which needs no broker and makes each call in turn."""

from contextlib import ExitStack

import pytest
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.orm import Session, sessionmaker

import outbox
from outbox import migrations
from outbox.consumers import Consumer, RetryPolicy
from outbox.testing import watch

TABLES = """
CREATE TABLE effects (n serial PRIMARY KEY, name text);
CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
CREATE SCHEMA tenant;
CREATE TABLE tenant.effects (n serial PRIMARY KEY, name text);
CREATE FUNCTION add_effect(text) RETURNS int LANGUAGE sql AS 'INSERT INTO effects (name) VALUES ($1) RETURNING n';
CREATE FUNCTION only_reads() RETURNS int LANGUAGE sql AS 'SELECT 7'"""


class App:
    def __init__(self, url, driver, stack, *, commits):
        self._url, self._stack, self.commits = make_url(url).set(drivername=f"postgresql+{driver}"), stack, commits
        self.engine = self.new_engine()
        self.sessions = sessionmaker(self.engine)
        with self.engine.begin() as connection:
            connection.exec_driver_sql("DELETE FROM effects; DELETE FROM tenant.effects")
        self._bind = self.engine
        if not commits:
            self._bind = stack.enter_context(self.engine.connect())
            self._bind.begin()

    def new_engine(self, url=None, **options):
        engine = create_engine(make_url(url).set(drivername=self._url.drivername) if url else self._url, **options)
        self._stack.callback(engine.dispose)
        return engine

    def handle(self, function, *, events=1, attempts=1, factory=None, kind="handler"):
        """Deliver so many events to the function, and return the errors of its attempts."""
        consumer = Consumer("billing", session_factory=factory or self.sessions)
        getattr(consumer, kind)("orders", retry=RetryPolicy(attempts=attempts))(function)
        with self._session() as session, watch(self._bind) as watching:
            outbox.record_many(session, [outbox.Message("orders", number) for number in range(events)])
            session.commit()
            return watching.deliver(consumer, raises=False).errors

    def effects(self, table="effects"):
        with self._session() as session:
            return session.scalars(text(f"SELECT name FROM {table} ORDER BY n")).all()

    def _session(self):
        return Session(self._bind, join_transaction_mode="create_savepoint")


@pytest.fixture(scope="module")
def databases(services):
    """The application's, and another on the same server."""
    urls = [services.create_database() for _ in range(2)]
    migrations.migrate(outbox.configure(database_url=urls[0]))
    for url in urls:
        engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
        with engine.begin() as connection:
            connection.exec_driver_sql(TABLES)
        engine.dispose()
    return urls


@pytest.fixture(params=["psycopg", "psycopg2", "psycopg in a rolled-back test"])
def app(request, databases, no_outside_settings):
    outbox.configure(database_url=databases[0])
    with ExitStack() as stack:
        yield App(databases[0], request.param.split()[0], stack, commits="rolled-back" not in request.param)


@pytest.fixture(params=["psycopg", "psycopg2"])
def committing_app(request, databases, no_outside_settings):
    outbox.configure(database_url=databases[0])
    with ExitStack() as stack:
        yield App(databases[0], request.param, stack, commits=True)
