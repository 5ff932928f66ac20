"""Bad input raises an `OutboxError` before any SQL, and the business transaction stays usable."""

import asyncio
import traceback
from contextlib import closing
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import psycopg
import psycopg2
import pytest
from psycopg2.extras import RealDictCursor
from sqlalchemy import create_engine
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

import outbox
from outbox import InvalidEventError, Message, SchemaError, TransactionError
from tests.outbox.recording.writers import ONE_PER_DRIVER, Writer, url_for

each_driver = pytest.mark.parametrize("kind", ONE_PER_DRIVER)

PRIVATE = "hush-hush"
BAD_FIELDS = [
    *(("topic", topic, "not a legal topic") for topic in ("", ".", "..", "a b", "é", "a\n", "x" * 250, None, b"a")),
    ("data", object(), "value of type object"),
    ("data", {"total": float("nan")}, "NaN"),
    ("data", "\ud800", "surrogate"),
    ("data", bytes(1_048_588), "size limit of 1,048,588"),
    ("key", None, r"session\.flush\(\)"),
    ("key", 1.5, "not float"),
    ("key", True, "not bool"),
    ("key", "\ud800", "UTF-8"),
    ("key", "k" * 1_048_588, "size limit"),
    ("type", "", "empty"),
    ("type", "a\0", "NUL"),
    ("type", 7, "must be text"),
    *(("headers", {name: "x"}, "reserved") for name in ("ce_id", "CE_Type", "ce_anything", "Content-Type")),
    ("headers", [("a", "b")], "mapping"),
    ("headers", {"": "b"}, "empty"),
    ("headers", {"a": 1}, "must be text"),
    ("headers", {"a": None}, "must be text"),
    ("headers", {"a": "\ud800"}, "UTF-8"),
    ("headers", {"a": b"\xff" * 1_100_000}, "size limit"),
    *(("content_type", given, "media type") for given in ("", "json", "text/csv\n", "é/é", b"text/csv")),
    ("content_type", "application/cloudevents+json", "Record only its data"),
    ("content_type", "text/csv", "pass the bytes"),
    ("subject", "", "empty"),
    ("subject", 7, "must be text"),
    *(("dataschema", given, "absolute URI") for given in ("", "order.json", "urn:a b")),
    ("headers", {"a": "é" * 600_000}, "size limit"),
    ("deadline", datetime.fromisoformat("2099-01-01"), "time zone"),
    ("deadline", 60, "timedelta"),
    ("deadline", timedelta.max, "9999"),
]


@pytest.mark.sqlalchemy
@pytest.mark.parametrize(
    ("field", "value", "reason"), BAD_FIELDS, ids=[f"{bad[0]}-{n}" for n, bad in enumerate(BAD_FIELDS)]
)
def test_a_bad_field_is_refused_with_its_reason_before_any_sql(engine, statements, field, value, reason):
    with Session(engine) as session:
        with pytest.raises(InvalidEventError, match=reason):
            outbox.record(session, **{"topic": "orders", "data": 1, field: value})
        assert not session.in_transaction()
    assert statements == []


@each_driver
def test_the_transaction_commits_after_every_refusal_without_any_of_a_refused_batch(writer, queued, sql):
    writer.execute("INSERT INTO orders (total) VALUES (1)")
    good = Message("orders", 1)
    bad = [Message(**{"topic": "orders", "data": 1, field: value}) for field, value, _ in BAD_FIELDS]
    several_statements = [*[Message("orders", bytes(1_000_000))] * 20, bad[0]]
    for messages in [*([good, good, each] for each in bad), several_statements, [good, ("orders", 1)], good, None]:
        with pytest.raises(InvalidEventError):
            writer.record_many(messages)
    event_id = writer.record("orders", 1)
    writer.commit()
    assert (queued(), sql("SELECT total FROM orders")) == ([event_id], [(1,)])


@pytest.mark.parametrize("kind", ["Connection-plain"])
def test_values_at_the_edge_of_the_rules_are_accepted(writer, queued):
    topics = ["x" * 249, "...", "A-z_0.9"]
    options = {"headers": {"cell": "", "content-types": "x"}, "deadline": datetime.max.replace(tzinfo=UTC)}
    writer.record_many(Message(topic, 1, key=0, **options) for topic in topics)
    writer.commit()
    assert queued("e.topic") == topics


