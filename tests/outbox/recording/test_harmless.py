"""The monolith is not harmed. That busy writers do not notify is tested with the relay, which decides it."""

import subprocess
import sys
from contextlib import ExitStack

import psycopg
import pytest

import outbox
from outbox import Message
from tests.support.running import environment

pytestmark = pytest.mark.sqlalchemy

# Counted by the operating system, which also sees what a C library opens or starts.
FOOTPRINT = """
import os, sys
import sqlalchemy

def footprint():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

url = sqlalchemy.make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg2")
with sqlalchemy.create_engine(url).begin() as connection:
    before = footprint()
    import outbox
    outbox.record(connection, "orders", {"total": 1}, key=1)
    assert footprint() == before, (before, footprint())
unwanted = ("confluent_kafka", "psycopg", "typer", "outbox.relay", "outbox.consumers", "sqlalchemy.ext.asyncio")
print([name for name in unwanted if name in sys.modules])
"""

FORKS = """
import os
from outbox import message, settings

def new_id():
    return message.prepare(message.Message("orders", None), settings.current())[0]

new_id()
for _ in range(4):
    if os.fork() == 0:
        print(new_id().hex[-8:], flush=True)
        os._exit(0)
    os.wait()
"""


def python(program, settings):
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", program],
        env=environment(settings),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_and_recording_start_no_thread_open_no_connection_and_load_no_kafka_client(settings, queued):
    assert python(FOOTPRINT, settings) == "[]\n"
    assert len(queued()) == 1


def test_forked_workers_do_not_draw_the_same_ids(settings):
    assert len(set(python(FORKS, settings).split())) == 4


def test_a_call_is_one_statement(engine, statements, queued):
    with engine.begin() as connection:
        outbox.record(connection, "orders", 1)
        outbox.record_many(connection, [Message("orders", n) for n in range(1000)])
    assert [statement.split()[0] for statement in statements] == ["INSERT", "INSERT"]
    assert queued("payload") == [b"1", *(b"%d" % n for n in range(1000))]


def test_serializable_writers_of_one_key_neither_wait_nor_conflict(settings, queued):
    """One thread drives them all, so a wait would be a lock timeout."""
    options = "-c default_transaction_isolation=serializable -c lock_timeout=2s"
    with ExitStack() as stack:
        writers = [stack.enter_context(psycopg.connect(settings.database_url, options=options)) for _ in range(8)]
        for _ in range(2):
            for writer in writers:
                outbox.record(writer, "orders", 1, key="hot")
                writer.execute("SET CONSTRAINTS outbox.stamp_at_commit IMMEDIATE")  # does now what COMMIT would
        reads = """
            SELECT relation::regclass::text FROM pg_locks WHERE mode = 'SIReadLock'
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
        assert writers[0].execute(reads).fetchall() == []
    assert len(queued()) == 16


def test_nobody_notifies_while_no_relay_sleeps(settings, engine, sql, queued):
    with psycopg.connect(settings.database_url, autocommit=True) as listener:
        listener.execute("LISTEN outbox")
        with engine.begin() as connection:
            outbox.record(connection, "orders", 1)
        sql("NOTIFY outbox, 'the end'")
        assert [heard.payload for heard in listener.notifies(timeout=30, stop_after=1)] == ["the end"]
