"""What an application can show its user, and an operator can trace."""

import asyncio
import json
import re
import secrets
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import outbox
from outbox.consumers import Consumer, PermanentError, dead_letters
from tests.consumers.processing.test_retries import register
from tests.consumers.rig import NEVER_SOON, QUICK, write
from tests.support.running import ROOT, outbox_command, running
from tests.support.timed import publish, status
from tests.support.waiting import wait_until

LATER = {"delay": timedelta(days=1), "dedup_key": "once"}


def test_the_state_follows_publication(settings, ledger, topics):
    topic = topics.create(config={"max.message.bytes": "2048"})
    ledger.record(topic, "first")
    sent, expired = ledger.record(topic, "ключ"), ledger.record(topic, "k", deadline=timedelta(0))
    discarded = ledger.record(topic, "big", bytes(5000))
    assert (status(ledger, sent).state, status(ledger, sent).offset) == ("pending", None)
    publish(settings)
    dead_letters.discard(all=True)
    assert [status(ledger, each).state for each in (sent, expired, discarded)] == ["sent", "expired", "discarded"]
    found = status(ledger, sent)
    assert (found.key, found.partition, found.consumers) == ("ключ", 0, {})
    assert topics.read(topic)[found.offset].key().decode() == "ключ"


def test_an_unknown_id_is_an_error_that_leaves_the_transaction_usable(ledger):
    with ledger.connect() as connection:
        for given in (uuid.uuid4(), "'; DROP TABLE x"):
            with pytest.raises(outbox.UnknownEventError):
                outbox.status(connection, given)
        assert outbox.status(connection, outbox.record(connection, "t", 1)).state == "pending"


@pytest.mark.sqlalchemy
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_it_all_works_on_a_session(settings, driver):
    engine = create_engine(make_url(settings.database_url).set(drivername=f"postgresql+{driver}"))
    with Session(engine) as session:
        event_id = outbox.record(session, "t", 1, at=datetime.max.replace(tzinfo=UTC))
        assert outbox.record(session, "t", 1, **LATER) == outbox.record(session, "t", 2, **LATER)
        assert outbox.status(session, event_id).state == "scheduled"
        assert outbox.cancel(session, event_id) is True
        session.commit()
        assert outbox.status(session, str(event_id)).state == "cancelled"
    engine.dispose()


@pytest.mark.sqlalchemy
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg", "plain psycopg"])
def test_it_all_works_asynchronously(settings, driver):
    async def use(session):
        event_id = await outbox.arecord(session, "t", 1, **LATER)
        assert await outbox.arecord(session, "t", 2, **LATER) == event_id
        await session.commit()
        assert await outbox.acancel(session, event_id) is True
        return (await outbox.astatus(session, event_id)).state

    async def main():
        if driver == "plain psycopg":
            async with await psycopg.AsyncConnection.connect(settings.database_url, row_factory=dict_row) as connection:
                return await use(connection)
        engine = create_async_engine(make_url(settings.database_url).set(drivername=f"postgresql+{driver}"))
        async with AsyncSession(engine) as session:
            state = await use(session)
        await engine.dispose()
        return state

    assert asyncio.run(main()) == "cancelled"


def test_the_documented_grants_are_enough(ledger):
    role = f"app_{secrets.token_hex(4)}"
    page = (ROOT / "docs/recording.md").read_text()
    ledger.sql(
        f"CREATE ROLE {role};" + re.search(r"```sql\n(GRANT.*?)```", page, re.DOTALL)[1].replace("app;", f"{role};")
    )
    with ledger.connect() as connection:
        connection.execute(f"SET ROLE {role}")
        event_id = outbox.record(connection, "t", 1, **LATER)
        assert (outbox.cancel(connection, event_id), outbox.status(connection, event_id).state) == (True, "cancelled")


