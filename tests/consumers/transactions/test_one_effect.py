"""The handler's writes and the claim commit together, or not at all."""

import functools
import itertools
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from sqlalchemy import create_engine, event, exc, make_url, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session, sessionmaker

import outbox
from outbox import migrations
from outbox.consumers import Consumer
from outbox.relay import Relay
from tests.consumers.rig import ONCE, QUICK, distinct_keys, message, write
from tests.support.pgbouncer import pgbouncer
from tests.support.running import running
from tests.support.waiting import wait_until

pytestmark = pytest.mark.sqlalchemy


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    n: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


def test_a_committed_event_reaches_its_handler_and_what_that_records_goes_on(rig, engine):
    invoices, seen = rig.topics.create(), []
    consumer = rig.consumer()

    @consumer.handler(rig.topic, type="order.placed")
    def invoice(event, session):
        seen.append(event)
        outbox.record(session, invoices, f"invoice {event.attempt}", key=event.key)
        if event.attempt == 1:
            raise outbox.consumers.RetryLater(0) if len(seen) == 1 else ValueError

    consumer.handler(invoices)(lambda event, session: session.add(Effect(name=event.data)))
    with Session(engine) as session, session.begin():
        event_id = outbox.record(session, rig.topic, {"n": 1}, key=7, type="order.placed", headers={"tenant": "é"})
        outbox.record(session, rig.topic, {}, key=7, type="order.viewed")
    with running(Relay()), running(consumer):
        wait_until(lambda: len(seen) == 2 and rig.letters("retrying")[0].attempts == 1)
        rig.sql("UPDATE outbox.parked SET next_attempt_at = now(); UPDATE outbox.parked_keys SET due_at = now()")
        assert rig.wait_for_effects(1) == ["invoice 2"]

    assert rig.count("events") == 3
    first = seen[0]
    assert (first.id, first.topic, first.key, first.type) == (str(event_id), rig.topic, "7", "order.placed")
    assert (first.data, first.headers, first.attempt) == ({"n": 1}, {"tenant": "é"}, 1)
    assert [(first.time,)] == rig.sql("SELECT recorded_at FROM outbox.events WHERE id = %s", event_id)
    assert (consumer.counts.processed, consumer.counts.unmatched) == (2, 1)
    assert rig.offsets() == [2]


def test_two_consumers_on_one_database_each_act_once_on_a_redelivered_event(rig):
    rig.send_raw(*[message("x", "k", id="same")] * 2, message("y", "k", id="same", source="another service"))
    consumers = [Consumer(f"{rig.name}-{name}") for name in "ab"]
    for consumer, name in zip(consumers, "ab", strict=True):
        consumer.handler(rig.topic)(lambda event, session, name=name: write(session, name + event.data))
    with running(consumers[0]), running(consumers[1]):
        for consumer in consumers:
            rig.wait_for_offset(3, consumer.name)
    assert sorted(rig.effects()) == ["ax", "ay", "bx", "by"]
    assert [consumer.counts.duplicates for consumer in consumers] == [1, 1]


def commits_then_raises(session):
    session.commit()
    raise ValueError


def swallows_an_sql_error(session):
    with suppress(exc.DBAPIError):
        session.execute(text("SELECT 1 / 0"))


def swallows_an_sql_error_outside_any_savepoint(session):
    connection = session.connection()
    session.commit()
    with suppress(exc.DBAPIError):
        connection.execute(text("SELECT 1 / 0"))


def rolls_back_and_writes_on(session):
    session.connection().connection.rollback()
    write(session, "without a claim")


def commits_then_rolls_back_and_writes_on(session):
    driver = session.connection().connection
    session.commit()
    driver.rollback()
    write(session, "without a claim")


def breaks_a_deferred_constraint(session):
    session.execute(text("INSERT INTO deferred VALUES (1), (1)"))


def hides_a_coroutine(session):
    async def work(): ...

    return work()


