"""A topic to send events to, and a table in which handlers leave their effects."""

import json
import secrets
import uuid

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from sqlalchemy import text

import outbox
from outbox.consumers import Consumer, RetryPolicy, dead_letters
from tests.support.waiting import wait_until

QUICK = RetryPolicy(attempts=3, initial=0.02, maximum=0.05)
ONCE = RetryPolicy(attempts=1)
NEVER_SOON = RetryPolicy(initial=3600)


def message(data, key=None, *, id=None, **attributes):
    headers = {"ce_id": id or str(uuid.uuid4()), "ce_source": "test", "content-type": "application/json"}
    headers |= {f"ce_{name}": value for name, value in attributes.items()}
    return {"value": json.dumps(data), "key": key, "headers": headers}


def write(session, name):
    session.execute(text("INSERT INTO effects (name) VALUES (:name)"), {"name": str(name)})


class Rig:
    def __init__(self, settings, topics, sql):
        self.settings, self.topics, self.sql = settings, topics, sql
        self.topic = topics.create()
        self.name = f"c-{secrets.token_hex(4)}"
        sql("CREATE TABLE effects (n serial, name text)")

    def consumer(self, name=None, **options):
        return Consumer(name or self.name, **options)

    def with_kafka(self, properties):
        self.settings = outbox.configure(**self.settings.model_dump() | {"kafka": properties})
        return self.settings

    def send(self, *names, topic=None, **attributes):
        """An event for each name, which is its data. The part before the last digits is its key."""
        sent = [message(name, name.rstrip("0123456789"), **attributes) for name in names]
        self.topics.send(topic or self.topic, sent)
        return sent

    def send_raw(self, *messages):
        self.topics.send(self.topic, messages)

    def effects(self, prefix=""):
        return [name for (name,) in self.sql("SELECT name FROM effects ORDER BY n") if name.startswith(prefix)]

    def wait_for_effects(self, count):
        wait_until(lambda: len(self.effects()) >= count, what=f"{count} effects")
        return self.effects()

    def letters(self, state="dead"):
        return list(dead_letters.find(state=state))

    def wait_for_letters(self, count, state="dead"):
        wait_until(lambda: len(self.letters(state)) >= count, what=f"{count} {state} events")
        return self.letters(state)

    def offsets(self, group=None):
        return self.topics.committed(group or self.name, self.topic)

    def wait_for_offset(self, offset, group=None):
        wait_until(lambda: sum(each or 0 for each in self.offsets(group)) == offset, what=f"offset {offset}")

    def incidents(self):
        return self.sql("SELECT kind, first_offset, last_offset FROM outbox.incidents ORDER BY happened_at, kind")

    def move_offset(self, offset, partition=0):
        """As Kafka's own tools do, while the consumer is stopped."""
        moved = ConsumerGroupTopicPartitions(self.name, [TopicPartition(self.topic, partition, offset)])
        [done] = self.topics.admin.alter_consumer_group_offsets([moved]).values()
        assert not done.result(30).topic_partitions[0].error

    def count(self, table):
        return self.sql(f"SELECT count(*) FROM outbox.{table}")[0][0]


def distinct_keys(count, prefix="k"):
    return [f"{prefix}{number}-" for number in range(count)]


def writer(rig, before=lambda event: None, **options):
    """A consumer whose handler leaves each event's data as an effect."""
    consumer = rig.consumer()
    consumer.handler(rig.topic, **options)(lambda event, session: (before(event), write(session, event.data)))
    return consumer


def by_key(names):
    """A stable sort, so two lists are then equal if each key's events are in the same order in both."""
    return sorted(names, key=lambda name: name.rstrip("0123456789"))
