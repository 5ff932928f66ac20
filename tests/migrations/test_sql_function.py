"""The SQL function `record`, compared with the Python one."""

import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import msgspec
import psycopg
import pytest
from psycopg.types.json import Jsonb

import outbox
from outbox import InvalidEventError, migrations, wire
from outbox.console.doctor import grants
from outbox.console.sandbox.postgres import find_bin_dir
from outbox.relay import Relay
from outbox.settings import STOCK_BROKER_LIMIT, load
from tests.docs.pages import files_in
from tests.support.running import running
from tests.support.waiting import wait_until

DOCS = files_in("recording.md")
SOON, HOUR = datetime(2100, 1, 2, 3, 4, 5, 6, UTC), timedelta(hours=1)
ROW = """
SELECT topic, key, type, source, content_type, headers::jsonb, payload, due_at, deadline
FROM outbox.events WHERE id = %s"""
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


@pytest.fixture(scope="module")
def shared_database(services):
    url = services.create_database()
    migrations.migrate(load(database_url=url, schema="outbox"))
    return url


@pytest.fixture
def app(shared_database):
    with psycopg.connect(shared_database) as connection:
        yield connection
        connection.rollback()


def in_python(connection, topic="orders", data=1, **options):
    outbox.configure(**{name: options.pop(name) for name in ("source", "max_event_bytes") if name in options})
    return outbox.record(connection, topic, data, **options)


def in_sql(connection, topic="orders", data=1, **options):
    if "key" not in options:
        options["keyless"] = True
    if isinstance(options.get("deadline"), datetime):
        options["deadline_at"] = options.pop("deadline")
    if "headers" in options:
        options["headers"] = Jsonb(options["headers"])
    body = data if data is None or isinstance(data, bytes) else msgspec.json.encode(data).decode()
    named = "".join(f", {name} => %s" for name in options)
    return connection.execute(f"SELECT outbox.record(%s, %s{named})", [topic, body, *options.values()]).fetchone()[0]


def row(connection, event_id):
    return connection.execute(ROW, [event_id]).fetchone()


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"key": ""},
        {"key": "é😀'\\", "type": "ordér placed", "topic": "A-b_c." + "x" * 243, "source": "/shop"},
        {"data": {"z": 2**70, "a": ["\0", 1e22, None, "é"]}},
        {"data": None},
        {"data": b""},
        {"data": bytes(range(256))},
        {"headers": {}},
        {"headers": {"é": 'ü"', "empty": "", "content-types": "1", "ce-id": "2"}},
        {"at": SOON, "deadline": timedelta(days=200)},
        {"deadline": SOON},
        {"at": datetime.min.replace(tzinfo=UTC), "deadline": datetime.max.replace(tzinfo=UTC)},
    ],
    ids=lambda given: ",".join(given),
)
def test_both_store_the_same_row(app, given):
    app.execute("SET timezone = 'Europe/Berlin'")
    ids = in_sql(app, **given), in_python(app, **given)
    app.execute("SET timezone = 'UTC'")
    assert row(app, ids[0]) == row(app, ids[1]) is not None


@pytest.mark.parametrize("record", [in_python, in_sql])
def test_a_delay_counts_from_the_call_and_a_deadline_from_the_due_time(app, record):
    [(before,)] = app.execute("SELECT clock_timestamp()")
    *_, due, deadline = row(app, record(app, delay=HOUR, deadline=HOUR))
    *_, at_once, soon = row(app, record(app, deadline=HOUR))
    [(after,)] = app.execute("SELECT clock_timestamp()")
    assert at_once is None
    assert all(before <= each <= after for each in (due - HOUR, deadline - 2 * HOUR, soon - HOUR))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        *[({"topic": topic}, "not a legal topic") for topic in ("", ".", "..", "a b", "é", "a\n", "x" * 250, None)],
        ({"key": None}, "lose the event's order"),
        ({"type": ""}, "type must not be empty"),
        *[({"headers": {name: "x"}}, "is reserved") for name in ("ce_id", "CE_x", "Content-Type")],
        *[({"headers": {"a": value}}, "must be text") for value in (1, None, {})],
        ({"headers": {"": "x"}}, "must not be empty"),
        ({"headers": ["a"]}, "headers must be"),
        ({"delay": HOUR, "at": SOON}, "Both delay and at"),
        ({"delay": timedelta(days=3_000_000)}, "years 1 to 9999"),
        ({"at": SOON, "deadline": timedelta(days=3_000_000)}, "years 1 to 9999"),
        ({"dedup_key": ""}, "dedup_key is empty"),
    ],
)
def test_both_refuse_the_same_input(app, given, reason):
    with pytest.raises(InvalidEventError, match=reason):
        in_python(app, **given)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=reason):
        in_sql(app, **given)


