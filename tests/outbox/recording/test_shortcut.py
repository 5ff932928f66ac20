"""On psycopg, an event's INSERT goes past SQLAlchemy's and psycopg's cursors. Nobody may be able to tell."""

import asyncio
import functools
import inspect
import logging
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pytest
from sqlalchemy import Connection, event
from sqlalchemy.exc import InternalError, InvalidRequestError, OperationalError

import outbox
from outbox.db import shortcut, statements
from tests.outbox.recording.test_harmless import python
from tests.outbox.recording.test_refusals import PRIVATE, assert_private
from tests.outbox.recording.writers import Writer
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.sqlalchemy
both_forms = pytest.mark.parametrize("kind", ["Session-psycopg", "AsyncSession-psycopg"])

WAITING = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"

SOURCE = inspect.getsource(shortcut)
PRIVATE_NAMES = {*re.findall(r"\._[a-z]\w+", SOURCE), ".lock", ".wait", "import execute", "import error_from_result"}

# The lock's holder can only let go if the greenlet that waits for it has yielded.
GREENLETS = """
from gevent import monkey; monkey.patch_all()
import os, gevent, sqlalchemy, outbox

url = sqlalchemy.make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg")
engine = sqlalchemy.create_engine(url, connect_args={"prepare_threshold": None})
with engine.begin() as writer, engine.connect() as holder:
    writer.exec_driver_sql("SET lock_timeout = '30s'")
    holder.exec_driver_sql("LOCK outbox.events")
    writer.exec_driver_sql = None
    recording = gevent.spawn(outbox.record, writer, "orders", 1)
    while not recording.dead and not holder.exec_driver_sql("SELECT 1 FROM pg_locks WHERE NOT granted").all():
        gevent.sleep(0.01)
    holder.commit()
    recording.get()
"""


@pytest.fixture
def long_way(monkeypatch):
    """Our statements that went through SQLAlchemy. A listener could not count them without closing the shortcut."""
    seen, run = [], Connection.exec_driver_sql

    def counted(connection, statement, *rest, **options):
        seen.extend([statement] * ("INSERT" in statement))
        return run(connection, statement, *rest, **options)

    monkeypatch.setattr(Connection, "exec_driver_sql", counted)
    return seen


@pytest.fixture
def begun(settings, queued):
    """Opens a writer whose transaction has begun, and whose next event takes the shortcut unless something forbids."""
    with ExitStack() as stack:

        def begin(kind="Connection-psycopg", url=settings.database_url, **connect_args):
            writer = Writer(kind, url, connect_args={"prepare_threshold": None} | connect_args)
            stack.enter_context(closing(writer)).execute("SELECT 1")
            return writer

        yield begin


@contextmanager
def events_locked(settings):
    with psycopg.connect(settings.database_url) as holder:
        holder.execute("LOCK outbox.events")
        yield


@both_forms
@pytest.mark.parametrize("threshold", [None, 2])
@pytest.mark.parametrize(
    "fields",
    [
        {"data": {"name": "Zoë"}, "key": "ключ", "type": "注文 %s $1 '", "headers": {"é": "\0\\"}},
        {"data": bytes(range(256)) * 4000, "key": b"\0\xff"},
        {"data": b"", "key": ""},
        {"data": None},
    ],
    ids=["text", "bytes", "empty", "null"],
)
def test_it_stores_the_row_that_the_long_way_does(begun, kind, threshold, fields, queued, long_way):
    writer = begun(kind, prepare_threshold=threshold)
    writer.record_many([outbox.Message("orders", **fields)] * 2)
    for _ in range(3):
        writer.record("orders", **fields)
    long_way.clear()
    writer.record("orders", **fields)
    writer.commit()
    assert long_way == []
    rows = queued("replace(e::text, e.id::text, '')")
    assert rows == [rows[0]] * 6


@both_forms
def test_it_goes_on_after_a_rollback_has_dropped_the_prepared_statement(begun, kind, queued, long_way):
    writer, kept = begun(kind, prepare_threshold=0), []
    for ending in (writer.commit, writer.rollback, writer.commit, writer.commit):
        ids = [writer.record("orders", 1) for _ in range(3)]
        kept += ids * (ending != writer.rollback)
        ending()
    assert queued() == kept
    assert len(long_way) == 4  # the first of each transaction