@pytest.mark.parametrize("kind", ["handler", "batch", "external"])
def test_each_consumer_has_its_own_outcome_attempts_error_and_times(settings, ledger, rig, kind):
    def second_time_lucky(event):
        time.sleep(0.05)
        if event.attempt == 1:
            raise ConnectionError("refused")

    def fail_with(error):
        def check(event):
            raise error

        return check

    lucky, slow, hopeless = (Consumer(f"{rig.name}-{name}") for name in "abc")
    register(lucky, kind, rig, second_time_lucky, retry=QUICK)
    register(slow, kind, rig, fail_with(TimeoutError("later")), retry=NEVER_SOON)
    register(hopeless, kind, rig, fail_with(PermanentError("never")))
    event_id = ledger.record(rig.topic, "k", "data")
    publish(settings)
    with running(lucky), running(slow), running(hopeless):
        wait_until(lambda: lucky.counts.processed and slow.counts.failures and hopeless.counts.dead)
    found = status(ledger, event_id)
    assert [(each.outcome, each.attempts, each.last_error) for each in found.consumers.values()] == [
        ("processed", 2, "ConnectionError: refused"),
        ("retrying", 1, "TimeoutError: later"),
        ("dead", 1, "PermanentError: never"),
    ]
    done, retrying, _ = found.consumers.values()
    assert done.duration >= timedelta(seconds=0.05)
    assert abs(found.recorded_at + done.wait + done.duration - done.changed_at) < timedelta(milliseconds=1)
    assert (done.next_attempt_at, retrying.next_attempt_at > datetime.now(UTC)) == (None, True)


def test_progress_shows_while_the_handler_runs_and_its_writes_do_not(settings, ledger, rig):
    consumer, finish = rig.consumer(), threading.Event()
    rig.sql("""
        CREATE TABLE reports (n serial);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO reports DEFAULT VALUES; RETURN NULL; END';
        CREATE TRIGGER note AFTER INSERT OR UPDATE ON outbox.progress FOR EACH ROW EXECUTE FUNCTION note()""")

    @consumer.handler(rig.topic)
    def long_work(event, session):
        write(session, "result")
        for done in range(1, 20_001):
            event.progress(done, 50_000, "row \0 \ud800")
        finish.wait(60)

    def seen():
        return status(ledger, event_id).consumers.get(rig.name)

    event_id = ledger.record(rig.topic, "k")
    publish(settings)
    with running(consumer):
        wait_until(lambda: seen() and seen().progress.done == 20_000)
        assert (seen().outcome, seen().progress.total, rig.effects()) == ("running", 50_000, [])
        finish.set()
        wait_until(lambda: seen().outcome == "processed")
    assert seen().progress.message == "row \\x00 \\ud800"
    assert rig.sql("SELECT count(*) FROM reports")[0][0] < 2000


def test_trace_prints_the_timeline_as_plain_text(settings, ledger, rig):
    consumer = rig.consumer()

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        event.progress(1, 2, "half\x1b[2J")
        if event.attempt == 1:
            raise ValueError("first\ntry")

    event_id = ledger.record(rig.topic, "k\x1b]0;", b"secret", delay=timedelta(0))
    publish(settings)
    with running(consumer):
        wait_until(lambda: consumer.counts.processed)
    rig.sql("INSERT INTO outbox.subscriptions (consumer, topic, type) VALUES ('stopped', %s, '')", rig.topic)
    printed = outbox_command(settings, "trace", event_id[-12:].upper()).stdout
    steps = [
        "recorded",
        "due",
        "partition 0, offset 0",
        "attempt 1 failed: ValueError: first\\ntry",
        "attempt 2 began",
        "processed in",
        "stopped: not handled yet",
    ]
    places = [printed.index(step) for step in steps]
    assert places == sorted(places)
    assert "\x1b" not in printed
    assert "secret" not in printed
    as_json = json.loads(outbox_command(settings, "trace", event_id, "--json").stdout)
    assert (as_json["state"], as_json["consumers"][rig.name]["attempts"]) == ("sent", 2)
    unknown = outbox_command(settings, "trace", str(uuid.uuid4()))
    assert (unknown.returncode, "No event has that id" in unknown.stderr) == (1, True)
