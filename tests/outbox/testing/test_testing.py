"""outbox.testing, in a test that commits and in one that is rolled back."""

import asyncio
import contextvars
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from unittest.mock import ANY
from uuid import UUID, uuid4

import psycopg
import pytest
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import SingletonThreadPool, StaticPool, create_engine, event, exc, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session, sessionmaker

import outbox
from outbox import migrations
from outbox.consumers import Consumer, Event, PermanentError, RetryLater, RetryPolicy, dead_letters
from outbox.consumers.flask import flask_sessions
from outbox.consumers.storage.due import LANES_PER_PAGE
from outbox.testing import awatch, watch
from outbox.testing.leftovers import Leftovers

pytestmark = pytest.mark.sqlalchemy

SCHEMA = "Their Outbox"
TABLES = """
CREATE TABLE notes (id serial PRIMARY KEY, body text);
CREATE TABLE pins (note integer REFERENCES notes DEFERRABLE INITIALLY DEFERRED)"""
HOUR = timedelta(hours=1)


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    body: Mapped[str]


@dataclass
class Order:
    id: int
    total: Decimal


def url_for(driver, url):
    return make_url(url).set(drivername=f"postgresql+{driver}")


@pytest.fixture(scope="module")
def database(services):
    url = services.create_database()
    migrations.migrate(outbox.configure(database_url=url, schema=SCHEMA))
    engine = create_engine(url_for("psycopg", url))
    with engine.begin() as connection:
        connection.exec_driver_sql(TABLES)
    engine.dispose()
    return url


@pytest.fixture
def settings(database, no_outside_settings):
    """The outbox tables are never emptied, so every test here also shows that it sees only its own events."""
    return outbox.configure(database_url=database, schema=SCHEMA)


@pytest.fixture(autouse=True)
def no_notes(sql):
    sql("DELETE FROM pins; DELETE FROM notes")


@pytest.fixture(params=["committed", "rolled back", "rolled back on psycopg2"])
def session(request, settings, sql):
    engine = create_engine(url_for("psycopg2" if "psycopg2" in request.param else "psycopg", settings.database_url))
    before = row_counts(sql)
    with ExitStack() as stack:
        stack.callback(engine.dispose)
        bind = engine
        if request.param != "committed":
            bind = stack.enter_context(engine.connect())
            bind.begin()
        yield stack.enter_context(Session(bind, join_transaction_mode="create_savepoint"))
    assert request.param == "committed" or row_counts(sql) == before


@pytest.fixture
def events(session):
    with watch(session) as events:
        yield events


@pytest.fixture
def billing():
    return Consumer("billing")


def row_counts(sql):
    tables = sql("SELECT format('%%I.%%I', schemaname, relname) FROM pg_stat_user_tables WHERE %s", True)
    return sorted(sql(" UNION ALL ".join(f"SELECT '{table}', count(*) FROM {table}" for (table,) in tables)))


def place(session, *numbers, topic="orders", **options):
    ids = outbox.record_many(session, [outbox.Message(topic, number, **{"key": 1} | options) for number in numbers])
    session.commit()
    return ids


def notes(session):
    return session.scalars(text("SELECT body FROM notes ORDER BY id")).all()


def data(events):
    return [each.data for each in events]


def write(event, session):
    session.add(Note(body=str(event.data)))


def test_what_would_be_published_is_listed_in_order(session, events):
    first = outbox.record(session, "orders", Order(1, Decimal("9.50")), key=1, type="placed", headers={"to": "eu"})
    with session.begin_nested() as savepoint:
        outbox.record(session, "orders", "rolled back")
        savepoint.rollback()
    outbox.cancel(session, outbox.record(session, "orders", "withdrawn"))
    place(session, b"\xff", None, *range(30), topic="stock")

    assert data(events.recorded("stock")) == [b"\xff", None, *range(30)]
    found = events.assert_recorded("orders")
    assert (found.id, found.key, found.type, found.headers) == (first, "1", "placed", {"to": "eu"})
    assert found == events.assert_recorded(key=1, data=Order(1, Decimal("9.50")), headers={"to": "eu"})
    assert found == events.assert_recorded(data={"id": ANY, "total": Decimal("9.50")})
    events.assert_not_recorded("orders", key=None)
    events.clear()
    place(session, 7)
    assert data(events.recorded()) == [7]


