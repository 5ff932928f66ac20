"""What reaches Kafka, and in which order, while nothing is broken."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, make_url, text

import outbox
from outbox import migrations
from outbox.console.sandbox import LocalPostgres
from outbox.console.sandbox.mock import MockKafka
from outbox.relay import Relay
from outbox.relay.buffer import buffer, planning
from outbox.relay.tuning import Tuning
from tests.relay.ledger import Ledger, changed, id_of, unreachable_kafka
from tests.support.pgbouncer import pgbouncer
from tests.support.running import running
from tests.support.topics import Topics
from tests.support.waiting import wait_until

USUAL, NO_RESCANS = Tuning(), Tuning(rescan_every=3600)


def test_each_event_is_sent_once_and_marked_with_its_own_offset(settings, ledger, topics):
    topic = topics.create(4)
    ledger.fill(topic, 20_000, keys=50)
    with running(Relay(settings)):
        ledger.drained()
    reported = sorted((id_of(each), each.partition(), each.offset()) for each in ledger.check(topics, topic))
    assert reported == sorted(ledger.sql("SELECT event_id::text, kafka_partition, kafka_offset FROM outbox.sent"))


@pytest.mark.parametrize("stamped", [False, True], ids=["open", "stamped-but-not-committed"])
def test_a_late_commit_is_published_and_delays_nobody(settings, ledger, topics, stamped):
    topic = topics.create()
    with running(Relay(settings, tuning=NO_RESCANS)), ledger.connect() as slow:
        late = outbox.record(slow, topic, b"a", key="a")
        if stamped:
            slow.execute("SET CONSTRAINTS outbox.stamp_at_commit IMMEDIATE")
        ledger.fill(topic, 10_000)
        ledger.drained()
        assert not ledger.is_sent(late)
        slow.commit()
        wait_until(lambda: ledger.is_sent(late))
    ledger.committed[topic][b"a"].append(str(late))
    ledger.check(topics, topic)


def test_a_prepared_transaction_is_published_when_it_commits(kafka, topics):
    topic = topics.create()
    with LocalPostgres({"max_prepared_transactions": "2"}) as postgres:
        ledger = Ledger(outbox.configure(database_url=postgres.url, bootstrap_servers=kafka.bootstrap_servers))
        migrations.migrate(ledger.settings)
        with running(Relay(ledger.settings, tuning=NO_RESCANS)), ledger.connect() as slow:
            wait_until(ledger.leader)
            slow.tpc_begin("slow")
            late = outbox.record(slow, topic, b"a", key="a")
            slow.tpc_prepare()
            for _ in range(5):
                ledger.record(topic, "b")
                ledger.drained()
            slow.tpc_commit()
            wait_until(lambda: ledger.is_sent(late))


def contend(ledger, topic, writers, rounds):
    """Writers that record first and then lock their key's row, whose counter gives the commit order."""
    ledger.sql("CREATE TABLE counters AS SELECT key, 0 AS turn FROM generate_series(0, 2) AS key")

    def write(writer):
        done = []
        with ledger.connect() as connection:
            for step in range(rounds):
                key = (writer + step) % 3
                event_id = outbox.record(connection, topic, b"", key=key)
                turn = connection.execute("UPDATE counters SET turn = turn + 1 WHERE key = %s RETURNING turn", [key])
                done.append((turn.fetchone(), key, str(event_id)))
                connection.commit()
        return done

    with ThreadPoolExecutor(writers) as pool:
        for _, key, event_id in sorted(each for done in pool.map(write, range(writers)) for each in done):
            ledger.committed[topic][b"%d" % key].append(event_id)


def test_contending_writers_are_published_in_commit_order(settings, ledger, topics):
    topic = topics.create(3)
    with running(Relay(settings)):
        contend(ledger, topic, writers=8, rounds=100)
        ledger.drained()
    assert len(ledger.check(topics, topic)) == 800


def test_writers_and_two_relays_work_behind_pgbouncer(settings, topics, caplog):
    caplog.set_level("INFO", "outbox")
    topic = topics.create(3)
    with pgbouncer(settings.database_url) as url:
        ledger = Ledger(pooled := changed(settings, database_url=url))
        with running(Relay(pooled)) as first:
            wait_until(lambda: first.progress.leading)
            with running(Relay(pooled)) as second:
                contend(ledger, topic, writers=6, rounds=50)
                wait_until(lambda: "It polls instead" in caplog.text)
                assert not second.progress.leading
                first.stop()
                wait_until(lambda: second.progress.leading)
                ledger.record(topic, "1")
                ledger.drained()
    assert len(ledger.check(topics, topic)) == 301


def test_a_small_topic_does_not_wait_for_another_topics_backlog(settings, ledger, topics):
    busy, quiet = topics.create(), topics.create()
    ledger.fill(busy, 60_000, keys=1000)
    last = ledger.record(quiet, "a")
    with running(Relay(settings)):
        wait_until(lambda: ledger.is_sent(last))
    assert ledger.count("sent", f"sent_at < (SELECT sent_at FROM outbox.sent WHERE event_id = '{last}')") < 30_000


