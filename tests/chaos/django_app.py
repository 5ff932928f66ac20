"""The consumer under trial, with Django's handlers. It is in one group with the other forms."""

import json
import os

import django
from django.conf import settings
from django.db import connection
from sqlalchemy.dialects import postgresql

import outbox.django
from outbox.consumers import Event
from tests.chaos.app import OPTIONS, Work, call, fail_as_asked, write_effects
from tests.outbox.django.project import entry

settings.configure(DATABASES={"default": entry(os.environ["OUTBOX_DATABASE_URL"])})
django.setup()
consumer = outbox.django.Consumer(os.environ["CHAOS_GROUP"])


class OnDjangosCursor:
    """Runs the statement that the other forms give to their session."""

    def execute(self, statement, values):
        with connection.cursor() as cursor:
            cursor.execute(str(statement.compile(dialect=postgresql.dialect())), values)


def single(event: Event[Work]):
    bulk([event])


def bulk(events: list[Event[Work]]):
    write_effects(OnDjangosCursor(), events)
    fail_as_asked(events)


for event_type in json.loads(os.environ["CHAOS_TYPES"]):
    consumer.handler("single", type=event_type, **OPTIONS)(single)
    consumer.batch("bulk", type=event_type, **OPTIONS)(bulk)
    consumer.external("calls", type=event_type, concurrency=8, **OPTIONS)(call)