MISDEEDS = {
    "commits_then_raises": commits_then_raises,
    "swallows": swallows_an_sql_error,
    "swallows_later": swallows_an_sql_error_outside_any_savepoint,
    "commits_the_connection": lambda session: session.connection().commit(),
    "rolls_the_connection_back": lambda session: session.connection().rollback(),
    "rolls_the_driver_back": lambda session: session.connection().connection.rollback(),
    "rolls_back_and_writes_on": rolls_back_and_writes_on,
    "commits_then_rolls_back_and_writes_on": commits_then_rolls_back_and_writes_on,
    "fails_at_flush": lambda session: session.add(Effect(n="not a number", name="")),
    "fails_at_commit": breaks_a_deferred_constraint,
    "exits": lambda session: sys.exit(0),
    "hides_a_coroutine": hides_a_coroutine,
}


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_no_handler_can_split_its_writes_from_the_claim(rig, driver):
    rig.sql("CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    engine = create_engine(make_url(rig.settings.database_url).set(drivername=f"postgresql+{driver}"))
    consumer = rig.consumer(session_factory=sessionmaker(engine))

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        write(session, event.data)
        return MISDEEDS.get(event.data, lambda _: None)(session)

    rig.send(*MISDEEDS, "good")
    with running(consumer):
        dead = rig.wait_for_letters(len(MISDEEDS))
        assert rig.wait_for_effects(1) == ["good"]
    assert {(letter.data, letter.attempts) for letter in dead} == {(name, 3) for name in MISDEEDS}
    assert rig.count("processed_events") == 1


def test_a_handlers_own_commits_and_rollbacks_act_as_savepoints(rig):
    consumer, visible = rig.consumer(), []

    @consumer.handler(rig.topic)
    def handle(event, session):
        with session.begin():
            write(session, "first")
        visible.extend(rig.effects())
        write(session, "undone")
        session.rollback()
        session.add(Effect(name="last"))

    rig.send_raw(*[message("x", id="same")] * 2)
    with running(consumer):
        rig.wait_for_offset(2)
    assert (visible, rig.effects()) == ([], ["first", "last"])


def write_with_a_cursor(connection, statement):
    with connection.connection.cursor() as cursor:
        cursor.execute(statement)


WAYS_PAST_THE_SESSION = {
    "execute": lambda connection, statement: connection.execute(text(statement)),
    "scalar": lambda connection, statement: connection.scalar(text(statement)),
    "scalars": lambda connection, statement: connection.scalars(text(statement)),
    "driver_sql": lambda connection, statement: connection.exec_driver_sql(statement),
    "cursor": write_with_a_cursor,
    "nothing": lambda connection, statement: None,
}


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_sessions_rollback_undoes_neither_the_claim_nor_what_came_before_the_session_began(rig, driver):
    engine = create_engine(make_url(rig.settings.database_url).set(drivername=f"postgresql+{driver}"))
    consumer = rig.consumer(session_factory=sessionmaker(engine))

    @consumer.handler(rig.topic, retry=ONCE)
    def handle(event, session):
        WAYS_PAST_THE_SESSION[event.data](session.bind, f"INSERT INTO effects VALUES (0, '{event.data}') RETURNING n")
        write(session, "undone")
        session.rollback()

    rig.send(*WAYS_PAST_THE_SESSION)
    with running(consumer):
        rig.wait_for_offset(len(WAYS_PAST_THE_SESSION))
    assert sorted(rig.effects()) == sorted(WAYS_PAST_THE_SESSION.keys() - {"nothing"})
    assert rig.count("processed_events") == len(WAYS_PAST_THE_SESSION)


def test_an_engines_isolation_level_and_listeners_apply_to_a_handlers_transaction(rig, engine):
    plain, listening = (engine.execution_options(isolation_level="REPEATABLE READ") for _ in range(2))
    event.listen(listening, "begin", lambda connection: connection.exec_driver_sql("SET LOCAL shop.tenant = 'a'"))
    last_word = "INSERT INTO effects (name) SELECT 'last' WHERE current_setting('shop.handled', true) = 'yes'"
    event.listen(listening, "commit", lambda connection: connection.exec_driver_sql(last_word))
    show = text("SELECT current_setting('transaction_isolation') || coalesce(current_setting('shop.tenant', true), '')")

    def handle(event, session):
        session.execute(text("SET LOCAL shop.handled = 'yes'"))
        write(session, session.scalar(show))

    for number, bind in enumerate((plain, listening), 1):
        consumer = rig.consumer(session_factory=sessionmaker(bind))
        consumer.handler(rig.topic, retry=ONCE)(handle)
        rig.send("a")
        with running(consumer):
            rig.wait_for_offset(number)
    assert rig.effects() == ["repeatable read", "repeatable reada", "last"]


@pytest.mark.skipif(sys.platform != "linux", reason="psycopg traces only on Linux")
def test_a_transaction_costs_two_round_trips_besides_the_handlers_own(rig, engine, tmp_path):
    consumer, numbers = rig.consumer(session_factory=sessionmaker(engine)), itertools.count()
    consumer.handler(rig.topic)(lambda event, session: write(session, event.data))

    @event.listens_for(engine, "engine_connect")
    def trace_to_a_file_of_its_own(connection):
        pgconn = connection.connection.driver_connection.pgconn
        pgconn.trace(files.enter_context((tmp_path / f"trace-{next(numbers)}").open("w")).fileno())

    event.listen(engine, "checkin", lambda driver, _: driver.pgconn.untrace())
    rig.send("a")
    with ExitStack() as files, running(consumer):
        rig.wait_for_offset(1)
    traces = [path.read_text(errors="replace") for path in tmp_path.glob("trace-*")]
    (handlers,) = [trace for trace in traces if "INSERT INTO effects" in trace]
    assert (rig.effects(), handlers.count("ReadyForQuery")) == (["a"], 3), handlers


def test_the_applications_scoped_session_joins_the_claim_and_keeps_its_listeners(rig, engine):
    factory = sessionmaker(binds={Effect: engine}, bind=engine)
    event.listen(factory, "before_flush", lambda session, *_: write(session, "listener"))
    db = scoped_session(factory)
    consumer = rig.consumer(session_factory=db, concurrency=1)

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        db.add(Effect(name=f"attempt {event.attempt}"))  # as the application's older code does
        db.commit()
        assert event.attempt == 2

    rig.send("a")
    with running(consumer, settings=rig.settings.model_copy(update={"database_url": None})):
        assert rig.wait_for_effects(2) == ["listener", "attempt 2"]


def test_work_on_a_second_engine_is_refused_because_it_would_commit_by_itself(rig, engine):
    consumer = rig.consumer(session_factory=sessionmaker(engine, binds={Effect: create_engine(engine.url)}))
    consumer.handler(rig.topic, retry=ONCE)(lambda event, session: session.add(Effect(name="x")))
    rig.send("a")
    with running(consumer):
        (letter,) = rig.wait_for_letters(1)
    assert "only its default engine" in letter.error
    assert rig.effects() == []


def test_conflicts_under_serializable_use_no_attempts(rig, engine):
    rig.sql("CREATE TABLE total AS SELECT 0 AS n")
    consumer = rig.consumer(session_factory=sessionmaker(engine.execution_options(isolation_level="SERIALIZABLE")))
    both_have_read, calls = threading.Barrier(2), []

    @consumer.handler(rig.topic, retry=ONCE)
    def add(event, session):
        calls.append(event.attempt)
        total = session.scalar(text("SELECT n FROM total"))
        if len(calls) <= 2:
            both_have_read.wait(30)
        session.execute(text("UPDATE total SET n = :n"), {"n": total + 1})

    rig.send("a", "b")
    with running(consumer):
        rig.wait_for_offset(2)
    assert rig.sql("SELECT n FROM total") == [(2,)]
    assert len(calls) > 2
    assert set(calls) == {1}


def test_a_handlers_commit_is_durable_whatever_the_default_and_its_limits_do_not_outlast_it(rig, engine):
    rig.sql(f'ALTER DATABASE "{engine.url.database}" SET synchronous_commit = off')
    rig.sql(f"ALTER DATABASE \"{engine.url.database}\" SET statement_timeout = '5s'")
    names = (
        "synchronous_commit",
        "statement_timeout",
        "idle_in_transaction_session_timeout",
        "lock_timeout",
        "enable_seqscan",
    )
    show = text("SELECT " + ", ".join(f"current_setting('{name}')" for name in names))
    engine = create_engine(engine.url, pool_size=1, max_overflow=0)
    consumer = rig.consumer(session_factory=sessionmaker(engine))
    consumer.handler(rig.topic)(lambda event, session: write(session, " ".join(session.execute(show).one())))
    rig.send("a")
    with running(consumer):
        assert rig.wait_for_effects(1) == ["on 5s 61s 0 on"]
    with engine.connect() as connection:
        assert connection.execute(show).one() == ("off", "5s", "0", "0", "on")


@pytest.mark.parametrize("kind", ["handler", "batch", "external"])
def test_dedup_by_handles_each_business_id_once(rig, kind):
    consumer, keys = rig.consumer(), {}

    def note(*events):
        for each in events:
            keys[each.data["note"]] = each.idempotency_key
            rig.sql("INSERT INTO effects (name) VALUES (%s)", each.data["note"])

    function = {"handler": lambda e, _: note(e), "batch": lambda es, _: note(*es), "external": lambda e: note(e)}[kind]
    register = functools.partial(getattr(consumer, kind), rig.topic, dedup_by=lambda event: event.data["payment"])
    register(type="paid")(function)
    register(type="refunded")(function)
    events = [(7, "first", "paid"), ("7", "again", "paid"), (8, "other", "paid"), (7, "refund", "refunded")]
    events += [(None, "no id", "paid"), (None, "no id either", "paid")]
    rig.send_raw(*(message({"payment": id, "note": text}, "k", type=kind) for id, text, kind in events))
    with running(consumer):
        rig.wait_for_offset(6)
    assert rig.effects() == ["first", "other", "refund", "no id", "no id either"]
    assert len(set(keys.values())) == 5


def test_everything_works_behind_pgbouncer_in_a_mixed_case_schema(rig):
    with pgbouncer(rig.settings.database_url) as url:
        settings = outbox.configure(**rig.settings.model_dump() | {"database_url": url, "schema": "Shop Outbox"})
        migrations.migrate()
        consumer, broken = rig.consumer(), {"k0-0"}

        @consumer.handler(rig.topic, retry=QUICK)
        def handle(event, session):
            assert event.data not in broken
            write(session, event.data)

        names = [f"{key}{n}" for n in range(10) for key in distinct_keys(10)]
        with outbox.db.database.connect(settings) as connection:
            outbox.record_many(connection, [outbox.Message(rig.topic, name, key=name[:3]) for name in names])
        with running(Relay()), running(Relay()), running(consumer):
            rig.wait_for_letters(1)
            rig.wait_for_effects(90)
            broken.clear()
            outbox.consumers.dead_letters.replay(all=True)
            assert sorted(rig.wait_for_effects(100), key=lambda name: name[:3]) == sorted(names)


def test_work_through_session_bind_or_in_the_factorys_exit_commits_only_with_the_claim(rig, engine):
    @contextmanager
    def audited():
        with Session(engine) as session:
            try:
                yield session
            finally:
                if session.info:
                    write(session, "exit")
                    session.commit()

    consumer = rig.consumer(session_factory=audited)

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        session.info["used"] = True
        write(session.bind, "bind")
        assert event.attempt == 2

    rig.send("a1")
    with running(consumer):
        wait_until(lambda: rig.count("processed_events"))
    assert rig.effects() == ["bind", "exit"]
