"""Only we end a handler's transaction, its savepoints are true ones, and the pool gets back a clean connection."""

import threading
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, exc, make_url, text
from sqlalchemy.orm import scoped_session, sessionmaker

from tests.consumers.rig import ONCE, QUICK, write
from tests.support.pgbouncer import pgbouncer
from tests.support.running import running
from tests.support.waiting import wait_until

pytestmark = pytest.mark.sqlalchemy

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


@pytest.fixture(params=["psycopg", "psycopg2"])
def make_engine(request, settings):
    made = []

    def make(url=settings.database_url, *, prepare_threshold=5, **options):
        if request.param == "psycopg":
            options["connect_args"] = {"prepare_threshold": prepare_threshold}
        made.append(create_engine(make_url(url).set(drivername=f"postgresql+{request.param}"), **options))
        return made[-1]

    yield make
    for engine in made:
        engine.dispose()


def consume(rig, factory, handle, *names, retry=ONCE):
    consumer = rig.consumer(session_factory=factory, concurrency=1)
    consumer.handler(rig.topic, retry=retry, breaker=None)(handle)
    rig.send(*names)
    with running(consumer):
        rig.wait_for_offset(len(names))
        wait_until(lambda: not rig.letters("retrying"))


def as_text(command):
    return lambda connection: connection.execute(text(command))


ENDINGS = {
    "rollback": as_text("ROLLBACK"),
    "chained_rollback": as_text("ROLLBACK AND CHAIN"),
    "commit": as_text("COMMIT"),
    "chained_commit": as_text("COMMIT AND CHAIN"),
    "drivers_commit": lambda connection: connection.connection.commit(),
    "transactions_commit": lambda connection: connection.get_transaction().commit(),
}


def write_with_a_cursor(connection, name):
    with connection.connection.cursor() as cursor:
        cursor.execute("INSERT INTO effects (name) VALUES (%s)", [name])


@pytest.mark.parametrize("pooler", [False, True], ids=["direct", "pgbouncer"])
def test_a_handler_that_ends_its_transaction_commits_nothing_before_or_after(rig, make_engine, pooler):
    def handle(event, session):
        connection = session.connection()
        write(session, f"before {event.data}")
        if event.data == "good":
            return
        with suppress(Exception):
            ENDINGS[event.data](connection)
        for way, target in ((write, session), (write, connection), (write_with_a_cursor, connection)):
            with suppress(Exception):
                way(target, f"after {event.data}")

    def run(url):
        factory = scoped_session(sessionmaker(make_engine(url, prepare_threshold=None)))
        consume(rig, factory, handle, *ENDINGS, "good")

    if pooler:
        with pgbouncer(rig.settings.database_url) as url:
            run(url)
    else:
        run(rig.settings.database_url)
    assert rig.effects() == ["before good"]
    assert {letter.data for letter in rig.letters()} == set(ENDINGS)
    assert rig.count("processed_events") == 1


def test_the_error_says_that_the_handler_ended_its_transaction(rig, make_engine):
    def handle(event, session):
        session.execute(text(event.data))
        write(session, "after")

    consume(rig, sessionmaker(make_engine()), handle, "COMMIT", "ROLLBACK")
    errors = {letter.data: letter.error for letter in rig.letters()}
    assert "Use session.commit()" in errors["COMMIT"]
    assert "ended its transaction" in errors["ROLLBACK"]


def test_savepoints_keep_and_undo_exactly_their_own_writes(rig, make_engine):
    factory = sessionmaker(make_engine(prepare_threshold=1))
    event.listen(factory, "after_begin", lambda _, __, connection: connection.execute(text("SET LOCAL shop.t = 'a'")))

    def handle(event, session):
        for step in event.data.split():
            if step in ("commit", "rollback", "close"):
                getattr(session, step)()
            elif step == "nested":
                with session.begin_nested():
                    write(session, event.data)
            elif step == "failing":
                with suppress(exc.DataError), session.begin_nested():
                    write(session, "undone")
                    session.execute(text("SELECT 1 / 0"))
            else:
                assert session.scalar(text("SHOW shop.t")) == "a"
                write(session, event.data if step == "keep" else "undone")

    scripts = [
        "lose rollback keep",
        "keep commit lose rollback",
        "lose rollback lose rollback keep commit commit lose close",
        "failing keep",
        "nested failing commit failing lose rollback",
        "failing commit failing commit nested",
    ]
    consume(rig, factory, handle, *scripts)
    assert (sorted(rig.effects()), rig.letters()) == (sorted(scripts), [])