def test_looking_does_not_change_what_commits(engine, sql):
    with Session(engine) as session:
        outbox.record(session, "orders", "before")
        with watch(session) as events:
            event_id = outbox.record(session, "orders", "after")
            assert data(events.recorded()) == data(events.recorded()) == ["after"]
            assert sql(f'SELECT 1 FROM "{SCHEMA}".events WHERE id = %s', event_id) == []
            session.commit()
            assert data(events.recorded()) == ["after"]
    assert sql(f'SELECT count(*) FROM "{SCHEMA}".pending WHERE event_id = %s', event_id) == [(1,)]


def test_a_failed_assertion_says_what_was_recorded_instead(engine):
    with Session(engine) as session, watch(session) as events:
        with pytest.raises(AssertionError, match="topic='orders', and none was recorded"):
            events.assert_recorded("orders")
        outbox.record(session, "stock", 1)
        outbox.record(session, "orders", {"lines": [{"sku": "a"}]}, key=4)
        with pytest.raises(AssertionError) as failed:
            events.assert_recorded("orders", data={"lines": [{"sku": "b"}]})
        assert str(failed.value).splitlines()[1:3] == [
            "  topic='orders', type='orders', key='4', data={'lines': [{'sku': 'a'}]}",
            "    data['lines'][0]['sku'] is 'a', not 'b'",
        ]
        with pytest.raises(AssertionError, match="Expected one event, and found 2"):
            events.assert_recorded()
        with pytest.raises(AssertionError, match="no event with topic='stock', and found 1"):
            events.assert_not_recorded("stock")
        with pytest.raises(outbox.OutboxError, match="Did you mean type"):
            events.assert_not_recorded(typ="placed")


def test_each_kind_of_handler_has_one_effect_from_two_copies(session, events, billing):
    calls = []
    billing.handler("orders", type="placed", rate_limit=0.001)(write)
    billing.batch("views")(lambda events, session: session.add(Note(body=str(data(events)))))
    billing.external("mail")(lambda event: calls.append(event.data))

    @billing.external("texts")
    async def send(event):
        await asyncio.sleep(0)
        calls.append(event.data)

    place(session, 1, 2, type="placed")
    place(session, 3, 4, topic="views")
    place(session, 5, topic="mail")
    place(session, 6, topic="texts")
    place(session, 7, type="paid")
    place(session, 8, topic="elsewhere")
    report = events.deliver(billing, twice=True)

    assert sorted(data(report.processed)) == sorted(data(report.duplicates)) == [1, 2, 3, 4, 5, 6]
    assert data(report.unmatched) == [7, 8]
    assert (sorted(notes(session)), sorted(calls)) == (["1", "2", "[3, 4]"], [5, 6])
    assert events.deliver(billing) == type(report)()


def test_a_handler_sees_the_tests_rows_and_the_test_sees_its_changes(session, events, billing):
    @billing.handler("orders")
    def amend(event: Event[Order], session):
        session.get(Note, event.data.id).body = f"{event.data.total} {event.headers} {event.key}"

    note = Note(id=9000, body="new")
    session.add(note)  # neither flushed nor committed
    outbox.record(session, "orders", Order(9000, Decimal("1.10")), key="k", headers={"a": "b"})
    events.deliver(billing)
    assert note.body == "1.10 {'a': 'b'} k"


def test_handlers_commit_after_a_test_has_committed_and_read(engine, billing, sql):
    billing.handler("orders")(write)
    with Session(engine) as session, watch(session) as events:
        place(session, 1)
        assert notes(session) == []
        events.deliver(billing)
    assert sql("SELECT body FROM notes") == [("1",)]


def test_failures_are_rolled_back_and_retried_in_order_with_no_wait(session, events, billing):
    @billing.handler("orders", retry=RetryPolicy(initial=HOUR))
    def flaky(event, session):
        write(event, session)
        session.commit()
        if event.data == 1 and event.attempt < 3:
            session.execute(text("SELECT 1 / 0"))

    place(session, 1, 2)
    place(session, 3, key="other")
    report = events.deliver(billing, twice=True)
    assert notes(session) == ["3", "1", "2"]
    assert [type(error) for error in report.errors] == [exc.DataError] * 2
    assert (len(report.duplicates), report.dead, report.waiting) == (3, [], [])