@both_forms
@pytest.mark.parametrize("prepared_max", [100, 1])
def test_an_engine_with_the_defaults_takes_it_again_after_each_loss_of_the_prepared_statement(
    settings, kind, prepared_max, queued, long_way
):
    """This fails on a release of SQLAlchemy or psycopg that has closed the shortcut."""
    losses = ["DEALLOCATE ALL", "DROP TABLE IF EXISTS absent", "SAVEPOINT s; ROLLBACK TO s", "SELECT 2"]
    with closing(Writer(kind, settings.database_url)) as writer:
        event.listen(
            getattr(writer.engine, "sync_engine", writer.engine),
            "checkout",
            lambda _, record, __: setattr(record.driver_connection, "prepared_max", prepared_max),
        )
        ids = []
        for loss in losses:
            ids += [writer.record("orders", 1) for _ in range(7)]
            long_way.clear()
            ids.append(writer.record("orders", 1))
            assert long_way == []
            for _ in range(7):
                writer.execute(loss)
        writer.commit()
    assert queued() == ids


@pytest.mark.parametrize("kind", ["Connection-psycopg", "AsyncConnection-psycopg"])
@pytest.mark.parametrize("name", sorted(PRIVATE_NAMES))
def test_a_release_that_renames_a_private_name_only_closes_it(
    begun, monkeypatch, tmp_path, kind, name, queued, long_way
):
    """The libraries need their names, so it is our side that asks for another."""
    (tmp_path / "shortcut.py").write_text(re.sub(rf"{re.escape(name)}\b", f"{name}_renamed", SOURCE))
    monkeypatch.setattr(outbox, "__path__", [str(tmp_path), *outbox.__path__])
    monkeypatch.delattr(outbox, "shortcut")  # so that it is put back
    monkeypatch.delitem(sys.modules, shortcut.__name__)
    monkeypatch.setattr(statements, "_shortcut", functools.cache(statements._shortcut.__wrapped__))
    writer = begun(kind, prepare_threshold=0)
    with writer.block():
        ids = [writer.record("orders", 1) for _ in range(3)]
    writer.commit()
    assert (queued(), len(long_way)) == (ids, 3)


def test_an_event_that_waits_behind_another_tasks_rollback_does_not_commit_by_itself(begun, queued):
    """As when one branch of a gather() fails, and the block around it rolls back while another goes on."""
    writer = begun("AsyncConnection-psycopg")

    async def branch():
        await writer.target.exec_driver_sql("SELECT pg_sleep(0.01)")
        await outbox.arecord(writer.target, "orders", 1)

    async def both():
        await asyncio.gather(branch(), writer.target.rollback())

    writer.finish(both())
    assert queued() == []


def test_an_event_that_begins_its_transaction_is_rolled_back_with_it(begun, queued):
    writer = begun()
    writer.commit()
    with writer.target.begin() as transaction:  # which sends nothing to the server
        writer.record("orders", 1)
        transaction.rollback()
    assert queued() == []


@pytest.mark.parametrize("block", ["begin", "begin_nested"])
def test_a_block_whose_transaction_has_ended_still_refuses_an_event(begun, queued, block):
    writer = begun()
    if block == "begin":
        writer.commit()
    with getattr(writer.target, block)() as transaction:
        transaction.rollback()
        writer.target.connection.cursor().execute("SELECT 1")
        with pytest.raises(InvalidRequestError, match="closed transaction"):
            writer.record("orders", 1)


def test_it_works_behind_pgbouncer(begun, settings, queued, long_way):
    with pgbouncer(settings.database_url) as url:
        writers, ids = [begun(url=url) for _ in range(3)], []
        for writer in writers * 8:
            ids.append(writer.record("orders", 1))
            writer.commit()
            writer.execute("SELECT 1")
        for writer in writers:
            writer.commit()
    assert (queued(), long_way) == (ids, [])


def test_text_is_right_in_another_client_encoding(begun, queued):
    writer = begun()
    writer.execute("SET client_encoding = 'LATIN1'")
    writer.record("orders", 1, type="créé")
    writer.commit()
    assert queued("type") == ["créé"]


def test_it_works_in_the_applications_pipeline(begun, queued):
    writer = begun()
    with writer.target.connection.dbapi_connection.pipeline():
        event_id = writer.record("orders", 1)
    writer.commit()
    assert queued() == [event_id]


@both_forms
def test_a_database_error_is_sqlalchemys_and_does_not_quote_the_payload(begun, kind, long_way):
    writer = begun(kind)
    writer.execute("SET TRANSACTION READ ONLY")
    with pytest.raises(InternalError, match="read-only") as refused:
        writer.record("orders", {"card": PRIVATE}, key=PRIVATE)
    assert isinstance(refused.value.orig, psycopg.errors.ReadOnlySqlTransaction)
    assert_private(refused.value)
    assert (refused.value.connection_invalidated, long_way) == (False, [])