def test_a_sessions_commit_ends_its_read_only_mode(rig, make_engine):
    def handle(event, session):
        session.execute(text("SET TRANSACTION READ ONLY"))
        session.commit()
        write(session, session.scalar(text("SHOW transaction_read_only")))

    consume(rig, sessionmaker(make_engine()), handle, "a")
    assert rig.effects() == ["off"]


@pytest.mark.parametrize("misdeed", ["raises", "swallows"])
def test_a_failure_in_a_commit_listener_fails_the_attempt_and_leaves_no_transaction_open(rig, make_engine, misdeed):
    engine, armed = make_engine(pool_reset_on_return=None), threading.local()

    @event.listens_for(engine, "commit")
    def before_commit(connection):
        if vars(armed).pop("now", False):
            with suppress(exc.DBAPIError):
                connection.exec_driver_sql("SELECT 1 / 0" if misdeed == "swallows" else "SELECT 1")
            assert misdeed == "swallows"

    def handle(event, session):
        write(session, event.attempt)
        armed.now = event.attempt == 1

    consume(rig, sessionmaker(engine), handle, "a", retry=QUICK)
    assert (rig.effects(), rig.count("processed_events")) == (["2"], 1)
    assert rig.sql(f"SELECT query {OTHERS} AND state LIKE 'idle in%'") == []


def test_a_connection_that_the_application_left_in_autocommit_does_not_commit_the_claim_alone(rig, make_engine):
    engine = make_engine()

    def leave_in_autocommit(driver, *_):
        driver.autocommit = True

    def handle(event, session):
        write(session, f"{event.data} {event.attempt}")
        assert event.attempt == 2 or event.data == "first"

    consumer = rig.consumer(session_factory=sessionmaker(engine))
    consumer.handler(rig.topic, retry=QUICK)(handle)
    rig.send("first")
    with running(consumer):
        rig.wait_for_offset(1)
        event.listen(engine, "checkout", leave_in_autocommit)
        rig.send("second")
        assert rig.wait_for_effects(2) == ["first 1", "second 2"]


@pytest.mark.parametrize("moment", ["claim", "commit"])
def test_a_connection_lost_in_our_own_statements_is_replaced_and_uses_no_attempt(rig, make_engine, moment):
    table = {"claim": "outbox.processed_events", "commit": "effects"}[moment]
    rig.sql(f"""
        CREATE SEQUENCE tries;
        CREATE FUNCTION die_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('public.tries') = 1 THEN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(30); END IF;
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER die AFTER INSERT ON {table} {"INITIALLY DEFERRED" * (moment == "commit")}
        FOR EACH ROW EXECUTE FUNCTION die_once()""")
    engine, invalidated = make_engine(), []
    event.listen(engine, "invalidate", lambda *_: invalidated.append(True))
    consume(rig, sessionmaker(engine), lambda event, session: write(session, event.attempt), "a")
    assert (rig.effects(), rig.letters(), invalidated) == (["1"], [], [True])


def test_other_threads_run_while_a_claim_waits_for_a_lock(rig, make_engine, engine):
    consumer = rig.consumer(session_factory=sessionmaker(make_engine()))
    consumer.handler(rig.topic, retry=ONCE)(lambda event, session: write(session, event.data))
    with running(consumer):
        rig.send("a")
        rig.wait_for_offset(1)
        with engine.begin() as connection:
            connection.exec_driver_sql("LOCK outbox.processed_events IN SHARE MODE")
            rig.send("b")
            wait_until(lambda: rig.sql(f"SELECT 1 {OTHERS} AND wait_event_type = 'Lock' AND query LIKE '%.claim(%'"))
        assert rig.wait_for_effects(2) == ["a", "b"]


def test_an_engine_that_prepares_every_statement_handles_and_retries(rig, make_engine):
    def handle(event, session):
        write(session, f"{event.data} {event.attempt}")
        if (event.data, event.attempt) == ("shaky", 1):
            raise RuntimeError("once")

    consume(rig, sessionmaker(make_engine(prepare_threshold=0)), handle, "good", "shaky", retry=QUICK)
    assert sorted(rig.wait_for_effects(2)) == ["good 1", "shaky 2"]


def test_a_checkout_listener_that_commits_as_text_does_not_let_the_claim_commit_alone(rig, make_engine):
    engine = make_engine()

    @event.listens_for(engine, "checkout")
    def set_up(driver, *_):
        with driver.cursor() as cursor:
            cursor.execute("SET application_name = 'shop'; COMMIT")

    consume(rig, sessionmaker(engine), lambda event, session: write(session, event.data), "a", "b")
    assert (sorted(rig.effects()), rig.count("processed_events")) == (["a", "b"], 2)
