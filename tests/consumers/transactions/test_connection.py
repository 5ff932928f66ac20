"""Only we end a handler's transaction, its savepoints are true ones, and the pool gets back a clean connection."""

import importlib
import io
import threading
from contextlib import closing, nullcontext, suppress
from types import SimpleNamespace

import psycopg
import psycopg2
import pytest
from psycopg.rows import dict_row
from psycopg2.extras import RealDictCursor, execute_batch, execute_values
from sqlalchemy import create_engine, event, exc, make_url, text
from sqlalchemy.orm import scoped_session, sessionmaker

from outbox.consumers.transactions.guard import TransactionGuard
from outbox.consumers.transactions.sql_text import ends_transaction
from outbox.errors import TransactionError
from outbox.lifecycle import in_background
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


def run_each(*statements):
    def escape(connection, insert):
        for statement in statements:
            with suppress(Exception):
                connection.exec_driver_sql(statement.format(insert))

    return escape


def with_a_held_cursor(end, make=lambda pooled: pooled.cursor()):
    def escape(connection, insert):
        driver, cursor = connection.connection.driver_connection, make(connection.connection)
        with suppress(Exception):
            end(connection, cursor)
        with suppress(Exception):
            cursor.execute(insert)
        driver.commit()

    return escape


def of_another_class(pooled):
    is_psycopg2 = isinstance(pooled.driver_connection, psycopg2.extensions.connection)
    return pooled.cursor(cursor_factory=RealDictCursor) if is_psycopg2 else pooled.cursor(row_factory=dict_row)


def in_the_drivers_own_block(connection, insert):
    driver = connection.connection.driver_connection
    with suppress(Exception):
        driver.rollback()
    with getattr(driver, "transaction", lambda: driver)():
        driver.cursor().execute(insert)


def by_copy(connection, insert):
    cursor, statement = connection.connection.cursor(), "COPY effects (name) FROM STDIN"
    with suppress(Exception):
        cursor.connection.commit()
    if hasattr(cursor, "copy_expert"):
        cursor.copy_expert(statement, io.StringIO("by_copy"))
    else:
        with cursor.copy(statement) as copy:
            copy.write("by_copy")
    cursor.connection.commit()


def composed(connection, insert):
    sql = importlib.import_module(f"{connection.dialect.driver}.sql")
    connection.connection.cursor().execute(sql.SQL("; ").join(map(sql.SQL, ["ROLLBACK", insert])))


ESCAPES = {
    "held_cursor": with_a_held_cursor(lambda connection, _: connection.exec_driver_sql("ROLLBACK")),
    "cursors_own_rollback": with_a_held_cursor(lambda _, cursor: cursor.execute(query=b"rollback and chain")),
    "drivers_rollback": with_a_held_cursor(lambda _, cursor: cursor.connection.rollback()),
    "drivers_failed_commit": with_a_held_cursor(lambda _, cursor: cursor.connection.commit()),
    "another_class": with_a_held_cursor(lambda _, cursor: cursor.connection.rollback(), of_another_class),
    "drivers_block": in_the_drivers_own_block,
    "by_copy": by_copy,
    "composed": composed,
    "same_string": run_each("ROLLBACK; {}"),
    "amid_a_string": run_each("SELECT ';'; -- undo\n /* it */ abort work; {}"),
    "own_transaction": run_each("ROLLBACK; BEGIN", "{}", "COMMIT"),
    "chained": run_each("ROLLBACK AND CHAIN", "{}", "COMMIT"),
    "commit_after_an_error": run_each("SELECT 1 / 0", "END; {}"),
}


@pytest.mark.parametrize("pooler", [False, True], ids=["direct", "pgbouncer"])
def test_a_handler_cannot_write_in_a_transaction_after_the_claims(rig, make_engine, pooler):
    def handle(event, session):
        insert = f"INSERT INTO effects (name) VALUES ('{event.data}')"
        with suppress(Exception):
            ESCAPES.get(event.data, run_each("{}"))(session.connection(), insert)
        with suppress(Exception):
            session.rollback() if event.data in ESCAPES else session.commit()

    with pgbouncer(rig.settings.database_url) if pooler else nullcontext(rig.settings.database_url) as url:
        consume(rig, sessionmaker(make_engine(url, prepare_threshold=None)), handle, *ESCAPES, "good")
    assert rig.effects() == ["good"]
    assert {letter.data for letter in rig.letters()} == set(ESCAPES)
    assert rig.count("processed_events") == 1


