"""Look at a running outbox as an operator and Prometheus do."""

import json
from contextlib import contextmanager

import httpx
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.db.connection import DatabaseConnection
from outbox.monitoring import subscriptions
from outbox.monitoring.collector import take_snapshot
from tests.support.running import outbox_command
from tests.support.sent import editing_sent
from tests.support.waiting import wait_until


class Port(int):
    @classmethod
    @contextmanager
    def reserved(cls):
        with reserved_port() as number:
            yield cls(number)

    def get(self, path):
        """None while nothing listens."""
        try:
            return httpx.get(f"http://{HOST}:{self}{path}", timeout=30, trust_env=False)
        except httpx.ConnectError:
            return None

    def probe(self, path):
        return (response := self.get(path)) and response.status_code

    def scrape(self):
        return wait_until(lambda: self.get("/metrics")).text

    def metric(self, name, **labels):
        return value(self.scrape(), name, **labels)


def value(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return next((each.value for each in samples if each.name == name and labels.items() <= each.labels.items()), None)


def status(settings, *arguments):
    ended = outbox_command(settings, "status", "--json", *arguments)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


def consumer_snapshot(rig):
    return next((each for each in take_snapshot(rig.settings).consumers if each.name == rig.name), None)


def age(sql, table, column, interval, where="true"):
    """Make rows as old as if the time had passed."""
    change = f"SET {column} = {column} - interval '{interval}' WHERE {where}"
    sql(editing_sent(f"UPDATE sent {change}") if table == "sent" else f"UPDATE outbox.{table} {change}")


def add_incident(sql, kind, first, last, *, consumer="billing", topic="orders", subject="", events=None, overtaken=0):
    """In partition 0, as a consumer would record it. Returns the id that `outbox status` prints."""
    [(incident_id,)] = sql(
        """INSERT INTO outbox.incidents
               (consumer, topic, kafka_partition, kind, subject, first_offset, last_offset, events, overtaken_keys)
           VALUES (%s, %s, 0, %s, %s, %s, %s, %s, %s) RETURNING id::text""",
        *(consumer, topic, str(kind), subject, first, last, events, overtaken),
    )
    return incident_id[-12:]


def set_position(rig, offset):
    """In partition 0, as a consumer that has stopped, or a restore, would leave it."""
    rig.sql(
        """INSERT INTO outbox.positions (consumer, topic, kafka_partition, next_offset, first_offset, reread_until,
                                         group_offset, sample_offsets, sample_fingerprints, owner)
           VALUES (%s, %s, 0, %s, 0, 0, 0, '{}', '{}', 'a test')
           ON CONFLICT (consumer, topic, kafka_partition) DO UPDATE SET next_offset = excluded.next_offset""",
        *(rig.name, rig.topic, offset),
    )


def move_group(rig, offset):
    """In partition 0, as `kafka-consumer-groups.sh --reset-offsets` does."""
    offsets = ConsumerGroupTopicPartitions(rig.name, [TopicPartition(rig.topic, 0, offset)])
    rig.topics.admin.alter_consumer_group_offsets([offsets])[rig.name].result(30)


def subscribe(rig, type=""):
    """As a consumer does when it starts."""
    with DatabaseConnection.for_tool(rig.settings) as connection:
        subscriptions.register(connection.rows, rig.name, [(rig.topic, type)], rig.settings)


def add_unhandled_type(sql, type, events, *, partition=0, consumer="billing", topic="orders"):
    sql(
        """INSERT INTO outbox.unhandled_types
               (consumer, topic, kafka_partition, type, first_offset, last_offset, events, first_event_at)
           VALUES (%s, %s, %s, %s, 0, 0, %s, now())""",
        *(consumer, topic, partition, type, events),
    )
