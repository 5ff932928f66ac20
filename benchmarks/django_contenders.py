"""`python -m benchmarks.django_contenders NAME TOPIC COUNT` handles that many events, and prints the seconds.

The hand-written consumers get what a careful team would give them: connections that stay open, one INSERT for the
inbox, and offsets that are committed in the background, once for each 500 messages and only after their effects.
`django_threads` has as many workers as our handler, and keeps each key in order. Neither retries, parks or times out.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import confluent_kafka
import django
from django.conf import settings
from django.db import IntegrityError, models, transaction

import outbox.django
from benchmarks import textbook
from outbox.consumers import Event
from outbox.consumers.handlers import CONCURRENCY

name, topic, total = sys.argv[1], sys.argv[2], int(sys.argv[3])
url = textbook.address()  # each run has a new database, whose name is also the group's
place = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None, **place}})
django.setup()
calls: list[float] = []


class Effect(models.Model):
    id = models.BigAutoField(primary_key=True)
    number = models.IntegerField()

    class Meta:
        app_label, db_table = "benchmarks", textbook.Effect.__tablename__


class Inbox(models.Model):
    event_id = models.TextField(primary_key=True)

    class Meta:
        app_label, db_table = "benchmarks", textbook.Processed.__tablename__


@dataclass
class Payload:
    number: int
    note: str


def ours() -> None:
    consumer = outbox.django.Consumer(url.database)

    @consumer.handler(topic)
    def handler(event: Event[Payload]) -> None:
        calls.append(time.monotonic())
        Effect.objects.create(number=event.data.number)
        if len(calls) >= total:
            consumer.stop()

    consumer.run()


def hand_written(workers: int) -> None:
    servers = os.environ["OUTBOX_BOOTSTRAP_SERVERS"]
    config = {"group.id": url.database, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    with (
        closing(confluent_kafka.Consumer({"bootstrap.servers": servers, **config})) as client,
        ThreadPoolExecutor(workers) as pool,
    ):
        client.subscribe([topic])
        while len(calls) < total:
            messages = client.consume(min(500, total - len(calls)), 60)
            if not messages or any(message.error() for message in messages):
                raise SystemExit("Kafka did not return the whole topic.")
            shares: list[list[Any]] = [[] for _ in range(workers)]
            for message in messages:
                shares[hash(message.key()) % workers].append(message)
            list(pool.map(_handle_in_order, shares))
            client.commit(asynchronous=True)


def _handle_in_order(messages: list[Any]) -> None:
    for message in messages:
        calls.append(time.monotonic())
        with transaction.atomic():
            try:
                Inbox.objects.create(event_id=dict(message.headers())["ce_id"].decode())
            except IntegrityError:  # a copy, whose transaction Django now rolls back
                continue
            Effect.objects.create(number=json.loads(message.value())["number"])


if name == "django_handler":
    ours()
else:
    hand_written({"django_serial": 1, "django_threads": CONCURRENCY["handler"]}[name])
print(max(calls) - min(calls))