def test_more_topics_than_one_query_reads_all_drain(settings, ledger, kafka, topics):
    names = [topics.create() for _ in range(planning.TOPICS_PER_PAGE + 3)]
    for name in names:
        ledger.fill(name, 300)
    with running(Relay(settings)):
        ledger.drained()
    ledger.check(topics, names[-1])


@pytest.mark.parametrize(("count", "size"), [(50_000, 10), (80, 900_000)], ids=["many", "large"])
def test_memory_is_bounded_whatever_the_backlog(settings, ledger, topics, monkeypatch, count, size):
    peaks, receive = [(0, 0)], buffer.Buffer.receive

    def measured(self, *page):
        has_more = receive(self, *page)
        peaks.append(self.size())
        return has_more

    monkeypatch.setattr(buffer.Buffer, "receive", measured)
    topic = topics.create()
    ledger.fill(topic, count, size=size, keys=100)
    with unreachable_kafka(settings) as (proxy, cut_off), running(Relay(cut_off)):
        wait_until(lambda: topic in ledger.stuck())
        proxy.mend()
        ledger.drained()
    rows, held_bytes = map(max, zip(*peaks, strict=True))
    assert rows > USUAL.buffer_rows // 2 or held_bytes > USUAL.buffer_bytes // 2
    assert rows <= USUAL.buffer_rows
    assert held_bytes <= USUAL.buffer_bytes + size + 100


def test_the_relay_works_on_librdkafkas_mock_broker(settings, ledger):
    ledger.fill("orders", 100)
    with MockKafka() as mock, running(Relay(changed(settings, bootstrap_servers=mock.bootstrap_servers))) as relay:
        ledger.drained()
        assert relay.progress.unfenced() == {}
        ledger.check(Topics(mock.bootstrap_servers), "orders")


def test_a_mixed_case_schema_drains_every_tenants_events(empty_settings, topics):
    settings = outbox.configure(**changed(empty_settings, schema="Out Box").model_dump())
    migrations.migrate(settings)
    ledger, topic = Ledger(settings), topics.create(config={"max.message.bytes": "2000"})
    engine = create_engine(make_url(settings.database_url).set(drivername="postgresql+psycopg"))
    with running(Relay(settings)):
        wait_until(ledger.is_asleep)
        for tenant in ("north", "south"):
            with engine.execution_options(schema_translate_map={None: tenant}).begin() as connection:
                connection.execute(text(f"CREATE SCHEMA {tenant}; SET LOCAL search_path = {tenant}"))
                ledger.committed[topic][b"a"].append(str(outbox.record(connection, topic, b"", key="a")))
        ledger.forget(topic, "b", big := ledger.record(topic, "b", bytes(5000)))
        ledger.drained()
    engine.dispose()
    assert ledger.held() == {big: "dead"}
    ledger.check(topics, topic)


@pytest.mark.parametrize("boundary", [2**53, 10**18])
def test_stamps_work_past_a_narrower_numbers_limit(settings, ledger, topics, boundary):
    topic = topics.create()
    ledger.sql("SELECT setval('outbox.stamps', %s)", [boundary - 6])
    with running(Relay(settings)):
        for _ in range(4):
            ledger.fill(topic, 3, keys=1)
            ledger.drained()
    sequences = [dict(each.headers())["ce_sequence"] for each in ledger.check(topics, topic)]
    assert sequences == [b"%019d" % stamp for stamp in range(boundary - 5, boundary + 7)]


def test_a_dump_restored_into_a_new_cluster_drains_older_first(settings, ledger, topics):
    topic = topics.create()
    with running(Relay(settings)):
        ledger.fill(topic, 5, keys=3)
        ledger.drained()
    ledger.fill(topic, 10, keys=3)
    with LocalPostgres() as fresh:
        dump = subprocess.check_output([fresh.bin_dir / "pg_dump", settings.database_url])
        restore = [fresh.bin_dir / "psql", "--quiet", "--set=ON_ERROR_STOP=1", fresh.url]
        subprocess.run(restore, input=dump, check=True, capture_output=True)
        ledger.settings = changed(settings, database_url=fresh.url)
        ledger.fill(topic, 10, keys=3)
        with running(Relay(ledger.settings)):
            ledger.drained()
    assert len(ledger.check(topics, topic)) == 25


def test_a_row_that_appears_under_an_old_stamp_is_found(settings, ledger, topics):
    topic = topics.create()
    with running(Relay(settings, tuning=Tuning(rescan_every=0.5))):
        event_id = ledger.record(topic, "a")
        ledger.drained()
        wait_until(ledger.is_asleep)
        ledger.sql("INSERT INTO outbox.pending VALUES (7, %s, 1, %s)", [event_id, topic])
        ledger.drained()
    assert len(topics.read(topic)) == 2