def test_a_handler_that_loses_its_connection_is_given_no_other_to_write_on(rig, make_engine):
    calls = []

    def handle(event, session):
        calls.append(connection := session.connection())
        if len(calls) == 1:
            run_each("SELECT pg_terminate_backend(pg_backend_pid())")(connection, "")
            connection.get_transaction().rollback()  # after which SQLAlchemy would reconnect
            run_each("{}", "COMMIT")(connection, "INSERT INTO effects (name) VALUES ('without the claim')")
        write(session, event.data)

    consume(rig, sessionmaker(make_engine()), handle, "a", retry=QUICK)
    assert (rig.effects(), rig.letters()) == (["a"], [])


def test_sql_that_only_mentions_an_ending_runs_and_raw_cursors_keep_their_ways(rig, make_engine):
    def handle(event, session):
        connection = session.connection()
        connection.exec_driver_sql("SAVEPOINT mine; INSERT INTO effects (name) VALUES ('undone'); ROLLBACK TO mine")
        connection.exec_driver_sql("DO $$ BEGIN INSERT INTO effects (name) VALUES ('; rollback'); END $$")
        with of_another_class(connection.connection) as cursor:
            cursor.execute("SELECT %s AS name", ["; commit"])
            write(session, cursor.fetchone()["name"])
        write(session, session.scalar(text("SELECT 'streamed'").execution_options(stream_results=True)))

    consume(rig, sessionmaker(make_engine()), handle, "a")
    assert (rig.effects(), rig.letters()) == (["; rollback", "; commit", "streamed"], [])


AWKWARD = ["'; commit", "\\'; COMMIT; --", "\\", "$$; end", "$a$", '"; abort', "/*", "*/; rollback", "é\\", "E'", "%s"]


def test_bulk_helpers_take_any_text_and_the_drivers_own_blocks_work(rig, make_engine):
    insert, rows = "INSERT INTO effects (name) VALUES (%s)", [(name,) for name in AWKWARD]

    def handle(event, session):
        driver = session.connection().connection.driver_connection
        with driver.cursor() as cursor:
            if isinstance(driver, psycopg.Connection):
                with driver.transaction(), driver.pipeline():
                    cursor.executemany(insert, rows)
                with cursor.copy("COPY effects (name) FROM STDIN") as copy:
                    for row in rows:
                        copy.write_row(row)
            else:
                execute_batch(cursor, insert, rows)
                execute_values(cursor, "INSERT INTO effects (name) VALUES %s", rows)
        for name in session.scalars(text("SELECT DISTINCT name FROM effects").execution_options(yield_per=2)):
            write(session, name)

    consume(rig, sessionmaker(make_engine()), handle, "a")
    assert (sorted(rig.effects()), rig.letters()) == (sorted(AWKWARD * 3), [])


@pytest.mark.parametrize(
    "statements",
    [
        "ROLLBACK",
        "rollback transaction and no chain;",
        "/* a */ -- b\n Abort",
        "SELECT 1;END",
        "SELECT 'it''s', '\\'; COMMIT; SELECT ''",
        "SELECT E'\\''; ROLLBACK; SELECT ''",
        "SELECT 1 AS a$b$; ROLLBACK; SELECT 1 AS c$b$",
        "SELECT '--', $$'$$; ROLLBACK",
        "SAVEPOINT a; ROLLBACK WORK TO SAVEPOINT a; ROLLBACK /* only */ TO a",
        "SELECT '; ROLLBACK', E'a''\\'; ROLLBACK', 1 AS \"; END\" -- ; COMMIT",
        "SELECT $a$ $$; ROLLBACK $a$, CASE WHEN true THEN 1 END;",
        "CREATE FUNCTION pg_temp.f() RETURNS int BEGIN ATOMIC SELECT 1; END",
        "CREATE FUNCTION pg_temp.f() RETURNS int BEGIN ATOMIC SELECT 1; END; END",
        "CREATE FUNCTION pg_temp.f() RETURNS int BEGIN ATOMIC SELECT 1; -- done\n END",
        "CREATE FUNCTION pg_temp.f() RETURNS text BEGIN /* b */ ATOMIC SELECT '; end'; END",
        "CREATE PROCEDURE pg_temp.p() BEGIN ATOMIC END; ROLLBACK; END",
        "CREATE TEMP TABLE t () ON COMMIT DROP",
        "SELECT 1 /* was: SELECT 2 /* two */; COMMIT; */",
        "/* a /* b */ it's */ SELECT '; commit'",
        "/* a /*/ b */ */ ROLLBACK",
        "SELECT $a$ $A$; COMMIT $a$",
        "SELECT $€$; COMMIT $€$",
        "SELECT $€$; COMMIT $€$".encode(),
        "SELECT 1 AS €$b$; ROLLBACK; SELECT 1 AS €$b$",
        "SELECT e'a'\n'\\'; COMMIT'",
        "SELECT name'\\'; ROLLBACK; SELECT ''",
    ],
)
def test_the_guard_and_the_server_agree_on_what_ends_a_transaction(services, statements):
    read = statements.decode("latin-1") if isinstance(statements, bytes) else statements
    with closing(psycopg.connect(services.database_url)) as connection:
        before = connection.execute("SELECT pg_current_xact_id()").fetchone()
        connection.execute(statements)
        assert ends_transaction(read) == (connection.execute("SELECT pg_current_xact_id()").fetchone() != before)


