"""Writers that call record() on contended rows, and a consumer that leaves a row for each event that it handles."""

import random
import secrets
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
from sqlalchemy import text

import outbox
from outbox.consumers import Consumer, RetryPolicy
from outbox.relay import Relay
from tests.relay.ledger import Ledger, id_of
from tests.support.running import running
from tests.support.waiting import wait_until

WRITERS, KEYS = 4, 12

# Nothing is unique in `effects`, so nothing here can hide a second one.
TABLES = f"""
CREATE TABLE accounts AS SELECT n::text AS key, 0 AS version FROM generate_series(1, {KEYS}) AS n;
CREATE TABLE truth (event_id text, key text, version int);
CREATE TABLE effects (n bigserial, event_id text, key text)"""
BUMP = """
WITH bumped AS (UPDATE accounts SET version = version + 1 WHERE key = %s RETURNING key, version)
INSERT INTO truth SELECT %s, key, version FROM bumped"""
EFFECT = text("INSERT INTO effects (event_id, key) VALUES (:id, :key)")


class Traffic:
    def __init__(self, settings, topics, topic=None):
        self.settings, self.topics, self.topic = settings, topics, topic or topics.create(3)
        self.acknowledged = []  # the events whose COMMIT has returned
        self.ledger = Ledger(settings)
        self.ledger.sql(TABLES)
        self.consumer = Consumer(f"c-{secrets.token_hex(4)}")

        # With one attempt, an outage that used one would leave a dead letter.
        @self.consumer.handler(self.topic, retry=RetryPolicy(attempts=1))
        def leave_effect(event, session):
            session.execute(EFFECT, {"id": str(event.id), "key": event.key})

    @contextmanager
    def served(self):
        with running(Relay(self.settings)), running(self.consumer, settings=self.settings):
            yield

    @contextmanager
    def writing(self):
        stop = threading.Event()
        with ThreadPoolExecutor(WRITERS) as pool:
            writers = [pool.submit(self._write, random.Random(n), stop) for n in range(WRITERS)]
            try:
                yield
            finally:
                stop.set()
            for writer in writers:
                writer.result()

    def write(self, count):
        with self.ledger.connect() as connection:
            for n in range(count):
                self._transact(connection, str(n % KEYS + 1))

    def effects(self):
        return self.ledger.sql("SELECT count(*) FROM effects")[0][0]

    def wait_for_flow(self, events=50):
        """Until events that are committed after this call have had their effects."""
        goal = len(self.acknowledged) + WRITERS + events
        wait_until(lambda: self.effects() >= goal, what=f"{events} new effects")

    def check(self):
        """Once the writers have stopped: nothing lost or invented, commit order throughout, and one effect each."""
        truth = self.ledger.sql("SELECT event_id, key FROM truth ORDER BY version")
        assert self.acknowledged
        assert set(self.acknowledged) <= {event_id for event_id, _ in truth}, "acknowledged commits were lost"
        self.ledger.drained()
        wait_until(lambda: self.effects() >= len(truth) or self.ledger.count("parked"), what="every effect")
        messages = self.topics.read(self.topic)
        wait_until(lambda: self._offsets() >= len(messages), what="the consumer to pass every copy")
        first_arrivals = dict.fromkeys((id_of(message), message.key().decode()) for message in messages)
        assert _by_key(first_arrivals) == _by_key(truth)
        assert _by_key(self.ledger.sql("SELECT event_id, key FROM effects ORDER BY n")) == _by_key(truth)
        assert (self.ledger.count("held"), self.ledger.count("parked")) == (0, 0)

    def _offsets(self):
        return sum(offset or 0 for offset in self.topics.committed(self.consumer.name, self.topic))

    def _write(self, chance, stop):
        while not stop.wait(0.05):
            with suppress(psycopg.OperationalError), self.ledger.connect() as connection:
                while not stop.wait(0.03):
                    self._transact(connection, str(chance.randint(1, KEYS)))

    def _transact(self, connection, key):
        event_id = str(outbox.record(connection, self.topic, {}, key=key))  # before the row's lock is taken
        connection.execute(BUMP, [key, event_id])
        connection.commit()
        self.acknowledged.append(event_id)


def _by_key(pairs):
    lists = defaultdict(list)
    for event_id, key in pairs:
        lists[key].append(event_id)
    return lists
