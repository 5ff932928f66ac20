import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from django.db import Error, connection, transaction
from django.test import override_settings
from django.utils.functional import lazy
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy, override

import outbox
from outbox import InvalidEventError, SchemaError, TransactionError, UnknownEventError
from outbox.consumers import Event
from outbox.django import Consumer, cancel, record, record_many, status
from outbox.testing import watch
from tests.outbox.django import project


@outbox.event("orders", type="order.placed", key="order_id")
@dataclass
class OrderPlaced:
    order_id: int
    note: str = ""


@pytest.fixture
def events(committing):
    with watch(connection) as events:
        yield events


def test_an_event_exists_only_if_its_block_commits(events):
    with transaction.atomic():
        kept = record("orders", "kept", key=1)
        with suppress(ValueError), transaction.atomic():
            record("orders", "in a savepoint")
            raise ValueError
    with transaction.atomic():
        record("orders", "marked")
        transaction.set_rollback(True)
    assert [event.id for event in events.recorded()] == [kept]


def test_outside_atomic_it_is_refused_in_djangos_terms(events):
    with pytest.raises(TransactionError, match=r"`with transaction\.atomic\(\):`"):
        record("orders", 1)
    with transaction.atomic(), pytest.raises(TransactionError, match=r"atomic\(using='same'\)"):
        record("orders", 1, using="same")
    with pytest.raises(TransactionError, match="atomic"):
        cancel(uuid4())
    with transaction.atomic("same"):
        record("orders", 2, using="same")
    transaction.set_autocommit(False)
    outbox.record(connection, "orders", 3)
    transaction.commit()
    transaction.set_autocommit(True)
    assert [event.data for event in events.recorded()] == [2, 3]


@pytest.mark.parametrize(
    ("driver", "options"), [("psycopg", {}), ("psycopg", {"server_side_binding": True}), ("psycopg2", {})]
)
def test_every_statement_works_with_each_way_of_binding_and_without_time_zones(databases, driver, options):
    project.set_up()
    at, text = datetime.now(UTC) + timedelta(days=1), "100% 'é' \\ {a,b}"
    with (
        override_settings(USE_TZ=False, TIME_ZONE="Asia/Tokyo"),
        project.on(databases[0], driver, OPTIONS=options),
        watch(connection) as events,
    ):
        with transaction.atomic():
            binary = record("orders", b"\0\xff%s", key=b"\0", headers={"note": text})
            timed, plain = record_many([outbox.Message("orders", text, at=at), outbox.Message("orders", None)])
            once = {record("orders", 1, dedup_key=binary, delay=timedelta(hours=1)) for _ in range(2)}
            assert cancel(*once)
        found = {event.id: event for event in events.recorded()}
        assert list(found) == [binary, timed, plain]
        assert (found[binary].data, found[binary].headers) == (b"\0\xff%s", {"note": text})
        assert (found[timed].data, found[timed].due_at, status(timed).due_at) == (text, at, at)
        with pytest.raises(UnknownEventError):
            status(uuid4())


def test_an_event_class_and_lazy_text_reach_a_handler(events):
    consumer, seen = Consumer("billing"), []

    @consumer.handler(OrderPlaced)
    def invoice(event: Event[OrderPlaced]) -> None:
        seen.append((event.key, event.data))

    with transaction.atomic(), override("de"):
        record(OrderPlaced(1, gettext_lazy("Yes")))
        record_many([OrderPlaced(2)])
        record("notes", {gettext_lazy("No"): [gettext_lazy("Yes"), mark_safe("<b>"), None]})
        with pytest.raises(InvalidEventError, match="Convert it"):
            record("notes", lazy(lambda: 3, int)())
    events.deliver(consumer)
    assert seen == [("1", OrderPlaced(1, "Ja")), ("2", OrderPlaced(2))]
    assert json.dumps(events.assert_recorded("notes").data) == '{"Nein": ["Ja", "<b>", null]}'


def test_a_missing_schema_names_the_fix_and_a_hidden_error_runs_no_commit_hook(committing):
    hooks = []
    with transaction.atomic("other"):
        transaction.on_commit(lambda: hooks.append("ran"), "other")
        with pytest.raises(SchemaError, match=r"INSTALLED_APPS.*manage\.py migrate") as raised:
            record("orders", 1, using="other")
    assert isinstance(raised.value.__cause__, Error)
    assert hooks == []


def test_another_kind_of_database_is_refused(databases):
    with (
        project.on(databases[0], more={"lite": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}),
        pytest.raises(TransactionError, match="'lite' is sqlite"),
    ):
        record("orders", 1, using="lite")