LEAVINGS = {
    "returns": lambda connection: None,
    "raises": lambda connection: 1 / 0,
    "is_refused": as_text("ROLLBACK"),
    "closes": lambda connection: connection.close(),
    "closes_the_pooled_one": lambda connection: connection.connection.close(),
}


def test_the_pool_gets_its_connection_back_as_it_was_and_a_kept_cursor_is_of_no_use(rig, make_engine):
    engine, states, kept = make_engine(pool_size=1, max_overflow=0), set(), []

    @event.listens_for(engine, "reset")
    def note(driver, *_):
        states.add((id(driver), driver.cursor_factory, driver.commit, driver.rollback))

    def handle(event, session):
        kept.append(session.connection().connection.cursor())
        write(session, event.data)
        LEAVINGS[event.data](session.connection())

    consume(rig, sessionmaker(engine), handle, *LEAVINGS)
    assert (len(states), rig.effects(), len(rig.letters())) == (1, ["returns"], len(LEAVINGS) - 1)
    with engine.begin() as connection:
        write(connection, "the application's")
        for cursor in kept:
            with pytest.raises(TransactionError):
                cursor.execute("SELECT 1")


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


def test_a_claim_that_calls_no_handler_moves_no_offset_if_its_commit_would_roll_back(rig, make_engine):
    engine = make_engine()

    @event.listens_for(engine, "commit")
    def swallow_an_error(connection):
        if connection.exec_driver_sql("SELECT count(*) FROM pg_cursors WHERE is_holdable").scalar():  # a claim's
            with suppress(exc.DBAPIError):
                connection.exec_driver_sql("SELECT 1 / 0")

    def handle(event, session):
        write(session, event.data)

    rig.sql("INSERT INTO outbox.cancellations (event_id, withdrawn, own) VALUES ('unwanted', false, false)")
    rig.send("a", id="unwanted")
    consumer = rig.consumer(session_factory=sessionmaker(engine))
    consumer.handler(rig.topic)(handle)
    ended = in_background(consumer.run)
    try:
        wait_until(lambda: ended.done() or any(rig.offsets()))
    finally:
        consumer.stop()
    assert "transaction is aborted" in str(ended.exception(30))
    assert not any(rig.offsets())

    consumer = rig.consumer()
    consumer.handler(rig.topic)(handle)
    with running(consumer):
        rig.wait_for_offset(1)
    assert (rig.effects(), rig.sql("SELECT cancelled FROM outbox.processed_events")) == ([], [(True,)])


def test_an_index_built_concurrently_waits_for_a_running_handler_that_never_touched_its_table(rig, make_engine):
    rig.sql("CREATE TABLE unrelated (n int)")
    called, may_return = threading.Event(), threading.Event()
    consumer = rig.consumer(session_factory=sessionmaker(make_engine()))

    @consumer.handler(rig.topic, retry=ONCE)
    def handle(event, session):
        write(session, event.data)
        called.set()
        assert may_return.wait(30)

    rig.send("a")
    with running(consumer):
        assert called.wait(30)
        built = in_background(lambda: rig.sql("CREATE INDEX CONCURRENTLY ON unrelated (n)"))
        waiting = """SELECT 1 FROM pg_stat_progress_create_index JOIN pg_stat_activity AS holder
            ON holder.pid = current_locker_pid WHERE phase = 'waiting for old snapshots' AND query LIKE '%effects%'"""
        try:
            wait_until(lambda: built.done() or rig.sql(waiting))
            assert not built.done()
        finally:
            may_return.set()
        built.result(30)
        assert rig.wait_for_effects(1) == ["a"]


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


def test_the_guard_reads_a_template_string(settings):
    template = SimpleNamespace(strings=("ROLLBACK; SELECT ", ""))  # as t"ROLLBACK; SELECT {1}" has, from Python 3.14
    with closing(psycopg.connect(settings.database_url)) as driver:
        driver.execute("SELECT 1")
        TransactionGuard(driver)
        with pytest.raises(TransactionError):
            driver.execute(template)