@both_forms
def test_a_missing_schema_names_the_command(begun, kind, long_way):
    outbox.configure(schema="absent")
    with pytest.raises(outbox.SchemaError, match="Run `outbox migrate`"):
        begun(kind).record("orders", 1)
    assert long_way == []


@both_forms
def test_a_lost_connection_is_invalidated(begun, kind, sql, queued, long_way):
    writer = begun(kind)
    sql("SELECT pg_terminate_backend(%s, 30000)", writer.execute("SELECT pg_backend_pid()").scalar())
    with pytest.raises(OperationalError) as lost:
        writer.record("orders", 1)
    assert (lost.value.connection_invalidated, long_way) == (True, [])
    writer.rollback()
    event_id = writer.record("orders", 2)
    writer.commit()
    assert queued() == [event_id]


@pytest.mark.parametrize("raised", [KeyboardInterrupt, RuntimeError])
def test_a_signals_exception_ends_a_wait_and_arrives_as_it_is(begun, settings, sql, long_way, raised):
    def handle(*_):
        raise raised

    def interrupt():
        wait_until(lambda: sql(WAITING))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    writer, before = begun(), signal.signal(signal.SIGUSR1, handle)
    try:
        with events_locked(settings), ThreadPoolExecutor(1) as pool:
            pool.submit(interrupt)
            with pytest.raises(raised):
                writer.record("orders", 1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (writer.target.invalidated, long_way) == (raised is KeyboardInterrupt, [])
    writer.target.invalidate()


def test_a_waiting_task_leaves_the_loop_running_and_can_be_cancelled(begun, settings, sql, long_way):
    writer = begun("AsyncConnection-psycopg")

    async def cancel():
        task = asyncio.create_task(outbox.arecord(writer.target, "orders", 1))
        await asyncio.to_thread(wait_until, lambda: sql(WAITING))
        task.cancel()
        await task

    with events_locked(settings), pytest.raises(asyncio.CancelledError):
        writer.finish(cancel())
    assert (writer.target.invalidated, long_way) == (True, [])


def test_a_waiting_greenlet_lets_the_others_run(settings, queued):
    python(GREENLETS, settings)
    assert len(queued()) == 1


@pytest.mark.parametrize(
    ("target", "name"),
    [("engine", "before_cursor_execute"), ("target", "after_cursor_execute"), ("engine", "do_execute")],
)
def test_a_listener_sees_the_statement(begun, target, name):
    writer, seen = begun(), []
    event.listen(getattr(writer, target), name, lambda **call: seen.append(call["statement"]), named=True)
    writer.record("orders", 1)
    assert [statement.split()[0] for statement in seen] == ["INSERT"]


def test_listeners_to_other_events_leave_the_shortcut_open_and_hear_of_its_errors(begun, long_way):
    writer, errors = begun(), []
    event.listen(writer.engine, "commit", lambda _: None)
    event.listen(writer.engine, "handle_error", lambda context: errors.append(context.original_exception.sqlstate))
    writer.execute("SET TRANSACTION READ ONLY")
    with pytest.raises(InternalError):
        writer.record("orders", 1)
    assert (errors, long_way) == (["25006"], [])


def test_a_subclass_of_the_connection_sees_the_statement(begun, long_way):
    with type("Special", (Connection,), {})(begun().engine) as connection:
        connection.exec_driver_sql("SELECT 1")
        outbox.record(connection, "orders", 1)
    assert len(long_way) == 1


def test_the_engines_log_shows_the_statement(begun, caplog):
    caplog.set_level(logging.INFO, "sqlalchemy.engine")
    begun().record("orders", 1)
    assert 'INSERT INTO "outbox".events' in caplog.text


@pytest.mark.parametrize("way", ["factory", "patch"])
def test_a_traced_cursor_sees_the_statement(begun, monkeypatch, way):
    writer, seen, execute = begun(), [], psycopg.Cursor.execute

    @functools.wraps(execute)
    def traced(cursor, statement, *rest, **options):
        seen.append(statement.split()[0])
        return execute(cursor, statement, *rest, **options)

    if way == "patch":
        monkeypatch.setattr(psycopg.Cursor, "execute", traced)
    else:
        factory = type("Traced", (psycopg.Cursor,), {"execute": traced})
        writer.target.connection.dbapi_connection.cursor_factory = factory
    writer.record("orders", 1)
    assert seen == ["INSERT"]