@pytest.mark.parametrize("kind", ["Connection-plain"])
def test_the_size_limit_is_a_setting(writer, queued):
    outbox.configure(max_event_bytes=3_000_000)
    writer.record("orders", bytes(2_000_000))
    outbox.configure(max_event_bytes=1000)
    with pytest.raises(InvalidEventError, match="size limit of 1,000"):
        writer.record("orders", bytes(1000))
    writer.commit()
    assert queued("length(payload)") == [2_000_000]


AUTOCOMMIT = {
    "engine": {"isolation_level": "AUTOCOMMIT"},
    "option": {"execution_options": {"isolation_level": "AUTOCOMMIT"}},
    "driver": {"connect_args": {"autocommit": True}},
}


@pytest.mark.sqlalchemy
@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *((kind, way) for kind in ("Session-psycopg", "AsyncConnection-psycopg") for way in AUTOCOMMIT),
        *((kind, way) for kind in ("Connection-psycopg2", "AsyncSession-asyncpg") for way in ("engine", "option")),
    ],
)
def test_autocommit_is_refused_however_it_was_turned_on(kind, way, settings, queued):
    with closing(Writer(kind, settings.database_url, **AUTOCOMMIT[way])) as writer:
        writer.execute("SELECT 1")
        with pytest.raises(TransactionError, match="autocommit"):
            writer.record("orders", 1)
    assert queued() == []


def test_the_wrong_form_names_the_right_one(writer, queued):
    wrong, right = (outbox.record, r"await outbox\.arecord") if writer.is_async else (outbox.arecord, r"outbox\.record")
    with pytest.raises(TransactionError, match=right):
        writer.finish(wrong(writer.target, "orders", 1))
    event_id = writer.record("orders", 1)
    writer.commit()
    assert queued() == [event_id]


@pytest.mark.sqlalchemy
def test_what_holds_no_transaction_of_ours_is_refused(settings, engine):
    for target, reason in [
        (engine, "An Engine has no transaction"),
        (create_async_engine(url_for("asyncpg", settings.database_url)), "An AsyncEngine has no transaction"),
        (None, "not NoneType"),
    ]:
        with pytest.raises(TransactionError, match=reason):
            outbox.record(target, "orders", 1)
        with pytest.raises(TransactionError, match=reason):
            asyncio.run(outbox.arecord(target, "orders", 1))


def test_a_plain_psycopg2_connection_is_taken_with_any_kind_of_row_but_not_in_autocommit(settings, queued):
    with closing(psycopg2.connect(settings.database_url, cursor_factory=RealDictCursor)) as connection:
        outbox.record(connection, "orders", "rolled back")
        connection.rollback()
        with connection:
            first = outbox.record(connection, "orders", b"\0%s", key=1, dedup_key=uuid4().hex)
            others = outbox.record_many(connection, [outbox.Message("orders", number) for number in range(2)])
            assert outbox.cancel(connection, others.pop())
        with pytest.raises(TransactionError, match=r"outbox\.record"):
            asyncio.run(outbox.arecord(connection, "orders", 1))
        connection.autocommit = True
        with pytest.raises(TransactionError, match="autocommit"):
            outbox.record(connection, "orders", 1)
        assert outbox.status(connection, first).state == "pending"
        assert outbox.status(connection, others[0]).state == "pending"


@pytest.mark.sqlalchemy
def test_another_database_is_refused():
    with create_engine("sqlite://").connect() as connection, pytest.raises(TransactionError, match="sqlite"):
        outbox.record(connection, "orders", 1)


@each_driver
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("state", ["missing", "outdated"])
def test_a_missing_or_outdated_schema_names_the_command_and_not_the_payload(writer, state, count):
    if state == "missing":
        outbox.configure(schema="absent")
    else:
        writer.execute("ALTER TABLE outbox.events DROP COLUMN content_type CASCADE")  # never committed
    with pytest.raises(SchemaError, match="Run `outbox migrate`") as refused:
        writer.record_many([Message("orders", {"card": PRIVATE}, key=PRIVATE, headers={"a": PRIVATE})] * count)
    assert_private(refused.value)


@each_driver
def test_a_database_error_is_the_drivers_own_and_does_not_quote_the_payload(writer):
    writer.execute("SET TRANSACTION READ ONLY")
    with pytest.raises((DBAPIError, psycopg.Error), match="read-only") as refused:
        writer.record("orders", {"card": PRIVATE}, key=PRIVATE)
    assert_private(refused.value)


def assert_private(error):
    report = "".join(traceback.format_exception(error))
    assert PRIVATE[:6] not in report
    assert PRIVATE[:6].encode().hex() not in report