def test_a_dead_letter_raises_its_handlers_exception_and_holds_its_key(session, events, billing):
    @billing.batch("orders", retry=RetryPolicy(attempts=3))
    def invoice(events, session):
        session.add_all(Note(body=str({1: "one", 3: "three"}[event.data])) for event in events)

    place(session, 1, 2, 3)
    with pytest.raises(KeyError) as raised:
        events.deliver(billing)
    assert "invoice of consumer 'billing', in attempt 3" in raised.value.__notes__[0]
    assert any(entry.name == "invoice" for entry in raised.traceback)
    report = events.deliver(billing)
    assert (notes(session), data(report.dead), data(report.waiting)) == (["one"], [2], [3])


def test_a_replayed_dead_letter_is_delivered(engine, billing):
    answers = [PermanentError("Declined."), None]

    @billing.external("orders")
    def charge(event):
        if answer := answers.pop(0):
            raise answer

    with Session(engine) as session, watch(engine) as events:
        ids = place(session, 1)
        assert data(events.deliver(billing, raises=False).dead) == [1]
        dead_letters.replay(ids=ids)
        assert data(events.deliver(billing).processed) == [1]


def test_many_failures_open_no_breaker(engine, billing):
    billing.external("orders", retry=RetryPolicy(attempts=1), breaker=2)(lambda event: 1 / 0)
    with Session(engine) as session, watch(session) as events:
        outbox.record_many(session, [outbox.Message("orders", number) for number in range(5)])
        report = events.deliver(billing, raises=False)
    assert len(report.dead) == len(report.errors) == 5


def test_a_postponed_event_can_be_stepped_and_cancelled(session, events, billing):
    @billing.external("orders")
    def export(event):
        for done in range(1, 4):
            event.progress(done, 10)
        assert not event.cancel_requested()
        raise RetryLater(HOUR)

    (event_id,) = place(session, 1)
    assert data(events.deliver(billing, retries=False).waiting) == [1]
    assert outbox.status(session, event_id).consumers["billing"].progress.done == 3
    with pytest.raises(AssertionError, match=r"limit=3\. Events are still being retried"):
        events.deliver(billing, limit=3)
    outbox.cancel(session, event_id)
    session.commit()
    assert data(events.deliver(billing).cancelled) == [1]


def test_events_pass_between_consumers_and_delays_come_last(session, events, billing):
    shipping = Consumer("shipping")
    shipping.handler("invoices")(write)
    (timeout,) = place(session, "timed out", topic="invoices", delay=HOUR)
    place(session, "later", topic="invoices", delay=3 * HOUR)
    place(session, "sooner", topic="invoices", delay=2 * HOUR)
    place(session, 1)

    @billing.handler("orders")
    def invoice(event, session):
        outbox.record(session, "invoices", "invoiced")
        outbox.cancel(session, timeout)

    assert data(events.deliver(shipping, billing, delayed=False).processed) == [1, "invoiced"]
    assert events.deliver(shipping, billing).unmatched == []
    assert notes(session) == ["invoiced", "sooner", "later"]


def test_a_loop_of_events_ends_at_the_limit(session, events, billing):
    billing.handler("orders")(lambda event, session: outbox.record(session, "orders", event.data + 1) and None)
    place(session, 0)
    with pytest.raises(AssertionError, match=r"still recording events, such as .* data=6"):
        events.deliver(billing, limit=5)


def test_an_expired_event_reaches_no_handler(session, events, billing):
    billing.handler("orders")(write)
    place(session, 1, deadline=timedelta(microseconds=1))
    place(session, 2, deadline=datetime.now(UTC) + HOUR)
    report = events.deliver(billing)
    assert (data(report.expired), notes(session)) == ([1], ["2"])


@pytest.mark.parametrize("run", [1, 2])
def test_keys_and_business_ids_are_free_again_in_the_next_test(run, session, events, billing):
    billing.handler("orders", dedup_by=lambda event: event.data)(write)
    billing.external("mail", retry=RetryPolicy(attempts=1))(lambda event: 1 / 0)
    place(session, 1, dedup_key="submit")
    place(session, 1)
    place(session, 2, topic="mail")
    report = events.deliver(billing, raises=False)
    assert (data(report.processed), data(report.duplicates), data(report.dead)) == ([1], [1], [2])


