"""The hot queries cost in proportion to the batch, not to the backlog, whatever the statistics say."""

import pytest

from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.buffer.chunk import Chunk
from outbox.relay.buffer.planning import Request
from outbox.relay.lease import Lease
from outbox.relay.reading import pending
from outbox.relay.results import holds, sent
from outbox.relay.tuning import Tuning
from tests.support.running import running
from tests.support.waiting import wait_until

BACKLOG, BATCH = 30_000, 20
FEW_BUFFERS = 100  # any one of the backlog's indexes has more


class ExplainingConnection(DatabaseConnection):
    """While `plans` is a list, it first runs each statement on our queues under EXPLAIN, and rolls that back."""

    plans = None

    def run(self, statements, *, durable=True, **values):
        self._explain(statements, values)
        return super().run(statements, durable=durable, **values)

    def read(self, query, **values):
        self._explain(query, values)
        return super().read(query, **values)

    def often(self, statement, **values):
        self._explain(statement, values)
        return super().often(statement, **values)

    def _explain(self, statements, values):
        last, plans = statements.rpartition(";")[2], self.plans
        if plans is not None and any(f"}}.{table}" in last for table in ("pending", "held", "scheduled")):
            results = super().run(f"BEGIN; EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {last}; ROLLBACK", **values)
            plans.append(results[1][0][0][0]["Plan"])


EXPLAINING = Tuning(connection_class=ExplainingConnection, rescan_every=3600)


def buffers(plan):
    return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]


def rows(plan):
    own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0) + plan.get("Rows Removed by Join Filter", 0)
    return own * plan["Actual Loops"] + sum(map(rows, plan.get("Plans", [])))


@pytest.mark.parametrize("statistics", ["none", "taken-when-empty", "fresh"])
def test_each_query_scans_its_batch_and_not_the_backlog(settings, ledger, statistics):
    for table in ("pending", "held", "events"):
        ledger.sql(f"ALTER TABLE outbox.{table} SET (autovacuum_enabled = off)")
    if statistics == "taken-when-empty":  # as on every busy system that keeps up
        ledger.fill("a", 300)
        ledger.sql("ANALYZE")
        ledger.sql("DELETE FROM outbox.pending")
        ledger.sql("VACUUM ANALYZE")
    [(start,)] = ledger.sql("SELECT nextval('outbox.stamps') FROM outbox.advance_sequences()")
    ledger.fill("a", BACKLOG, keys=1000)
    ledger.fill("b", 2 * BATCH, keys=1)
    ledger.sql("""
        INSERT INTO outbox.held (event_id, stamp, size, topic, key_hash, state, holds)
        SELECT gen_random_uuid(), 0, 0, 'b', sha256(n::text::bytea), 'dead', true
        FROM generate_series(1, 30000) AS n""")
    if statistics == "fresh":
        ledger.sql("ANALYZE")

    lease = Lease("test", 600)
    with ExplainingConnection(settings) as connection:
        lease.acquire(connection)
        connection.plans = []
        assert sorted(pending.discover(connection, 0).topics) == ["a", "b"]
        assert pending.first_stamps(connection) == {"a": start + 1, "b": start + BACKLOG + 1}
        assert pending.discover(connection, start + BACKLOG).topics == ["b"]
        assert pending.oldest(connection, start + BACKLOG // 2, start + BACKLOG) == start + BACKLOG // 2
        assert not holds.any_due(connection)
        assert max(map(buffers, connection.plans)) < FEW_BUFFERS

        requests = [Request(name, 0, cursor, BATCH, 10**6, []) for name, cursor in (("a", start + 20_000), ("b", 0))]
        delivered, refused = pending.pages(connection, lease, requests)
        sent.mark(connection, lease, [Chunk("a", 0, delivered)])
        holds.hold(connection, lease, refused[:1], [("REFUSED", "why")])
        [waiting] = pending.pages(connection, lease, requests[1:])
        holds.hold(connection, lease, waiting)
        ledger.sql("UPDATE outbox.held SET state = 'replaying', release_at = now() WHERE error = 'why'")
        assert holds.release(connection, lease) == {"b": start + BACKLOG + 1}
    assert (len(connection.plans), ledger.count("sent"), ledger.count("pending", "topic = 'b'")) == (
        11,
        BATCH,
        2 * BATCH,
    )
    assert max(map(rows, connection.plans)) < 30 * BATCH
    assert max(map(buffers, connection.plans)) < 40 * BATCH


def test_loaded_events_are_excluded_by_hashing_even_with_little_work_mem(settings, ledger):
    ledger.sql(f"ALTER DATABASE {settings.database_url.rpartition('/')[2]} SET work_mem = '64kB'")
    ledger.fill("a", 16_001, keys=1)
    *known, last = ledger.committed["a"][b"k0"]
    with ExplainingConnection(settings) as connection:
        (lease := Lease("test", 600)).acquire(connection)
        pending.discover(connection, 0)
        connection.plans = []
        [[row]] = pending.pages(connection, lease, [Request("a", 0, 0, BATCH, 10**6, known)])
    assert row.id == last
    assert rows(connection.plans[0]) < 3 * len(known)


@pytest.fixture
def cost_of_an_event(ledger, monkeypatch):
    """The most buffers that any of the running relay's queries touches while one new event goes out."""

    def measure(topic):
        first = ledger.record(topic, "ready")  # a connection's first statements also read the catalogue
        wait_until(lambda: ledger.is_sent(first))
        wait_until(ledger.is_asleep)
        monkeypatch.setattr(ExplainingConnection, "plans", plans := [])
        event_id = ledger.record(topic, "ready")
        wait_until(lambda: ledger.is_sent(event_id))
        return max(map(buffers, plans))

    return measure


def test_an_old_snapshot_does_not_make_the_relay_walk_dead_rows(settings, ledger, topics, cost_of_an_event):
    topic = topics.create()
    with ledger.connect(autocommit=True) as report, running(Relay(settings, tuning=EXPLAINING)):
        report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM outbox.pending")
        ledger.fill(topic, 60_000, keys=1000)
        ledger.drained()
        assert cost_of_an_event(topic) < FEW_BUFFERS
        with ExplainingConnection(settings) as connection:
            connection.plans = []
            pending.discover(connection, 1)
        assert buffers(connection.plans[0]) > 5 * FEW_BUFFERS  # what reading from the start would cost


@pytest.mark.long
def test_100_000_events_behind_a_held_key_cost_a_ready_one_nothing(settings, ledger, topics, cost_of_an_event):
    topic = topics.create(config={"max.message.bytes": "2048"})
    ledger.record(topic, "k0", bytes(5000))
    ledger.fill(topic, 100_000, keys=1)
    with running(Relay(settings, tuning=EXPLAINING)):
        wait_until(lambda: ledger.count("held") == 100_001)
        assert cost_of_an_event(topic) < FEW_BUFFERS
    assert ledger.count("sent") == 2
