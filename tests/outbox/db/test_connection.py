"""A connection reads alike on any thread, and the main thread's reads can be interrupted."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psycopg
import pytest

from outbox.db.connection import DatabaseConnection
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import wait_until


@pytest.fixture(params=["direct", "pooled"])
def either(request, settings):
    with pgbouncer(settings.database_url, "statement") if request.param == "pooled" else nullcontext() as url:
        yield settings.model_copy(update={"database_url": url or settings.database_url})


def test_another_thread_gets_the_same_rows_and_errors(either):
    query, text = "SELECT %(text)s::text, 7 %% %(n)s::integer, %(text)s::bytea, NULL", "it's 100%s $1 é"
    with DatabaseConnection(either) as connection, ThreadPoolExecutor(1) as pool:
        there = pool.submit(connection.read, query, text=text, n=4).result()
        assert there == connection.read(query, text=text, n=4) == [(text, 3, text.encode(), None)]
        assert there == pool.submit(connection.often, query, text=text, n=4).result()
        with pytest.raises(psycopg.errors.DivisionByZero):
            pool.submit(connection.read, query, text=text, n=0).result()
        with pytest.raises(psycopg.OperationalError):
            pool.submit(connection.read, "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)").result()


def test_ctrl_c_cancels_a_read(settings, ledger):
    def interrupt():
        wait_until(lambda: ledger.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with DatabaseConnection(settings) as connection, ThreadPoolExecutor(1) as pool:
            pool.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                connection.read("SELECT pg_sleep(60), setval('{schema}.stamps', 99)")
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert ledger.sql("SELECT last_value FROM outbox.stamps") == [(1,)]


def test_closing_ends_another_threads_call_first(settings, ledger):
    asleep = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    with ThreadPoolExecutor(1) as pool:
        with DatabaseConnection(settings) as connection:
            call = pool.submit(connection.often, "SELECT pg_sleep(60)")
            [(pid,)] = wait_until(lambda: ledger.sql(asleep))
        assert connection.busy_since is None
        assert isinstance(call.exception(), psycopg.OperationalError)
    ledger.sql(f"SELECT pg_terminate_backend({pid}, 30000)")
