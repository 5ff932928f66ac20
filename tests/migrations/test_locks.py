"""A migration beside a busy application and a busy consumer, whose handlers are played by SQL."""

import json
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

import outbox
from outbox import SchemaError, migrations
from outbox.migrations import catalog
from tests.migrations.installing import install
from tests.support import released
from tests.support.waiting import wait_until

EVENTS = int(os.environ.get("UPGRADE_EVENTS", 200_000))
CLAIM = "SELECT outbox.claim('c', %s, true, 61000, now(), false)"
WAITING = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"

# The ids of each hundred events begin alike, as those of one row of sent_batches must. A hundredth are still pending.
HISTORY = """
INSERT INTO outbox.events (id, recorded_at, topic, key, type, source, payload)
SELECT lpad(to_hex(n), 32, '0')::uuid, now() - interval '1 day', 'orders', int4send(n), 'orders', 'outbox',
       convert_to(repeat('x', 256), 'UTF8')
FROM generate_series(1, {events}) AS n;
INSERT INTO outbox.sent_batches
SELECT now(), ids[1], ids[100], ids, stamps, array_fill(0, '{{100}}'), stamps, array_fill(false, '{{100}}')
FROM generate_series(1, {events} * 99 / 100 - 99, 100) AS first, LATERAL (
    SELECT array_agg(lpad(to_hex(n), 32, '0')::uuid) AS ids, array_agg(n) AS stamps
    FROM generate_series(first, first + 99) AS n
) AS batch;
INSERT INTO outbox.pending
SELECT n, lpad(to_hex(n), 32, '0')::uuid, 256, 'orders' FROM generate_series({events} * 99 / 100 + 1, {events}) AS n;
INSERT INTO outbox.processed_events (event_time, event_id, consumer, source)
SELECT recorded_at, id, 'c', source FROM outbox.events;
SELECT setval('outbox.stamps', {events})"""

UPGRADES = {
    "migrate": migrations.migrate,
    "install": lambda settings, **more: install(settings, catalog.newest(), **more),
}


@pytest.fixture
def settings(empty_settings):
    install(empty_settings, released.SCHEMA_VERSION)
    return empty_settings


def claim(connection):
    event = {"n": 0, "lane": 1, "id": str(uuid.uuid4()), "source": "test", "parked": False}
    assert connection.execute(CLAIM, [json.dumps([event])]).fetchone() == (["run"],)


def handle_slowly(connection):
    """For longer than a migration waits for a table. Only the claim may fail, which costs an event no attempt."""
    try:
        claim(connection)
    except psycopg.errors.LockNotAvailable:
        connection.rollback()
        return
    outbox.record(connection, "replies", {}, key=1)
    connection.execute("SELECT pg_sleep(1 + random() / 2)")
    outbox.record(connection, "replies", {}, key=1)
    connection.commit()


def write(connection):
    connection.execute("SET LOCAL statement_timeout = '1s'")
    outbox.record(connection, "orders", {}, key=1)
    connection.commit()


@contextmanager
def repeating(settings, *jobs):
    """Do each job over and over, on a connection of its own. Yields a list, for each, of the seconds that it took."""
    stop, durations = threading.Event(), [[] for _ in jobs]

    def repeat(job, seconds):
        with psycopg.connect(settings.database_url) as connection:
            while not stop.wait(0.002):
                started = time.monotonic()
                job(connection)
                seconds.append(time.monotonic() - started)

    with ThreadPoolExecutor(len(jobs)) as pool:
        threads = [pool.submit(repeat, *each) for each in zip(jobs, durations, strict=True)]
        try:
            wait_until(lambda: all(durations) or any(thread.done() for thread in threads))
            yield durations
        finally:
            stop.set()
        for thread in threads:
            thread.result()


@pytest.mark.parametrize("upgrade", UPGRADES)
def test_handlers_that_always_overlap_neither_starve_a_migration_nor_fail(settings, upgrade):
    with repeating(settings, *[handle_slowly] * 4):
        UPGRADES[upgrade](settings, patience=60)
    assert migrations.migrate(settings) == []


@pytest.mark.parametrize("upgrade", UPGRADES)
def test_while_it_waits_for_a_handler_the_application_waits_for_nothing(settings, sql, upgrade):
    with ThreadPoolExecutor() as pool, psycopg.connect(settings.database_url) as handler:
        claim(handler)
        outbox.record(handler, "replies", {}, key=1)
        with pytest.raises(SchemaError, match="a long handler"):
            UPGRADES[upgrade](settings, patience=0)

        upgrading = pool.submit(UPGRADES[upgrade], settings)
        wait_until(lambda: sql(WAITING))
        with psycopg.connect(settings.database_url, options="-c lock_timeout=1ms") as app:
            event_id = outbox.record(app, "orders", {}, key=1, dedup_key=1)
            app.commit()
            assert outbox.status(app, event_id).state == "pending"
            assert outbox.cancel(app, event_id)
        assert not upgrading.done()
    upgrading.result()
    assert migrations.migrate(settings) == []


@pytest.mark.long
def test_a_revision_that_has_locked_the_applications_tables_soon_gives_up(settings, sql):
    sql("CREATE TABLE orders ()")
    with psycopg.connect(settings.database_url) as handler:
        claim(handler)
        with pytest.raises(SchemaError, match="holds a lock"):  # long before the server ends the handler's session
            install(settings, catalog.newest(), after="ALTER TABLE orders ADD total integer")


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_migration_of_a_long_history_holds_up_no_write_for_a_second(settings, sql):
    """UPGRADE_EVENTS sets the size. `pytest -s` shows the figures."""
    sql(HISTORY.format(events=EVENTS))
    sql("VACUUM ANALYZE")
    sql("CHECKPOINT")
    with repeating(settings, write, write, handle_slowly, handle_slowly) as (first, second, *_):
        started = time.monotonic()
        assert migrations.migrate(settings)
        took = time.monotonic() - started
    writes = first + second
    print(f"\n{EVENTS:,} events: migrated in {took:.2f} s. The slowest of {len(writes):,} writes: {max(writes):.3f} s.")
    assert max(writes) < 1
