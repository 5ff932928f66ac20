"""An event exists if and only if the transaction or savepoint that recorded it commits."""

from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta, timezone
from enum import Enum, IntEnum
from uuid import UUID

import pytest

import outbox
from outbox import Message, TransactionError, migrations
from tests.outbox.recording.writers import ONE_PER_DRIVER, Writer, kinds

each_driver = pytest.mark.parametrize("kind", ONE_PER_DRIVER)


def test_events_commit_and_roll_back_with_the_business_change(writer, queued, sql):
    writer.record("orders", 1)  # the transaction's first statement
    writer.execute("INSERT INTO orders (total) VALUES (1)")
    writer.record_many([Message("orders", 1), Message("orders", 1)])
    writer.rollback()

    ids = [writer.record("orders", 2)]
    writer.execute("INSERT INTO orders (total) VALUES (2)")
    ids += writer.record_many([Message("orders", 2), Message("orders", 2)])
    assert (queued(), sql("SELECT total FROM orders")) == ([], [])
    writer.commit()
    assert (queued(), sql("SELECT total FROM orders")) == (ids, [(2,)])


def test_a_savepoint_that_rolls_back_takes_only_its_own_events(writer, queued):
    ids = [writer.record("orders", "before")]
    with suppress(ZeroDivisionError), writer.block():
        with writer.block():
            writer.record("orders", "released, but inside one that fails")
        raise ZeroDivisionError
    with writer.block():
        ids.append(writer.record("orders", "released"))
    ids.append(writer.record("orders", "after"))
    writer.commit()
    assert queued() == ids


@each_driver
@pytest.mark.parametrize("together", [False, True], ids=["record", "record_many"])
def test_every_field_is_stored_as_given(writer, queued, sql, together):
    awkward = "ü'\"\\%s{0},$1:x NULL"
    moment = datetime(2099, 1, 2, 3, 4, 5, 678901, timezone(timedelta(hours=9)))
    calls = [
        ({"a": awkward}, {"key": awkward, "type": awkward, "headers": {awkward: "\0", "b": b"c"}, "deadline": moment}),
        (bytes(range(256)), {"key": b"\xff\0", "type": "NULL", "deadline": timedelta(days=400, seconds=0.5)}),
        (b"", {"key": "", "headers": {}, "deadline": timedelta(seconds=-5)}),
        (None, {}),
    ]
    [(before,)] = sql("SELECT clock_timestamp()")
    if together:
        ids = writer.record_many(Message("orders", data, **options) for data, options in calls)
    else:
        ids = [writer.record("orders", data, **options) for data, options in calls]
    writer.commit()
    [(after,)] = sql("SELECT clock_timestamp()")

    assert queued() == ids
    assert {each.version for each in ids} == {7}
    assert queued("e.topic || ' ' || source") == ["orders outbox"] * 4
    assert queued("key") == [awkward.encode(), b"\xff\0", b"", None]
    assert queued("type") == [awkward, "NULL", "orders", "orders"]
    assert queued("headers") == [{awkward: "\0", "b": "c"}, None, None, None]
    assert queued("payload") == [r"""{"a":"ü'\"\\%s{0},$1:x NULL"}""".encode(), bytes(range(256)), b"", None]
    assert queued("content_type") == ["application/json", *["application/octet-stream"] * 2, None]
    absolute, ahead, behind, never = (each and each.astimezone(UTC) for each in queued("deadline"))
    assert (absolute, never) == (moment, None)
    assert before <= ahead - timedelta(days=400, seconds=0.5) <= behind + timedelta(seconds=5) <= after


@each_driver
def test_the_statement_still_works_once_the_driver_has_prepared_it(writer, queued):
    full = {"key": 1, "headers": {"a": "b"}, "deadline": timedelta(days=1)}
    ids = []
    for options in [{}] * 7 + [full] * 7 + [{}]:
        ids.append(writer.record("orders", None, **options))
        ids += writer.record_many([Message("orders", None, **options)] * 2)
    writer.commit()
    assert queued() == ids


@each_driver
def test_a_batch_too_large_for_one_statement_keeps_its_order(writer, queued):
    outbox.configure(max_event_bytes=20_000_000)
    sizes = [10, 10, 16_000_000, 10, 600, 10]
    ids = writer.record_many(Message("orders", bytes(size)) for size in sizes)
    assert writer.record_many([]) == []
    writer.commit()
    assert (queued(), queued("length(payload)")) == (ids, sizes)


@pytest.mark.parametrize("kind", ["Connection-plain"])
def test_a_key_is_sent_as_its_text_whatever_its_type(writer, queued):
    name = Enum("Name", {"ORDERS": "orders"}, type=str).ORDERS
    keys = [42, "42", -(2**70), IntEnum("Number", "ONE").ONE, UUID(int=255), name]
    writer.record_many(Message(name, None, key=key, type=name) for key in keys)
    writer.commit()
    uuid = b"00000000-0000-0000-0000-0000000000ff"
    assert queued("key") == [b"42", b"42", b"-1180591620717411303424", b"1", uuid, b"orders"]
    assert set(queued("e.topic") + queued("type")) == {"orders"}


@pytest.mark.parametrize("kind", kinds("Connection-plain", "AsyncConnection-plain"))
def test_an_autocommit_psycopg_connection_works_only_inside_a_transaction_block(kind, settings, queued):
    with closing(Writer(kind, settings.database_url, autocommit=True)) as writer:
        with pytest.raises(TransactionError, match="autocommit"):
            writer.record("orders", 1)
        with suppress(ZeroDivisionError), writer.block():
            writer.record("orders", 2)
            raise ZeroDivisionError
        with writer.block():
            kept = writer.record("orders", 3)
    assert queued() == [kept]


@each_driver
def test_a_mixed_case_schema_is_found_under_a_tenants_search_path(kind, empty_settings):
    settings = outbox.configure(database_url=empty_settings.database_url, schema="Out Box.é")
    migrations.migrate(settings)
    translate = {"execution_options": {"schema_translate_map": {None: "tenant", settings.schema: "tenant"}}}
    with closing(Writer(kind, settings.database_url, **({} if "plain" in kind else translate))) as writer:
        for statement in (
            "CREATE SCHEMA tenant",
            "SET search_path = tenant",
            'CREATE TABLE events (LIKE "Out Box.é".events INCLUDING ALL)',
            'CREATE TABLE pending (LIKE "Out Box.é".pending)',
        ):
            writer.execute(statement)
        ids = [writer.record("orders", 1), *writer.record_many([Message("orders", 2)] * 2)]
        writer.commit()
        rows = writer.finish(writer.execute('SELECT event_id::text FROM "Out Box.é".pending ORDER BY stamp').fetchall())
    assert [UUID(row[0]) for row in rows] == ids