@pytest.mark.parametrize("fault", ["deferred constraint", "swallowed error", "overrun"])
def test_what_would_not_commit_in_production_fails_here(fault, session, events, billing):
    @billing.handler("orders", retry=RetryPolicy(attempts=1), timeout=0.05 if fault == "overrun" else 60)
    def faulty(event, session):
        write(event, session)
        if fault == "deferred constraint":
            session.execute(text("INSERT INTO pins VALUES (-1)"))
        elif fault == "overrun":
            time.sleep(0.06)
        else:
            session.flush()
            with pytest.raises(exc.DataError):
                session.execute(text("SELECT 1 / 0"))

    place(session, 1)
    assert data(events.deliver(billing, raises=False).dead) == [1]
    assert notes(session) == []


def ending(command):
    def handle(event, session):
        write(event, session)
        with suppress(Exception):
            session.execute(text(command))

    return handle


@pytest.mark.parametrize("command", ["ROLLBACK", "COMMIT", "ROLLBACK; INSERT INTO notes (body) VALUES ('escaped')"])
def test_a_handler_that_ends_its_transaction_fails_and_leaves_the_tests_open(command, session, events, billing):
    billing.handler("orders", retry=RetryPolicy(attempts=1))(ending(command))
    session.add(Note(body="the test's"))
    place(session, 1)
    with pytest.raises(outbox.TransactionError, match="ended its transaction"):
        events.deliver(billing)
    assert notes(session) == ["the test's"]


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_a_handler_cannot_end_an_async_tests_transaction_either(driver, settings, billing):
    billing.handler("orders", retry=RetryPolicy(attempts=1))(ending("ROLLBACK"))

    async def main():
        engine = create_async_engine(url_for(driver, settings.database_url))
        async with engine.connect() as connection:
            await connection.execute(text("INSERT INTO notes (body) VALUES ('open')"))
            async with awatch(connection) as events:
                await outbox.arecord(connection, "orders", 1)
                with pytest.raises(outbox.TransactionError, match="ended its transaction"):
                    await events.deliver(billing)
            assert await connection.run_sync(notes) == ["open"]
        await engine.dispose()

    asyncio.run(main())


def test_no_setting_outlasts_a_handler(session, events, billing):
    billing.handler("orders")(lambda event, session: session.execute(text("SET LOCAL search_path = tenant")) and None)
    settings = text("SELECT name, setting FROM pg_settings WHERE context = 'user' AND name NOT LIKE 'plpgsql%'")
    before = session.execute(settings).all()
    place(session, 1)
    assert data(events.deliver(billing).processed) == [1]
    assert session.execute(settings).all() == before


@pytest.mark.parametrize("scoped", [False, True])
def test_the_session_factory_is_used_on_the_tests_database(scoped, session, events, settings):
    elsewhere = create_engine(url_for("psycopg", settings.database_url).set(database="not_the_tests"))
    factory, request = sessionmaker(elsewhere, info={"from": "factory"}), contextvars.ContextVar("request")
    event.listen(factory, "before_flush", lambda session, *_: session.add(Note(body="hook")))
    registry = scoped_session(factory)
    registry().begin()  # this thread's, which a handler must not get
    request.set("leaked")
    billing = Consumer("billing", session_factory=registry if scoped else factory)

    @billing.handler("orders")
    def invoice(event, session):
        (registry if scoped else session).add(Note(body=request.get(session.info["from"])))

    place(session, 1, 2)
    events.deliver(billing)
    assert notes(session) == ["factory", "hook"] * 2


@pytest.mark.parametrize("commits", [False, True])
def test_a_flask_app_is_tested_through_its_own_session(commits, engine, sql):
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = engine.url
    db = SQLAlchemy(app, session_options={"join_transaction_mode": "create_savepoint"})
    billing = Consumer("billing", session_factory=flask_sessions(app))

    @billing.handler("orders")
    def invoice(event, session):
        write(event, db.session)
        db.session.commit()
        if event.attempt == 1:
            raise TimeoutError

    with app.app_context(), engine.connect() as connection:
        connection.begin()
        db.engines[None] = engine if commits else connection
        with watch(db.session) as events:
            place(db.session, 1)
            events.deliver(billing, twice=True)
            assert notes(db.session) == ["1"]
        db.session.remove()
    assert sql("SELECT body FROM notes") == [("1",)] * commits