@pytest.mark.parametrize("limit", [{}, {"max_event_bytes": 2000}])
def test_both_draw_the_size_limit_at_the_same_byte(app, limit):
    given = {"key": "é", "type": "é", "headers": {"é": "é", "b": ""}, "source": "/s"} | limit
    room = limit.get("max_event_bytes", STOCK_BROKER_LIMIT) - wire.FRAMING - 2 * wire.FRAMING_PER_HEADER - 11
    for record, refusal in ((in_python, InvalidEventError), (in_sql, psycopg.errors.InvalidParameterValue)):
        record(app, data=bytes(room), **given)
        with pytest.raises(refusal, match="over the size limit"):
            record(app, data=bytes(room + 1), **given)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("'1'", "keyless => true"),
        ("'1', keyless => NULL", "keyless => true"),
        ("'1', key => 'k', keyless => true", "Both key and keyless"),
        ("'not json', key => 'k'", "invalid input syntax for type json"),
        ("'NaN'::float8, key => 'k'", "not double precision. Convert it with to_json"),
        ("'1', key => 'k', at => 'infinity'", "years 1 to 9999"),
        ("'1', key => 'k', deadline => '1h', deadline_at => now()", "Both deadline and deadline_at"),
        ("'1', key => 'k', source => 'my shop'", "URI reference"),
        ("'1', key => 'k', max_event_bytes => NULL", "max_event_bytes must be"),
    ],
)
def test_mistakes_that_only_sql_can_make_are_named(app, arguments, reason):
    with pytest.raises(psycopg.DataError, match=reason):
        app.execute(f"SELECT outbox.record('orders', {arguments})")


@pytest.mark.parametrize("data", ["json_build_array(1)", "jsonb_build_array(1)", "'[1]'", "'[1]'::varchar"])
def test_every_type_that_holds_json_is_taken(app, data):
    [(event_id,)] = app.execute(f"SELECT outbox.record('orders', {data}, key => 'k')")
    assert row(app, event_id)[4:7] == (wire.JSON, None, b"[1]")


def test_ids_are_distinct_uuid7_with_the_time_of_the_call(app):
    clock = "SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)"
    [(before,)] = app.execute(clock)
    ids = [each for (each,) in app.execute("SELECT outbox.record('t', '1', key => 'k') FROM generate_series(1, 2000)")]
    [(after,)] = app.execute(clock)
    assert len(set(ids)) == 2000
    assert all(each.version == 7 and before <= each.int >> 80 <= after for each in ids)


@pytest.mark.parametrize(("first", "second"), [(in_python, in_sql), (in_sql, in_python)])
def test_a_dedup_key_guards_across_both_even_while_the_first_is_uncommitted(app, shared_database, first, second):
    key = f"é{secrets.token_hex()}"
    event_id = first(app, data=key, dedup_key=key)
    with psycopg.connect(shared_database) as other, psycopg.connect(shared_database, autocommit=True) as watcher:
        with ThreadPoolExecutor() as pool:
            repeat = pool.submit(second, other, data=key, dedup_key=key)
            wait_until(lambda: watcher.execute(WAITING).fetchone() == (1,))
            app.commit()
        assert repeat.result() == event_id
        copies = other.execute("SELECT id FROM outbox.events WHERE payload = %s", [f'"{key}"'.encode()])
        assert copies.fetchall() == [(event_id,)]
        assert second(other, topic="another", dedup_key=key) != event_id
        other.execute("UPDATE outbox.dedup_keys SET expires_at = now()")
        assert second(other, dedup_key=key) != event_id


def test_it_needs_the_apps_grants_and_gives_nobody_more(app):
    role = f"app_{secrets.token_hex(4)}"
    app.execute(f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA outbox TO {role}")
    with pytest.raises(psycopg.errors.InsufficientPrivilege), app.transaction():
        in_sql(app.execute(f"SET ROLE {role}").connection)
    app.execute("REVOKE ALL ON ALL FUNCTIONS IN SCHEMA outbox FROM PUBLIC")
    app.execute("".join(grants.statements(grants.NEEDS[grants.Role.APP], "outbox", role)))
    app.execute(f"SET ROLE {role}")
    assert in_sql(app, dedup_key=role) == in_sql(app, dedup_key=role)


def test_the_documented_call_and_trigger_reach_kafka_in_order_if_they_commit(settings, topics):
    topic = topics.create()
    script = f"""
        CREATE TABLE orders (id serial, total integer);
        {DOCS["call.sql"]} {DOCS["trigger.sql"]}
        BEGIN; INSERT INTO orders VALUES (7, 0); ROLLBACK;
        BEGIN; INSERT INTO orders VALUES (7, 1); UPDATE orders SET total = 2; COMMIT;"""
    psql = [find_bin_dir() / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", settings.database_url]
    subprocess.run(psql, input=script.replace("'orders'", f"'{topic}'"), text=True, check=True)
    with running(Relay(settings)):
        wait_until(lambda: len(topics.read(topic)) >= 3)
    assert [(each.key(), dict(each.headers())[wire.TYPE], each.value()) for each in topics.read(topic)] == [
        (b"7", b"order.placed", b'{"order_id": 7}'),
        (b"7", b"order.insert", b'{"id":7,"total":1}'),
        (b"7", b"order.update", b'{"id":7,"total":2}'),
    ]
