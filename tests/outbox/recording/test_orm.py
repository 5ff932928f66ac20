"""`record` among the ORM's own machinery: flushes, hooks and binds."""

from contextlib import closing

import pytest
from sqlalchemy import create_engine, event
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import outbox
from tests.outbox.recording.writers import Writer

pytestmark = pytest.mark.sqlalchemy


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]


@pytest.mark.parametrize("kind", ["Session-psycopg", "Session-psycopg2", "AsyncSession-asyncpg"])
def test_it_works_inside_every_flush_hook(kind, settings, queued, sql):
    def from_the_mapper(_mapper, connection, order):
        outbox.record(connection, "after_insert", None, key=order.id)

    hooks = ["before_commit", "before_flush", "after_insert", "after_flush", "after_flush_postexec"]
    with closing(Writer(kind, settings.database_url)) as writer:
        session = getattr(writer.target, "sync_session", writer.target)
        for hook in set(hooks) - {"after_insert"}:
            event.listen(session, hook, lambda session, *_, hook=hook: outbox.record(session, hook, None))
        event.listen(Order, "after_insert", from_the_mapper)
        try:
            session.add(Order(total=1))
            writer.finish(writer.target.flush())
            writer.rollback()
            session.add(Order(total=2))
            writer.commit()
        finally:
            event.remove(Order, "after_insert", from_the_mapper)
    [(order_id,)] = sql("SELECT id FROM orders")
    assert queued("e.topic") == hooks
    assert queued("key")[2] == b"%d" % order_id


def test_it_does_not_flush(engine, queued):
    with Session(engine) as session:
        session.add(order := Order(total=1))
        outbox.record(session, "orders", None)
        assert order in session.new


@pytest.mark.parametrize("mode", ["conditional_savepoint", "rollback_only", "control_fully", "create_savepoint"])
@pytest.mark.parametrize("outcome", ["commit", "rollback"])
def test_a_session_bound_to_an_outer_connection_follows_that_connection(engine, queued, sql, mode, outcome):
    with engine.connect() as connection:
        outer = connection.begin()
        with Session(connection, join_transaction_mode=mode) as session:
            session.add(Order(total=1))
            session.flush()
            event_id = outbox.record(session, "orders", None)
            getattr(outer, outcome)()
            session.expunge_all()
    assert (queued(), sql("SELECT total FROM orders")) == (([event_id], [(1,)]) if outcome == "commit" else ([], []))


def test_a_session_with_no_default_bind_is_told_what_to_pass(engine, queued):
    with Session(binds={Base: engine}) as session, session.begin():
        with pytest.raises(outbox.TransactionError, match="bind_arguments"):
            outbox.record(session, "orders", None)
        event_id = outbox.record(session.connection(bind_arguments={"mapper": Order}), "orders", None)
    assert queued() == [event_id]


def test_a_session_with_several_binds_records_on_the_default_one(engine, queued):
    with Session(engine, binds={Order: create_engine("sqlite://")}) as session, session.begin():
        event_id = outbox.record(session, "orders", None)
    assert queued() == [event_id]
