"""An event is stamped after the application's deferred constraints, and no SET CONSTRAINTS ALL stamps it early."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest

import outbox
from outbox import Message
from tests.support import released
from tests.support.waiting import wait_until

IMMEDIATE = "SET CONSTRAINTS ALL IMMEDIATE"
CHECK = f"{IMMEDIATE}; SET CONSTRAINTS ALL DEFERRED"  # as Django's check_constraints() does

# What a transaction does. "record" records an event, "cancel" cancels the last that is left, and the rest is SQL.
SCRIPTS = {
    "plain": ["record", "record"],
    "checked": ["record", CHECK, "record"],
    "checked twice": ["record", CHECK, "record", CHECK, CHECK],
    "immediate before": [IMMEDIATE, "record", "record"],
    "immediate throughout": [IMMEDIATE, "record", IMMEDIATE, "record", IMMEDIATE],
    "checked in a savepoint": ["record", "SAVEPOINT s", "record", CHECK, "RELEASE s", "record"],
    "a check rolled back": ["record", CHECK, "SAVEPOINT s", CHECK, "ROLLBACK TO s", "record"],
    "as a replica": ["SET LOCAL session_replication_role = replica", "record", CHECK, "RESET session_replication_role"],
    "cancelled": ["record", "record", "cancel"],
    "cancelled after a check": ["record", "record", CHECK, "cancel"],
    "cancelled before a check": ["record", "record", "cancel", CHECK, "record"],
    "cancelled while immediate": [IMMEDIATE, "record", "record", "cancel"],
}
WAITING = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


@pytest.fixture
def pending(queued, sql):
    """Start with one account. Calling it gives the ids that await the relay, in order."""
    sql("""CREATE TABLE accounts (id integer PRIMARY KEY); INSERT INTO accounts VALUES (1);
           CREATE TABLE lines (account integer REFERENCES accounts DEFERRABLE INITIALLY DEFERRED)""")
    yield lambda: [event_id for (event_id,) in sql("SELECT event_id FROM outbox.pending ORDER BY stamp")]
    sql("DROP TABLE lines, accounts")
    assert sql("TABLE outbox.unstamped") == []


def play(connection, script):
    ids = []
    for step in script:
        if step == "record":
            ids.append(outbox.record(connection, "orders", 1, key=1))
        elif step == "cancel":
            assert outbox.cancel(connection, ids.pop())
        else:
            connection.execute(step)
    return ids


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_commit_that_waits_for_a_foreign_key_comes_after_the_one_it_waited_for(settings, sql, pending, script):
    url = settings.database_url
    with ThreadPoolExecutor() as pool, psycopg.connect(url) as waiter, psycopg.connect(url) as holder:
        holder.execute("SELECT FROM accounts FOR UPDATE")
        late = play(waiter, SCRIPTS[script])
        waiter.execute("SET CONSTRAINTS lines_account_fkey DEFERRED; INSERT INTO lines VALUES (1)")
        committing = pool.submit(waiter.commit)
        wait_until(lambda: sql(WAITING))
        early = outbox.record(holder, "orders", 1, key=1)
        holder.commit()
        committing.result()
    assert pending() == [early, *late]


@pytest.mark.parametrize("before", [IMMEDIATE, CHECK])
def test_statements_that_are_sent_together_with_commit_keep_their_order(settings, pending, before):
    with psycopg.connect(settings.database_url) as connection:
        first, gone = play(connection, ["record", "record", before])
        last = "SELECT outbox.record('orders', '1', key => '1')"
        [(second,)] = connection.execute(f"{last}; SELECT outbox.cancel('{gone}'); COMMIT")
    assert pending() == [first, second]


def test_a_bulk_commit_keeps_its_order_and_loses_only_what_was_rolled_back(settings, sql, pending):
    with psycopg.connect(settings.database_url) as connection:
        ids = outbox.record_many(connection, [Message("orders", 1)] * 1000)
        play(connection, ["SAVEPOINT s", "record", CHECK, "ROLLBACK TO s", IMMEDIATE])
        delayed, gone = (outbox.record(connection, "orders", 1, delay=timedelta(days=1)) for _ in range(2))
        assert outbox.cancel(connection, gone)
        ids += outbox.record_many(connection, [Message("orders", 1)] * 1000)
    assert (pending(), sql("DELETE FROM outbox.scheduled RETURNING event_id")) == (ids, [(delayed,)])


def test_the_last_releases_test_plugin_still_reads_events_before_commit(settings, pending):
    program = """
import os, outbox, sqlalchemy
from outbox.testing.recorded import Mark
url = sqlalchemy.make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg")
with sqlalchemy.create_engine(url).connect() as connection:
    start = Mark.now(connection)
    ids = [outbox.record(connection, "orders", n) for n in range(3)]
    outbox.cancel(connection, ids[1])
    print([event.data for event in start.events(connection)])"""
    assert released.python(settings, "-c", program) == "[0, 2]\n"
