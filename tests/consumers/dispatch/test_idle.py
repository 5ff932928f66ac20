"""A consumer with nothing to do asks little of the database."""

import itertools
import sys

import pytest
from sqlalchemy import create_engine, event
from sqlalchemy.orm import sessionmaker

from outbox.consumers import PermanentError, dead_letters
from outbox.consumers.storage.store import Store
from outbox.monitoring import heartbeat
from tests.consumers.rig import NEVER_SOON, write
from tests.support.running import running
from tests.support.waiting import wait_until

BEATS = 5


def traces_of(engine, folder):
    """A list that gains libpq's trace of each use of a connection, as that use ends."""
    traces, numbers = [], itertools.count()

    @event.listens_for(engine, "checkout")
    def begin(driver, record, _):
        record.info["trace"] = (folder / f"trace-{next(numbers)}").open("w+", errors="replace")
        driver.pgconn.trace(record.info["trace"].fileno())

    @event.listens_for(engine, "checkin")
    def end(driver, record):
        driver.pgconn.untrace()
        with record.info.pop("trace") as file:
            file.seek(0)
            traces.append(file.read())

    return traces


@pytest.mark.skipif(sys.platform != "linux", reason="psycopg traces only on Linux")
def test_an_idle_consumer_sends_at_most_four_statements_a_second_and_still_sees_a_replay(rig, engine, tmp_path):
    """Its heartbeats are the clock. A dead letter and a distant retry give it nothing to do."""
    unprepared = create_engine(engine.url, connect_args={"prepare_threshold": None})  # so that traces have the SQL
    traces, errors = traces_of(unprepared, tmp_path), {"dead": PermanentError(), "later": ValueError()}
    consumer = rig.consumer(session_factory=sessionmaker(unprepared))

    @consumer.handler(rig.topic, retry=NEVER_SOON)
    def handle(event, session):
        if event.data in errors:
            raise errors.pop(event.data)
        write(session, event.data)

    def beats():
        return [number for number, trace in enumerate(traces) if 'INSERT INTO "outbox".processes' in trace]

    rig.send("dead", "later")
    with running(consumer):
        rig.wait_for_offset(2)
        first = len(beats()) + 1
        wait_until(lambda: len(beats()) > first + BEATS)
        dead_letters.replay(consumer=rig.name)
        assert rig.wait_for_effects(1) == ["dead"]
    unprepared.dispose()
    statements = "".join(traces[beats()[first] : beats()[first + BEATS]]).count("CommandComplete")
    assert BEATS < statements <= 4 * BEATS * heartbeat.EVERY


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_polling_leaves_no_autocommit_behind_and_keeps_what_a_begin_listener_sets(settings, engine, driver):
    own = create_engine(engine.url.set(drivername=f"postgresql+{driver}"), pool_size=1, max_overflow=0)
    store, query = Store(own, settings), "SELECT current_setting('app.role', true)"
    assert store.poll(query) == [(None,)]
    with own.connect() as connection:
        assert not connection.connection.driver_connection.autocommit
    event.listen(own, "begin", lambda connection: connection.exec_driver_sql("SET LOCAL app.role = 'clerk'"))
    assert store.poll(query) == [("clerk",)]
    own.dispose()
