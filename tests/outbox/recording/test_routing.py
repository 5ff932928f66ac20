"""A session that sends its reads to a replica still records on the primary."""

import asyncio
import random

import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from flask_sqlalchemy.session import Session as FlaskSession
from sqlalchemy import Delete, Insert, Select, Update, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session

import outbox
from outbox.db.transactions import write_bind
from tests.outbox.recording.test_orm import Base, Order
from tests.outbox.recording.writers import url_for

pytestmark = pytest.mark.sqlalchemy

IS_A_WRITE = {
    "flushing": lambda session, mapper, clause: session._flushing,
    "update or delete": lambda session, mapper, clause: isinstance(clause, Update | Delete),
    "insert": lambda session, mapper, clause: isinstance(clause, Insert),
    "is_dml": lambda session, mapper, clause: clause is None or clause.is_dml,
    "not a select": lambda session, mapper, clause: not isinstance(clause, Select),
    "no statement": lambda session, mapper, clause: clause is None,
    "any mapper": lambda session, mapper, clause: mapper is not None,
    "the mapper's class": lambda session, mapper, clause: mapper.class_ is not Order,
    "the mapper's table": lambda session, mapper, clause: not mapper.persist_selectable.info.get("report"),
}


def routing(primary, is_a_write, base=Session):
    replica = primary.execution_options(postgresql_readonly=True)

    class Routing(base):
        def get_bind(self, mapper=None, *, clause=None, **_):
            return primary if is_a_write(self, mapper, clause) else replica

    return Routing


@pytest.mark.parametrize("router", IS_A_WRITE)
def test_every_call_reaches_the_primary(engine, queued, router):
    session = scoped_session(routing(engine, IS_A_WRITE[router]))
    with session.begin():
        kept, cancelled = outbox.record(session, "orders", 1), outbox.record(session, "orders", 2)
        assert outbox.status(session, kept).id == kept  # no other connection can see it yet
        assert outbox.cancel(session, cancelled)
    assert outbox.status(session, cancelled).state == "cancelled"
    assert write_bind(session) is engine
    session.remove()


@pytest.mark.parametrize("router", ["flushing", "any mapper"])
def test_an_async_session_reaches_the_primary(settings, queued, router):
    async def record():
        engine = create_async_engine(url_for("asyncpg", settings.database_url))
        async with AsyncSession(sync_session_class=routing(engine.sync_engine, IS_A_WRITE[router])) as session:
            event_id = await outbox.arecord(session, "orders", 1)
            assert write_bind(session) is engine.sync_engine
            await session.commit()
        await engine.dispose()
        return event_id

    assert [asyncio.run(record())] == queued()


def test_the_documented_routing_session_shares_a_transaction_with_its_flush(engine, queued, sql):
    followers = [engine.execution_options(postgresql_readonly=True) for _ in range(2)]

    class RoutingSession(Session):
        def get_bind(self, mapper=None, clause=None):
            if mapper and issubclass(mapper.class_, str):
                return create_engine("sqlite://")
            if self._flushing or isinstance(clause, Update | Delete):
                return engine
            return random.choice(followers)

    with RoutingSession() as session, session.begin():
        event_id = outbox.record(session, "orders", None)
        session.add(Order(total=1))
        assert session.get_bind() in followers
    assert queued() == [event_id]
    assert len(sql("SELECT xmin::text FROM orders UNION SELECT xmin::text FROM outbox.events")) == 1


def test_a_router_of_flask_sqlalchemy_reaches_the_primary(settings, queued):
    class Routing(FlaskSession):
        def get_bind(self, *arguments, **keywords):
            return super().get_bind(*arguments, **keywords) if self._flushing else db.engines["replica"]

    app, url = Flask(__name__), url_for("psycopg", settings.database_url)
    replica = {"url": url, "execution_options": {"postgresql_readonly": True}}
    app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_BINDS={"replica": replica})
    db = SQLAlchemy(app, session_options={"class_": Routing})
    with app.app_context():
        event_id = outbox.record(db.session, "orders", None)
        db.session.commit()
        db.engine.dispose()
    assert queued() == [event_id]


def test_a_router_between_two_primaries_records_on_the_one_that_takes_statements(engine, queued):
    class Routing(Session):
        def get_bind(self, mapper=None, **_):
            return engine if mapper is None or issubclass(mapper.class_, Base) else create_engine("sqlite://")

    with Routing() as session, session.begin():
        event_id = outbox.record(session, "orders", None)
    assert queued() == [event_id]