def test_a_second_engine_is_refused_as_in_production(session, events, engine):
    other = create_engine(engine.url)
    billing = Consumer("billing", session_factory=sessionmaker(engine, binds={Note: other}))
    billing.handler("orders", retry=RetryPolicy(attempts=1))(write)
    place(session, 1)
    with pytest.raises(outbox.TransactionError, match="only its default engine"):
        events.deliver(billing)


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_an_async_test_asserts_and_delivers(driver, commits, settings, billing, sql):
    loops = []

    @billing.handler("orders", dedup_by=lambda event: event.data)
    def invoice(event, session):
        write(event, session)
        session.execute(text(f"SELECT 1 / {event.attempt - 1}"))
        outbox.record(session, "mail", event.data)

    @billing.external("mail")
    async def mail(event):
        event.progress(1)
        assert not event.cancel_requested()
        loops.append(asyncio.get_running_loop())

    async def scenario(session):
        async with awatch(session) as events:
            await outbox.arecord(session, "orders", 1, key=1)
            await outbox.arecord(session, "orders", 2, key=1, deadline=HOUR)
            assert (await events.assert_recorded("orders", data=2)).key == "1"
            await session.commit()
            report = await events.deliver(billing, twice=True)
            assert (len(report.processed), len(report.duplicates), len(report.errors)) == (4, 4, 2)
            assert await session.run_sync(notes) == ["1", "2"]
            assert loops == [asyncio.get_running_loop()] * 2
            with pytest.raises(AssertionError, match="found 2"):
                await events.assert_not_recorded("mail")

    async def main():
        engine = create_async_engine(url_for(driver, settings.database_url))
        async with engine.connect() as connection:
            await connection.begin()
            bind = engine if commits else connection
            async with AsyncSession(bind, join_transaction_mode="create_savepoint") as session:
                await scenario(session)
        await engine.dispose()

    before = row_counts(sql)
    asyncio.run(main())
    assert (row_counts(sql) != before) == commits


@pytest.mark.parametrize(
    ("bind", "advice"),
    [
        (lambda: create_engine("sqlite://"), "needs PostgreSQL"),
        (Session, "no default bind"),
        (AsyncSession, "awatch"),
        (sessionmaker, "not sessionmaker"),
    ],
)
def test_a_wrong_bind_is_explained(bind, advice):
    with pytest.raises(outbox.TransactionError, match=advice), watch(bind()):
        pass


def test_mistakes_in_the_set_up_are_explained(engine, billing):
    with watch(engine) as events:
        for consumers, advice in [([], "one or more"), ([billing] * 2, "one name"), ([billing], "no handlers")]:
            with pytest.raises(outbox.ConfigurationError, match=advice):
                events.deliver(*consumers)
    outbox.configure(schema="missing")
    with pytest.raises(outbox.SchemaError, match="outbox migrate"), watch(engine):
        pass


ELSEWHERE = """
import sys, psycopg, outbox
outbox.configure(schema=sys.argv[2])
with psycopg.connect(sys.argv[1]) as connection:
    print(outbox.record(connection, "orders", "theirs", dedup_key=sys.argv[3]))
"""


@pytest.mark.parametrize("commits", [False, True])
def test_another_process_keeps_its_dedup_key(commits, engine, settings):
    key = uuid4().hex
    with Session(engine) as session:
        with watch(session):
            command = [sys.executable, "-c", ELSEWHERE, settings.database_url, SCHEMA, key]
            theirs = UUID(subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip())
            assert outbox.record(session, "orders", "a repeat", dedup_key=key) == theirs
            session.commit() if commits else session.rollback()
        assert outbox.record(session, "orders", "a repeat", dedup_key=key) == theirs


@pytest.mark.parametrize("way", ["plain psycopg", "SQL function"])
def test_a_dedup_key_is_free_again_however_the_test_recorded_it(way, engine, settings):
    def submit():
        if way == "plain psycopg":
            with psycopg.connect(settings.database_url) as connection:
                return outbox.record(connection, "orders", 1, dedup_key=way)
        with engine.begin() as connection:
            return connection.scalar(text(f"SELECT \"{SCHEMA}\".record('orders', '1', '1', dedup_key => '{way}')"))

    with watch(engine):
        first = submit()
        assert submit() == first
    with watch(engine):
        assert submit() != first


