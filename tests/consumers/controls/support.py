"""Consumers that need no process, and the sizes with which a running one stores its position soon."""

import json

from outbox.consumers.tuning import Tuning
from tests.support.running import running

PROMPT = Tuning(save_seconds=0.05)


def run_up_to(rig, offset, consumer):
    with running(consumer, tuning=PROMPT):
        rig.wait_for_offset(offset)


def register(rig, name=None):
    """As if it had run."""
    name = name or rig.name
    rig.sql("INSERT INTO outbox.consumers (name) VALUES (%s)", name)
    rig.sql("INSERT INTO outbox.subscriptions (consumer, topic, type) VALUES (%s, %s, '')", name, rig.topic)


def dead_letters_of(sql, consumer, count=1):
    sql(
        """INSERT INTO outbox.parked
               (lane, kafka_offset, kafka_partition, state, event_id, consumer, source, topic, type)
           SELECT n, n, 0, 'dead', n, %s, 's', 't', 't' FROM generate_series(1, %s) AS n""",
        consumer,
        count,
    )


def heartbeat(rig, **report):
    """Of a live process that never does anything."""
    rig.sql("DELETE FROM outbox.processes")
    insert = "INSERT INTO outbox.processes (name, consumer, seen_at, stopped, report) VALUES ('p', %s, %s, false, %s)"
    rig.sql(insert, rig.name, "9999-01-01", json.dumps(report))
