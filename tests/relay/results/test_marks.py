"""Marks are stored in batches. Each event must still be marked, found and taken out by itself."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.chunk import Chunk
from outbox.relay.buffer.row import Row
from outbox.relay.lease import Lease
from outbox.relay.results import sent
from outbox.relay.results.sent import BATCH_ROWS
from tests.support.waiting import wait_until

UNMARK = """
SELECT event_id::text
FROM outbox.unmark(ARRAY(SELECT it FROM unnest(%s::uuid[]) AS id, outbox.sent_as(id) AS it))"""
IDS = {
    "random": lambda chance: chance.getrandbits(128),
    "one prefix": lambda chance: 5 << 92 | chance.getrandbits(92),
    "either side of a prefix": lambda chance: (7 << 92) + chance.randrange(-(2**40), 2**40),
    "the lowest and highest": lambda chance: chance.randrange(-(2**40), 2**40) % 2**128,
}


@pytest.fixture
def lease(settings):
    lease = Lease("test", 600)
    with DatabaseConnection(settings) as connection:
        assert lease.acquire(connection)
    return lease


def pending_rows(ledger, count, kind="one prefix"):
    """As the publisher leaves them, each with a place of its own in Kafka."""
    chance = random.Random(count)
    ids = [uuid.UUID(int=IDS[kind](chance)) for _ in range(count)]
    ledger.sql("INSERT INTO outbox.events (id, topic, type, source) SELECT unnest(%s), 't', 't', 's'", [ids])
    rows = []
    for stamp, event_id in ledger.sql("SELECT stamp, event_id::text FROM outbox.pending ORDER BY stamp"):
        place = {"partition": stamp % 7, "offset": stamp + 1}
        rows.append(Row(0, stamp, event_id, 0, *[None] * 11, overtaken=stamp % 3 == 0, **place))
    return rows


def mark(connection, lease, rows):
    rows = sorted(rows, key=lambda row: row.stamp)
    partitions = {row.partition for row in rows}
    sent.mark(connection, lease, [Chunk("t", n, [row for row in rows if row.partition == n]) for n in partitions])


def facts(rows):
    return sorted((row.id, row.stamp, row.partition, row.offset, row.overtaken) for row in rows)


def stored(ledger, source="outbox.sent"):
    return sorted(ledger.sql(f"SELECT event_id::text, stamp, kafka_partition, kafka_offset, overtaken FROM {source}"))


@pytest.mark.parametrize("kind", IDS)
def test_only_the_given_events_are_marked_and_each_is_found_by_its_id(settings, ledger, lease, kind):
    rows = pending_rows(ledger, 900, kind)
    random.Random(1).shuffle(rows)
    with DatabaseConnection(settings) as connection:
        for some in (rows[:1], rows[1:40], rows[40:700]):  # their stamps and ids interleave
            mark(connection, lease, some)
    assert stored(ledger) == stored(ledger, "outbox.events, outbox.sent_as(id)") == facts(rows[:700])
    assert sorted(ledger.sql("SELECT stamp FROM outbox.pending")) == sorted((row.stamp,) for row in rows[700:])


def test_events_marked_together_share_full_rows_that_stay_on_their_page(settings, ledger, lease):
    with DatabaseConnection(settings) as connection:
        mark(connection, lease, pending_rows(ledger, 3 * BATCH_ROWS))
    assert ledger.count("sent_batches") == 3
    toast = "SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE oid = 'outbox.sent_batches'::regclass"
    assert ledger.sql(toast) == [(0,)]


def test_an_event_that_is_no_longer_pending_under_its_stamp_is_not_marked(settings, ledger, lease):
    taken, restamped, swapped, ours = rows = pending_rows(ledger, 4)
    with DatabaseConnection(settings) as connection:
        mark(connection, lease, [taken])
        ledger.sql("UPDATE outbox.pending SET stamp = %s WHERE stamp = %s", [taken.stamp, restamped.stamp])
        ledger.sql("UPDATE outbox.pending SET event_id = gen_random_uuid() WHERE stamp = %s", [swapped.stamp])
        mark(connection, lease, rows)
        mark(connection, lease, rows)
    assert stored(ledger) == stored(ledger, "outbox.events, outbox.sent_as(id)") == facts([taken, ours])
    assert (ledger.count("pending"), ledger.count("sent_batches")) == (2, 2)


def test_a_deposed_relay_marks_nothing(settings, ledger, lease):
    rows = pending_rows(ledger, 3)
    ledger.sql("UPDATE outbox.lease SET expires_at = now()")
    with DatabaseConnection(settings) as connection:
        assert Lease("successor", 600).acquire(connection)
        mark(connection, lease, rows)
    assert (ledger.count("pending"), ledger.count("sent")) == (3, 0)


def test_two_transactions_that_unmark_one_batch_never_both_get_an_event(settings, ledger, lease):
    rows = pending_rows(ledger, 6)
    ids = [row.id for row in rows]
    with DatabaseConnection(settings) as connection:
        mark(connection, lease, rows)
    with ThreadPoolExecutor(1) as pool, ledger.connect() as first:
        assert sorted(first.execute(UNMARK, [ids[:3]])) == sorted(zip(ids[:3]))
        second = pool.submit(ledger.sql, UNMARK, [ids[1:5]])
        wait_until(lambda: ledger.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        first.commit()
        assert sorted(second.result(30)) == sorted(zip(ids[3:5]))
    assert stored(ledger) == facts(rows[5:])
    ledger.sql(UNMARK, [ids])
    assert ledger.count("sent_batches") == 0