def test_watching_does_not_change_the_commit_of_a_failed_transaction(engine, sql):
    with watch(engine), engine.connect() as connection:
        connection.execute(text("INSERT INTO notes (body) VALUES ('lost')"))
        with pytest.raises(exc.DataError):
            connection.execute(text("SELECT 1 / 0"))
        connection.commit()
        assert notes(connection) == []


@pytest.fixture
def leftovers(engine, sql, monkeypatch):
    """More lanes than a page of retries, parked and due, as a killed test would leave them. Lists their rows."""
    earlier = Consumer("billing")
    earlier.external("orders", retry=RetryPolicy(initial=0.001))(lambda event: 1 / 0)
    with monkeypatch.context() as patch, Session(engine) as session, watch(engine) as events:
        patch.setattr(Leftovers, "remove", lambda *_: None)
        place(session, "left", key="left")
        place(session, "left", key="unhandled", type="retired")
        events.deliver(earlier, retries=False, raises=False)
    sql(
        f"""UPDATE "{SCHEMA}".parked SET next_attempt_at = NULL;
        UPDATE "{SCHEMA}".parked_keys SET due_at = '2000-01-01';
        INSERT INTO "{SCHEMA}".parked_keys
        SELECT n, '2001-01-01', 0, 'billing', 'orders', 'orders' FROM generate_series(1, {LANES_PER_PAGE}) AS n"""
    )
    yield lambda session: session.execute(text(f'SELECT * FROM "{SCHEMA}".parked WHERE attempts > 0')).all()
    sql(f'DELETE FROM "{SCHEMA}".parked; DELETE FROM "{SCHEMA}".parked_keys')


def test_parked_events_that_are_not_the_tests_are_left_alone(leftovers, session, events, billing):
    @billing.handler("orders", type="orders")
    def flaky(event, session):
        write(event, session)
        if event.data == "retried" and event.attempt == 1:
            raise TimeoutError

    before = leftovers(session)
    place(session, "retried")
    place(session, "behind", key="left")
    report = events.deliver(billing)
    assert (notes(session), data(report.waiting)) == (["retried"], ["behind"])
    assert len(before) == 2
    assert leftovers(session) == before


@pytest.mark.parametrize("pool", [StaticPool, SingletonThreadPool])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_pool_of_one_connection_has_its_transaction_neither_committed_nor_rolled_back(
    pool, driver, settings, billing, sql
):
    engine = create_engine(url_for(driver, settings.database_url), poolclass=pool)
    billing.handler("orders")(write)
    with Session(engine) as session:
        with watch(session):
            session.execute(text("INSERT INTO notes (body) VALUES ('open')"))
        assert sql("SELECT body FROM notes") == []
        session.rollback()
        with watch(engine) as events:
            place(session, 1)
            session.execute(text("INSERT INTO notes (body) VALUES ('open')"))
            outbox.record(session, "orders", "open")
            assert data(events.deliver(billing).processed) == data(events.recorded()) == [1]
        assert (sql("SELECT body FROM notes"), notes(session)) == ([("1",)], ["open", "1"])
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_an_async_static_pool_keeps_its_transaction_too(driver, settings, sql):
    async def main():
        engine = create_async_engine(url_for(driver, settings.database_url), poolclass=StaticPool)
        async with AsyncSession(engine) as session:
            async with awatch(session):
                await session.execute(text("INSERT INTO notes (body) VALUES ('open')"))
            assert (sql("SELECT body FROM notes"), await session.run_sync(notes)) == ([], ["open"])
        await engine.dispose()

    asyncio.run(main())


def test_an_engine_that_can_open_no_second_connection_is_refused_unharmed(settings):
    with psycopg.connect(settings.database_url) as only:
        engine = create_engine("postgresql+psycopg://", creator=lambda: only, poolclass=StaticPool)
        with engine.connect() as connection:
            connection.execute(text("INSERT INTO notes (body) VALUES ('open')"))
            with pytest.raises(outbox.TransactionError, match="Pass a Connection"), watch(engine):
                pass
            with watch(connection) as events:
                outbox.record(connection, "orders", 1)
                assert (data(events.recorded()), notes(connection)) == ([1], ["open"])
