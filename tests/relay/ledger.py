"""Record events, and compare what Kafka holds with what was committed."""

import logging
from collections import defaultdict
from contextlib import contextmanager

import psycopg
from sqlalchemy import make_url

import outbox
from tests.support.proxy import Proxy
from tests.support.sent import editing_sent
from tests.support.waiting import wait_until

# The ids begin with the time, as record()'s do, and are otherwise random.
FILL = """
WITH made AS (
    INSERT INTO {schema}.events (id, topic, key, type, source, payload)
    SELECT overlay(gen_random_uuid()::text PLACING lpad(to_hex(floor(date_part('epoch', now()) / 65.536)::int), 8, '0')
                   FROM 1)::uuid,
           %(topic)s, convert_to('k' || n %% %(keys)s, 'UTF8'), 'filler', 'test',
           convert_to(repeat('x', %(size)s), 'UTF8')
    FROM generate_series(0, %(count)s - 1) AS n
    RETURNING key, id::text
)
SELECT * FROM made"""


class Ledger:
    def __init__(self, settings):
        self.settings = settings
        self.committed = defaultdict(lambda: defaultdict(list))  # ids in commit order, by topic and key

    def connect(self, **options):
        return psycopg.connect(self.settings.database_url, prepare_threshold=None, **options)

    def sql(self, statement, parameters=None):
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(self.settings.qualify(statement), parameters)
            return cursor.fetchall() if cursor.description else None

    def edit_sent(self, statement, parameters=None):
        with self.connect(autocommit=True, cursor_factory=psycopg.ClientCursor) as connection:
            connection.execute(self.settings.qualify(editing_sent(statement, "{schema}")), parameters)

    def record(self, topic, key, data=b"small", **options):
        with self.connect() as connection:
            event_id = str(outbox.record(connection, topic, data, key=key, **options))
        self.committed[topic][key.encode()].append(event_id)
        return event_id

    def fill(self, topic, count, *, keys=10, size=10):
        """Commit many events in one transaction, on the keys k0, k1, ..."""
        for key, event_id in self.sql(FILL, {"topic": topic, "count": count, "keys": keys, "size": size}):
            self.committed[topic][key].append(event_id)

    def forget(self, topic, key, event_id):
        """The event must never reach Kafka."""
        self.committed[topic][key.encode()].remove(event_id)

    def count(self, table, where="true"):
        return self.sql(f"SELECT count(*) FROM {{schema}}.{table} WHERE {where}")[0][0]

    def is_sent(self, event_id):
        return self.count(f"sent_as('{event_id}')") == 1

    def held(self):
        return dict(self.sql("SELECT event_id::text, state FROM {schema}.held"))

    def leader(self):
        return next((row[0] for row in self.sql("SELECT holder FROM {schema}.lease WHERE expires_at > now()")), None)

    def stuck(self):
        return next((row[0] for row in self.sql("SELECT stuck FROM {schema}.lease")), {})

    def is_asleep(self):
        return self.count("asleep_until", "last_value > date_part('epoch', clock_timestamp()) * 1000") == 1

    def drained(self):
        wait_until(lambda: not self.count("pending"), what="the pending table to empty")

    def check(self, topics, topic):
        """Nothing lost, nothing invented, and each key's first arrivals in commit order. Returns the messages."""
        messages, arrived = topics.read(topic), defaultdict(dict)
        for message in messages:
            arrived[message.key()].setdefault(id_of(message))
        expected = {key: ids for key, ids in self.committed[topic].items() if ids}
        assert arrived.keys() == expected.keys()
        wrong = [key for key, ids in expected.items() if list(arrived[key]) != ids]
        assert not wrong, "these keys have events lost, invented or out of order"
        return messages


def id_of(message):
    return dict(message.headers())["ce_id"].decode()


def changed(settings, **changes):
    return settings.model_copy(update=changes)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@contextmanager
def database_proxy(settings, round_trip=None):
    """Yield a proxy, and settings that reach PostgreSQL through it."""
    url = make_url(settings.database_url)
    with Proxy(url.port, round_trip) as proxy:
        yield proxy, changed(settings, database_url=url.set(port=proxy.port).render_as_string(hide_password=False))


@contextmanager
def unreachable_kafka(settings):
    """Yield a cut proxy, and settings that find no broker until it is mended."""
    with Proxy(int(settings.bootstrap_servers.rpartition(":")[2])) as proxy:
        proxy.cut()
        yield proxy, changed(settings, bootstrap_servers=f"127.0.0.1:{proxy.port}")
