"""Handlers run through `outbox.testing`, which needs no broker and makes each call in turn."""

from contextlib import ExitStack

import psycopg
import pytest
from django.db import connection, transaction

import outbox
import outbox.django
from outbox import migrations
from outbox.consumers import RetryPolicy
from outbox.testing import watch
from tests.consumers.transactions.conftest import TABLES
from tests.outbox.django import project


@pytest.fixture(scope="package")
def databases(services):
    """The project's, and another on the same server."""
    urls = [services.create_database() for _ in range(2)]
    migrations.migrate(outbox.configure(database_url=urls[0]))
    for url in urls:
        with psycopg.connect(url) as admin:
            admin.execute(TABLES)
    return urls


@pytest.fixture(params=["psycopg", "psycopg2"])
def committing(request, databases):
    with project.on(databases[0], request.param, more={"other": project.entry(databases[1], request.param)}):
        for alias in ("default", "other"):
            project.execute("DELETE FROM effects", alias)
        yield


@pytest.fixture(params=["committed", "rolled back"])
def any_test(request, committing):
    """Both kinds of Django test."""
    with ExitStack() as stack:
        if request.param == "rolled back":
            stack.enter_context(transaction.atomic())
            stack.callback(transaction.set_rollback, True)
        yield request.param


def handle(function, *, kind="handler", events=1, attempts=1, consumer=None):
    """Deliver so many events to the function, and return the errors of its attempts."""
    consumer = consumer or outbox.django.Consumer("billing")
    getattr(consumer, kind)("orders", retry=RetryPolicy(attempts=attempts))(function)
    with watch(connection) as watching:
        with transaction.atomic():
            outbox.django.record_many(outbox.Message("orders", number) for number in range(events))
        return watching.deliver(consumer, raises=False).errors
